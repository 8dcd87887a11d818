"""Workers that join, differ, hang and leave."""

import asyncio
import signal
import socket
import subprocess
import time

import grpc
import pytest
from checkpoints import edit_json
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from servers import ROPEWAY, Answer, echo, eventually, failure_of, free_port

from ropeway.protos import inference_pb2 as api
from ropeway.protos import link_pb2
from ropeway.protos.inference_pb2_grpc import InferenceStub
from ropeway.router.server import Router
from ropeway.router.settings import RouterSettings, ServedModel
from ropeway.router.workers import discovery

LONG = 30_000


@pytest.mark.parametrize("placement", ["cache-aware", "round-robin"])
def test_requests_are_spread_over_the_workers(router, fake_worker, placement):
    workers = [fake_worker(), fake_worker()]
    server = router(*workers, flags=["--placement", placement])
    eventually(lambda: server.info().ready_workers == 2)
    for worker in workers:
        worker.delay = 0.01

    calls = [server.start("a", max_tokens=LONG) for _ in range(8)]
    for call in calls:
        next(call)

    assert [len(worker.prompts_run()) for worker in workers] == [4, 4]


def test_workers_that_differ_are_refused_with_the_reason(router, fake_worker, monkeypatch, tmp_path_factory):
    worker, other_model = fake_worker(), tmp_path_factory.mktemp("other")
    edit_json(other_model / "config.json", hidden_size=1)
    strangers = [fake_worker(folder=other_model)]
    with monkeypatch.context() as patch:
        patch.setattr(link_pb2, "PROTOCOL_VERSION", 99)
        strangers.append(fake_worker())
    server = router(worker, *strangers)

    eventually(lambda: server.log.count("Not using") == 2)

    assert all(reason in server.log for reason in ("another model", "protocol 99"))
    assert server.info().ready_workers == 1
    shown = subprocess.check_output([*ROPEWAY, "status", "--target", server.address], text=True)
    assert f"{strangers[0].address} is refused: it holds another model" in shown
    assert f"{strangers[1].address} is refused: it speaks protocol 99" in shown


def test_streams_wait_for_their_only_worker_to_return_but_not_for_other_weights(router, fake_worker):
    worker = fake_worker(max_num_seqs=1)
    server = router(worker)
    worker.allow(40)
    calls = [server.start("abc", max_tokens=300) for _ in range(4)]
    eventually(lambda: server.metrics()["ropeway_requests_live"][()] == 4)
    eventually(lambda: server.metrics()["ropeway_output_tokens_total"][()] == 40)

    worker.stop()

    eventually(lambda: not server.serving())
    assert (server.http("/readyz"), server.http("/healthz")) == (503, 200)
    assert failure_of(server.start()).code() == StatusCode.UNAVAILABLE
    retrained = fake_worker(worker.address, fingerprint="other")
    eventually(lambda: server.metrics()["ropeway_requests_live"][()] == 1)
    assert len(retrained.prompts_run()) == 3, "those that had no output"
    retrained.stop()
    fake_worker(worker.address)
    answers = [Answer(list(call)) for call in calls]
    assert [answer.text for answer in answers] == ["abc" * 100] * 4
    assert sum(answer.finish.timings.migrations for answer in answers) == 1
    assert server.http("/readyz") == 200


def test_the_wait_for_a_worker_is_bounded(router, fake_worker):
    worker = fake_worker()
    server, worker.delay = router(worker, flags=["--failover-timeout=0.3"]), 0.005
    call = server.start(max_tokens=LONG)
    eventually(lambda: worker.runner.plans)

    worker.stop()

    error = failure_of(call)
    assert (error.code(), "--failover-timeout" in error.details()) == (StatusCode.UNAVAILABLE, True)


def test_streams_leave_a_worker_whose_loop_hangs_while_its_heartbeats_flow(router, fake_worker):
    hanging, other = fake_worker(), fake_worker()
    server = router(hanging, other, flags=["--stall-timeout=1"])
    eventually(lambda: server.info().ready_workers == 2)
    hanging.allow(5)
    other.delay = 0.01

    answers = [Answer(list(call)) for call in [server.start("ab", max_tokens=50) for _ in range(6)]]

    assert [answer.text for answer in answers] == ["ab" * 25] * 6
    assert any(answer.finish.timings.migrations for answer in answers)
    assert server.info().ready_workers == 1
    hanging.allow(None)
    eventually(lambda: server.info().ready_workers == 2 and hanging.empty())


def test_an_idle_or_slow_worker_is_not_taken_for_hung(router, fake_worker):
    worker = fake_worker()
    server, worker.delay = router(worker, flags=["--stall-timeout=1"]), 0.3

    assert server.generate(max_tokens=6).finish.timings.migrations == 0
    with pytest.raises(AssertionError):
        eventually(lambda: "silent" in server.log, seconds=1.5)


