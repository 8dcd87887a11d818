"""The commands, against small servers on loopback that speak each protocol."""

import asyncio
import hashlib
import json
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import grpc
import pytest
from aiohttp import web
from click.testing import CliRunner

from ropeway.cli.loadtest import loadtest, workload
from ropeway.loadtest.workload import generate_workload, read_workload
from ropeway.protos import inference_pb2 as pb
from ropeway.protos.inference_pb2_grpc import InferenceServicer, add_InferenceServicer_to_server

LENGTHS = "prompt_tokens,output_tokens\n40,10\n50,20\n60,1\n"
FAULTY = 20  # A server's fault strikes the request with this output length, and so spares the warm-up.


class Servers(InferenceServicer):
    """A ropeway and a llama.cpp that log their requests in one list, and commit the same fault."""

    def __init__(self):
        self.log = []
        self.fault = None
        self.refusing = False

    async def start(self):
        self._grpc = grpc.aio.server()
        add_InferenceServicer_to_server(self, self._grpc)
        self.ropeway = f"127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        await self._grpc.start()
        app = web.Application()
        app.add_routes([web.get("/props", self.props), web.post("/completion", self.completion)])
        self._http = web.AppRunner(app, handler_cancellation=True)
        await self._http.setup()
        await web.TCPSite(self._http, "127.0.0.1", 0).start()
        self.llama = f"http://127.0.0.1:{self._http.addresses[0][1]}"

    async def stop(self):
        await self._grpc.stop(None)
        await self._http.cleanup()

    async def answer(self, server, request, prompt, wanted):
        self.log.append(SimpleNamespace(server=server, request=request, prompt=prompt))
        fault = "refuse" if self.refusing else self.fault if wanted == FAULTY else None
        if fault == "hang":
            await asyncio.Event().wait()
        return fault, pb.Usage(
            prompt_tokens=len(prompt) - (fault == "truncate"),
            cached_prompt_tokens=16 * (fault == "cache"),
            output_tokens=wanted - (fault == "short"),
        )

    async def GetModelInfo(self, request, context):
        return pb.GetModelInfoResponse(model="tiny", fingerprint="f00d")

    async def Generate(self, request, context):
        prompt = list(request.prompt_tokens.ids)
        fault, usage = await self.answer("ropeway", request, prompt, request.stopping.max_tokens)
        if fault == "refuse":
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "[/full]\n\x1b[2J")
        for index in range(0, usage.output_tokens, 3):
            yield pb.GenerateResponse(token_ids=[7] * min(3, usage.output_tokens - index))
        if fault != "cut":
            yield pb.GenerateResponse(finish=pb.Finish(usage=usage))

    async def props(self, request):
        return web.json_response({"model_path": "tiny.gguf", "build_info": "b1"})

    async def completion(self, request):
        body = await request.json()
        fault, usage = await self.answer("llama", body, body["prompt"], body["n_predict"])
        if fault == "refuse":
            return web.Response(status=503, text="busy")
        # Every other token is held back, the last one included, as if it ended in mid-character.
        events = [{"stop": False, "tokens_predicted": count} for count in range(1, usage.output_tokens, 2)]
        last = {
            "stop": True,
            "tokens_predicted": usage.output_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "timings": {"cache_n": usage.cached_prompt_tokens},
            "prompt": "long " * 200_000,
        }
        events += {"cut": [], "error": [{"error": {"message": "no"}}], "garble": [[]]}.get(fault, [last])
        return web.Response(text=":\n\n" + "".join(f"data: {json.dumps(event)}\n\n" for event in events))


@pytest.fixture
def servers():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    servers = Servers()
    try:
        asyncio.run_coroutine_threadsafe(servers.start(), loop).result()
        yield servers
        asyncio.run_coroutine_threadsafe(servers.stop(), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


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

    assert stored.keys() == {"format", "format_version", "ropeway_version", "started_at", "settings", "targets"}
    assert (stored["format"], stored["format_version"]) == ("ropeway.loadtest", 1)
    digest = hashlib.sha256(LENGTHS.encode()).hexdigest()
    assert stored["settings"] == {
        "load": {"kind": "closed_loop", "clients": 16},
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
    assert peer["summary"].keys() == {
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
        ("refuse", [["grpc_resource_exhausted"], ["http_503"]]),
        ("short", [["wrong_length"]] * 2),
        ("truncate", [["wrong_length"]] * 2),
        ("cache", [["cached_prompt"]] * 2),
        ("cut", [["bad_response"]] * 2),
        ("hang", [["timeout"]] * 2),
        ("error", [[], ["stream_error"]]),
        ("garble", [[], ["bad_response"]]),
    ],
)
def test_a_failure_is_counted_by_kind_left_out_of_the_figures_and_fails_the_run(servers, run, fault, kinds):
    servers.fault = fault

    result = run(servers.ropeway, servers.llama, options=["--timeout", "2"] if fault == "hang" else [])

    assert result.exit_code == 1
    summaries = [target["summary"] for target in result.stored["targets"]]
    assert [[failure["kind"] for failure in summary["failures"]] for summary in summaries] == kinds
    assert [summary["output_tokens"] for summary in summaries] == [11 if failed else 31 for failed in kinds]
    assert result.stored["targets"][1]["first_target_speedup"] is None


def test_a_latency_with_no_samples_is_null(servers, run, tmp_path):
    (tmp_path / "lengths.csv").write_text("prompt_tokens,output_tokens\n5,1\n")

    result = run(servers.ropeway)

    assert result.stored["targets"][0]["summary"]["inter_token_seconds"] == {"p50": None, "p99": None}
    assert "- / -" in result.stdout


def test_names_and_server_errors_are_shown_as_text(servers, run):
    servers.fault = "refuse"

    shown = run(f"[bold]a:smile:={servers.ropeway}").stdout

    assert shown.count("[bold]a:smile:") == 2
    assert "[/full]" in shown
    assert "\x1b[2J" not in shown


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
    code = "import sys, ropeway.cli.loadtest; print({'numpy', 'grpc', 'aiohttp', 'torch'} & set(sys.modules))"

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
