"""The KV cache of a model with recurrent layers, where a prefix hit also needs a snapshot of their state."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass

from ropeway.worker.scheduling.cache.coordinator import KVCacheManager, WaitingKVState
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import StateCopy
from ropeway.worker.scheduling.sequence import Request, Sequence

OUTPUT_INTERVAL_BLOCKS = 8
_MIN_SHARED_BLOCKS = 4  # A request waits for another's snapshot only if that saves it so many.
_REWRITTEN_TOKENS = 8  # A chat's next turn may lack the last few tokens of this one's prompt, such as "<think>".


@dataclass(slots=True)
class _Progress:
    sequence: Sequence
    stops: set[int]  # The positions at which its prefill is still to be cut for a snapshot.
    awaited: tuple[Sequence, int] | None  # An older sequence, and the end of the prefix that it is computing for both.
    output_hash: bytes | None = None  # That of its latest snapshot in the output.


class StateManager(KVCacheManager):
    """A state cannot be rewound, so it is copied between plans, when its sequence stands at the end of a block.

    A snapshot is taken near the end of a prompt, for the conversation's next turn. One is taken where a prompt leaves
    the cached blocks, for others with that prefix. And one follows the output, for preemption. When rows run out, the
    least recently used snapshot is dropped.
    """

    def __init__(self, limits: Limits, prefix_cache: bool) -> None:
        assert not limits.swap_blocks
        assert not limits.max_draft_rows
        super().__init__(limits, prefix_cache)
        self._free_rows = list(reversed(limits.snapshot_rows))
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()  # Rows, by the hash of the last block.
        self._progress: dict[int, _Progress] = {}  # By sequence id.
        self._copies: list[StateCopy] = []

    def take_state_copies(self) -> tuple[StateCopy, ...]:
        copies, self._copies = self._copies, []
        return tuple(copies)

    def begin_plan(self, running: Collection[Sequence]) -> None:
        interval = OUTPUT_INTERVAL_BLOCKS * self._block_tokens
        for sequence in running if self._prefix_cache else ():
            progress, position = self._progress[sequence.id], sequence.computed_tokens
            if position in progress.stops:
                progress.stops.remove(position)
                self._save(sequence)
            elif position % interval == 0 and sequence.prefill_tokens < position <= _committed_tokens(sequence):
                self.cache_full_blocks(sequence, position)
                if self._last_hash(sequence) not in self._snapshots:
                    self._drop(progress.output_hash)
                    progress.output_hash = self._save(sequence)

    def cut_chunks(self, sizes: dict[Sequence, int]) -> dict[Sequence, int]:
        def cut(sequence: Sequence, size: int) -> int:
            ahead = (stop - sequence.computed_tokens for stop in self._progress[sequence.id].stops)
            return min([size, *(distance for distance in ahead if distance > 0)])

        return {sequence: cut(sequence, size) for sequence, size in sizes.items()}

    def admit(self, sequence: Sequence, kv_state: WaitingKVState) -> None:
        known = len(super()._cache_hits(kv_state.block_hashes, 0, sequence.request))
        super().admit(sequence, kv_state)
        near_end = (sequence.prefill_tokens - _REWRITTEN_TOKENS) // self._block_tokens if self._prefix_cache else 0
        stops = {known * self._block_tokens, near_end * self._block_tokens}
        ahead = {stop for stop in stops if stop > sequence.computed_tokens}
        self._progress[sequence.id] = _Progress(sequence, ahead, self._ask_for_snapshot(sequence))

    def without_duplicates(self, prefills: list[Sequence]) -> list[Sequence]:
        def waits(sequence: Sequence) -> bool:
            awaited = self._progress[sequence.id].awaited
            return awaited is not None and awaited[0] in prefills and awaited[0].computed_tokens < awaited[1]

        return super().without_duplicates([sequence for sequence in prefills if not waits(sequence)])

    def reuse_cached_blocks(self, sequence: Sequence) -> None:
        before = sequence.computed_tokens
        super().reuse_cached_blocks(sequence)
        if sequence.computed_tokens > before:
            block_hash = self._last_hash(sequence)
            self._snapshots.move_to_end(block_hash)
            self._copies.append(StateCopy(self._snapshots[block_hash], sequence.slot))

    def release(self, sequence: Sequence) -> None:
        del self._progress[sequence.id]
        super().release(sequence)

    def _cache_hits(self, block_hashes: list[bytes], first: int, request: Request) -> list[int]:
        hits = super()._cache_hits(block_hashes, first, request)
        while hits and block_hashes[first + len(hits) - 1] not in self._snapshots:
            hits.pop()
        return hits

    def _ask_for_snapshot(self, sequence: Sequence) -> tuple[Sequence, int] | None:
        """Find the running prefill that shares the most with a new one, and have it stop where they part."""
        hashes = sequence.block_hashes[: self._shareable_blocks(sequence.request)]
        best, best_end = None, sequence.computed_tokens + (_MIN_SHARED_BLOCKS - 1) * self._block_tokens
        for progress in self._progress.values():
            other = progress.sequence
            if other.prefill_left > 0:
                end = _common_blocks(hashes, other.block_hashes) * self._block_tokens
                if end > max(best_end, other.computed_tokens):
                    best, best_end = progress, end
        if best is None:
            return None
        best.stops.add(best_end)
        return best.sequence, best_end

    def _save(self, sequence: Sequence) -> bytes:
        block_hash = self._last_hash(sequence)
        if block_hash not in self._snapshots:
            if not self._free_rows:
                self._drop(next(iter(self._snapshots)))
            row = self._snapshots[block_hash] = self._free_rows.pop()
            self._copies.append(StateCopy(sequence.slot, row))
        return block_hash

    def _drop(self, block_hash: bytes | None) -> None:
        if block_hash and block_hash in self._snapshots:
            self._free_rows.append(self._snapshots.pop(block_hash))

    def _last_hash(self, sequence: Sequence) -> bytes:
        return sequence.block_hashes[sequence.computed_tokens // self._block_tokens - 1]


def _committed_tokens(sequence: Sequence) -> int:
    return len(sequence.request.prompt) + len(sequence.output)


def _common_blocks(first: list[bytes], second: list[bytes]) -> int:
    """A hash covers every block before its own, so a search by halves finds where two prompts part."""
    return bisect_left(range(min(len(first), len(second))), True, key=lambda index: first[index] != second[index])
