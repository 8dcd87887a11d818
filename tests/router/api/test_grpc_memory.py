"""What gRPC callers send, or leave unfinished, takes a bounded amount of a router's memory."""

import asyncio
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import grpc
import pytest
from grpc import StatusCode
from heap import needs_glibc
from servers import eventually, failure_of

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.grpc_receiver import Receiver
from ropeway.router.api.held_bytes import HeldBytes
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

    with own_connection(server) as other_connection:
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


def held_back(go, message):
    """Yield a call's message once `go` is set, as a caller on a slow link would."""
    go.wait()
    yield message


def own_connection(server):
    return grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)])


@pytest.mark.parametrize("method", [GENERATE, HEALTH, REFLECTION], ids=["generate", "health", "reflection"])
def test_slow_callers_hold_up_nobody_and_are_answered_in_the_end(server, keys, stack, method):
    message = padded(10) if method == GENERATE else b""
    go = threading.Event()
    stack.callback(go.set)
    channels = [stack.enter_context(own_connection(server)) for _ in range(20)]
    slow = [each.stream_stream(method)(held_back(go, message), 60, keys["quiet"]) for each in channels]
    time.sleep(0.5)

    assert list(server.channel.unary_stream(method)(message, timeout=3, metadata=keys["quiet"]))
    go.set()
    assert all(list(call) for call in slow)


@needs_proc
def test_slow_callers_that_then_send_much_at_once_are_told_to_retry(server, keys, peak_mib, stack):
    go = threading.Event()
    stack.callback(go.set)
    message = padded(30_000_000)
    calls = [server.channel.stream_stream(GENERATE)(held_back(go, message), 60, keys["flood"]) for _ in range(24)]
    assert server.generate(max_tokens=2, timeout=5, headers=dict(keys["flood"])).text == "hi"

    go.set()
    codes = set()
    for call in calls:
        with suppress(grpc.RpcError):
            list(call)
        codes.add(call.code())

    assert codes == {StatusCode.OK, StatusCode.RESOURCE_EXHAUSTED}
    assert peak_mib() < 600


def test_tenants_that_have_sent_large_messages_leave_a_turn_for_another():
    class Arrived:
        def __init__(self, size):
            self._message = bytes(size)

        async def read(self):
            await asyncio.sleep(0)
            return self._message

    async def run():
        receiver = Receiver(HeldBytes(), shared_reads=3, max_reads=5)
        large = Arrived(30_000_000)
        flood = [asyncio.create_task(receiver.read(large, f"flood {number % 8}")) for number in range(80)]
        await asyncio.sleep(0.1)
        for _ in range(10):
            await asyncio.wait_for(receiver.read(Arrived(10), "quiet"), 0.5)
        return sum(each.done() for each in flood)

    assert asyncio.run(run()) < 40


@needs_glibc
def test_calls_that_their_callers_cancel_leave_nothing_on_the_heap(fleet):
    script = Path(__file__).parents[2] / "support/cancelled_calls.py"

    bytes_a_call = subprocess.check_output([sys.executable, script, fleet.folder, fleet.worker.address], timeout=200)

    assert float(bytes_a_call) < 15
