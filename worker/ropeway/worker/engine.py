"""Runs iterations. Each is planned by the scheduler, launched on the runner, and committed when its result arrives."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

from ropeway.worker.scheduling.cache.holdings import Holdings
from ropeway.worker.scheduling.cost import Totals
from ropeway.worker.scheduling.images.scheduler import ImageScheduler
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.outputs import Load, Progress, Result
from ropeway.worker.scheduling.plan import Plan
from ropeway.worker.scheduling.scheduler import Scheduler
from ropeway.worker.scheduling.sequence import Key, Request
from ropeway.worker.scheduling.tiers.tiers import Tiers

_log = logging.getLogger(__name__)
_WARNING_INTERVAL_SECONDS = 30.0


class Scheduling(Protocol):
    """What the engine and the transport need of a scheduler. `Scheduler` documents these members."""

    limits: Limits
    holdings: Holdings | None

    @property
    def tiers(self) -> Tiers | None: ...

    @property
    def images(self) -> ImageScheduler | None: ...

    @property
    def can_plan_ahead(self) -> bool: ...

    def __iter__(self) -> Iterator[Key]: ...

    def __len__(self) -> int: ...

    def load(self) -> Load: ...

    def ready_at(self) -> float: ...

    def submit(self, request: Request) -> None: ...

    def cancel(self, key: Key) -> None: ...

    def plan(self, now: float) -> Plan: ...

    def commit(self, plan: Any, result: Any) -> Progress:
        """Take one of its own plans, with what the runner made of it."""

    def observe(self, plan: Plan, seconds: float) -> None: ...


class Launcher(Protocol):
    """The runner of a scheduler that has neither masks nor tiers needs no more than this."""

    def launch(self, plan: Any) -> object: ...


class Runner(Protocol):
    """Launches an iteration whole, or in two parts so that the masks may be computed while the forward pass runs."""

    def launch(self, plan: Plan) -> Result:
        """Start an iteration. The device may still be running it when this returns."""
        self.launch_forward(plan)
        return self.launch_sampling({})

    def launch_forward(self, plan: Plan) -> None: ...

    def launch_sampling(self, masks: Mapping[int, bytes]) -> Result:
        """Start the rest of the iteration. Each row that has a mask samples among the tokens that it allows."""

    def launch_transfers(self, plan: Plan) -> None:
        """Apply the changes of a plan that has no tokens, and start its transfers."""


class Masks(Protocol):
    """Says which tokens some of the requests may sample. The engine calls on it only while it has any."""

    def __len__(self) -> int: ...

    def resume_ready(self) -> None:
        """Let the scheduler plan the requests that were paused for a mask, and now have it."""

    def wait(self) -> None:
        """Wait briefly for the mask of a paused request."""

    def constrains(self, plan: Plan) -> bool:
        """Take note of a new plan, and return whether any of its samples needs a mask."""

    def for_plan(self, plan: Plan) -> Mapping[int, bytes]:
        """Return the masks by row of the result. Every earlier plan must have been committed."""

    def advance(self, progress: Progress) -> Mapping[Key, str]:
        """Follow an iteration's tokens. Return the reason for each request that failed because of its mask."""


@dataclass(frozen=True, slots=True)
class Report:
    """The progress that an iteration made, and when it ran."""

    progress: Progress
    launched_at: float
    committed_at: float
    mask_errors: Mapping[Key, str] | None = None  # For those of `progress.failed` that their own grammar failed.


class _InFlight(NamedTuple):
    plan: Plan
    result: object
    launched_at: float


