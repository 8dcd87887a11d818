"""Real workers and routers, killed, frozen and restarted under load, on a small random model."""

import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from programs import program
from servers import Answer, eventually, failure_of, free_port, launched, listening, running

from ropeway.protos.inference_pb2_grpc import InferenceStub

ONE_THREAD = ("--device=cpu", "--threads=1")


def style(number, max_tokens):
    """Greedy and sampled come in fours, since two workers that take turns, in either order, must each get both."""
    sampling = {"temperature": (number + 3) // 4 % 2, "seed": number, "frequency_penalty": 0.01}
    return {"prompt": f"stream {number}", "max_tokens": max_tokens, "ignore_eos": True, **sampling}


@pytest.fixture(scope="module")
def undisturbed(tiny):
    """The answers of 32 streams to which nothing happens."""
    with running("serve", tiny, *ONE_THREAD) as server:
        return [Answer(list(call)) for call in [server.start(**style(n, 800)) for n in range(32)]]


def begin_together(server, workers, max_tokens):
    """32 calls and their first responses. A busy router accepts so slowly that the first could end before the last."""
    for worker in workers:
        worker.send_signal(signal.SIGSTOP)
    try:
        calls = [server.start(**style(number, max_tokens)) for number in range(32)]
        eventually(lambda: server.metrics()["ropeway_requests_live"][()] == 32)
    finally:
        for worker in workers:
            worker.send_signal(signal.SIGCONT)
    return calls, [next(call) for call in calls]


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGSTOP])
def test_32_streams_outlive_their_worker_unchanged_and_it_is_restarted(tiny, undisturbed, sent):
    with running("serve", tiny, *ONE_THREAD, "--workers=2") as server:
        victim = server.workers()[0]
        calls, firsts = begin_together(server, server.workers(), 800)

        victim.send_signal(sent)

        answers = [Answer([first, *call]) for first, call in zip(firsts, calls, strict=True)]
        assert [(a.tokens, a.text) for a in answers] == [(a.tokens, a.text) for a in undisturbed]
        moved = [style(n, 800) for n, answer in enumerate(answers) if answer.finish.timings.migrations]
        assert {each["temperature"] for each in moved} == {0, 1}
        eventually(lambda: server.info().ready_workers == 2, seconds=60)
        assert not victim.is_running()


def test_the_only_worker_is_restarted_with_a_growing_pause_while_its_stream_waits(tiny):
    with running("serve", tiny, *ONE_THREAD) as server:
        undisturbed, call = server.generate(**style(1, 2000)), server.start(**style(1, 2000))
        first = next(call)

        for deaths in (1, 2):
            eventually(server.workers)[0].kill()
            eventually(lambda deaths=deaths: server.log.count("restarting") == deaths)

        assert Answer([first, *call]).tokens == undisturbed.tokens
        assert re.findall(r"restarting it in (\S+) s", server.log) == ["0.5", "1"]


@pytest.mark.parametrize(("tokens", "where"), [(6, "in mid-character"), (11, "in mid-stop")])
def test_streams_resume_on_another_router_when_theirs_is_killed(router, fake_worker, tokens, where):
    worker = fake_worker(max_num_seqs=32, max_num_batched_tokens=512)
    doomed, survivor = router(worker), router(worker)
    fields = {"prompt": "é ab🦩 END", "stop": ["END"]}
    calls, received = [], []
    for _ in range(32):
        worker.allow(tokens if not calls else 0)
        calls.append(doomed.start(**fields))
        received.append([])
        while not calls[1:] and len(Answer(received[0]).tokens) < tokens:
            received[0].append(next(calls[0]))

    doomed.process.kill()
    worker.allow(None)

    for call, before in zip(calls, map(Answer, received), strict=True):
        assert failure_of(call).code() == grpc.StatusCode.UNAVAILABLE
        after = survivor.generate(**fields, resume_token_ids=before.tokens)
        assert (before.tokens + after.tokens, before.text + after.text) == (list(fields["prompt"].encode()), "é ab🦩 ")
    eventually(worker.empty)


def test_32_streams_of_a_real_model_resume_on_another_router(tiny, undisturbed, stack):
    address = f"127.0.0.1:{free_port()}"
    worker = stack.enter_context(launched("worker", tiny, *ONE_THREAD, "--listen", address))
    doomed, survivor = (stack.enter_context(running("router", tiny, "--worker-address", address)) for _ in range(2))
    calls, firsts = begin_together(doomed, [worker.process], 800)

    doomed.process.kill()

    cut = [Answer([first, *failure_of(call).answer.responses]) for first, call in zip(firsts, calls, strict=True)]
    resumed = [survivor.start(**style(n, 800), resume_token_ids=before.tokens) for n, before in enumerate(cut)]
    for before, call, whole in zip(cut, resumed, undisturbed, strict=True):
        after = Answer(list(call))
        assert (before.tokens + after.tokens, before.text + after.text) == (whole.tokens, whole.text)


