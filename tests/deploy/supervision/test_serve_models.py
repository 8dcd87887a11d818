"""One `ropeway serve` with two small random models, and the programs that call it."""

import asyncio
import json
import os
import time
from contextlib import ExitStack

import pytest
from checkpoints import save_model
from click.testing import CliRunner
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hub import MODEL, Hub
from servers import eventually, free_port, launched, running

from ropeway.cli.main import main
from ropeway.client import AsyncClient, Client, InvalidRequest, Unavailable
from ropeway.worker import host

SEEDED = {"seed": 1, "max_tokens": 20, "ignore_eos": True}
SMALL = "--device=cpu", "--kv-cache-tokens=4096"
CONFIG = """
router-processes = 2

[[models]]
model = "{first}"
served-model-name = "first"

[[models]]
model = "{second}"
served-model-name = "second"
quantize = "int8"
max-output-tokens = 3000
"""


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    folder = tmp_path_factory.mktemp("second")
    save_model(folder, "qwen3", head_dim=16)
    return folder


@pytest.fixture(scope="module")
def server(tiny, second, tmp_path_factory):
    """The second model is on a hub that lacks its weights at first. The first gives `early_answer` meanwhile."""
    folder = tmp_path_factory.mktemp("serve")
    (folder / "ropeway.toml").write_text(CONFIG.format(first=tiny, second=MODEL))
    with ExitStack() as stack:
        hub = Hub()
        stack.callback(hub.close)
        hub.push({file.name: file.read_bytes() for file in second.iterdir()})
        hub.refusal = lambda method, name: (403, "GatedRepo") if name == "model.safetensors" else None
        environment = os.environ | {"HF_ENDPOINT": hub.endpoint, "HF_HUB_CACHE": str(folder), "HF_HUB_OFFLINE": "0"}
        port = free_port()
        flags = f"--config={folder}/ropeway.toml", f"--port={port}", "--http-port=0", *SMALL
        server = stack.enter_context(launched("serve", *flags, env=environment))
        server.logged("trying again", seconds=200)
        with Client(f"127.0.0.1:{port}", retries=30) as client:
            server.early_answer = client.generate("hi", model="first", **SEEDED)
        with Client(f"127.0.0.1:{port}", retries=0) as client, pytest.raises(Unavailable):
            client.generate("hi", model="second")
        hub.refusal = lambda method, name: None
        server.logged("Serving second", seconds=200)
        server.connect()
        stack.enter_context(server.channel)
        eventually(lambda: serving(server) == ["first", "second"])
        yield server


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client


def serving(server):
    stub = health_pb2_grpc.HealthStub(server.channel)
    replies = {name: stub.Check(health_pb2.HealthCheckRequest(service=name)) for name in ("first", "second")}
    return [name for name, reply in replies.items() if reply.status == reply.SERVING]


def worker_of(server, name):
    [worker] = (each for each in server.workers() if f"--log-model={name}" in each.cmdline())
    return worker


def run(server, *arguments, status=0, **options):
    result = CliRunner().invoke(main, [*map(str, arguments), f"--target={server.address}"], **options)
    assert result.exit_code == status, result.output
    return result


def lines(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda result: result["line"])


def test_a_model_that_cannot_start_is_tried_again_while_the_other_serves(server, client):
    assert server.early_answer.token_ids == client.generate("hi", model="first", **SEEDED).token_ids
    assert "worker-1 of second exited with status 1 before its model was ready" in server.log
    assert client.generate("hi", model="second", **SEEDED).token_ids


def test_each_model_gives_the_bits_that_it_gives_alone(client, tiny, second):
    def bits(stream):
        answer = stream.result()
        return answer.token_ids, answer.logprobs

    streams = [client.stream("hi", model=name, top_logprobs=3, **SEEDED) for name in ("first", "second")]
    for stream in streams:
        next(stream)
    together = list(map(bits, streams))

    alone = []
    for arguments in [tiny], [second, "--quantize=int8"]:
        with running("serve", *arguments, *SMALL) as lone, Client(lone.address) as own:
            alone.append(bits(own.stream("hi", top_logprobs=3, **SEEDED)))
    assert together == alone
    assert alone[0] != alone[1]


def test_workers_get_their_share_of_the_cores_and_an_idle_one_uses_none(server, client):
    idle = worker_of(server, "second")
    began, used = time.monotonic(), sum(idle.cpu_times()[:2])

    while time.monotonic() - began < 1:
        client.generate("hi", model="first", **SEEDED)

    assert sum(idle.cpu_times()[:2]) - used < 0.05 * (time.monotonic() - began)
    assert f"--threads={max(1, host.cores() // 2)}" in idle.cmdline()


def test_a_workers_log_names_its_model(server):
    records = [json.loads(line) for line in server.log.splitlines() if "Loaded the weights" in line]

    assert {record["model"] for record in records} == {"first", "second"}


def test_a_client_has_a_model_that_each_call_may_replace(server, client):
    async def ask():
        async with AsyncClient(server.address, model="second") as own:
            infos = [await own.model_info(), await own.model_info(model="first"), *await own.list_models()]
            text = await own.detokenize(await own.tokenize("hi", add_special_tokens=False))
            return infos, text, await own.status(), await own.generate("hi", **SEEDED)

    infos, text, status, answer = asyncio.run(ask())

    assert [(info.model, info.max_output_tokens == 3000) for info in infos[:2]] == [("second", True), ("first", False)]
    assert infos[2:] == client.list_models() == [infos[1], infos[0]]
    assert text == "hi"
    assert [worker.address.rpartition("/")[2] for worker in status.workers] == ["worker-1"]
    assert answer.token_ids == client.generate("hi", model="second", **SEEDED).token_ids
    for model, message in (None, "model is required"), ("third", "the names are first, second"), (3, "model cannot be"):
        with pytest.raises(InvalidRequest, match=message):
            client.generate("hi", model=model)


