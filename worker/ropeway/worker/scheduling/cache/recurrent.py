"""The manager of recurrent layers, for which a prefix hit needs a snapshot of their state."""

from bisect import bisect_left
from collections.abc import Collection, Container
from dataclasses import dataclass
from typing import NamedTuple

from ropeway.worker.scheduling.cache.block_pool import BlockPool
from ropeway.worker.scheduling.cache.hashes import BlockHasher
from ropeway.worker.scheduling.cache.host_pool import HostPool
from ropeway.worker.scheduling.cache.manager import NO_END, CacheManager, Changes
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Copy, Swap
from ropeway.worker.scheduling.sequence import Sequence

_OUTPUT_INTERVAL_BLOCKS = 8
_DISK_INTERVAL_BLOCKS = 32  # A snapshot is as large as many blocks, so the disk gets few of those during decode.
_MIN_SHARED_BLOCKS = 4  # A request waits for another's snapshot only if that saves it so many.
_REWRITTEN_TOKENS = 8  # A chat's next turn may lack the last few tokens of this one's prompt, such as "<think>".


class _Awaited(NamedTuple):
    """An older sequence, and the end of the prefix that it is computing for a newer one too."""

    sequence: Sequence
    end: int


@dataclass(slots=True)
class _Snapshots:
    """The snapshots that one sequence is to take or to use."""

    sequence: Sequence
    stops: set[int]  # The positions at which a chunk must end, so that a snapshot can be taken.
    awaited: _Awaited | None
    output_hash: bytes = b""  # The hash of this sequence's latest snapshot during decode.


class StateManager(CacheManager):
    """Keeps a sequence's state in its slot's row, and copies it to a snapshot between plans, at the end of a block.

    A snapshot is taken near the end of a prompt, for the conversation's next turn. One is taken where a prompt leaves
    the cached blocks, for others with that prefix, and one after its last image, for other questions about that. And
    one follows the output, for preemption. When rows run out, the least recently used snapshot is dropped.

    Rejected drafts need no rewinding, because a draft enters the state only once a plan lists it as accepted.
    """

    exports_only_latest = True

    def __init__(
        self, pool_number: int, limits: Limits, rows: BlockPool, hasher: BlockHasher | None, changes: Changes
    ) -> None:
        """`rows` has the snapshots, by the hash of their last block. Without a hasher, none is taken."""
        self.pool_number = pool_number
        self._block_tokens = limits.block_tokens
        self._interval = _OUTPUT_INTERVAL_BLOCKS * limits.block_tokens
        self._hasher = hasher
        self._changes = changes
        self._host_pool = HostPool(limits.swap_states)
        self._rows = rows
        self._of: dict[int, _Snapshots] = {}  # By sequence id.

    def longest_hit(self, hashes: list[bytes], first: int, end: int, cached: Container[bytes]) -> int:
        while end > first and hashes[end - 1] not in cached:
            end -= 1
        return end

    def blocks_of_hit(self, first: int, end: int) -> range:
        return range(end - 1, end)

    def add(self, sequence: Sequence, known_blocks: int) -> None:
        near_end = (sequence.prefill_tokens - _REWRITTEN_TOKENS) // self._block_tokens if self._hasher else 0
        stops = {known_blocks * self._block_tokens, near_end * self._block_tokens}
        if self._hasher and sequence.request.crops:
            stops.add(sequence.request.crops[-1].end // self._block_tokens * self._block_tokens)
        ahead = {stop for stop in stops if stop > sequence.computed_tokens}
        self._of[sequence.id] = _Snapshots(sequence, ahead, self._ask_for_snapshot(sequence))

    def use_hit(self, sequence: Sequence, blocks: int) -> None:
        block_hash = sequence.block_hashes[blocks - 1]
        self._rows.touch(block_hash)
        self._changes.copies.append(Copy(self.pool_number, self._rows.cached_blocks[block_hash], sequence.slot))

    def free(self, sequence: Sequence) -> None:
        del self._of[sequence.id]

    def export_to_host(self, sequence: Sequence, tokens: int) -> Swap | None:
        if tokens != sequence.computed_tokens or not self._host_pool.available:
            return None
        return Swap(self.pool_number, True, (sequence.slot,), self._host_pool.take(1))

    def import_from_host(self, sequence: Sequence, tokens: int, host_blocks: tuple[int, ...]) -> None:
        self._changes.copies.append(Swap(self.pool_number, False, (sequence.slot,), host_blocks))

    def free_on_host(self, host_blocks: tuple[int, ...]) -> None:
        self._host_pool.release(host_blocks)

    def begin_plan(self, running: Collection[Sequence]) -> None:
        """Save the snapshots that are due."""
        if self._hasher is None:
            return
        for sequence in running:
            own = self._of[sequence.id]
            position = sequence.computed_tokens
            if position in own.stops:
                own.stops.remove(position)
                self._save(sequence)
            elif position % self._interval == 0 and sequence.prefill_tokens < position <= sequence.committed_tokens:
                blocks = position // self._block_tokens
                self._hasher.extend(sequence, blocks)
                if self._last_hash(sequence) not in self._rows.cached_blocks:
                    if own.output_hash in self._rows.cached_blocks:
                        self._rows.drop(own.output_hash)
                    own.output_hash = self._save(sequence, for_disk=blocks % _DISK_INTERVAL_BLOCKS == 0)

    def span_end(self, sequence: Sequence, start: int) -> int:
        """Return the position at which the next snapshot is due."""
        if self._hasher and start >= sequence.prefill_tokens:
            return start - start % self._interval + self._interval
        return min((stop for stop in self._of[sequence.id].stops if stop > start), default=NO_END)

    def waits_for_hit(self, sequence: Sequence, prefills: list[Sequence]) -> bool:
        awaited = self._of[sequence.id].awaited
        return awaited is not None and awaited.sequence in prefills and awaited.sequence.computed_tokens < awaited.end

    def _ask_for_snapshot(self, sequence: Sequence) -> _Awaited | None:
        """Find the running prefill that shares the longest prefix with a new one, and ask for a snapshot there."""
        hashes = sequence.block_hashes[: sequence.request.skippable_tokens // self._block_tokens]
        best = None
        best_end = sequence.computed_tokens + (_MIN_SHARED_BLOCKS - 1) * self._block_tokens
        for candidate in self._of.values():
            other = candidate.sequence
            if other.prefill_left > 0:
                end = _common_blocks(hashes, other.block_hashes) * self._block_tokens
                if end > max(best_end, other.computed_tokens):
                    best = candidate
                    best_end = end
        if best is None:
            return None
        best.stops.add(best_end)
        return _Awaited(best.sequence, best_end)

    def _save(self, sequence: Sequence, for_disk: bool = True) -> bytes:
        """No snapshot is taken if loads hold all the rows."""
        block_hash = self._last_hash(sequence)
        rows = self._rows
        if block_hash not in rows.cached_blocks and rows.reserve(1):
            row = rows.take()
            rows.cache_block(row, block_hash, sequence.request.scheduling.cache_scope if for_disk else "")
            rows.release([row])
            self._changes.copies.append(Copy(self.pool_number, sequence.slot, row))
        return block_hash

    def _last_hash(self, sequence: Sequence) -> bytes:
        return sequence.block_hashes[sequence.computed_tokens // self._block_tokens - 1]


def _common_blocks(first: list[bytes], second: list[bytes]) -> int:
    """Count the blocks that two prompts share. A hash covers every earlier block, so a binary search works."""
    return bisect_left(range(min(len(first), len(second))), True, key=lambda index: first[index] != second[index])
