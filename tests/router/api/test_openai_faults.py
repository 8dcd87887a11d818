"""/v1 when callers, workers and routers are refused, leave or fail."""

import asyncio
import json
import socket
import ssl
import threading
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection, IncompleteRead
from types import SimpleNamespace

import openai
import pytest
import trustme
from openai_calls import CHAT, COMPLETIONS, LEGACY, call, client_of, events, send
from servers import echo, eventually

from ropeway.router.api import sender
from ropeway.router.api.http import body, reply
from ropeway.router.api.http.handler import CompletionHandler
from ropeway.router.auth.api_keys import add_api_key
from ropeway.router.requests import stream
from ropeway.router.server import Router
from ropeway.router.settings import RouterSettings, ServedModel

pytestmark = LEGACY
LONG = {"prompt": "ab", "max_tokens": 30_000}


def outcomes(server, count):
    return sorted(each["outcome"] for each in eventually(lambda: len(server.usage()) >= count and server.usage()))


def test_a_caller_that_leaves_cancels_every_choice(router, fake_worker):
    worker = fake_worker(max_num_seqs=2)
    server = router(worker)
    worker.delay = 0.01
    lines_at_start = server.log.count("\n")

    for fields in {"n": 1}, {"n": 3}, {"n": 2, "stream": True}, {"n": 3, "stream": True}:
        with closing(send(server.http_address, LONG | fields)):
            eventually(lambda n=fields["n"]: server.metrics()["ropeway_requests_live"][()] == n and not worker.empty())
        eventually(lambda: worker.empty() and server.metrics()["ropeway_requests_live"][()] == 0)

    assert outcomes(server, 9) == ["cancelled"] * 9
    assert server.log.count("\n") - lines_at_start == 9


