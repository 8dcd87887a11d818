"""The iteration loop: plan, launch, commit."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ropeway.worker.execution.sampler import Logprobs
from ropeway.worker.scheduling.plan import Plan, Progress
from ropeway.worker.scheduling.scheduler import Scheduler
from ropeway.worker.scheduling.sequence import Key

_log = logging.getLogger(__name__)
_WARNING_SECONDS = 30.0


class Result(Protocol):
    def tokens(self) -> list[int]: ...

    def logprobs(self, row: int, top: int) -> Logprobs: ...


class Runner(Protocol):
    def launch(self, plan: Plan) -> Result: ...


@dataclass(frozen=True, slots=True)
class Report:
    progress: Progress
    logprobs: dict[Key, Logprobs]
    seconds: float


class Engine:
    """Keeps up to `depth` iterations on the device. At two, the host plans each while the one before it runs."""

    def __init__(self, scheduler: Scheduler, runner: Runner, clock: Callable[[], float], depth: int = 1) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self._clock, self._depth = clock, depth
        self._launched: deque[tuple[Plan, Result, float]] = deque()
        self._evictions_told, self._quiet_until = 0, float("-inf")

    @property
    def idle(self) -> bool:
        return not self._launched and not len(self.scheduler)

    def step(self) -> Report | None:
        """Launch the next iteration, and commit the oldest if the device has enough to do, or all there is."""
        now = self._clock()
        plan = self.scheduler.plan(now)
        if plan.tokens:
            self._launched.append((plan, self.runner.launch(plan), now))
            if len(self._launched) < self._depth:
                return None
        return self._commit(*self._launched.popleft()) if self._launched else None

    def _commit(self, plan: Plan, result: Result, launched_at: float) -> Report:
        progress = self.scheduler.commit(plan, result.tokens())
        logprobs = {
            request.key: result.logprobs(row, request.sampling.top_logprobs)
            for request, _, _, row in progress.tokens
            if request.sampling.top_logprobs is not None
        }
        self._warn_of_evictions()
        return Report(progress, logprobs, self._clock() - launched_at)

    def _warn_of_evictions(self) -> None:
        if self.scheduler.evictions > self._evictions_told and self._clock() >= self._quiet_until:
            self._evictions_told, self._quiet_until = self.scheduler.evictions, self._clock() + _WARNING_SECONDS
            _log.warning(
                "The KV cache is full, so sequences are preempted and computed again (%d so far). "
                "Raise --kv-cache-tokens, or lower --max-num-seqs.",
                self._evictions_told,
            )
