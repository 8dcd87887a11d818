"""Measures how fast a worker computes and loads, to tell whether a load is worth waiting for."""

from collections import deque
from typing import NamedTuple

from ropeway.worker.scheduling.cache.holdings import Tier
from ropeway.worker.scheduling.plan import Plan

_DECAY = 0.95  # For each iteration that has a prefill.
_MAX_TIMINGS = 16
_MIN_TIMINGS = 4
_TIMING_SECONDS = 60.0  # A tier that was found too slow is tried again after this long.
_MIN_TIMEOUT_SECONDS = 1.0
_UNMEASURED_SECONDS_PER_TOKEN = 0.002  # A guess on the slow side, so that a new worker loads.


class _Timing(NamedTuple):
    at: float
    size: int
    seconds: float


class Rates:
    """A tier is judged by the best of its last few loads, so that one stall does not rule it out."""

    def __init__(self) -> None:
        self.now = 0.0
        self._prefill_seconds = 0.0
        self._prefill_tokens = 0.0
        self._timings: dict[Tier, deque[_Timing]] = {tier: deque(maxlen=_MAX_TIMINGS) for tier in Tier}

    def observe_iteration(self, plan: Plan, seconds: float) -> None:
        if tokens := plan.work.prefill_tokens:
            self._prefill_seconds = _DECAY * self._prefill_seconds + seconds * tokens / (plan.decode_rows + tokens)
            self._prefill_tokens = _DECAY * self._prefill_tokens + tokens

    def observe_load(self, tier: Tier, size: int, seconds: float) -> None:
        if size:
            self._timings[tier].append(_Timing(self.now, size, seconds))

    def beats_computing(self, sizes: dict[Tier, int], tokens: int) -> bool:
        """Return whether so many bytes from each tier would come sooner than the tokens that they spare."""
        return sum(self._to_load(tier, size) for tier, size in sizes.items()) < self._to_compute(tokens)

    def timeout(self, tokens: int) -> float:
        """Return how long to wait for the folder. Giving up then makes a request about twice as slow, at worst."""
        return max(_MIN_TIMEOUT_SECONDS, self._to_compute(tokens))

    def _to_compute(self, tokens: int) -> float:
        if not self._prefill_tokens:
            return tokens * _UNMEASURED_SECONDS_PER_TOKEN
        return tokens * self._prefill_seconds / self._prefill_tokens

    def _to_load(self, tier: Tier, size: int) -> float:
        """Much smaller loads say nothing, since their time is mostly fixed. With too few others, it is worth a try."""
        alike = [each for each in self._timings[tier] if self.now - each.at < _TIMING_SECONDS and 4 * each.size >= size]
        return min(size * each.seconds / each.size for each in alike) if len(alike) >= _MIN_TIMINGS else 0.0