def test_a_workers_probes_follow_it_from_loading_to_its_drain(tiny, stack):
    address = f"127.0.0.1:{free_port()}"
    worker = stack.enter_context(
        launched("worker", tiny, *ONE_THREAD, "--listen", address, "--port=0", "--http-port=0")
    )
    assert (worker.http("/healthz"), worker.http("/readyz")) == (200, 503)
    server = stack.enter_context(running("router", tiny, "--worker-address", address))
    channel = stack.enter_context(grpc.insecure_channel(re.search(r'gRPC health on ([^\s"]+)', worker.log)[1]))
    watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
    assert (next(watch).status, worker.http("/readyz")) == (health_pb2.HealthCheckResponse.SERVING, 200)
    call = server.start(**style(0, 4000))
    next(call)

    worker.process.terminate()

    assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
    assert list(call)[-1].finish.usage.output_tokens == 4000
    assert worker.process.wait(20) == 0


STUCK = """
import ctypes, time
from ropeway.supervision.worker_exit import drain_on_signal
from ropeway.worker.health import Health
drain_on_signal(health := Health(time.monotonic, stall_timeout=60, drain_timeout=0.1), supervised=False)
health.tick()
mutex, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
libc.pthread_mutex_lock(mutex)
print(flush=True)
libc.pthread_mutex_lock(mutex)
"""


def test_a_worker_stuck_in_native_code_still_exits_when_its_drain_is_over():
    with (
        launched("-c", STUCK, command=[sys.executable], stdout=subprocess.PIPE) as worker,
        worker.process.stdout as out,
    ):
        out.readline()

        worker.process.terminate()

        assert worker.process.wait(20) == 0


HAPROXY = """
defaults
  mode http
  timeout connect 2s
  timeout client 1m
  timeout server 1m
  timeout check 20s  # Or a router that took longer than the interval to answer would count as down.
listen ropeway
  bind 127.0.0.1:{port} proto h2
  balance leastconn
  option httpchk
  http-check connect default proto h1
  http-check send meth GET uri /readyz
  default-server proto h2 check inter 200ms fall 1 rise 1
"""


def test_restarting_everything_in_turn_behind_haproxy_fails_no_request(tiny, stack, tmp_path):
    haproxy = program("haproxy")
    links, port = [f"127.0.0.1:{free_port()}" for _ in range(2)], free_port()
    fronts, probes = [(free_port(), free_port()) for _ in range(2)], [free_port() for _ in links]
    fleet = [f"--worker-address={link}" for link in links]
    commands = [
        *(
            ("worker", tiny, *ONE_THREAD, "--listen", link, "--http-port", probe, "--drain-timeout=0.1")
            for link, probe in zip(links, probes, strict=True)
        ),
        *(
            ("router", tiny, *fleet, "--port", front, "--http-port", http, "--drain-delay=1.5")
            for front, http in fronts
        ),
    ]

    def start(command):
        started = stack.enter_context(launched(*command))
        stack.callback(started.process.kill)  # A router would sit out its --drain-delay.
        return started

    def wait_for(started):
        eventually(lambda: started.http("/readyz") == 200, seconds=200)
        eventually(lambda: all(each.metrics()["ropeway_workers_ready"][()] == 2 for each in processes[2:]), seconds=200)

    processes = [start(command) for command in commands]
    wait_for(processes[0])
    servers = [f"  server r{front} 127.0.0.1:{front} port {http}\n" for front, http in fronts]
    (tmp_path / "haproxy.cfg").write_text(HAPROXY.format(port=port) + "".join(servers))
    client = stack.enter_context(launched("-f", tmp_path / "haproxy.cfg", command=[haproxy]))
    eventually(lambda: listening(port))
    channel = stack.enter_context(grpc.insecure_channel(f"127.0.0.1:{port}"))
    client.stub, over = InferenceStub(channel), threading.Event()

    def keep_asking(number):
        """Lengths differ, or all could be about to end just as a worker is stopped."""
        answers = []
        while not over.is_set():
            answers.append(client.generate(**style(number, 200 + 43 * number)))
        return answers

    with ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(keep_asking, number) for number in range(6)]
        try:
            eventually(lambda: processes[0].metrics()["ropeway_requests_running"][()])
            for place, command in enumerate(commands):
                processes[place].process.terminate()
                assert processes[place].process.wait(60) == 0
                processes[place] = start(command)
                wait_for(processes[place])
                if command[0] == "router":
                    client.logged(f"/r{fronts[place - 2][0]} is UP")
        finally:
            over.set()

    for answers in (each.result() for each in clients):
        assert len(answers) > 4
        assert len({answer.text for answer in answers}) == 1
    assert any(answer.finish.timings.migrations for each in clients for answer in each.result())
