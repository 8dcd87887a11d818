"""`ropeway serve` with two router processes and two real workers. The last test stops it."""

import itertools
import signal
import subprocess
from contextlib import ExitStack, contextmanager
from copy import copy

import grpc
import psutil
import pytest
from servers import ROPEWAY, Answer, eventually, failure_of, running

from ropeway.client import Client
from ropeway.protos import inference_pb2 as api
from ropeway.protos.inference_pb2_grpc import InferenceStub

TENANTS = "[tenants.three]\nmax-concurrency = 3\n"


def style(number, max_tokens=600):
    return {"prompt": f"stream {number}", "max_tokens": max_tokens, "ignore_eos": True, "seed": number}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    tenants = tmp_path_factory.mktemp("group") / "tenants.toml"
    tenants.write_text(TENANTS)
    flags = "--device=cpu", "--threads=1", "--workers=2", "--router-processes=2", "--max-num-seqs=4"
    with running("serve", tiny, *flags, f"--tenants={tenants}", "--stall-timeout=4") as server:
        yield server


def routers(server):
    return [each for each in psutil.Process(server.process.pid).children() if each not in server.workers()]


def connections(server, process):
    port = int(server.address.rpartition(":")[2])
    return {each.raddr for each in process.net_connections() if each.raddr and each.laddr.port == port}


@pytest.fixture
def sides(server):
    """The server as it is seen over a connection to each of its router processes."""
    eventually(lambda: len(routers(server)) == 2)
    with ExitStack() as stack:
        found = {}

        def connect():
            before = {process: connections(server, process) for process in routers(server)}
            side = copy(server)
            side.channel = grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)])
            side.stub = InferenceStub(stack.enter_context(side.channel))
            if side.info().ready_workers == 2:
                [side.router] = [each for each in before if connections(server, each) - before[each]]
                found[side.router] = side
            return len(found) == 2

        eventually(connect, seconds=60)
        yield list(found.values())


@contextmanager
def frozen(processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def total(server, name):
    return server.metrics()[f"ropeway_{name}"][()]


def test_a_quota_holds_for_the_whole(server, sides):
    one, two = sides
    with frozen(server.workers()):
        calls = [side.start(**style(0, 5), tenant="three") for side in (one, one, two)]
        eventually(lambda: total(server, "requests_live") == 3)
        codes = [failure_of(side.start(**style(0, 5), tenant="three")).code() for side in sides]

    assert codes == [grpc.StatusCode.RESOURCE_EXHAUSTED] * 2
    assert [len(Answer(list(call)).tokens) for call in calls] == [5] * 3


def test_status_and_metrics_cover_the_whole(server, sides):
    eventually(lambda: total(server, "requests_live") == 0)
    before = total(server, "output_tokens_total")
    with frozen(server.workers()):
        calls = [side.start(**style(number, 5)) for side in sides for number in range(13)]
        for side in sides:  # Each process sends each worker five.
            eventually(lambda side=side: side.stub.GetStatus(api.GetStatusRequest()).waiting == 6)
    for call in calls:
        list(call)

    eventually(lambda: total(server, "output_tokens_total") == before + 26 * 5)
    for metrics in [server.metrics() for _ in range(8)]:  # Each has a connection of its own.
        assert metrics["ropeway_output_tokens_total"][()] == before + 26 * 5
        assert metrics["ropeway_workers_ready"][()] == 2
        assert metrics["ropeway_requests_running"].keys() == {("0",), ("1",)}


def test_streams_of_both_processes_outlive_a_frozen_worker_and_it_is_restarted(server, sides):
    undisturbed = [server.generate(**style(number)).tokens for number in range(2)]
    victim = server.workers()[0]
    with frozen(server.workers()[1:]):
        victim.suspend()
        calls = [side.start(**style(number)) for side in sides for number in (0, 1, 0, 1, 0)]
        eventually(lambda: total(server, "requests_live") == 10)

    assert [Answer(list(call)).tokens for call in calls] == [undisturbed[number] for number in (0, 1, 0, 1, 0) * 2]
    server.logged(r"worker-\d hung")
    eventually(lambda: not victim.is_running())


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGSTOP])
def test_losing_a_process_costs_the_python_client_no_stream(server, sides, sent):
    options = {"max_tokens": 1500, "ignore_eos": True, "seed": 1}
    before = {process: connections(server, process) for process in routers(server)}
    with Client(server.address, tenant="three") as client:
        undisturbed = client.generate("hi", **options).token_ids
        [victim] = [each for each in before if connections(server, each) - before[each]]
        streams = [client.stream("hi", **options) for _ in range(3)]  # They fill the quota.
        for stream in streams:
            next(stream)
        with frozen(server.workers()):
            counted = total(server, "output_tokens_total")
            victim.send_signal(sent)
        for stream in streams:
            list(stream)

    assert [stream.result().token_ids for stream in streams] == [undisturbed] * 3
    eventually(lambda: not victim.is_running())
    eventually(lambda: total(server, "resumed_tokens_total") > 0)
    assert total(server, "output_tokens_total") > counted


def test_a_second_server_cannot_share_the_ports(server, tiny):
    command = [*ROPEWAY, "router", tiny, "--worker-address=127.0.0.1:9", "--router-processes=2", "--http-port=0"]
    done = subprocess.run([*command, f"--port={server.address.rpartition(':')[2]}"], capture_output=True, timeout=60)

    assert (done.returncode, b"cannot listen" in done.stderr) == (1, True)


def test_a_drain_lets_the_streams_of_every_process_finish(server, sides):
    children = psutil.Process(server.process.pid).children()
    with frozen(server.workers()):
        calls = [side.start(**style(1, 200)) for side in sides]
        eventually(lambda: total(server, "requests_live") == 2)
        for process in itertools.chain([server.process], children):  # As systemd does.
            process.terminate()
        eventually(lambda: not any(side.serving() for side in sides))

    assert [len(Answer(list(call)).tokens) for call in calls] == [200, 200]
    assert server.process.wait(20) == 0
    assert not any(child.is_running() for child in children)
