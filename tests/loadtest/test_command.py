"""The commands, against small servers on loopback that speak each protocol."""

import hashlib
import json
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner
from scripted_servers import FAULTY, ROLE_PAUSE, scripted_servers

from ropeway.cli.commands.loadtest import loadtest, workload
from ropeway.loadtest.workload import generate_workload, read_workload
from ropeway.protos import inference_pb2 as pb

LENGTHS = f"prompt_tokens,output_tokens\n40,10\n50,{FAULTY}\n60,1\n"


@pytest.fixture
def servers():
    with scripted_servers() as servers:
        yield servers


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lengths.csv").write_text(LENGTHS)
    out = tmp_path / "out.json"

    def run(*targets, options=(), source=("--workload", "lengths.csv")):
        arguments = [*source, "--json", "out.json", "--repeats", "1", *(f"--target={each}" for each in targets)]
        result = CliRunner().invoke(loadtest, [*arguments, *options], catch_exceptions=False)
        result.stored = json.loads(out.read_text()) if out.exists() else None
        return result

    return run


def test_targets_take_turns_on_the_same_prompts_which_are_new_each_round(servers, run):
    result = run(servers.ropeway, servers.llama, options=["--repeats", "2", "--clients", "1"])

    assert result.exit_code == 0
    warm_up, timed = servers.log[:2], servers.log[2:]
    assert [(entry.server, len(entry.prompt)) for entry in warm_up] == [("ropeway", 32), ("llama", 32)]
    assert [entry.server for entry in timed] == (["ropeway"] * 3 + ["llama"] * 3) * 2
    ours, theirs = ([entry.prompt for entry in servers.log if entry.server == name] for name in ("ropeway", "llama"))
    assert ours == theirs
    assert len({prompt[0] for prompt in ours}) == 7


def test_both_servers_are_asked_for_greedy_output_of_an_exact_length(servers, run):
    run(servers.ropeway, servers.llama, options=["--rows", "1"])

    ours, theirs = (entry.request for entry in servers.log[-2:])
    assert ours.sampling == pb.Sampling(temperature=0, repetition_penalty=1)
    assert ours.stopping == pb.Stopping(max_tokens=10, ignore_eos=True)
    assert theirs == {
        "prompt": list(ours.prompt_tokens.ids),
        "n_predict": 10,
        "ignore_eos": True,
        "stream": True,
        "temperature": 0,
        "samplers": ["top_k"],
        "top_k": 1,
        "cache_prompt": False,
    }


def test_the_stored_format_is_version_one(servers, run):
    options = ["--repeats", "2", "--seed", "5", "--min-token-id", "10", "--max-token-id", "99"]

    stored = run(servers.ropeway, f"peer={servers.llama}", options=options).stored

    assert stored.keys() == {
        "format",
        "format_version",
        "ropeway_version",
        "started_at",
        "simulated",
        "settings",
        "targets",
    }
    assert (stored["format"], stored["format_version"], stored["simulated"]) == ("ropeway.loadtest", 1, False)
    digest = hashlib.sha256(LENGTHS.encode()).hexdigest()
    assert stored["settings"].pop("recipe")["workload"] == "lengths.csv"
    assert stored["settings"]["workload"].pop("shares_prefixes") is False
    assert stored["settings"] == {
        "requests": {},
        "limits": {"first_token_seconds": None, "inter_token_seconds": None, "total_seconds": None},
        "load": {"kind": "closed_loop", "clients": 16, "offered_rate": None},
        "workload": {"file": "lengths.csv", "rows": 3, "prompt_tokens": 150, "output_tokens": 31, "sha256": digest},
        "prompts": {"kind": "random", "min_token_id": 10, "max_token_id": 99},
        "seed": 5,
        "repeats": 2,
        "timeout_seconds": 600,
    }
    ours, peer = stored["targets"]
    assert (ours["server"], ours["first_target_speedup"]) == ({"model": "tiny", "fingerprint": "f00d"}, None)
    assert (peer["name"], peer["protocol"], peer["address"]) == ("peer", "llama.cpp", servers.llama)
    rates = [target["summary"]["output_tokens_per_second"] for target in (ours, peer)]
    assert peer["first_target_speedup"] == pytest.approx(rates[0] / rates[1])
    assert [each["output_tokens"] for each in ours["rounds"] + peer["rounds"]] == [31] * 4
    assert ours["rounds"][0]["timeline"] == []  # This server has no GetStatus.
    assert peer["summary"].keys() >= {
        *("seconds", "completed_requests", "failed_requests", "failures", "output_tokens"),
        *("output_tokens_per_second", "requests_per_second", "first_token_seconds", "inter_token_seconds"),
    }


