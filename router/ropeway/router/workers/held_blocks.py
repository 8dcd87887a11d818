"""What a router knows of the blocks that a worker holds. It is only a hint, since the worker alone decides."""

from collections import Counter
from collections.abc import Collection, Mapping, Set
from typing import NamedTuple

from ropeway.protos import link_pb2

Probes = Mapping[int, int]  # For the short hashes of some of a prompt's blocks, the tokens up to each block's end.


class Hashing(NamedTuple):
    """What decides a worker's block hashes, other than the request."""

    block_tokens: int
    original_context_tokens: int  # A prefill of up to so many has LongRoPE's short factors.


class Hit(NamedTuple):
    """The length of the prefix that each tier could give."""

    device: int
    host: int
    disk: int


class HeldBlocks:
    """The sample that the worker reports of each tier, and the blocks of the requests that this router has there.

    Those count from the moment that they are sent, so a burst with one prefix finds it before any report.
    """

    def __init__(self, welcome: link_pb2.Welcome) -> None:
        self.hashing = None  # It stays None for a worker that has no prefix cache, or reports nothing of it.
        if welcome.HasField("holdings"):
            self.hashing = Hashing(welcome.block_tokens, welcome.original_context_tokens)
        self.folder = welcome.kv_folder
        self._tiers: tuple[set[int], ...] = tuple(set() for _ in Hit._fields)
        self._live: Counter[int] = Counter()
        self.hear(welcome.holdings)

    def hear(self, holdings: link_pb2.Holdings) -> None:
        for held, changes in zip(self._tiers, holdings.tiers, strict=False):
            held.difference_update(changes.removed)
            held.update(changes.added)

    def add_live(self, probes: Probes) -> None:
        self._live.update(probes.keys())

    def remove_live(self, probes: Collection[int]) -> None:
        for short_hash in probes:
            count = self._live.pop(short_hash)
            if count > 1:
                self._live[short_hash] = count - 1

    def hit(self, probes: Probes) -> Hit:
        device, host, disk = (_deepest(probes, held) for held in self._tiers)
        return Hit(max(device, _deepest(probes, self._live.keys())), host, disk)


def _deepest(probes: Probes, held: Set[int]) -> int:
    """Return where the last held block ends. Those before it may be missing from the sample, or out of a window."""
    return max(map(probes.__getitem__, filter(held.__contains__, probes)), default=0) if held else 0