def test_a_router_that_was_held_up_does_not_blame_its_workers(router, fake_worker):
    worker = fake_worker()
    server = router(worker, flags=["--stall-timeout=2"])
    worker.allow(1)
    call = server.start("ab", max_tokens=4)
    next(call)

    server.process.send_signal(signal.SIGSTOP)
    time.sleep(2.1)
    server.process.send_signal(signal.SIGCONT)
    assert server.serving()
    worker.allow(None)

    assert Answer(list(call)).finish.timings.migrations == 0
    assert "silent" not in server.log


def test_a_request_that_wrecks_its_workers_is_given_up_before_the_fleet_is_gone(router, fake_worker):
    def poisoned(index):
        return lambda context, request: (request.prompt[0] == 33 and workers[index].allow(0)) or echo(context, request)

    workers = [fake_worker(next_token=poisoned(index)) for index in range(4)]
    server = router(*workers, flags=["--stall-timeout=0.5"])
    eventually(lambda: server.info().ready_workers == 4)

    error = failure_of(server.start("!"))

    assert (error.code(), error.answer.text) == (StatusCode.INVALID_ARGUMENT, "!!!")
    assert server.generate(max_tokens=2).text == "hi"


def test_a_draining_worker_finishes_its_streams_and_gets_no_more(router, fake_worker):
    worker = fake_worker(max_num_seqs=1)
    server, worker.delay = router(worker, flags=["--worker-address", worker.address + "x"]), 0.05
    first = server.start("first", max_tokens=400)
    eventually(lambda: worker.runner.plans)
    second = server.start("second", max_tokens=6)
    eventually(lambda: worker.engine.scheduler.load().waiting)

    worker.health.drain()
    eventually(lambda: not server.serving())
    other = fake_worker(worker.address + "x")

    assert Answer(list(second)).text == "second"
    worker.delay = 0
    assert Answer(list(first)).finish.timings.migrations == 0
    assert (worker.prompts_run(), other.prompts_run()) == (["first"], ["second"])


@pytest.mark.parametrize("in_time", [True, False])
def test_sigterm_refuses_new_work_and_gives_streams_their_time(router, fake_worker, in_time):
    worker = fake_worker()
    server = router(worker, flags=[f"--drain-timeout={60 if in_time else 1}"])
    watch = health_pb2_grpc.HealthStub(server.channel).Watch(health_pb2.HealthCheckRequest())
    worker.allow(1)
    call = server.start("ab", max_tokens=4)
    next(call)
    assert next(watch).status == health_pb2.HealthCheckResponse.SERVING

    server.process.send_signal(signal.SIGTERM)

    assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
    if in_time:  # Otherwise it may have gone before it is asked.
        assert (server.http("/readyz"), failure_of(server.start()).code()) == (503, StatusCode.UNAVAILABLE)
        worker.allow(None)
        assert Answer(list(call)).text == "bab"
    else:
        assert failure_of(call).code() == StatusCode.UNAVAILABLE
    assert server.process.wait(20) == 0


def test_a_name_is_followed_as_its_addresses_change(fake_worker, text_only, monkeypatch):
    """Only the system's resolver is replaced. The workers share a port, as pods do."""
    port, records = free_port(), ["127.0.0.2"]
    old, new = (fake_worker(f"{host}:{port}") for host in ("127.0.0.2", "127.0.0.3"))
    old.delay, lookup = 0.005, socket.getaddrinfo

    def answer(host, *rest, **options):
        if host == "workers.test" and not records:
            raise socket.gaierror(socket.EAI_AGAIN, "DNS is down")
        return [
            each for name in (records if host == "workers.test" else [host]) for each in lookup(name, *rest, **options)
        ]

    monkeypatch.setattr(socket, "getaddrinfo", answer)
    monkeypatch.setattr(discovery, "LOOKUP_SECONDS", 0.02)

    async def scenario():
        router = Router(
            [ServedModel("m", text_only, workers=(f"workers.test:{port}",))], RouterSettings(port=0, http_port=0)
        )

        async def until(condition):
            await asyncio.to_thread(eventually, condition)

        async with router.serving(), grpc.aio.insecure_channel(router.address) as channel:
            await router.opened.wait()
            generate = InferenceStub(channel).Generate
            running = generate(api.GenerateRequest(prompt="running", stopping={"max_tokens": LONG}))
            await running.read()

            records[:] = ["127.0.0.3"]
            await until(lambda: [worker.address for worker in router.models[0].fleet.ready()] == [new.address])
            records.clear()
            await asyncio.sleep(0.1)
            for _ in range(3):
                await generate(api.GenerateRequest(prompt="later", stopping={"max_tokens": 1})).read()

            assert (old.prompts_run(), new.prompts_run()) == (["running"], ["later"] * 3)
            assert len(old.engine.scheduler) == 1
            running.cancel()
            await until(lambda: not router.models[0].fleet.has(old.address))

    asyncio.run(scenario())