def test_prompts_are_new_for_each_run_unless_its_seed_is_given(servers, run):
    def last_prompt(*options):
        stored = run(servers.ropeway, options=["--rows", "1", *options], source=()).stored
        return servers.log[-1].prompt, stored["settings"]["seed"]

    prompt, seed = last_prompt()

    assert len(prompt) == generate_workload().rows[0].prompt_tokens
    assert last_prompt()[0] != prompt
    assert last_prompt("--seed", str(seed))[0] == prompt


@pytest.mark.parametrize(
    ("fault", "kinds"),
    [
        ("refuse", [["grpc_resource_exhausted"], ["http_503"], ["http_429"]]),
        ("short", [["wrong_length"]] * 3),
        ("truncate", [["wrong_length"]] * 3),
        ("cache", [["cached_prompt"]] * 3),
        ("cut", [["bad_response"]] * 3),
        ("hang", [["timeout"]] * 3),
        ("error", [[], ["stream_error"], ["stream_error"]]),
        ("garble", [[], ["bad_response"], ["bad_response"]]),
    ],
)
def test_a_failure_is_counted_by_kind_left_out_of_the_figures_and_fails_the_run(servers, run, fault, kinds):
    servers.fault = fault

    result = run(servers.ropeway, servers.llama, servers.openai, options=["--timeout", "1"] if fault == "hang" else [])

    assert result.exit_code == 1
    summaries = [target["summary"] for target in result.stored["targets"]]
    assert [[failure["kind"] for failure in summary["failures"]] for summary in summaries] == kinds
    assert [summary["output_tokens"] for summary in summaries] == [11 if failed else 31 for failed in kinds]
    assert result.stored["targets"][1]["first_target_speedup"] is None


def test_a_latency_with_no_samples_is_null(servers, run, tmp_path):
    (tmp_path / "lengths.csv").write_text("prompt_tokens,output_tokens\n5,1\n")

    result = run(servers.ropeway)

    assert result.stored["targets"][0]["summary"]["inter_token_seconds"] == {"p50": None, "p90": None, "p99": None}
    assert "- / -" in result.stdout


def test_names_and_server_errors_are_shown_as_text(servers, run):
    servers.fault = "refuse"

    result = run(f"[bold]a:smile:={servers.ropeway}", options=["--tenant-mix", "[red]"])

    shown, warnings = result.stdout, result.stored["targets"][0]["warnings"]  # Each warning names the target.
    assert (shown.count("[bold]a:smile:"), shown.count("[red]")) == (3 + len(warnings), 1)
    assert "[/full]" in shown
    assert "\x1b[2J" not in shown


@pytest.mark.parametrize("running_counts", [False, True])
def test_an_empty_role_chunk_is_not_the_first_token_and_counts_come_from_usage(servers, run, tmp_path, running_counts):
    (tmp_path / "chat.jsonl").write_text('{"turns": ["Secret one", "Secret two"]}')
    servers.running_counts = running_counts

    result = run(servers.openai, source=["--workload=chat.jsonl", "--sigma=0", "--output-median=12"])

    summary = result.stored["targets"][0]["summary"]
    assert (result.exit_code, summary["output_tokens"]) == (0, 24)
    assert summary["first_token_seconds"]["p50"] >= ROLE_PAUSE * 0.9
    assert sum(summary["inter_token_histogram"]["counts"]) == 2 * 8
    first, answer, second = servers.log[-1].prompt
    assert first["content"].endswith("] Secret one")
    assert (answer, second["content"]) == ({"role": "assistant", "content": "abcd" * 3}, "Secret two")
    assert "Secret" not in json.dumps(result.stored)


def test_a_cancel_that_cannot_be_timed_is_a_failure(servers, run):
    servers.running_counts = False

    result = run(servers.openai, source=["--rows=20", "--sigma=0", "--output-median=12", "--cancel-share=1"])

    summary = result.stored["targets"][0]["summary"]
    assert (summary["completed_requests"], summary["failures"][0]["kind"]) == (0, "not_cancelled")


def test_an_openai_target_gets_the_model_and_the_key_which_is_never_stored(servers, run, monkeypatch):
    monkeypatch.setenv("ROPEWAY_TARGET_API_KEY", "sk-hush")
    servers.fault = "refuse"

    result = run(servers.openai, f"{servers.openai}#second", servers.llama, options=["--tenant-mix", "web"])

    ours = [entry.request for entry in servers.log if entry.server == "openai"]
    assert {request["model"] for request in ours} == {"first", "second"}
    assert {(r["headers"]["Authorization"], r["headers"]["x-tenant"]) for r in ours} == {("Bearer sk-hush", "web")}
    assert all(request["ignore_eos"] and request["stream_options"]["include_usage"] for request in ours)
    assert "too much for Bearer [API key]" in json.dumps(result.stored)
    assert "sk-hush" not in json.dumps(result.stored) + result.output