class Engine:
    """Keeps up to `depth` iterations in flight. With two, the host plans each while the device runs the one before."""

    def __init__(
        self,
        scheduler: Scheduling,
        runner: Launcher,
        clock: Callable[[], float],
        depth: int = 1,
        masks: Masks | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.masks = masks
        self.totals = Totals()
        self.computed_tokens = 0
        self._clock = clock
        self.depth = depth
        self._in_flight: deque[_InFlight] = deque()
        self._busy_since = 0.0  # The time of the last commit, or of the launch that ended a pause.
        self._warnings = _Warnings(scheduler) if isinstance(scheduler, Scheduler) else None

    @property
    def idle(self) -> bool:
        tiers = self.scheduler.tiers
        return not self._in_flight and len(self.scheduler) == 0 and not (tiers and tiers.busy)

    def seconds_until_ready(self) -> float:
        """Return how long there will be nothing to do, if no request arrives."""
        if self._in_flight:
            return 0.0
        return max(0.0, self.scheduler.ready_at() - self._clock())

    def step(self) -> Report | None:
        """Launch the next iteration, then commit the oldest if `depth` are in flight or there was nothing to launch."""
        if self._in_flight and not self.scheduler.can_plan_ahead:
            return self._commit_if_due(launched=False)
        if self.masks:
            return self._step_with_masks(self.masks)
        return self._commit_if_due(launched=self.launch() is not None)

    def _step_with_masks(self, masks: Masks) -> Report | None:
        """A mask depends on the token before, so the previous iteration is committed between forward and sampling."""
        masks.resume_ready()
        plan, now = self._plan()
        if not plan.computes:
            if not self._in_flight:
                masks.wait()
            return self._commit_if_due(launched=False)
        if not masks.constrains(plan):
            self._in_flight.append(_InFlight(plan, self.runner.launch(plan), now))
            return self._commit_if_due(launched=True)

        runner = cast(Runner, self.runner)
        runner.launch_forward(plan)
        previous = self._commit_if_due(launched=False)
        assert not self._in_flight, "masks allow a depth of at most 2"
        self._in_flight.append(_InFlight(plan, runner.launch_sampling(masks.for_plan(plan)), now))
        return previous or self._commit_if_due(launched=True)

    def _commit_if_due(self, launched: bool) -> Report | None:
        if not self._in_flight:
            return None
        if launched and len(self._in_flight) < self.depth:
            return None
        report = self.commit()
        if self._warnings:
            self._warnings.log_if_due(report.committed_at)
        return report

    def launch(self) -> Plan | None:
        """Plan an iteration and start it. Return None if there is nothing to run."""
        plan, now = self._plan()
        if not plan.computes:
            return None
        self._in_flight.append(_InFlight(plan, self.runner.launch(plan), now))
        return plan

    def _plan(self) -> tuple[Plan, float]:
        now = self._clock()
        plan = self.scheduler.plan(now)
        if plan.transfers and not plan.computes:
            cast(Runner, self.runner).launch_transfers(plan)
        if not self._in_flight and not plan.decodes:
            self._busy_since = now  # No sequence has been waiting for its next token since the last commit.
        return plan, now

    def commit(self, elapsed: float | None = None) -> Report:
        """Wait for the oldest iteration in flight, and record its result.

        Its duration is read from the clock, as the gap between tokens that callers see. A simulation knows the
        duration without the clock's rounding, and passes it as `elapsed`.
        """
        plan, result, launched_at = self._in_flight.popleft()
        progress = self.scheduler.commit(plan, result)
        now = self._clock()
        if elapsed is None:
            elapsed = now - self._busy_since
        self._busy_since = now

        self.totals.add(plan.work, elapsed, len(progress.preempted))
        self.totals.drafted_tokens += plan.drafts
        self.totals.accepted_tokens += progress.accepted_drafts
        self.computed_tokens += plan.tokens
        self.scheduler.observe(plan, elapsed)
        return Report(progress, launched_at, now, self.masks.advance(progress) if self.masks else None)


class _Warnings:
    """Tells the operator of settings that hold the worker back, without repeating itself in every iteration."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._evictions_logged = 0
        self._next_eviction_warning = -math.inf
        self._next_policy_warning = -math.inf

    def log_if_due(self, now: float) -> None:
        evictions = self._scheduler.evictions
        if evictions > self._evictions_logged and now >= self._next_eviction_warning:
            self._evictions_logged = evictions
            self._next_eviction_warning = now + _WARNING_INTERVAL_SECONDS
            _log.warning(
                "The KV cache is full, so sequences are preempted (%d so far). "
                "Raise --kv-cache-tokens, or lower --max-num-seqs.",
                evictions,
            )

        warning = self._scheduler.policy.warning()
        if warning and now >= self._next_policy_warning:
            self._next_policy_warning = now + _WARNING_INTERVAL_SECONDS
            _log.warning("%s, with %d sequences running", warning, self._scheduler.load().running)
