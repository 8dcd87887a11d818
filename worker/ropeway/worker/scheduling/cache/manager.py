"""Defines the interface between the coordinator and the manager of each group of layers."""

import sys
from collections.abc import Collection, Container
from dataclasses import dataclass, field
from typing import Protocol

from ropeway.worker.scheduling.plan import Copy, NewBlock, Swap
from ropeway.worker.scheduling.sequence import Sequence

NO_END = sys.maxsize


def suffix_of(group: int) -> bytes:
    """Return what follows the hash in the keys of a group's blocks."""
    return group.to_bytes(2) if group else b""


@dataclass
class Changes:
    """Collects what the next plan must tell the runner."""

    # The key is the group, slot and table index, so that the later entry wins if a slot changes hands within a plan.
    new_blocks: dict[tuple[int, int, int], NewBlock] = field(default_factory=dict)
    copies: list[Copy | Swap] = field(default_factory=list)


class CacheManager(Protocol):
    """Keeps one group's part of each sequence. A manager leaves out the steps that its kind of layer has no use for."""

    exports_only_latest: bool = False  # Whether it can export a sequence only as the last plan leaves it.
    pool_number: int
    suffix: bytes = b""  # A block's key in its pool is its hash and this, since groups must not share blocks.

    def longest_hit(self, hashes: list[bytes], first: int, end: int, cached: Container[bytes]) -> int:
        """Return the blocks in the longest hit among these keys, up to `end`, for a sequence that has its `first`."""

    def blocks_of_hit(self, first: int, end: int) -> range:
        """Return the indexes of the blocks that such a hit needs."""

    def add(self, sequence: Sequence, known_blocks: int) -> None:
        """Start to track a sequence. Some group has cached its first `known_blocks`, though maybe not all groups."""

    def use_hit(self, sequence: Sequence, blocks: int) -> None:
        """Give a sequence the cached prefix of so many blocks, which `longest_hit` has just found."""

    def allocate(self, sequence: Sequence, blocks: int) -> None:
        """Give a sequence so many more blocks. The coordinator has reserved them."""
        return

    def rewind(self, sequence: Sequence, blocks: int) -> None:
        """Give back all but the first `blocks`. The rest held only rejected drafts."""
        return

    def cache_blocks(self, sequence: Sequence, indexes: range) -> None:
        """Offer these full blocks of a sequence to the prefix cache."""
        return

    def free(self, sequence: Sequence) -> None:
        """Give back all that a sequence holds, and stop tracking it."""

    def export_to_host(self, sequence: Sequence, tokens: int) -> Swap | None:
        """Take room on the host for what a sequence needs to go on after `tokens`, and return the copy to make.

        Return None if there is no room, or if the group no longer has all of it.
        """

    def import_from_host(self, sequence: Sequence, tokens: int, host_blocks: tuple[int, ...]) -> None:
        """Plan the copy that restores a new sequence's first `tokens` from the host."""

    def free_on_host(self, host_blocks: tuple[int, ...]) -> None: ...

    def begin_plan(self, running: Collection[Sequence]) -> None:
        """Free or save whatever is due, now that the last plan has moved these sequences on."""
        return

    def span_end(self, sequence: Sequence, start: int) -> int:
        """Return the position at which a span that begins at `start` must end, at the latest."""
        return NO_END

    def waits_for_hit(self, sequence: Sequence, prefills: list[Sequence]) -> bool:
        """Return whether a sequence should sit out, because one of these prefills is about to give it a hit."""
        return False
