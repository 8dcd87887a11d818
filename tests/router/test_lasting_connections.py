"""Callers that keep a connection open leave a draining router before it refuses them."""

import json
from contextlib import closing
from http.client import HTTPConnection

import grpc
import pytest
from servers import Answer, eventually

from ropeway.protos.inference_pb2_grpc import InferenceStub


def test_an_old_grpc_connection_keeps_its_stream_and_gets_no_new_call(router, fake_worker, stack):
    worker = fake_worker()
    server = router(worker, flags=["--max-connection-age=0.5"])
    states = []
    channel = stack.enter_context(grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]))
    channel.subscribe(states.append)
    server.stub = InferenceStub(channel)
    worker.allow(2)
    stream = server.start("ab", max_tokens=10)
    first = next(stream)

    eventually(lambda: grpc.ChannelConnectivity.READY in states and states[-1] == grpc.ChannelConnectivity.IDLE, 5)
    worker.allow(None)

    assert Answer([first, *stream]).text == "ab" * 5
    assert server.generate("cd", max_tokens=2).text == "cd"


@pytest.mark.parametrize("stream", [False, True])
def test_a_draining_router_closes_an_http_connection_after_its_answer(router, fake_worker, stack, stream):
    worker = fake_worker()
    server = router(worker, flags=["--drain-delay=60"])
    stack.callback(server.process.kill)
    earlier, later = (stack.enter_context(closing(HTTPConnection(server.http_address, timeout=5))) for _ in range(2))

    def ask(connection, stream):
        body = json.dumps({"prompt": "ab", "max_tokens": 4, "stream": stream})
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        return connection.getresponse()

    worker.allow(1)
    begun = ask(earlier, stream=True)
    server.process.terminate()
    eventually(lambda: server.http("/readyz") == 503)
    worker.allow(None)
    answer = ask(later, stream)

    assert (answer.status, answer.will_close) == (200, True)
    assert not begun.will_close
    assert begun.read().endswith(b"[DONE]\n\n")
    assert earlier.sock.recv(1) == b""
