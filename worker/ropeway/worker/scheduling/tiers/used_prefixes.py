"""Tells the folder the order of each prefix that was used, so that it evicts the later blocks first."""

from collections import defaultdict

from ropeway.worker.scheduling.cache.coordinator import KVCacheCoordinator
from ropeway.worker.scheduling.sequence import Sequence
from ropeway.worker.scheduling.tiers.in_flight import InFlight
from ropeway.worker.scheduling.transfers import Finished, Touch

_INTERVAL_SECONDS = 5.0  # By then most writes are done, and a prefix that many share is touched only once.
_MAX_KEYS = 1 << 15  # In an interval. The prefixes that come after these keep the order of their reads and writes.


class UsedPrefixes:
    """A prefix is read and written from its start, so by last use alone its first block would go first."""

    def __init__(self, cache: KVCacheCoordinator, in_flight: InFlight) -> None:
        self._cache = cache
        self._in_flight = in_flight
        self._keys: defaultdict[str, dict[tuple[int, bytes], None]] = defaultdict(dict)  # By scope, in order.
        self._count = 0
        self._due_at = 0.0
        self._touching = False

    def add(self, sequence: Sequence) -> None:
        if sequence.num_cached_blocks and self._count < _MAX_KEYS:
            keys = self._keys[sequence.request.scheduling.cache_scope]
            before = len(keys)
            keys.update(dict.fromkeys(self._cache.keys_of_hit(sequence, 0, sequence.num_cached_blocks)))
            self._count += len(keys) - before

    def start_due(self, now: float) -> None:
        if not self._count:
            self._due_at = now + _INTERVAL_SECONDS
        elif now >= self._due_at and not self._touching:
            prefixes = tuple((scope, tuple(keys)) for scope, keys in self._keys.items())
            self._in_flight.start(Touch(self._in_flight.next_id(), prefixes), self._touched)
            self._touching = True
            self._keys.clear()
            self._count = 0

    def _touched(self, finished: Finished) -> None:
        self._touching = False
