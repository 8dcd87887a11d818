"""One real server, whose worker has two ranks and follows a file of adapters."""

import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from http.client import HTTPConnection

import grpc
import psutil
import pytest
from adapters import save_adapter
from checkpoints import edit_json, save_llama
from click.testing import CliRunner
from fake_model import run_to_end
from model_oracle import load
from servers import ROPEWAY, Answer, eventually, failure_of, running

from ropeway.cli.main import main
from ropeway.client import Client, InvalidRequest
from ropeway.protos import inference_pb2 as api
from ropeway.worker.scheduling.sequence import Key, Request, Sampling

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a frozen rank with its parent")
PROMPT = list(range(40))
SAMPLED = {"temperature": 1, "seed": 7, "ignore_eos": True, "top_logprobs": 0}
TENANTS = '[tenants.guest]\nadapters = ["sql"]\n[tenants.none]\nadapters = []'
# The server inherits orphans, as a container's first process does. So a rank that it did not reap would stay a zombie.
AS_FIRST_PROCESS = [
    sys.executable,
    "-c",
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1); os.execv(sys.argv[1], sys.argv[1:])",
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    model = save_llama(root / "model")
    for seed, (name, rank) in enumerate({"sql": 4, "chat": 24, "other": 8}.items()):
        save_adapter(root / name, model, seed, r=rank)
    (root / "adapters.toml").write_text('chat = "chat"')
    (root / "tenants.toml").write_text(TENANTS)
    return root


@pytest.fixture(scope="module")
def server(root):
    flags = ["--device=cpu", "--tensor-parallel-size=2", "--stall-timeout=3", "--failover-timeout=120"]
    flags += [f"--lora=sql={root}/sql", f"--lora-file={root}/adapters.toml", f"--tenants={root}/tenants.toml"]
    with running(
        "serve", root / "model", *flags, "--kv-cache-tokens=8192", command=AS_FIRST_PROCESS + ROPEWAY
    ) as server:
        yield server
        ranks = ranks_of(server)
    assert not psutil.wait_procs(ranks, 10)[1], "a rank outlived the server"


@pytest.fixture(scope="module")
def expected(root):
    """What one rank gives with each adapter alone, in this process."""
    names = "sql", "chat", "other"
    worker = load(root / "model", lora=tuple(f"{name}={root / name}" for name in names))
    digests = worker.adapters.take_news().adapters.digests

    def answer(name, tokens=12):
        request = Request(Key(b"", 0), tuple(PROMPT), tokens, Sampling(258, 7, 1.0, top_logprobs=0))
        adapter = worker.adapters.take(request.key, digests[name]) if name else None
        history = run_to_end(worker.engine, [replace(request, adapter=adapter)])
        return history.outputs[0], [each.logprob for each in history.logprobs[0]]

    return answer


def ranks_of(server):
    [leader] = server.workers()
    return [leader, *leader.children()]


def bits(answer):
    return answer.tokens, [each.logprob for each in answer.logprobs]


def ask(server, adapter, **fields):
    return server.generate(PROMPT, adapter=adapter, max_tokens=12, **SAMPLED | fields)


def fingerprints(server):
    return {adapter.name: adapter.fingerprint for adapter in server.info().adapters}


def http(server, path, body=None, tenant="default"):
    with closing(HTTPConnection(server.http_address, timeout=60)) as connection:
        headers = {"content-type": "application/json", "x-tenant": tenant}
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def test_one_batch_gives_each_adapter_the_bits_that_it_has_alone_on_one_rank(server, expected):
    names = ["", "sql", "chat"] * 2
    with ThreadPoolExecutor(len(names)) as pool:
        answers = list(pool.map(lambda name: ask(server, name), names))

    assert [bits(answer) for answer in answers] == [expected(name) for name in names]
    assert len({tuple(answer.tokens) for answer in answers}) == 3
    assert [answer.responses[0].fingerprint for answer in answers[:3]] == [
        server.info().fingerprint,
        *map(fingerprints(server).get, names[1:3]),
    ]
    assert {"sql", "chat"} <= {record.get("adapter") for record in server.usage()}


def test_only_rank_0_needs_a_grammars_masks(server):
    answer = ask(server, "sql", ignore_eos=False, structured_output={"regex": "[a-f]{9}"})
    scored = server.generate(PROMPT + answer.tokens, adapter="sql", max_tokens=0, scoring={"start": len(PROMPT)})

    assert len(answer.text) == 9
    scores = [each.logprob for response in scored.responses for each in response.prompt_logprobs]
    assert scores == bits(answer)[1], "every rank went on from the tokens that rank 0 chose"


def test_the_ranks_listen_and_talk_on_loopback_only(server):
    sockets = [each for rank in ranks_of(server) for each in rank.net_connections()]

    assert any(each.status == "LISTEN" for each in sockets)
    assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}


