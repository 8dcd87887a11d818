"""Writes each new block of one pool to the folder, so that it outlives a worker that is killed."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from itertools import zip_longest

from ropeway.worker.scheduling.cache.holdings import Holdings, Tier
from ropeway.worker.scheduling.tiers.host_tier import HostTier
from ropeway.worker.scheduling.tiers.in_flight import InFlight
from ropeway.worker.scheduling.transfers import DiskBlock, Finished, Write

_BLOCKS_PER_WRITE = 16  # Even a slow disk then gives the host's blocks back steadily.
_MAX_REMEMBERED = 1 << 18
_REFRESH_SECONDS = 60.0


class DiskTier:
    """A block is saved to the host first, and written from there.

    A folder that is slow or hangs holds at most half of the host's blocks, and none of the device's. The other new
    blocks wait on the device, and are never written if they are evicted first.
    """

    def __init__(
        self, tier: HostTier, capacity: int, holdings: Holdings, in_flight: InFlight, clock: Callable[[], float]
    ) -> None:
        """`capacity` is how many of the pool's blocks the folder could hold."""
        self.backlog: OrderedDict[bytes, str] = OrderedDict()  # The scope of each key.
        self._tier = tier
        self._holdings = holdings
        self._in_flight = in_flight
        self._clock = clock
        self._capacity = min(capacity, _MAX_REMEMBERED)
        self._saving: dict[bytes, str] = {}  # The scope of each key that is to be written once the host has it.
        self._writing = 0
        self._remembered: OrderedDict[bytes, float] = OrderedDict()  # When each key was last seen in the folder.
        tier.on_save_ended = self._write
        tier.device.on_cached = self.backlog.__setitem__
        tier.device.eviction_listeners.append(self._evicted)

    def write_backlog(self) -> None:
        room = self._tier.host.size // 2 - self._writing - len(self._saving)
        if not self.backlog or room <= 0:
            return
        due = dict(self.backlog.popitem(last=False) for _ in range(min(room, len(self.backlog))))
        self._tier.save(due)
        self._saving |= due
        self._write([key for key in due if key not in self._tier.saving])

    def refresh(self, key: bytes, scope: str) -> None:
        """Write a block again now and then while it is used from memory, or the folder would evict it as unused."""
        if key in self._tier.device.cached_blocks:
            seen_at = self._remembered.get(key)
            if seen_at is None or self._clock() - seen_at > _REFRESH_SECONDS:
                self.backlog[key] = scope

    def note(self, key: bytes, present: bool) -> None:
        """Record what a transfer has found out about a key. Routers are told of those that are present."""
        if key in self._remembered:
            del self._remembered[key]
            self._holdings.removed(key, Tier.DISK)
        if present:
            self._remembered[key] = self._clock()
            self._holdings.added(key, Tier.DISK)
            if len(self._remembered) > self._capacity:
                self.note(next(iter(self._remembered)), present=False)

    def _write(self, keys: list[bytes]) -> None:
        """Write those of these keys that were waiting for a save, and that the host now has."""
        host = self._tier.host
        blocks = []
        for key in keys:
            scope = self._saving.pop(key, None)
            if scope and key in host.cached_blocks:
                blocks.append(DiskBlock(self._tier.number, key, scope, host.cached_blocks[key]))
                host.share(blocks[-1].block)
        self._writing += len(blocks)
        for start in range(0, len(blocks), _BLOCKS_PER_WRITE):
            write = Write(self._in_flight.next_id(), tuple(blocks[start : start + _BLOCKS_PER_WRITE]))
            self._in_flight.start(write, partial(self._written, write))

    def _written(self, write: Write, finished: Finished) -> None:
        self._writing -= len(write.blocks)
        self._tier.host.release([each.block for each in write.blocks])
        for each, written in zip_longest(write.blocks, finished.results):
            self.note(each.key, bool(written))

    def _evicted(self, key: bytes) -> None:
        self.backlog.pop(key, None)
