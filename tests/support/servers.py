"""Real ropeway processes on loopback, and what a client needs to talk to them."""

import json
import math
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import grpc
import psutil
import pytest
from fake_model import fake_engine
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from ropeway.protos import inference_pb2 as api
from ropeway.protos.inference_pb2_grpc import InferenceStub
from ropeway.protos.link import config_digest
from ropeway.worker.grammars.masks import GrammarMasks, grammar_threads
from ropeway.worker.health import Health
from ropeway.worker.link.transport import Transport
from ropeway.worker.startup.start import Worker

ROPEWAY = [sys.executable, "-P", "-m", "ropeway.cli"]
# The processes of one parallel run count on from their parent, since their own ids may agree in the last two digits.
_SIBLING = os.environ.get("PYTEST_XDIST_WORKER", "").removeprefix("gw")
_OWN_PORTS = iter(range(12_000, 32_000)[(os.getppid() + int(_SIBLING) if _SIBLING else os.getpid()) % 100 :: 100])


def eventually(condition, seconds=20):
    """A long wait asks less often, since reading a server's metrics takes the core from the process that it awaits."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, "the condition never came true"
        time.sleep(min(max(waited / 50, 0.01), 0.1))
    return value


def free_port():
    """One that stays free: each test process has its own, below those that the kernel gives to other sockets."""
    for port in _OWN_PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("this process has used all its ports")


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Server:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path

    @property
    def log(self):
        return self._log_path.read_text()

    def logged(self, pattern, seconds=60):
        """Waits for a line, and shows the log if the process ends without it."""

        def match():
            ended, found = self.process.poll() is not None, re.search(pattern, self.log)
            assert found or not ended, self.log
            return found

        return eventually(match, seconds)

    def connect(self):
        self.address = self.logged(r'Ready on ([^\s"]+)', seconds=200)[1]
        self.channel = grpc.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)])
        self.stub = InferenceStub(self.channel)

    @property
    def http_address(self):
        return self.logged(r'HTTP on ([^\s"]+)')[1]

    def get(self, path):
        with closing(HTTPConnection(self.http_address, timeout=10)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def http(self, path):
        return self.get(path)[0]

    def metrics(self):
        """By name, and then by the labels' values, in the order of their names."""
        values = defaultdict(dict)
        for family in text_string_to_metric_families(self.get("/metrics")[1]):
            for sample in family.samples:
                values[sample.name][tuple(value for _, value in sorted(sample.labels.items()))] = sample.value
        return dict(values)

    def usage(self):
        return [json.loads(line) for line in self.log.split("\n")[:-1] if '"ropeway.usage"' in line]

    def workers(self):
        """Any child may end between being listed and being read, such as one that a library runs as it is imported."""
        workers = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):  # That includes a zombie.
                if "worker" in child.cmdline():
                    workers.append(child)
        return workers

    def serving(self):
        reply = health_pb2_grpc.HealthStub(self.channel).Check(health_pb2.HealthCheckRequest(), timeout=10)
        return reply.status == reply.SERVING

    def info(self):
        return self.stub.GetModelInfo(api.GetModelInfoRequest())

    def start(self, prompt="hi", timeout=120, tenant=None, headers=None, **fields):
        """A string is a prompt, and a list is token ids. Other fields go to whichever message has them."""
        sampling = {name: fields.pop(name) for name in list(fields) if name in api.Sampling.DESCRIPTOR.fields_by_name}
        stopping = {name: fields.pop(name) for name in list(fields) if name in api.Stopping.DESCRIPTOR.fields_by_name}
        given = {"prompt": prompt} if isinstance(prompt, str | None) else {"prompt_tokens": {"ids": prompt}}
        request = api.GenerateRequest(**given, sampling=sampling, stopping=stopping, **fields)
        headers = (headers or {}) | ({"x-tenant": tenant} if tenant else {})
        return self.stub.Generate(request, timeout=timeout, metadata=list(headers.items()))

    def generate(self, *arguments, **fields):
        return Answer(list(self.start(*arguments, **fields)))


@dataclass
class Answer:
    responses: list

    def __post_init__(self):
        self.tokens = []
        for response in self.responses:
            assert response.index == self.responses[0].index + len(self.tokens), "a gap in the stream"
            self.tokens += response.token_ids
        self.text = "".join(response.text for response in self.responses)
        self.logprobs = [each for response in self.responses for each in response.logprobs]
        self.finish = self.responses[-1].finish if self.responses else None


def failure_of(call):
    """Reads a stream that must fail, and returns its error."""
    responses = []
    with pytest.raises(grpc.RpcError) as caught:
        responses.extend(call)
    caught.value.answer = Answer(responses)
    assert not any(response.HasField("finish") for response in responses)
    return caught.value


@contextmanager
def launched(*arguments, command=ROPEWAY, **options):
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([*command, *map(str, arguments)], stderr=log, **options)
        try:
            yield Server(process, Path(log.name))
        finally:
            process.terminate()
            try:
                process.wait(3)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


@contextmanager
def running(*arguments, **options):
    with launched(*arguments, "--port", 0, "--http-port", 0, **options) as server:
        server.connect()
        with server.channel:
            yield server


def echo(context, request):
    """Repeats the prompt for ever, so that a test chooses the output."""
    return request.prompt[len(context) % len(request.prompt)]


class FakeWorker:
    """The real transport, engine and scheduler on a thread, around a fake model whose pace the test controls."""

    def __init__(self, address, folder, next_token=echo, fingerprint="fake", curve=None, **limits):
        self.address, self.fingerprint = address, fingerprint
        masks = GrammarMasks(grammar_threads())
        self.engine, self.runner = fake_engine(next_token=next_token, masks=masks, **{"blocks": 10_000, **limits})
        self.delay, self._permits, self._stopping = 0.0, None, threading.Event()
        launch_forward = self.runner.launch_forward

        def paced(plan):
            while (permits := self._permits) and not permits.acquire(timeout=0.01) and not self._stopping.is_set():
                pass
            time.sleep(self.delay)
            launch_forward(plan)

        self.runner.launch_forward = paced
        pool = self.runner.limits.pool_tokens
        self.health = Health(lambda: math.inf if self._stopping.is_set() else 0, stall_timeout=1, drain_timeout=1)
        worker = Worker(self.engine, masks, 258, fingerprint, exact=True, max_context_tokens=pool)
        transport = Transport(address, worker, config_digest(folder), self.health, curve)
        self._thread = threading.Thread(target=transport.serve)
        self._thread.start()

    def allow(self, iterations):
        """Run only this many more iterations. None runs freely."""
        self._permits = None if iterations is None else threading.Semaphore(iterations)

    def prompts_run(self):
        return [bytes(request.prompt).decode() for plan in self.runner.plans for _, request in plan.admitted]

    def empty(self):
        load = self.engine.scheduler.load()
        return self.engine.idle and (load.queued_tokens, load.kv_usage) == (0, 0)

    def stop(self):
        """Drains with no time to spare."""
        self.health.drain()
        self._stopping.set()
        self._thread.join()