def test_http_chooses_an_adapter_by_model_and_refuses_any_other_name(server, root):
    def complete(model):
        return http(server, "/v1/completions", {"model": model, "prompt": PROMPT, "max_tokens": 12, "temperature": 0})

    base, message = str(root / "model"), {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
    for model, adapter in {"sql": "sql", base: "", "": ""}.items():
        status, body = complete(model)
        assert (status, body["model"]) == (200, adapter or base)
        answer = ask(server, adapter, temperature=0, ignore_eos=False)
        assert (body["choices"][0]["text"], body["system_fingerprint"]) == (
            answer.text,
            answer.responses[0].fingerprint,
        )
    assert [(status, body["error"]["code"]) for status, body in map(complete, ["sqll", "SQL"])] == [
        (404, "model_not_found")
    ] * 2
    assert http(server, "/v1/messages", message | {"model": "chat"})[1]["model"] == "chat"
    assert (
        http(server, "/v1/responses", {"model": "chat", "input": "hi", "max_output_tokens": 16})[1]["model"] == "chat"
    )
    assert http(server, "/tokenize", {"model": "chat", "prompt": "hi"})[0] == 200
    listed = http(server, "/v1/models")[1]["data"]
    assert [(each["id"], each.get("parent")) for each in listed] == [(base, None), ("chat", base), ("sql", base)]
    assert http(server, "/v1/models/sql")[1] == listed[2]


def test_a_tenant_sees_and_uses_only_its_own_adapters(server):
    hidden, unknown = (failure_of(server.start(adapter=name, tenant="guest")) for name in ("chat", "chut"))

    assert (hidden.code(), hidden.details()) == (grpc.StatusCode.NOT_FOUND, unknown.details().replace("chut", "chat"))
    assert ask(server, "sql", tenant="guest").tokens
    assert [each["id"] for each in http(server, "/v1/models", tenant="guest")[1]["data"]][1:] == ["sql"]
    assert http(server, "/v1/completions", {"model": "sql", "prompt": "hi"}, tenant="none")[0] == 404


def test_the_client_and_the_commands_choose_adapters(server, expected, tmp_path):
    with Client(server.address) as client:
        assert client.model_info().adapters == ("chat", "sql")
        assert list(client.generate(PROMPT, adapter="chat", max_tokens=12, **SAMPLED).token_ids) == expected("chat")[0]
        with pytest.raises(InvalidRequest, match='"typo" is not served'):
            client.generate("hi", adapter="typo")

    def batch(*rows, flags=()):
        (tmp_path / "rows").write_text("\n".join(map(json.dumps, rows)))
        (tmp_path / "out").unlink(missing_ok=True)
        command = ["batch", f"{tmp_path}/rows", f"--out={tmp_path}/out", f"--target={server.address}", *flags]
        CliRunner().invoke(main, [*command, "--max-tokens=12", "--temperature=1", "--seed=7", "--ignore-eos"])
        return sorted(map(json.loads, (tmp_path / "out").read_text().splitlines()), key=lambda each: each["line"])

    own = batch({"prompt": PROMPT}, {"prompt": PROMPT, "adapter": "chat"}, flags=["--adapter=sql"])
    bodies = [{"model": name, "prompt": PROMPT} for name in ("chat", "typo")]
    good, bad = batch(*({"custom_id": body["model"], "url": "/v1/completions", "body": body} for body in bodies))

    assert [each["text"] for each in own] == [ask(server, name).text for name in ("sql", "chat")]
    assert good["response"]["body"]["choices"][0]["text"] == own[1]["text"]
    assert (good["response"]["body"]["model"], bad["response"]["status_code"]) == ("chat", 404)


def test_adapters_come_change_and_go_without_a_restart(server, root, expected):
    shutil.copytree(root / "sql", root / "new")
    edit_json(shutil.copytree(root / "sql", root / "dora") / "adapter_config.json", use_dora=True)
    (root / "adapters.toml").write_text('chat = "chat"\ndora = "dora"\nnew = "new"')
    first = eventually(lambda: fingerprints(server).get("new"))
    assert bits(ask(server, "new")) == expected("sql")
    [(_, running, _)] = server.metrics()["vllm:lora_requests_info"]
    assert "new" in running.split(",")
    assert "dora" not in fingerprints(server)
    server.logged("The adapter dora is not served: adapter_config.json has use_dora")
    assert {labels[0]: count for labels, count in server.metrics()["ropeway_adapters"].items()}["failed"] == 1
    shown = CliRunner().invoke(main, ["status", "--target", server.address]).stdout
    assert "The adapter dora failed on worker-0: adapter_config.json has use_dora" in shown
    assert not server.stub.GetStatus(api.GetStatusRequest(), metadata=[("x-tenant", "guest")]).failed_adapters

    shutil.copytree(root / "other", root / "new", dirs_exist_ok=True)
    eventually(lambda: fingerprints(server)["new"] != first)
    changed = ask(server, "new")
    resumed = failure_of(server.start(PROMPT, adapter="new", fingerprint=first, resume_token_ids=[1]))
    (root / "adapters.toml").write_text('chat = "chat"')
    eventually(lambda: "new" not in fingerprints(server))
    assert failure_of(server.start(adapter="new")).code() == grpc.StatusCode.NOT_FOUND

    assert (bits(changed), changed.finish.usage.cached_prompt_tokens) == (expected("other"), 0)
    assert resumed.code() == grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize("rank", [1, 0])
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_rank_that_fails_under_load_changes_no_stream_and_leaves_no_process(server, expected, rank, fault):
    ranks, names = ranks_of(server), ["", "sql", "chat"]
    streams = [server.start(PROMPT, adapter=name, max_tokens=150, **SAMPLED) for name in names]
    firsts = [next(stream) for stream in streams]

    os.kill(ranks[rank].pid, fault)
    try:
        answers = [Answer([first, *stream]) for first, stream in zip(firsts, streams, strict=True)]
        eventually(lambda: not any(each.is_running() for each in ranks))
    finally:
        for each in ranks:
            with suppress(psutil.NoSuchProcess):
                each.kill()

    assert [bits(answer) for answer in answers] == [expected(name, 150) for name in names]
    assert [answer.finish.timings.migrations for answer in answers] == [1, 1, 1]
    assert len(ranks_of(server)) == 2
    if rank:
        server.logged("Rank 1 died of signal 9" if fault == signal.SIGKILL else "A rank has hung for 3 s|worker-0 hung")
