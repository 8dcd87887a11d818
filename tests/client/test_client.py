"""Both clients, against real routers."""

import asyncio
import signal
import subprocess
import sys
import time

import pytest
from fake_fleet import scripted
from grpc import StatusCode
from programs import program
from servers import eventually, free_port, launched, listening

from ropeway import client as public
from ropeway.client import (
    AccessDenied,
    AsyncClient,
    Client,
    DeadlineExceeded,
    InvalidRequest,
    Overloaded,
    RopewayError,
    ServerError,
    Unavailable,
    _base,
)
from ropeway.protos import inference_pb2 as api

FIRST = {"token_ids": [1], "text": "a", "seed": 0}
SECOND = {"index": 1, "token_ids": [2], "text": "b", "finish": {"reason": api.FINISH_REASON_LENGTH}}
GONE = StatusCode.UNAVAILABLE, "gone"


@pytest.fixture(scope="module")
def server(fleet):
    return fleet.router()


@pytest.fixture(scope="module")
def secured(fleet):
    return fleet.secured_router(mutual=True)


@pytest.fixture
def worker(fleet):
    eventually(fleet.worker.empty)
    yield fleet.worker
    fleet.worker.allow(None)
    fleet.worker.delay = 0


def read(stream, tokens):
    chunks = []
    while sum(len(chunk.token_ids) for chunk in chunks) < tokens:
        chunks.append(next(stream))
    return chunks


def test_it_imports_no_torch_and_shows_only_its_public_names():
    code = "import sys, ropeway.client; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert not {"torch", "numpy", "ropeway.router"} & set(modules)
    assert {name for name in vars(public) if name[0] != "_"} == set(public.__all__)


def test_every_kind_of_prompt_and_call(connect, server):
    client, chat = connect(server), [{"role": "user", "content": "é"}]

    answer = client.generate("one two", stop="two", top_logprobs=2)

    assert (answer.text, answer.finish_reason, answer.matched_stop) == ("one ", "stop", "two")
    assert (bytes(answer.token_ids), answer.usage.prompt_tokens, answer.usage.output_tokens) == (b"one two", 7, 7)
    assert (answer.logprobs[0].token_id, answer.logprobs[0].top) == (ord("o"), {0: -2, 1: -2})
    assert client.generate([104, 257]).finish_reason == "eos"
    assert client.generate(chat, max_tokens=5).text == bytes(client.tokenize(chat)).decode() == "u:é;"
    assert client.model_info().fingerprint == server.info().fingerprint != ""
    assert client.status().workers[0].max_num_seqs == 8
    assert client.status().workers[0].iterations > 0
    assert eventually(
        lambda: [each["outcome"] for each in server.usage() if each["request_id"] == answer.request_id]
    ) == ["stop"]


def test_every_option_reaches_the_server(connect):
    sampling = {"temperature": 0, "top_p": 0.5, "top_k": 3, "min_p": 0.25, "seed": 0, "repetition_penalty": 2}
    sampling |= {"presence_penalty": 1, "frequency_penalty": -1, "logit_bias": {7: -3}}
    stopping = {"max_tokens": 9, "min_tokens": 2, "stop": ("a", "b"), "stop_token_ids": [5], "ignore_eos": True}
    assert (*sampling, *stopping) == (*api.Sampling.DESCRIPTOR.fields_by_name, *api.Stopping.DESCRIPTOR.fields_by_name)

    with scripted([FIRST, SECOND], [FIRST, SECOND]) as server:
        client, chat = (
            connect(server, tenant="a", priority="low", headers={"X-One": "1"}),
            [{"role": "a", "content": "b"}],
        )
        client.generate("hi", **sampling, **stopping, top_logprobs=0, headers={"traceparent": "t"})
        client.generate(chat, tenant="b", priority="high", seed=None, enable_thinking=False)

    assert server.requests == [
        api.GenerateRequest(prompt="hi", sampling=sampling, stopping=stopping, top_logprobs=0, priority="PRIORITY_LOW"),
        api.GenerateRequest(chat={"messages": chat, "enable_thinking": False}, priority="PRIORITY_HIGH"),
    ]
    sent = [[each.get(name) for name in ("x-tenant", "x-one", "traceparent")] for each in server.headers]
    assert sent == [["a", "1", "t"], ["b", "1", None]]


