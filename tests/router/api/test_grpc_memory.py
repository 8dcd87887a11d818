"""What gRPC callers send, or leave unfinished, takes a bounded amount of a router's memory."""

import re
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest
from grpc import StatusCode
from heap import needs_glibc
from servers import eventually, failure_of

from ropeway.protos import inference_pb2 as api
from ropeway.router.auth.api_keys import add_api_key

GENERATE = "/ropeway.v1.Inference/Generate"
HEALTH = "/grpc.health.v1.Health/Check"
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
INVALID = StatusCode.INVALID_ARGUMENT
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def padded(size):
    """Return a valid request, with an unknown field of so many bytes that the parsed message keeps."""
    padding = api.GenerateRequest(prompt="x" * size).SerializeToString()
    return api.GenerateRequest(prompt="hi", stopping={"max_tokens": 2}).SerializeToString() + b"\xfa\x7f" + padding[1:]


@pytest.fixture(scope="module")
def keys(fleet):
    path = fleet.folder / "keys.toml"
    return {name: [("x-api-key", add_api_key(path, name))] for name in ("flood", "quiet")}


@pytest.fixture(scope="module")
def server(fleet, keys):
    return fleet.router(f"--api-keys={fleet.folder / 'keys.toml'}")


@pytest.fixture
def peak_mib(server):
    folder = Path(f"/proc/{server.process.pid}")
    (folder / "clear_refs").write_text("5")  # This resets the peak.
    return lambda: int(re.search(r"VmHWM:\s*(\d+)", (folder / "status").read_text())[1]) >> 10


@needs_proc
@pytest.mark.parametrize(
    ("method", "code"),
    [(GENERATE, StatusCode.UNAUTHENTICATED), (HEALTH, INVALID), (REFLECTION, INVALID)],
    ids=["generate", "health", "reflection"],
)
def test_large_messages_from_a_caller_with_no_key_take_little_memory(server, peak_mib, method, code):
    message = padded(30_000_000)
    calls = [server.channel.unary_stream(method)(message, timeout=60) for _ in range(10)]

    with grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)]) as other_connection:
        other_connection.unary_unary(HEALTH)(b"", timeout=60)
    still_waiting = not all(call.done() for call in calls)
    codes = {call.code() for call in calls}

    assert codes == {code}
    assert still_waiting or method == GENERATE, "a health check waited for the flood"
    assert peak_mib() < 350


@needs_proc
def test_a_tenant_may_hold_only_so_many_bytes_of_messages(fleet, server, keys, peak_mib, stack):
    fleet.worker.allow(0)
    stack.callback(fleet.worker.allow, None)
    message = padded(30_000_000)

    calls = [server.channel.unary_stream(GENERATE)(message, timeout=60, metadata=keys["flood"]) for _ in range(10)]
    eventually(lambda: server.metrics()["ropeway_requests_refused_total"][("queue_full",)] >= 7, seconds=60)
    quiet = server.channel.unary_stream(GENERATE)(padded(1_000_000), timeout=60, metadata=keys["quiet"])
    fleet.worker.allow(None)

    assert list(quiet)
    refused = []
    for call in calls:
        try:
            list(call)
        except grpc.RpcError as error:
            refused.append(error.code())
    assert set(refused) == {StatusCode.RESOURCE_EXHAUSTED}
    assert len(refused) < len(calls)
    assert peak_mib() < 600
    assert list(server.channel.unary_stream(GENERATE)(message, timeout=60, metadata=keys["flood"]))


@needs_proc
def test_a_message_that_would_be_huge_once_parsed_is_refused_unparsed(server, keys, peak_mib):
    empty_messages = api.GenerateRequest(chat={"messages": [{}] * 1000}).SerializeToString() * 10_000

    failure = failure_of(server.channel.unary_stream(GENERATE)(empty_messages, timeout=60, metadata=keys["flood"]))

    assert failure.code() == INVALID
    assert peak_mib() < 450


@needs_proc
def test_a_message_over_the_limit_is_not_buffered(server, keys, peak_mib):
    failure = failure_of(server.channel.unary_stream(GENERATE)(bytes(500 << 20), timeout=60, metadata=keys["flood"]))

    assert failure.code() == StatusCode.RESOURCE_EXHAUSTED
    assert peak_mib() < 450


def test_messages_that_never_arrive_keep_out_no_other_tenant_and_their_own_only_briefly(server, keys):
    leave = threading.Event()

    def silence():
        leave.wait()
        yield from ()

    with ExitStack() as stack:
        stack.callback(leave.set)
        stalled = [server.channel.stream_stream(GENERATE)(silence(), metadata=keys["flood"]) for _ in range(4)]

        assert server.generate(max_tokens=2, headers=dict(keys["quiet"])).text == "hi"
        assert not any(call.done() for call in stalled)
        assert server.generate(max_tokens=2, headers=dict(keys["flood"])).text == "hi"
        assert eventually(lambda: [call for call in stalled if call.done()])[0].code() == StatusCode.RESOURCE_EXHAUSTED


@needs_glibc
def test_calls_that_their_callers_cancel_leave_nothing_on_the_heap(fleet):
    script = Path(__file__).parents[2] / "support/cancelled_calls.py"

    bytes_a_call = subprocess.check_output([sys.executable, script, fleet.folder, fleet.worker.address], timeout=200)

    assert float(bytes_a_call) < 15