def test_generate_and_chat_take_a_model(server, client):
    flags = "--seed=1", "--max-tokens=20", "--ignore-eos", "--logit-bias=97=3", "--top-k=1"
    texts = {}
    for name in "first", "second":
        texts[name] = run(server, "generate", "hi", f"--model={name}", *flags).stdout
        assert run(server, "chat", *flags, input="hi\n", env={"ROPEWAY_MODEL": name}).stdout == texts[name]

    assert texts["first"] != texts["second"]
    assert "the names are first, second" in run(server, "generate", "hi", status=1).stderr


def test_status_shows_every_model_or_the_one_that_is_named(server):
    every = json.loads(run(server, "status", "--json").stdout)["models"]
    named = json.loads(run(server, "status", "--json", "--model=second").stdout)

    assert [(each["model"], len(each["workers"])) for each in (*every, named)] == [
        ("first", 1),
        ("second", 1),
        ("second", 1),
    ]
    assert run(server, "status").stdout.count("Ready workers: 1.") == 2


def test_a_batchs_rows_choose_their_models_and_resume(server, client, tmp_path):
    rows, out = tmp_path / "rows.jsonl", tmp_path / "out.jsonl"
    row = {"prompt": "hi", "mode": "mine", **SEEDED}
    rows.write_text("\n".join(map(json.dumps, [row, row | {"model": "second"}, row | {"model": "third"}])))

    def batch(*flags):
        return run(server, "batch", rows, "--raw", f"--out={out}", *flags, status=1).stderr

    assert "model is required" in batch()
    assert 'Line 3 failed: model is "third"' in batch("--model=first")
    assert [(result["model"], result["text"]) for result in lines(out)] == [
        (name, client.generate("hi", model=name, **SEEDED).text) for name in ("first", "second")
    ]
    assert "2 of them from an earlier run" in batch("--model=first")
    assert "its results are from first" in batch("--model=second")


def test_a_batch_in_openais_format_sends_each_row_to_its_model(server, client, tmp_path):
    rows, out = tmp_path / "rows.jsonl", tmp_path / "out.jsonl"
    bodies = [{"model": name, "prompt": "hi", "logprobs": 1, **SEEDED} for name in ("first", "second", "third")]
    written = [{"custom_id": body["model"], "url": "/v1/completions", "body": body} for body in bodies]
    rows.write_text("\n".join(map(json.dumps, written)))

    run(server, "batch", rows, f"--out={out}", status=1)
    again = run(server, "batch", rows, f"--out={out}", status=1)

    *answered, unknown = (result["response"] for result in lines(out))
    assert [(each["body"]["model"], each["body"]["choices"][0]["text"]) for each in answered] == [
        (name, client.generate("hi", model=name, **SEEDED).text) for name in ("first", "second")
    ]
    assert (unknown["status_code"], unknown["body"]["error"]["code"]) == (404, "model_not_found")
    assert "2 of them from an earlier run" in again.stderr


def test_a_load_test_compares_the_models_of_one_server(server, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt_tokens,output_tokens\n4,4\n")
    flags = f"--workload={tmp_path}/rows.csv", "--min-token-id=1", "--max-token-id=200", "--repeats=1"
    targets = [f"--target={server.address}#{name}" for name in ("first", "second")]

    result = CliRunner().invoke(main, ["loadtest", *targets, *flags, f"--json={tmp_path}/run.json"])

    assert result.exit_code == 0, result.output
    measured = json.loads((tmp_path / "run.json").read_text())["targets"]
    assert [(each["server"]["model"], each["summary"]["output_tokens"]) for each in measured] == [
        ("first", 4),
        ("second", 4),
    ]
    assert f"{server.address}#MODEL" in run(server, "loadtest", *flags, status=1).stderr


def test_killing_one_models_worker_does_not_touch_the_others_stream(server, client):
    long = SEEDED | {"max_tokens": 1000}
    expected = {name: client.generate("hi", model=name, **long).token_ids for name in ("first", "second")}
    untouched, killed = worker_of(server, "first"), worker_of(server, "second")
    streams = {name: client.stream("hi", model=name, **long) for name in expected}
    for worker, stream in zip((untouched, killed), streams.values(), strict=True):
        next(stream)
        worker.suspend()  # Or so small a model would finish first.

    killed.kill()
    eventually(lambda: "second" not in serving(server))
    untouched.resume()

    assert (server.http("/readyz"), serving(server)) == (200, ["first"])
    answers = {name: stream.result() for name, stream in streams.items()}
    assert {name: answer.token_ids for name, answer in answers.items()} == expected
    assert [answer.timings.migrations for answer in answers.values()] == [0, 1]
    assert worker_of(server, "first") == untouched
    eventually(lambda: serving(server) == ["first", "second"])


def test_a_server_none_of_whose_models_can_start_exits_with_the_reason(tiny, second):
    with launched("serve", tiny, second, *SMALL, "--port=0", "--http-port=0", "--speculation=draft") as failed:
        assert failed.process.wait(100) == 1
        assert failed.log.count("needs --draft-model") >= 2
        assert "Traceback" not in failed.log
