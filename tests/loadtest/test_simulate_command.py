import json
import os
import subprocess
import sys
from contextlib import closing

import pytest
from click.testing import CliRunner
from hub import MODEL, Hub
from servers import ROPEWAY

from ropeway.cli.main import main

OUTPUTS = [26, 19, 7, 4, 10, 7, 21, 5, 9, 12, 33, 9, 4, 19, 13, 4]


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*flags, rows=None, header="prompt_tokens,output_tokens", fails=False):
        if rows:
            (tmp_path / "w.csv").write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
        result = CliRunner().invoke(
            main, ["simulate", "--json=out.json", *(["--workload=w.csv"] if rows else []), *flags]
        )
        if fails:
            assert (result.exit_code, len(result.stderr.splitlines())) == (1, 1), result.output
            return result.stderr
        assert result.exit_code == 0, result.output
        assert "SIMULATED" in result.stdout
        document = json.loads((tmp_path / "out.json").read_text())
        assert document["simulated"] is True
        for warning in document["targets"][0]["warnings"]:
            assert warning in " ".join(result.stdout.split())
        return document

    return run


def requests_of(document):
    return document["targets"][0]["rounds"][0]["requests"]


@pytest.mark.parametrize(("batching", "expected"), [("static", (99, 51.0, 63)), ("continuous", (59, 85.6, 29.44))])
def test_sixteen_requests_in_four_slots(simulate, batching, expected):
    out = simulate("--max-num-seqs=4", f"--batching={batching}", rows=[(1, length) for length in OUTPUTS])

    assert (out["iterations"], round(100 * out["slot_use"], 1), round(out["mean_release_iteration"], 2)) == expected


def test_a_static_batch_holds_its_slots_for_its_longest_member(simulate):
    out = simulate("--max-num-seqs=4", "--batching=static", rows=[(1, length) for length in (100, 200, 350, 800)])

    assert (out["slots_used"], out["slots_offered"]) == (1450, 3200)


def test_70b_in_16_bits_is_bound_by_reading_its_weights(simulate):
    out = simulate("--model=70B", "--bandwidth-tbs=3.35", "--kv-cache-tokens=100000", rows=[(1, 200)] * 32)

    assert out["mean_iteration_seconds"] == pytest.approx(0.042, rel=0.01)
    assert out["targets"][0]["summary"]["output_tokens_per_second"] == pytest.approx(760, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--kv-cache-tokens=500000", None),
        ("--kv-cache-tokens=600000", "takes 73.2 GiB and the weights 15.0 GiB, but the device has 80.0 GiB; about 4"),
        ("--kv-cache-tokens=600000 --kv-dtype=int8", None),
        ("--kv-cache-tokens=600000 --gpu=h200", None),
        ("--kv-cache-tokens=1000 --model=70b", "the weights alone leave no room"),
    ],
)
def test_a_machine_that_cannot_exist_gets_a_warning(simulate, tmp_path, flags, cause):
    warnings = simulate(*flags.split(), "--html=out.html", rows=[(1, 1)])["targets"][0]["warnings"]

    assert [cause in warning for warning in warnings] == ([True] if cause else [])
    assert ("cannot exist" in (tmp_path / "out.html").read_text()) == bool(cause)


def test_a_model_too_large_for_one_gpu_runs_on_several(simulate):
    flags = "--model=70b", "--tensor-parallel-size=4", "--kv-cache-tokens=2000"

    plain, exact, slow = (
        simulate(*flags, each, rows=[(1000, 2)]) for each in ("--no-exact", "--exact", "--interconnect-gbs=32")
    )

    assert (plain["targets"][0]["server"]["model"], plain["targets"][0]["warnings"]) == ("70b on 4 x h100", [])
    assert plain["mean_iteration_seconds"] < exact["mean_iteration_seconds"] < slow["mean_iteration_seconds"]
    assert "only in the collectives" in exact["targets"][0]["warnings"][0]


@pytest.mark.parametrize("flag", ["--lora=a=b", "--lora-file=a.toml", "--max-loras=2"])
def test_adapters_are_not_simulated(flag):
    assert "No such option" in CliRunner().invoke(main, ["simulate", flag]).stderr


