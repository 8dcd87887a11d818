"""Sweeps of running servers, of servers that the sweep starts, and of the simulator."""

import json
from dataclasses import replace
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

import pytest
from click.testing import CliRunner
from fake_model import hashed
from servers import free_port

from ropeway.cli.commands.compare import compare
from ropeway.cli.commands.sweep import sweep
from ropeway.loadtest.document import Measurement, document_of
from ropeway.loadtest.records import Record, Round
from ropeway.loadtest.settings import Settings
from ropeway.loadtest.statistics import Limits
from ropeway.loadtest.sweep import capacity
from ropeway.loadtest.sweep.conclusions import conclusions_of
from ropeway.loadtest.workload import Recipe, Sampled, build_workload

SMALL = ["--rows=4", "--sigma=0", "--prompt-median=40", "--output-median=8", "--min-token-id=0", "--max-token-id=200"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        arguments = ["--json=out.json", "--html=out.html", *map(str, arguments)]
        result = CliRunner().invoke(sweep, arguments, catch_exceptions=False, env={"COLUMNS": "250"})
        result.stored = json.loads(Path("out.json").read_text()) if Path("out.json").exists() else None
        result.targets = [step["run"]["targets"][0] for step in (result.stored or {"steps": []})["steps"]]
        return result

    return run


def timed_prompts(worker):
    prompts = [tuple(request.prompt) for plan in worker.runner.plans for _, request in plan.admitted]
    return [prompt for prompt in prompts if len(prompt) == 40][-8:]


def test_a_running_server_gets_the_same_prompts_for_each_value_and_finds_none_in_its_cache(run, fake_worker, router):
    worker = fake_worker(next_token=hashed)
    target = f"--target={router(worker).address}"

    result = run(*SMALL, "--vary=clients=1,4", target)

    assert result.exit_code == 0
    assert len(set(timed_prompts(worker))) == 4
    assert [step["run"]["settings"]["load"]["clients"] for step in result.stored["steps"]] == [1, 4]
    assert [(each["summary"]["cached_tokens"], each["tenants"]) for each in result.targets] == [(0, {})] * 2
    assert "clients=4: the same tokens as clients=1 in all 4 outputs" in result.stdout
    assert "sweep-" not in Path("out.json").read_text() + Path("out.html").read_text()
    assert CliRunner().invoke(compare, ["out.json"], env={"COLUMNS": "250"}).stdout == result.stdout

    named = run(*SMALL, "--vary=rate=50,100", "--tenant-mix=web", target)
    assert named.exit_code == 0
    assert [list(each["tenants"]) for each in named.targets] == [["web"]] * 2
    assert "new prompts of the same lengths, because the workload names its own tenants" in named.stdout


def test_a_server_whose_tenants_share_a_cache_gets_new_prompts(run, fake_worker, router):
    worker = fake_worker(next_token=hashed)
    server = router(worker, tenants='[defaults]\ncache-group = "all"')

    result = run(*SMALL, "--vary=clients=1,4", f"--target={server.address}")

    assert result.exit_code == 0
    assert len(set(timed_prompts(worker))) == 8
    assert "Tokens were not compared" in result.stdout


def test_a_server_is_started_for_each_value_and_one_that_cannot_start_does_not_end_the_sweep(run, tiny):
    Path("bad.toml").write_text("not toml")

    result = run(*SMALL, "--vary=tenants=bad.toml,default", "--", "serve", tiny, "--device=cpu", "--max-num-seqs=2")

    assert result.exit_code == 1
    assert "tenants=bad.toml could not be run: the server did not start" in result.stdout
    [step], [target] = result.stored["steps"], result.targets
    assert (step["value"], step["run"]["settings"]["server"]["device"]) == ("default", "cpu")
    assert target["summary"]["completed_requests"] == 4
    assert target["rounds"][0]["timeline"][0]["workers"][0]["max_num_seqs"] == 2


def test_a_switch_of_the_simulator_is_varied_on_the_sweeps_workload(run):
    workload = ["--rows=8", "--clients=1", "--prefix-groups=1", "--tenant-mix=web", "--limit-total-ms=60000"]

    result = run(*workload, "--vary=prefix-cache=on,off", "--", "simulate", "--kv-cache-tokens=8192")

    on, off = (each["tenants"]["web"] for each in result.targets)
    assert (on["cached_tokens"], off["cached_tokens"], on["goodput"]["share"]) == (7 * 512, 0, 1)
    assert "prefix-cache=off (simulated)" in result.stdout


def test_the_rate_found_on_the_simulator_gives_the_replicas(run):
    # One slot and 20 tokens of about 4.5 ms each serve 11 requests a second.
    workload = ["--sigma=0", "--prompt-median=8", "--output-median=20", "--burstiness=0", "--limit-first-token-ms=50"]
    server = ["simulate", "--max-num-seqs=1", "--kv-cache-tokens=8192"]
    trials = ["--trial-seconds=3", "--confirm-seconds=9", "--rate=4"]

    result = run("--find-rate", "--wanted-rate=100", *trials, *workload, "--", *server)

    found, limit = result.stored["capacity"], 1 / result.targets[0]["summary"]["total_seconds"]["p50"]
    assert (found["rate"], found["confirmed"]) == (pytest.approx(limit, rel=0.1), True)
    assert found["replicas"] - 1 < 100 / found["rate"] <= found["replicas"]
    assert f"Simulated: 100 requests/s need {found['replicas']} replicas" in Path("out.html").read_text()


def search(service_seconds, limit, *, rate=1.0, one_at_a_time=True, most_rows=300, confirm_seconds=0):
    def measure(settings):
        records, free = [], 0.0
        for index, row in enumerate(settings.workload.rows):
            free = max(free * one_at_a_time, row.arrival) + service_seconds
            times = {"planned": row.arrival, "started": row.arrival, "first_token": free, "ended": free}
            records.append(Record(row=index, prompt_tokens=1, output_tokens=1, **times))
        return document_of([Measurement("", "ropeway", "", {}, [Round(free, records)])], settings, datetime.now(UTC))

    goal = capacity.Goal(0.99, trial_seconds=10, confirm_seconds=confirm_seconds, rows=most_rows, wanted_rate=95)
    settings = Settings(replace(Recipe(burstiness=0), rate=rate), limits=Limits(first_token_seconds=limit))
    found = capacity.capacity_of(list(capacity.search(measure, settings, goal)), goal)
    return found | {"said": " ".join(conclusions_of(found, goal, sampled=False, simulated=False))}


@pytest.mark.parametrize("rate", [0.5, 300])
def test_the_search_closes_in_on_the_servers_rate_from_either_side(rate):
    found = search(0.1, limit=0.11, rate=rate)

    assert 9.5 <= found["rate"] <= 10.01
    assert (found["replicas"], found["beyond"]) == (10, capacity.MISSED)


def test_a_loose_limit_does_not_pass_a_rate_at_which_the_queue_grows():
    found = search(0.1, limit=3600)

    assert 9.5 <= found["rate"] <= 10.5
    assert found["beyond"] == capacity.BEHIND


def test_long_trials_find_the_slow_queue_that_short_ones_miss():
    hasty, confirmed = (search(0.1, limit=0.7, most_rows=None, confirm_seconds=seconds) for seconds in (0, 100))

    assert 9.5 <= confirmed["rate"] <= 10.1 < hasty["rate"]
    assert ["Not confirmed" in each["said"] for each in (hasty, confirmed)] == [True, False]


def test_a_trial_draws_on_all_of_a_file_in_order(tmp_path):
    (path := tmp_path / "rising.csv").write_text(
        "prompt_tokens,output_tokens\n" + "".join(f"{n + 1},1\n" for n in range(1600))
    )

    lengths = [row.prompt_tokens for row in build_workload(Sampled(workload=path, sample=160)).rows]

    assert (len(lengths), lengths) == (160, sorted(set(lengths)))
    assert sum(lengths) / 160 == pytest.approx(800, rel=0.05)
    assert sum(after == before + 1 for before, after in pairwise(lengths)) >= 160 - 16, "neighbours stay together"


def test_slow_requests_lengthen_the_trials_and_do_not_lower_the_rate():
    found = search(20, limit=30, one_at_a_time=False, most_rows=600)

    assert found["rate"] > 8


def test_the_simulator_keeps_its_own_arrivals_unless_clients_are_given(run):
    result = run("--rows=20", "--output-median=2", "--vary=workers=1", "--", "simulate", "--kv-cache-tokens=8192")

    assert result.stored["steps"][0]["run"]["settings"]["load"]["clients"] == 20


def test_a_workload_that_runs_out_gives_a_lower_bound_and_says_so():
    found = search(1, limit=2, one_at_a_time=False, most_rows=30)

    assert found["rate"] <= 10
    assert "The server may take more" in found["said"]


def test_limits_that_an_idle_server_misses_end_the_search_early():
    found = search(0.2, limit=0.1)

    assert (found["rate"], found["replicas"]) == (None, None)
    assert [trial["rate"] for trial in found["trials"]] == [1, 0.25]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give one of --vary and --find-rate"),
        ("--find-rate", "needs --limit-first-token-ms"),
        ("--vary=clients=1 --wanted-rate=5", "need --find-rate"),
        ("--vary=clients", "values that differ"),
        ("--vary=clients=1,0", "0 is not in the range"),
        ("--vary=clients=1,2 --rate=3", "an open loop has no clients"),
        ("--vary=max-num-seqs=1,2", "a setting of a server that follows --"),
        ("--vary=max-num-seqs=1,x -- serve absent", "'x' is not a valid integer"),
        ("--vary=threads=1,2 -- serve absent --threads=4", "both varied and given after --"),
        ("--vary=port=1,2 -- serve absent", "the sweep sets --port itself"),
        ("--vary=clients=1,2 -- serve absent other", "give --target HOST:PORT#MODEL"),
        ("--vary=workers=1,2 -- simulate --rows=5", "give it before --"),
        ("--vary=workers=1 --repeats=2 -- simulate", "takes no --repeats"),
        ("--vary=clients=1 -- router", "either `serve MODEL [FLAGS]` or `simulate [FLAGS]`"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(run, arguments, message):
    result = run(*([] if " -- " in arguments else [f"--target=127.0.0.1:{free_port()}"]), *arguments.split())

    assert (result.exit_code, result.stored) == (2, None)
    assert message in result.output


def test_an_output_may_not_be_an_input_of_the_server(run):
    assert "would overwrite the fit file" in run("--vary=workers=1", "--", "simulate", "--fit=out.json").output
