"""Rank 0 schedules, and sends each step to the followers. Every rank then launches it on its own runner."""

import pickle
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from ropeway.worker.execution.model_runner import ModelRunner
from ropeway.worker.execution.sampler import Result
from ropeway.worker.parallel.followers import HEARTBEAT_SECONDS
from ropeway.worker.scheduling.plan import Plan
from ropeway.worker.scheduling.transfers import Finished


class _Step(NamedTuple):
    """A forward pass, the sampling of the last one, or both.

    Only rank 0's tokens count, so the masks are not sent. Their rows are, so that every rank uses the same graph.
    """

    plan: Plan | None
    masked_rows: tuple[int, ...] | None


class _Transfers(NamedTuple):
    """A plan that has no tokens."""

    plan: Plan


class _Guess(NamedTuple):
    """A step of the multi-token head."""

    plan: Plan
    first: bool


class _AdapterPart(NamedTuple):
    """A follower keeps its part of an adapter until it is sent None."""

    digest: str
    content: bytes | None


class BroadcastingRunner:
    """Rank 0's runner."""

    def __init__(self, runner: ModelRunner, followers: Sequence[Connection]) -> None:
        self._runner = runner
        self._followers = followers
        self._adapters_sent: set[str] = set()

    def launch(self, plan: Plan) -> Result:
        self._send(_Step(plan, ()))
        return self._runner.launch(plan)

    def launch_forward(self, plan: Plan) -> None:
        self._send(_Step(plan, None))
        self._runner.launch_forward(plan)

    def launch_sampling(self, masks: Mapping[int, bytes]) -> Result:
        self._send(_Step(None, tuple(masks)))
        return self._runner.launch_sampling(masks)

    def launch_transfers(self, plan: Plan) -> None:
        self._send(_Transfers(plan))
        self._runner.launch_transfers(plan)

    def launch_guess(self, plan: Plan, first: bool) -> Result:
        self._send(_Guess(plan, first))
        return self._runner.launch_guess(plan, first)

    def _send(self, step: _Step | _Transfers | _Guess) -> None:
        if step.plan and step.plan.admitted and self._runner.adapters:
            self._send_adapters(step.plan, self._runner.adapters.weights)
        message = pickle.dumps(step)
        for follower in self._followers:
            follower.send_bytes(message)

    def _send_adapters(self, plan: Plan, weights: Mapping[str, Sequence[torch.Tensor]]) -> None:
        for digest in self._adapters_sent - weights.keys():
            self._adapters_sent.remove(digest)
            for follower in self._followers:
                follower.send(_AdapterPart(digest, None))
        for digest in {request.adapter.digest for _, request in plan.admitted if request.adapter} - self._adapters_sent:
            self._adapters_sent.add(digest)
            for follower, part in zip(self._followers, weights[digest][1:], strict=True):
                follower.send(_AdapterPart(digest, part.view(torch.uint8).numpy().tobytes()))


class Leader:
    """A follower's connection to rank 0. Any of its threads may send."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._sending = threading.Lock()

    def send(self, message: str | Finished) -> None:
        with self._sending:
            self.connection.send(message)


class _Heartbeat:
    """Tells rank 0 that this rank's device is idle or finishing work. A launch returns even if the GPU has hung."""

    def __init__(self, leader: Leader) -> None:
        self.unfinished: deque[Result] = deque()
        self._leader = leader
        self._due = 0.0

    def send_if_due(self) -> None:
        if time.monotonic() < self._due:
            return
        launched = len(self.unfinished)
        while self.unfinished and self.unfinished[0].has_arrived():
            self.unfinished.popleft()
        if not launched or len(self.unfinished) < launched:
            self._leader.send("")
            self._due = time.monotonic() + HEARTBEAT_SECONDS


def follow(runner: ModelRunner, leader: Leader, lora_dtype: torch.dtype) -> None:
    """Launch rank 0's steps until it closes the connection, which raises EOFError."""
    heartbeat = _Heartbeat(leader)
    while True:
        heartbeat.send_if_due()
        match leader.connection.recv() if leader.connection.poll(HEARTBEAT_SECONDS) else None:
            case _Step(plan, masked_rows):
                if plan is not None:
                    runner.launch_forward(plan)
                if masked_rows is not None:
                    heartbeat.unfinished.append(runner.launch_sampling(dict.fromkeys(masked_rows, b"\1")))
            case _Transfers(plan):
                runner.launch_transfers(plan)
            case _Guess(plan, first):
                heartbeat.unfinished.append(runner.launch_guess(plan, first))
            case _AdapterPart(digest, content):
                assert runner.adapters is not None
                if content is None:
                    del runner.adapters.weights[digest]
                else:
                    runner.adapters.weights[digest] = [torch.frombuffer(bytearray(content), dtype=lora_dtype)]