def test_a_choice_waits_for_room_that_its_siblings_fill(router, fake_worker):
    worker = fake_worker(max_num_seqs=1)
    tenants = "[tenants.capped]\nmax-concurrency = 2\n[tenants.slow]\ntokens-per-second = 1000\nburst-seconds = 0"
    server = router(worker, flags=["--queue-timeout=1", "--max-queued-requests=3"], tenants=tenants)

    for tenant, n, tokens, worker.delay in (
        ("capped", 5, 2, 0),
        ("slow", 3, 2, 0),
        ("any", 9, 2, 0),
        ("any", 2, 60, 0.02),
    ):
        asked = {"prompt": "ab" * 10, "n": n, "max_tokens": tokens}
        choices = json.loads(call(server.http_address, asked, headers={"X-Tenant": tenant}).text)["choices"]
        assert [each["text"] for each in choices] == ["ab" * (tokens // 2)] * n

    assert outcomes(server, 19) == ["length"] * 19
    with closing(send(server.http_address, LONG | {"n": 9, "stream": True})) as connection:
        assert connection.getresponse().readline().startswith(b"data: "), "the first choice does not wait for the rest"
        refused = call(server.http_address, LONG)
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    eventually(worker.empty)


def test_a_choice_that_is_cancelled_just_as_room_comes_does_not_go_on():
    async def cancelled():
        handler = CompletionHandler(None, SimpleNamespace(id="a"), None, None)
        handler._reply = SimpleNamespace(release=lambda: None)
        waiting = asyncio.create_task(handler._wait_for_room(60))
        await asyncio.sleep(0.01)
        handler._choice_ended.set()
        waiting.cancel()
        await asyncio.wait([waiting])
        return waiting.cancelled()

    assert asyncio.run(cancelled())


def test_a_choice_that_gets_no_room_in_time_fails_the_request(router, fake_worker):
    tenants = "[defaults]\ntokens-per-second = 0.1\nburst-seconds = 0"
    server = router(fake_worker(), flags=["--queue-timeout=0.3"], tenants=tenants)

    late = call(server.http_address, {"prompt": "ab", "max_tokens": 2, "n": 2})

    assert late.status == 429
    assert outcomes(server, 2) == ["length", "quota"]


def test_a_fault_is_a_500_or_an_error_event_and_never_a_finish(router, fake_worker):
    worker = fake_worker(next_token=lambda context, request: -1 if context[:9] == [33] * 9 else echo(context, request))
    server = router(worker)
    worker.delay = 0.01
    asked = {"prompt": ["ab", "!"], "max_tokens": 30_000}

    whole = call(server.http_address, asked)
    *chunks, last = events(call(server.http_address, asked | {"stream": True}).text)
    with client_of(server) as client, pytest.raises(openai.APIError, match="see the server's log"):
        list(client.completions.create(model="m", prompt="!", stream=True))

    assert whole.status == 500
    assert whole.headers["x-request-id"] in whole.error["message"]
    assert last["error"]["type"] == "server_error"
    assert {each["choices"][0]["finish_reason"] for each in chunks} == {None}
    eventually(worker.empty)


def test_a_stream_outlives_its_worker_and_a_draining_router_finishes_what_it_can(router, fake_worker):
    workers = fake_worker(), fake_worker()
    server = router(*workers, flags=["--drain-timeout=2"])
    eventually(lambda: server.info().ready_workers == 2)
    for worker in workers:
        worker.allow(2)
    short = send(server.http_address, {"prompt": "ab", "max_tokens": 10, "stream": True}).getresponse()
    lost, left = workers if workers[0].prompts_run() else workers[::-1]
    lost.stop()
    left.delay = 0.01
    eventually(lambda: server.metrics()["ropeway_migrations_total"][()] == 1)
    endless = send(server.http_address, LONG | {"stream": True})
    eventually(lambda: server.metrics()["ropeway_requests_live"][()] == 2)

    server.process.terminate()
    eventually(lambda: "Waiting up to" in server.log)
    refused = call(server.http_address, LONG)
    left.allow(None)

    assert (refused.status, refused.headers["Connection"]) == (503, "close")
    *chunks, done = events(short.read().decode())
    assert ("".join(each["choices"][0]["text"] for each in chunks), done) == ("ab" * 5, "[DONE]")
    assert "shut down" in events(endless.getresponse().read().decode())[-1]["error"]["message"]
    assert server.process.wait(20) == 0


def test_choices_that_wait_for_room_outlast_a_lack_of_workers_and_a_drain(router, fake_worker):
    worker = fake_worker()
    server = router(worker, flags=["--drain-timeout=60"], tenants="[defaults]\nmax-concurrency = 1")
    worker.delay = 0.05
    with closing(send(server.http_address, {"prompt": "ab", "max_tokens": 400, "n": 3})) as connection:
        eventually(lambda: worker.runner.plans)
        worker.health.drain()
        eventually(lambda: not server.serving())
        server.process.terminate()
        eventually(lambda: "Waiting up to" in server.log)
        worker.delay = 0
        eventually(server.usage)
        worker.stop()
        fake_worker(worker.address)

        assert [each["text"] for each in json.load(connection.getresponse())["choices"]] == ["ab" * 200] * 3
    assert server.process.wait(20) == 0


def test_every_route_needs_the_key_and_the_certificate_before_a_body_is_read(router, fake_worker, tmp_path):
    authority = trustme.CA()
    key = add_api_key(tmp_path / "keys.toml", "search")
    leaf = authority.issue_cert("127.0.0.1")
    files = {"tls-cert": leaf.cert_chain_pems[0], "tls-key": leaf.private_key_pem, "tls-client-ca": authority.cert_pem}
    for flag, pem in files.items():
        pem.write_to_path(tmp_path / flag)
    flags = [f"--{flag}={tmp_path / flag}" for flag in files]
    server = router(fake_worker(), flags=[*flags, "--api-keys", tmp_path / "keys.toml"])

    def context(signer):
        result = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
        if signer:
            signer.issue_cert("client.example").configure_cert(result)
        return result

    def status(tls, method, path, key, **headers):
        with closing(HTTPSConnection(server.http_address, context=tls, timeout=10)) as connection:
            connection.request(method, path, None, {"Authorization": f"Bearer {key}", "Content-Length": "9"} | headers)
            return connection.getresponse().status

    known = context(authority)
    anonymous = context(None)
    for route in (
        ("POST", CHAT),
        ("POST", COMPLETIONS),
        ("GET", "/v1/models"),
        ("GET", "/v1/models/m"),
        ("PUT", "/v1/x"),
    ):
        assert (status(anonymous, *route, key), status(known, *route, "wrong")) == (401, 401)
        assert status(known, *route, key, **{"x-tenant": "ads"}) == 403
    with pytest.raises((ssl.SSLError, ConnectionError)):
        status(context(trustme.CA()), "GET", "/v1/models", key)
    assert status(anonymous, "GET", "/readyz", "") == 200
    url = f"https://{server.http_address}/v1"
    http = openai.DefaultHttpxClient(verify=known)
    with openai.OpenAI(base_url=url, api_key=key, http_client=http) as client:
        assert client.completions.create(model="m", prompt="a", n=2, max_tokens=1).choices[1].text == "a"
    assert outcomes(server, 8) == ["forbidden"] * 2 + ["length"] * 2 + ["unauthenticated"] * 4
    assert [each["tenant"] for each in server.usage()] == [""] * 6 + ["search"] * 2


@pytest.fixture
def local(fake_worker, text_only, caplog):
    """A router on a thread, so that a test can lower its limits."""
    worker = fake_worker(blocks=25_000)
    started = []
    stop = threading.Event()
    caplog.set_level("INFO", "ropeway")

    def digit(slot, length):
        worker.runner._last[slot] = ord(str(length % 10))
        return worker.runner._last[slot]

    worker.runner._sample = digit

    async def serve():
        router = Router(
            [ServedModel("m", text_only, workers=(worker.address,))],
            RouterSettings(port=0, http_port=0, drain_timeout=0),
        )
        async with router.serving():
            await router.opened.wait()
            started.append(router)
            await asyncio.to_thread(stop.wait)

    thread = threading.Thread(target=asyncio.run, args=[serve()])
    thread.start()
    try:
        [router] = eventually(lambda: started)
        router.http = next(each.args[0] for each in caplog.records if each.msg.startswith("HTTP on"))
        router.worker = worker
        yield router
    finally:
        stop.set()
        thread.join()


def stalled(address, fields):
    """Its window and its segments are small, and each token's JSON is large, so the kernel's buffers soon fill."""
    host, port = address.split(":")
    connection = HTTPConnection(address)
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1000)
    connection.sock.connect((host, int(port)))
    messages = [{"role": "user", "content": "a"}]
    connection.request("POST", CHAT, json.dumps({"messages": messages, "logprobs": True, "top_logprobs": 20} | fields))
    return closing(connection)


def test_a_caller_that_stops_reading_gets_an_error_and_holds_nobody_up(local, monkeypatch):
    monkeypatch.setattr(stream, "MAX_UNSENT_TOKENS", 500)
    with stalled(local.http, {"stream": True}) as connection:
        eventually(lambda: local.worker.runner.plans)
        assert call(local.http, {"prompt": "b"}).status == 200
        eventually(local.worker.empty, seconds=60)
        *chunks, last = events(connection.getresponse().read().decode())

    choices = [each["choices"][0] for each in chunks]
    assert "tokens behind" in last["error"]["message"]
    assert {each["finish_reason"] for each in choices} == {None}
    assert "".join(each["delta"]["content"] for each in choices) in "0123456789" * 10_000, "no gap"


@pytest.mark.parametrize("fields", [{"stream": True, "n": 2}, {"max_tokens": 1000}])
def test_a_caller_that_never_reads_is_cut_off(local, monkeypatch, fields):
    monkeypatch.setattr(sender, "WRITE_TIMEOUT_SECONDS", 0.3)
    ended = threading.Event()
    end = reply.Reply._end

    async def watched(*arguments):
        try:
            await end(*arguments)
        finally:
            ended.set()

    monkeypatch.setattr(reply.Reply, "_end", watched)
    with stalled(local.http, fields) as connection:
        assert ended.wait(60)
        with pytest.raises((IncompleteRead, ConnectionError)):
            connection.getresponse().read()
    eventually(local.worker.empty)


def test_what_the_router_holds_for_callers_is_bounded(local, monkeypatch):
    monkeypatch.setattr(reply, "MAX_ANSWER_BYTES", 1000)
    assert "reached 1000 bytes" in call(local.http, LONG).error["message"]
    eventually(local.worker.empty)

    monkeypatch.setattr(local._catalog.intake.held, "limit", 300_000)
    large = {"prompt": "a", "user": "u" * 100_000}
    with closing(send(local.http, b" " * 100_000, headers={"Content-Length": "100001"})):
        eventually(lambda: local._catalog.intake.held.total == 100_001)
        assert (call(local.http, large).status, call(local.http, {"prompt": "a"}).status) == (429, 200)
    eventually(lambda: call(local.http, large).status == 200)

    monkeypatch.setattr(body, "MAX_BODY_SECONDS", 0.1)
    assert call(local.http, b"{", headers={"Content-Length": "2"}).status == 408
