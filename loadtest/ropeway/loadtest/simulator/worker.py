"""A simulated worker: the real engine and frames, on a virtual clock and with no model."""

import math
from collections import deque
from dataclasses import dataclass, replace
from functools import partial

from ropeway.loadtest.records import WorkerSample
from ropeway.loadtest.simulator.clock import Event, VirtualClock
from ropeway.loadtest.simulator.machine import Machine
from ropeway.loadtest.simulator.runner import ConstantRunner
from ropeway.loadtest.simulator.tiers import TieredRunner, VirtualFolder
from ropeway.protos import link_pb2
from ropeway.router.workers.fleet import Fleet
from ropeway.worker.engine import Report
from ropeway.worker.link import frames
from ropeway.worker.scheduling.cache.holdings import Tier
from ropeway.worker.scheduling.sequence import Key
from ropeway.worker.scheduling.transfers import FinishedTransfers
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.engine_setup import build_engine

_ROUTER = b""  # A simulation has only one.


@dataclass(slots=True)
class Releases:
    """Counts the slots that were released, and sums the iterations in which that happened.

    A slot is released when another request could take it. In static and dynamic batching, that is when its batch ends.
    """

    count: int = 0
    iteration_sum: int = 0


class VirtualWorker:
    """Takes the place of a worker and of the router's link to it. Frames are passed by call, and take no time.

    Like a real worker, it reads its frames between iterations. It keeps one iteration in flight.
    """

    def __init__(
        self,
        address: str,
        machine: Machine,
        settings: WorkerSettings,
        clock: VirtualClock,
        fleet: Fleet,
        folder: VirtualFolder,
    ) -> None:
        self.address = address
        self.releases = Releases()
        self._machine = machine
        self._clock = clock
        self._fleet = fleet
        finished = FinishedTransfers()
        runner = ConstantRunner()
        if machine.limits.tiers and machine.device:
            runner = TieredRunner(machine.limits.tiers, machine.device, folder, clock, finished)
        self._engine = build_engine(machine.limits, settings, runner, clock.now, finished=finished)
        self._scheduler = self._engine.scheduler
        if settings.kv_disk and self._scheduler.holdings:
            self._scheduler.holdings.folder = "shared"
        self._whole_batches = settings.batching != "continuous"
        self._inbox: deque[link_pb2.ToWorker] = deque()
        self._last_id = 0
        self._unreleased_slots = 0
        self._busy = False
        self._next_step: Event | None = None  # It is set only while no iteration is in flight.

    def welcome(self) -> link_pb2.Welcome:
        welcome = frames.encode_welcome(self.address, self._machine.limits, self._machine.context_tokens)
        frames.write_holdings(welcome, self._scheduler.holdings)
        return welcome

    def loaded_tokens(self, tier: Tier) -> int:
        tiers = self._scheduler.tiers
        return tiers.loader.loaded_tokens[tier] if tiers else 0

    def sample(self) -> WorkerSample:
        limits = self._machine.limits
        load = self._scheduler.load()
        return WorkerSample(
            self.address,
            limits.max_num_seqs,
            limits.max_num_batched_tokens,
            limits.pool_tokens,
            load.running,
            load.waiting,
            load.kv_usage,
            replace(self._engine.totals),
        )

    def send(self, message: link_pb2.ToWorker, *pixels: bytes) -> None:
        self._inbox.append(message)
        if not self._busy:
            # The step follows the other events of this instant, so that a burst of requests is planned together.
            self._schedule_step(self._clock.now())

    def drop(self) -> None:
        raise NotImplementedError("a simulated worker never hangs")

    def _schedule_step(self, time: float) -> None:
        if self._next_step:
            self._next_step.cancel()
        self._next_step = self._clock.at(time, self._step) if time < math.inf else None

    def _step(self) -> None:
        self._next_step = None
        while self._inbox:
            self._receive(self._inbox.popleft())
        plan = self._engine.launch()
        self._busy = plan is not None
        if plan is None:
            self._schedule_step(self._scheduler.ready_at())
            self._send_iteration(None)
            return
        self._unreleased_slots += len(plan.admitted)
        seconds = self._machine.seconds(plan)
        self._clock.after(seconds, partial(self._commit, seconds))

    def _receive(self, message: link_pb2.ToWorker) -> None:
        if message.cancel:
            self._scheduler.cancel(Key(_ROUTER, message.cancel))
        else:
            self._last_id = message.submit.id
            self._scheduler.submit(frames.decode_request(_ROUTER, message.submit, vocab_size=1, now=self._clock.now()))

    def _commit(self, seconds: float) -> None:
        self._send_iteration(self._engine.commit(seconds))
        self._step()

    def _send_iteration(self, report: Report | None) -> None:
        iteration = frames.encode_iterations(report)[_ROUTER]
        if (holdings := frames.take_holdings_changes(self._scheduler.holdings)) is not None:
            iteration.holdings.CopyFrom(holdings)
        load = iteration.load
        frames.write_load(load, self._engine)
        load.received = self._last_id
        self._count_releases(load.running)
        self._fleet.iterated(self, iteration)

    def _count_releases(self, running: int) -> None:
        if self._whole_batches and running:
            return
        released = self._unreleased_slots - running
        self._unreleased_slots = running
        self.releases.count += released
        self.releases.iteration_sum += released * self._engine.totals.iterations
