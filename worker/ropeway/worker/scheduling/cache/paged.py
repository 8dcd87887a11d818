"""The KV cache of a model with sliding windows, whose windowed layers free the blocks that they can no longer see."""

from collections.abc import Collection

from ropeway.worker.scheduling.cache.coordinator import NO_BLOCK, KVCacheManager
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.sequence import Request, Sequence


class WindowManager(KVCacheManager):
    """Each group of layers has its own block table, and all draw on one pool.

    A sequence's `blocks` has every group's first block, then every group's second, and so on. A prefill reserves blocks
    for all of its tokens, so it can finish even if those that it frees are still shared.
    """

    def __init__(self, limits: Limits, prefix_cache: bool) -> None:
        assert not limits.swap_blocks
        super().__init__(limits, prefix_cache)
        self._table_rows = limits.max_num_seqs + 1
        self._window = max(window or 0 for window in limits.windows)
        self._windowed = [group for group, window in enumerate(limits.windows) if window]
        self._full = [group for group, window in enumerate(limits.windows) if not window]
        self._freed_until: dict[int, int] = {}  # By sequence id, an index into the block tables.

    def begin_plan(self, running: Collection[Sequence]) -> None:
        """Nothing is freed while a plan is made, as another sequence might overwrite what the plan has yet to read."""
        for sequence in running:
            visible = self._first_visible(sequence.computed_tokens)
            for index in range(self._freed_until.get(sequence.id, 0), visible):
                for at in (index * self._groups + group for group in self._windowed):
                    if sequence.blocks[at] != NO_BLOCK:
                        self._pool.release([sequence.blocks[at]])
                        sequence.blocks[at] = NO_BLOCK
                self._freed_until[sequence.id] = index + 1

    def release(self, sequence: Sequence) -> None:
        self._freed_until.pop(sequence.id, None)
        super().release(sequence)

    def _held_blocks(self, sequence: Sequence) -> list[int]:
        return [block for block in sequence.blocks if block != NO_BLOCK]

    def _cache_block(self, sequence: Sequence, index: int) -> None:
        for group in range(self._groups):
            if (block := sequence.blocks[index * self._groups + group]) != NO_BLOCK:
                self._pool.cache_block(block, _group_hash(sequence.block_hashes[index], group))

    def _cache_hits(self, block_hashes: list[bytes], first: int, request: Request) -> list[int]:
        """A windowed group needs only the blocks that the token after the hit can see."""
        cached = self._pool.cached_blocks

        def has(index: int, groups: list[int]) -> bool:
            return all(_group_hash(block_hashes[index], group) in cached for group in groups)

        limit = max(first, min(len(block_hashes), self._shareable_blocks(request)))
        end = next((index for index in range(first, limit) if not has(index, self._full)), limit)
        visible = end
        while visible > max(first, self._first_visible(end * self._block_tokens)):
            visible -= 1
            if not has(visible, self._windowed):
                end = visible

        hits = [NO_BLOCK] * ((end - first) * self._groups)
        for group in range(self._groups):
            start = first if group in self._full else visible
            blocks = [cached[_group_hash(block_hash, group)] for block_hash in block_hashes[start:end]]
            hits[(start - first) * self._groups + group :: self._groups] = blocks
        return hits

    def _table_entry(self, sequence: Sequence, at: int) -> tuple[int, int]:
        index, group = divmod(at, self._groups)
        return group * self._table_rows + sequence.slot, index

    def _first_visible(self, position: int) -> int:
        return max(0, position + 1 - self._window) // self._block_tokens


def _group_hash(block_hash: bytes, group: int) -> bytes:
    return block_hash + group.to_bytes(2)