def test_of_a_hub_model_only_the_config_is_fetched(simulate, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = json.dumps({"model_type": "llama", "vocab_size": 50_000, "max_position_embeddings": 4096, **sizes})
    with closing(Hub()) as hub:
        hub.push({"config.json": config, "tokenizer.json": "{}", "model.safetensors": "large"})
        variables = {"HF_ENDPOINT": hub.endpoint, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
        variables |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [*ROPEWAY, "simulate", "--rows=1", "--json=out.json", "--model", MODEL]
        subprocess.run(command, env=os.environ | variables, check=True)

    out = json.loads((tmp_path / "out.json").read_text())
    assert set(hub.requests) == {"config.json"}
    assert (out["targets"][0]["server"]["model"], out["simulation"]["cost"]["shape"]["layers"]) == (
        "org/model on h100",
        3,
    )
    (tmp_path / MODEL).mkdir(parents=True)
    (tmp_path / MODEL / "config.json").write_text(config)
    for local in MODEL, f"{MODEL}/config.json":
        assert simulate("--rows=1", "--model", local)["targets"][0]["server"]["model"] == "model on h100"


def test_rows_arrive_at_their_times_or_at_once_or_as_clients_free(simulate):
    def arrivals(*flags, **file):
        return [request["planned"] for request in requests_of(simulate(*flags, **file))]

    timed = {"rows": [(5, 5, 10), (5, 5, 12.5)], "header": "prompt_tokens,output_tokens,Timestamp Seconds"}

    assert arrivals(**timed) == [0, 2.5]
    assert arrivals("--time-scale=2", **timed) == [0, 5]
    assert arrivals(rows=[(5, 5)] * 40) == [0] * 40
    assert arrivals("--clients=1", **timed) == [0, requests_of(simulate("--rows=1", **timed))[0]["ended"]]


def test_the_routers_bounds_refuse_and_expire_requests(simulate):
    flags = "--max-num-seqs=1", "--max-queued-requests=2", "--queue-timeout=1", "--max-input-tokens=50"

    out = simulate(*flags, rows=[(51, 1), (5, 300), (5, 1), (5, 1), (5, 1)])

    assert [(each["outcome"], round(each["ended"])) for each in requests_of(out)] == [
        ("grpc_invalid_argument", 0),
        ("completed", 1),
        ("grpc_resource_exhausted", 1),
        ("grpc_resource_exhausted", 1),
        ("grpc_resource_exhausted", 0),
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model=70b"], "no room for a KV cache in 72.0 GiB of a GPU: raise --tensor-parallel-size"),
        (["--tensor-parallel-size=3"], "attention heads, 32. The sizes that work are: 1, 2, 4, 8, 16, 32"),
        (["--fit=list.json", "--tensor-parallel-size=2"], "--tensor-parallel-size sets a roofline"),
        (["--model=9b"], "or one of 135m"),
        (["--model=list.json"], "model_type"),
        (["--fit=list.json"], "not a run saved by"),
        (["--fit=none.json"], "cannot read none.json"),
        (["--fit=list.json", "--quantize=int8"], "--quantize sets a roofline"),
        (["--tenants=list.json"], "list.json"),
        (["--workload=none.csv"], "cannot read none.csv"),
        (["--kv-cache-tokens=1"], "no request ran: the prompt has"),
        (["--swap-tokens=100"], "needs --preemption swap"),
    ],
)
def test_bad_input_gets_one_line(simulate, tmp_path, flags, cause):
    (tmp_path / "list.json").write_text("[]")

    assert cause in simulate(*flags, fails=True)


def test_the_report_is_marked_too(simulate, tmp_path):
    simulate("--rows=4", "--html=out.html")

    assert "No server ran" in (tmp_path / "out.html").read_text()


def test_it_needs_no_flag_and_no_torch():
    script = (
        "import sys; from ropeway.cli.main import main; main(['simulate'], standalone_mode=False); print(*sys.modules)"
    )

    printed = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, check=True).stdout

    assert "SIMULATED" in printed
    assert "torch" not in printed.split()