def test_an_open_loop_keeps_its_pace_through_a_stall_and_counts_the_wait(servers, run, tmp_path):
    (tmp_path / "lengths.csv").write_text(f"prompt_tokens,output_tokens\n5,{FAULTY}\n" + "5,1\n" * 4)
    servers.fault = "stall"

    stored = run(servers.ropeway, options=["--rate=4", "--burstiness=0", "--clients=1"]).stored

    requests = stored["targets"][0]["rounds"][0]["requests"]
    assert [each["planned"] for each in requests] == [0, 0.25, 0.5, 0.75, 1]
    assert all(each["planned"] <= each["started"] < 1.9 < each["first_token"] for each in requests)
    assert stored["targets"][0]["summary"]["first_token_seconds"]["p50"] == pytest.approx(
        requests[2]["first_token"] - 0.5, abs=0.2
    )
    assert stored["settings"]["load"] == {"kind": "open_loop", "clients": None, "offered_rate": 4}


def test_cached_tokens_are_no_failure_where_the_workload_shares_a_prefix(servers, run):
    servers.fault = "cache"

    result = run(servers.llama, options=["--prefix-groups=1", "--prefix-tokens=16"])

    assert (result.exit_code, result.stored["targets"][0]["summary"]["cached_tokens"]) == (0, 16)
    assert servers.log[-1].request["cache_prompt"]


def test_a_server_that_cannot_stop_early_is_refused_before_any_round(servers, run):
    for target in servers.llama, servers.openai:
        assert_one_line(run(target, options=["--stop-share=0.5"]), "--stop-share needs")


def assert_one_line(result, message):
    assert result.exit_code == 1
    assert result.output.count("\n") == 1
    assert message in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--workload", "absent.csv"], "cannot read absent.csv"),
        (["--json", "absent/out.json"], "cannot write absent/out.json"),
        (["--json", "."], "cannot write ."),
        (["--json", "lengths.csv"], "would overwrite the workload"),
        (["--target", "no-port"], "target 'no-port' is neither"),
        (["--min-token-id", "9", "--max-token-id", "5"], "must be below --max-token-id"),
    ],
)
def test_a_mistake_gets_one_line_before_any_request(servers, run, options, message):
    assert_one_line(run(servers.ropeway, options=options), message)
    assert not servers.log


def test_one_server_cannot_be_two_targets(servers, run):
    assert_one_line(run(f"a={servers.ropeway}", f"b={servers.ropeway}"), "target b repeats")


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_an_unreachable_target_gets_one_line_and_earlier_results_are_kept(servers, run, tmp_path, scheme):
    (tmp_path / "out.json").write_text('"earlier"')
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        result = run(servers.ropeway, f"{scheme}127.0.0.1:{not_listening.getsockname()[1]}")

    assert_one_line(result, "cannot reach")
    assert result.stored == "earlier"
    assert not servers.log


def test_a_target_that_fails_the_whole_warm_up_ends_the_run(servers, run):
    servers.refusing = True

    result = run(servers.llama)

    assert_one_line(result, "failed every warm-up request (http_503: busy)")
    assert result.stored is None


def test_workload_writes_the_default_workload_as_a_file_that_reads_back(tmp_path):
    CliRunner().invoke(workload, ["--out", str(tmp_path / "lengths.csv")], catch_exceptions=False)

    assert read_workload(tmp_path / "lengths.csv").rows == generate_workload().rows


def test_workload_takes_a_distribution_and_refuses_an_impossible_one():
    fixed = CliRunner().invoke(workload, ["--rows", "2", "--sigma", "0", "--prompt-median", "7"])

    assert fixed.stdout == "prompt_tokens,output_tokens\n7,72\n7,72\n"
    assert_one_line(CliRunner().invoke(workload, ["--prompt-median", "1000"]), "--prompt-max is 512")
    assert_one_line(CliRunner().invoke(workload, ["--sigma", "nan"]), "sigma is nan")


def test_defining_the_commands_imports_nothing_heavy():
    code = "import sys, ropeway.cli.commands.loadtest; print({'numpy', 'grpc', 'aiohttp', 'torch'} & set(sys.modules))"

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
