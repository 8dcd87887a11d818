"""Limits the memory of a worker's matchers, which llguidance neither limits nor reports.

A lexer keeps what it learns in its searches, so it grows only while its matcher works. The heap tells how much all have
grown, and the time that each has worked tells which to blame.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from ropeway.worker.scheduling.sequence import Key

MIN_SECONDS = 2.0  # Matchers that have worked for less in all hold about 100 MiB at most, so the heap is not read.
MIN_ALLOWANCE = 256 << 20
ORDINARY_STEP_SECONDS = 0.01
CHECK_SECONDS = 0.25


@dataclass(eq=False)
class Meter:
    """Adds up the time that a matcher and its forks have worked. Only they hold it, so it ends with their lexer."""

    key: Key
    tenant: str
    seconds: float = 0.0
    excess_seconds: float = 0.0  # The part by which its steps took longer than an ordinary grammar's.

    def add_step(self, seconds: float) -> None:
        self.seconds += seconds
        self.excess_seconds += max(0.0, seconds - ORDINARY_STEP_SECONDS)


class MemoryLimit:
    """The heap may grow by a quarter of the free memory before the requests with long steps are ended.

    Short steps can add up too, so at twice that allowance all steps count.
    """

    def __init__(self, heap: Callable[[], int], free: Callable[[], int], clock: Callable[[], float]) -> None:
        self._heap = heap
        self._free = free
        self._clock = clock
        self._lock = threading.Lock()
        self._meters: weakref.WeakSet[Meter] = weakref.WeakSet()
        self._check_at = 0.0
        self._baseline: int | None = None  # The least that the heap has been since the matchers passed MIN_SECONDS.
        self._allowance = 0

    def new_meter(self, key: Key, tenant: str) -> Meter:
        """Return the meter for a new matcher. Any thread may call this."""
        meter = Meter(key, tenant)
        with self._lock:
            self._meters.add(meter)
        return meter

    def reset_baseline(self) -> None:
        """Measure growth from now on, because something else has taken memory."""
        self._baseline = None

    def requests_to_end(self) -> list[Key]:
        """Return the requests to blame if the heap has grown too much.

        One that has ended is named for as long as a thread holds its matcher, so that no other is blamed in its place.
        """
        if self._clock() < self._check_at:
            return []
        self._check_at = self._clock() + CHECK_SECONDS
        with self._lock:
            meters = list(self._meters)
        if sum(each.seconds for each in meters) < MIN_SECONDS:
            self.reset_baseline()
            return []
        growth = self._growth()
        if growth > self._allowance and sum(each.excess_seconds for each in meters) >= MIN_SECONDS:
            return _costliest({each: each.excess_seconds for each in meters}, 1 - self._allowance / growth)
        if growth > 2 * self._allowance:
            return _costliest({each: each.seconds for each in meters}, 1 - 2 * self._allowance / growth)
        return []

    def _growth(self) -> int:
        heap = self._heap()
        if self._baseline is None:
            self._baseline = heap
            self._allowance = max(MIN_ALLOWANCE, self._free() // 4)
        self._baseline = min(self._baseline, heap)
        return heap - self._baseline


def _costliest(costs: dict[Meter, float], share: float) -> list[Key]:
    """Return the costliest requests of the costliest tenant, as many as make up this share of all the costs."""
    by_tenant: defaultdict[str, float] = defaultdict(float)
    for meter, cost in costs.items():
        by_tenant[meter.tenant] += cost
    tenant = max(by_tenant, key=by_tenant.__getitem__)
    wanted = share * sum(costs.values())
    keys = []
    for meter in sorted(costs, key=costs.__getitem__, reverse=True):
        if meter.tenant == tenant and wanted > 0 and costs[meter] > 0:
            keys.append(meter.key)
            wanted -= costs[meter]
    return keys
