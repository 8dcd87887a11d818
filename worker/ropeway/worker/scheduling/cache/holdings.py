"""Keeps a bounded sample of the blocks that a worker holds in each tier, by which routers place requests."""

from enum import IntEnum
from itertools import islice
from typing import NamedTuple

from ropeway.protos.block_hashes import shortened

MAX_SAMPLED = 8192  # In each tier.
_BYTE_VALUES = 256


class Tier(IntEnum):
    """Where a block is kept, the fastest first."""

    DEVICE = 0
    HOST = 1
    DISK = 2


class TierChanges(NamedTuple):
    """The short hashes that have entered and left one tier's sample."""

    added: list[int]
    removed: list[int]


class Holdings:
    """Is told of every block that enters or leaves a tier, on the thread of the worker's loop.

    A hash may end in its group's suffix, and each group's block or snapshot may be reported apart. The hash counts as
    held for as long as any of them is.
    """

    def __init__(self) -> None:
        self.folder = ""  # A name for its disk tier that is the same for all the workers that share it.
        self._samples = [_Sample() for _ in Tier]

    @property
    def has_changes(self) -> bool:
        device, host, disk = self._samples
        return bool(device.changed or host.changed or disk.changed)

    def added(self, block_hash: bytes, tier: Tier) -> None:
        sample = self._samples[tier]
        if block_hash[0] < sample.threshold:
            sample.add(shortened(block_hash))

    def removed(self, block_hash: bytes, tier: Tier) -> None:
        """A block that was never added is ignored."""
        sample = self._samples[tier]
        if block_hash[0] < sample.threshold:
            sample.remove(shortened(block_hash))

    def everything(self) -> list[TierChanges]:
        """Return each tier's whole sample, for a new router. Changes must have been taken just before."""
        return [TierChanges(list(sample.counts), []) for sample in self._samples]

    def take_changes(self) -> list[TierChanges]:
        """Return each tier's changes since the last call."""
        return [sample.take_changes() for sample in self._samples]


class _Sample:
    """Keeps the hashes whose first byte is below a threshold, which moves so that there are at most `MAX_SAMPLED`.

    Hashes are uniform, so the sample is spread evenly along every prompt, and a router need not know the threshold.
    """

    def __init__(self) -> None:
        self.counts: dict[int, int] = {}  # How many groups hold each.
        self.changed: set[int] = set()  # Each has entered or left since the last report, and has not gone back.
        self.threshold = _BYTE_VALUES

    def add(self, short_hash: int) -> None:
        count = self.counts.get(short_hash, 0)
        self.counts[short_hash] = count + 1
        if not count:
            self.changed ^= {short_hash}
        while len(self.counts) > MAX_SAMPLED:
            self._thin()

    def remove(self, short_hash: int) -> None:
        count = self.counts.pop(short_hash, 0)
        if count > 1:
            self.counts[short_hash] = count - 1
        elif count:
            self.changed ^= {short_hash}
            if len(self.counts) < MAX_SAMPLED // 4:
                self.threshold = min(_BYTE_VALUES, 2 * self.threshold)

    def take_changes(self) -> TierChanges:
        added = [each for each in self.changed if each in self.counts]
        removed = [each for each in self.changed if each not in self.counts]
        self.changed = set()
        return TierChanges(added, removed)

    def _thin(self) -> None:
        """Halve the threshold. If it can go no lower, drop the older half of the sample."""
        if self.threshold > 1:
            self.threshold //= 2
            dropped = {each for each in self.counts if each >> 56 >= self.threshold}
        else:
            dropped = set(islice(self.counts, MAX_SAMPLED // 2))
        self.changed ^= dropped
        self.counts = {each: count for each, count in self.counts.items() if each not in dropped}