def test_a_mistake_is_named(connect, server):
    client = connect(server)

    for prompt, options, cause in [
        ("hi", {"temperature": 500}, "temperature is 500"),
        ("hi", {"max_tokens": -1}, "max_tokens cannot be -1"),
        ("hi", {"priority": "urgent"}, "priority"),
        ("hi", {"stop": "\ud83d"}, "stop"),
        ("hi", {"enable_thinking": False}, "only a list of messages"),
        ("hi", {"tenant": "é"}, "tenant must be printable"),
        ("\ud83d", {}, "not valid Unicode"),
        (b"hi", {}, "must be text"),
        (["one", "two"], {}, "must be text"),
        ([], {}, "0 tokens"),
        ([{"role": "user", "text": "hi"}], {}, "message 0"),
        ("x" * (33 << 20), {}, "too large"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            client.generate(prompt, **options)
    with pytest.raises(TypeError, match="max_token'"):
        client.generate("hi", max_token=1)


def test_a_killed_router_leaves_no_mark_on_the_answer(connect, fleet, server, worker):
    doomed, options = fleet.router(), {"stop": ["END"], "top_logprobs": 1}
    client = connect(doomed, server)
    worker.allow(10)
    stream = client.stream("??????EN🚡??????ENDx", **options)
    chunks = read(stream, 10)
    assert len("".join(chunk.text for chunk in chunks)) == 6, "EN and half the emoji are held back"

    doomed.process.kill()
    doomed.process.wait()
    worker.allow(None)
    chunks += stream

    answer = stream.result()
    undisturbed = client.generate("??????EN🚡??????ENDx", seed=answer.seed, **options)
    assert "".join(chunk.text for chunk in chunks) == answer.text == undisturbed.text
    assert sum((chunk.token_ids for chunk in chunks), ()) == answer.token_ids == undisturbed.token_ids
    assert sum((chunk.logprobs for chunk in chunks), ()) == answer.logprobs == undisturbed.logprobs
    assert (answer.text[6:9], len(answer.text), answer.matched_stop) == ("EN🚡", 15, "END")
    assert client.generate("??????EN🚡??????ENDx", **options).text != answer.text, "the seed matters"


def test_a_frozen_router_is_noticed(connect, server, worker, stack, monkeypatch):
    for name in "keepalive_time_ms", "keepalive_timeout_ms", "http2.ping_timeout_ms":
        assert f"grpc.{name}" in _base.CHANNEL_OPTIONS
        monkeypatch.setitem(_base.CHANNEL_OPTIONS, f"grpc.{name}", 1000)
    worker.allow(1)
    stream = connect(server, stack.enter_context(scripted([SECOND])), timeout=40).stream("a", max_tokens=2)
    next(stream)

    server.process.send_signal(signal.SIGSTOP)
    stack.callback(server.process.send_signal, signal.SIGCONT)

    assert stream.result().text == "ab"


def test_a_stream_resumes_through_one_load_balancer(connect, fleet, server, worker, stack, tmp_path):
    doomed, port = fleet.router(), free_port()
    address = f"127.0.0.1:{port}"
    (tmp_path / "haproxy.cfg").write_text(
        "global\n maxconn 100\ndefaults\n mode http\n timeout connect 2s\n timeout client 1m\n timeout server 1m\n"
        f"listen ropeway\n bind {address} proto h2\n retries 0\n default-server proto h2 check inter 100ms fall 1\n"
        f" server one {doomed.address}\n server two {server.address} backup\n"
    )
    stack.enter_context(launched("-f", tmp_path / "haproxy.cfg", command=[program("haproxy")]))
    eventually(lambda: listening(port))
    worker.allow(3)
    stream = connect(address).stream("abcdefgh", max_tokens=8)
    read(stream, 3)

    doomed.process.kill()
    doomed.process.wait()
    worker.allow(None)

    answer = stream.result()
    assert answer.text == "abcdefgh"
    eventually(lambda: answer.request_id in server.log)


def test_a_resume_names_the_fingerprint_that_the_answer_began_with(connect):
    refusal = StatusCode.UNAVAILABLE, "another fingerprint"
    with (
        scripted([FIRST | {"fingerprint": "fake"}, GONE]) as first,
        scripted([refusal]) as other,
        scripted([SECOND]) as same,
    ):
        assert connect(first, other, same).generate("hi").text == "ab"

    resumed = api.GenerateRequest(prompt="hi", sampling={"seed": 0}, resume_token_ids=[1], fingerprint="fake")
    assert other.requests == same.requests == [resumed]


def test_a_server_that_would_answer_without_the_images_is_refused(connect):
    messages = [{"role": "user", "content": [{"type": "image", "image": b"file"}]}]
    with scripted([FIRST, SECOND]) as server, pytest.raises(ServerError, match="too old for images"):
        connect(server).generate(messages)


def test_a_resume_names_its_model_and_a_server_that_ignores_the_choice_is_refused(connect):
    with scripted([FIRST | {"model": "b"}, GONE], [SECOND], [FIRST, SECOND]) as server:
        client = connect(server, model="a")

        assert client.generate("hi", model="b").text == "ab"
        with pytest.raises(ServerError, match="too old to choose a model"):
            client.generate("hi")

    assert [request.model for request in server.requests] == ["b", "b", "a"]


def test_a_stream_with_no_finish_or_with_a_gap_is_no_answer(connect):
    fault = StatusCode.INTERNAL, "request 7"
    with scripted([FIRST], [FIRST], [SECOND], [SECOND], [fault]) as server:
        with pytest.raises(Unavailable, match="before the answer was finished"):
            connect(server, retries=0).generate("hi")
        assert connect(server).generate("hi").text == "ab"
        for cause in "token 1 in place of token 0", "request 7":
            with pytest.raises(ServerError, match=cause):
                connect(server).generate("hi")


def test_pushback_is_honoured(connect):
    def full(milliseconds):
        return [(StatusCode.RESOURCE_EXHAUSTED, "full", ("grpc-retry-pushback-ms", milliseconds))]

    with scripted(full("400"), [FIRST, SECOND], full("50000"), full("-1")) as server:
        client, began = connect(server), time.monotonic()
        assert client.generate("hi").text == "ab"
        assert time.monotonic() - began >= 0.4
        for timeout, asked in (40, 50), (None, float("inf")):
            with pytest.raises(Overloaded) as caught:
                client.generate("hi", timeout=timeout)
            assert caught.value.retry_after == asked


def test_a_deadline_or_a_close_ends_the_call_and_its_work(connect, server, worker):
    client, worker.delay = connect(server), 0.01
    with pytest.raises(DeadlineExceeded):
        client.generate("hi", timeout=0.1)

    left, cut = client.stream("hi"), client.stream("hi")
    next(left), next(cut)
    left.close()
    eventually(lambda: client.status().workers[0].running == 1)
    client.close()

    for stream in left, cut:
        with pytest.raises(RopewayError, match="closed"):
            stream.result()
    eventually(worker.empty)


def test_leaving_a_loop_or_cancelling_a_task_cancels_the_request(server, worker):
    async def leave():
        async with AsyncClient(server.address) as client:
            async for _ in client.stream("hi"):
                break
            await asyncio.to_thread(eventually, worker.empty)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.generate("hi"), 0.1)
            await asyncio.to_thread(eventually, worker.empty)

    worker.delay = 0.01
    with Client(server.address) as client:
        for _ in client.stream("hi"):
            break
        eventually(worker.empty)
    asyncio.run(leave())


def test_mutual_tls_and_a_key(connect, fleet, secured):
    (server, key), folder = secured, fleet.folder
    files = {"ca_cert": folder / "ca.pem", "client_cert": folder / "cert.pem", "client_key": folder / "key.pem"}

    assert connect(server, api_key=key, **files).generate("hi", max_tokens=2).text == "hi"
    for options in {}, {"api_key": "wrong"}, {"api_key": key, "tenant": "ads"}:
        with pytest.raises(AccessDenied):
            connect(server, **files, **options).status()
    for options in {}, {"tls": True}, {"ca_cert": folder / "ca.pem"}:
        with pytest.raises(Unavailable):
            connect(server, api_key=key, retries=0, **options).status()
    for bad, cause in ({"ca_cert": folder / "key.pem"}, "must hold cert"), ({"client_key": None}, "go together"):
        with pytest.raises(ValueError, match=cause):
            connect(server, **files | bad)


def test_a_stream_that_has_failed_never_ends_as_if_it_had_finished(connect):
    with scripted([FIRST, GONE]) as server:
        stream = connect(server, retries=0).stream("hi")
        with pytest.raises(Unavailable):
            list(stream)

        with pytest.raises(RopewayError, match="before the answer was finished"):
            list(stream)
