"""Limits the time that a tenant's masks take from the worker's loop, for which every other request waits."""

import time
from collections import defaultdict
from collections.abc import Callable

MAX_SECONDS = 0.05  # For one tenant in one iteration.
_WAIT_FACTOR = (
    50  # After a mask that takes longer by itself, the tenant keeps off the loop for this many times as long.
)


class LoopShare:
    """Most masks take microseconds, but one can take a second with no warning, and cannot be interrupted."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._reserved: defaultdict[str, float] = defaultdict(float)  # By tenant, for the iteration being planned.
        self._barred_until: dict[str, float] = {}

    def begin_iteration(self) -> None:
        self._reserved.clear()
        if self._barred_until:
            now = self._clock()
            self._barred_until = {tenant: until for tenant, until in self._barred_until.items() if until > now}

    def reserve(self, tenant: str, seconds: float) -> bool:
        """Return whether a mask that is expected to take so long may be computed in line."""
        self._reserved[tenant] += seconds
        return self._reserved[tenant] <= MAX_SECONDS and tenant not in self._barred_until

    def spent(self, tenant: str, seconds: float) -> None:
        """Record the time that a mask took in line."""
        if seconds > MAX_SECONDS:
            self._barred_until[tenant] = self._clock() + _WAIT_FACTOR * seconds
