"""The managers of attention layers, which keep their keys and values in blocks."""

from collections import Counter
from collections.abc import Collection, Container

from ropeway.worker.scheduling.cache.block_pool import BlockPool
from ropeway.worker.scheduling.cache.host_pool import HostPool
from ropeway.worker.scheduling.cache.manager import CacheManager, Changes, suffix_of
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import NewBlock, Swap
from ropeway.worker.scheduling.sequence import Sequence

_NO_BLOCK = -1  # Stands in a block table for a block that is out of the window.


class PagedManager(CacheManager):
    """Keeps a block table for each sequence, for layers that attend to every earlier token."""

    def __init__(self, group: int, limits: Limits, pool: BlockPool, host_pool: HostPool, changes: Changes) -> None:
        self._group = group
        self.pool_number = limits.groups[group].pool
        self._block_tokens = limits.block_tokens
        self._pool = pool
        self._host_pool = host_pool
        self._changes = changes
        self.suffix = suffix_of(group)
        self._tables: dict[int, list[int]] = {}  # By sequence id.

    def longest_hit(self, hashes: list[bytes], first: int, end: int, cached: Container[bytes]) -> int:
        for index in range(first, end):
            if hashes[index] + self.suffix not in cached:
                return index
        return end

    def blocks_of_hit(self, first: int, end: int) -> range:
        return range(max(first, self._first_visible(end * self._block_tokens)), end)

    def held_blocks(self, sequence: Sequence) -> list[int]:
        return self._tables[sequence.id]

    def blocks_spared(self, hashes: list[bytes], tokens: int, leaving: Counter[int]) -> int:
        """Count the blocks among a request's first `tokens` that would take nothing from the pool.

        They are the blocks outside its window, and the hits that stay in use once the `leaving` references go.
        """
        first = self._first_visible(tokens)
        ref_counts = self._pool.ref_counts
        hits = (self._cached_block(block_hash) for block_hash in hashes[first : tokens // self._block_tokens])
        return first + sum(ref_counts.get(block, 0) > leaving[block] for block in hits if block is not None)

    def add(self, sequence: Sequence, known_blocks: int) -> None:
        self._tables[sequence.id] = []

    def use_hit(self, sequence: Sequence, blocks: int) -> None:
        first = self._skip_to_visible(sequence, blocks * self._block_tokens)
        for block_hash in sequence.block_hashes[first:blocks]:
            block = self._pool.cached_blocks[block_hash + self.suffix]
            self._pool.share(block)
            self._append(sequence, block)

    def allocate(self, sequence: Sequence, blocks: int) -> None:
        for _ in range(blocks):
            self._append(sequence, self._pool.take())

    def rewind(self, sequence: Sequence, blocks: int) -> None:
        table = self._tables[sequence.id]
        while len(table) > blocks:
            self._pool.release([table.pop()])
            self._changes.new_blocks.pop((self._group, sequence.slot, len(table)), None)

    def cache_blocks(self, sequence: Sequence, indexes: range) -> None:
        table = self._tables[sequence.id]
        scope = sequence.request.scheduling.cache_scope
        for index in indexes:
            if table[index] != _NO_BLOCK:
                self._pool.cache_block(table[index], sequence.block_hashes[index] + self.suffix, scope)

    def free(self, sequence: Sequence) -> None:
        self._pool.release(self.held_blocks(sequence))
        del self._tables[sequence.id]

    def export_to_host(self, sequence: Sequence, tokens: int) -> Swap | None:
        blocks = self._tables[sequence.id][self._first_visible(tokens) : -(-tokens // self._block_tokens)]
        if _NO_BLOCK in blocks or len(blocks) > self._host_pool.available:
            return None
        return Swap(self.pool_number, True, tuple(blocks), self._host_pool.take(len(blocks)))

    def import_from_host(self, sequence: Sequence, tokens: int, host_blocks: tuple[int, ...]) -> None:
        """Share the blocks that the prefix cache still has, and copy only the others."""
        hashes = sequence.block_hashes[: tokens // self._block_tokens]
        copied = {}
        for index, host_block in enumerate(host_blocks, self._skip_to_visible(sequence, tokens)):
            block = self._cached_block(hashes[index]) if index < len(hashes) else None
            if block is None:
                self._pool.reserve(1)
                block = self._pool.take()
                copied[block] = host_block
            else:
                self._pool.share(block)
            self._append(sequence, block)
        self._changes.copies.append(Swap(self.pool_number, False, tuple(copied), tuple(copied.values())))

    def free_on_host(self, host_blocks: tuple[int, ...]) -> None:
        self._host_pool.release(host_blocks)

    def _first_visible(self, position: int) -> int:
        """Return the index of the first block that the token at this position attends to."""
        return 0

    def _skip_to_visible(self, sequence: Sequence, position: int) -> int:
        """Fill a table up to the first block that this position attends to, and return its length."""
        table = self._tables[sequence.id]
        table += [_NO_BLOCK] * (self._first_visible(position) - len(table))
        return len(table)

    def _cached_block(self, block_hash: bytes) -> int | None:
        return self._pool.cached_blocks.get(block_hash + self.suffix)

    def _append(self, sequence: Sequence, block: int) -> None:
        table = self._tables[sequence.id]
        entry = self._group, sequence.slot, len(table)
        self._changes.new_blocks[entry] = NewBlock(*entry, block)
        table.append(block)


class WindowManager(PagedManager):
    """Frees the blocks that layers with a sliding window can no longer see.

    A prefill still reserves blocks for all of its tokens, so it can finish even if those that it frees are shared.
    """

    def __init__(
        self, group: int, limits: Limits, pool: BlockPool, host_pool: HostPool, changes: Changes, window: int
    ) -> None:
        super().__init__(group, limits, pool, host_pool, changes)
        self._window = window
        self._freed_tokens: dict[int, int] = {}  # By sequence id, the tokens in its blocks that have left the window.

    def longest_hit(self, hashes: list[bytes], first: int, end: int, cached: Container[bytes]) -> int:
        """Search backwards, since only the blocks in the window of the token after the hit must be cached."""
        index = end
        while index > max(first, self._first_visible(end * self._block_tokens)):
            index -= 1
            if hashes[index] + self.suffix not in cached:
                end = index
        return end

    def held_blocks(self, sequence: Sequence) -> list[int]:
        return [block for block in self._tables[sequence.id] if block != _NO_BLOCK]

    def add(self, sequence: Sequence, known_blocks: int) -> None:
        super().add(sequence, known_blocks)
        self._freed_tokens[sequence.id] = 0

    def free(self, sequence: Sequence) -> None:
        super().free(sequence)
        del self._freed_tokens[sequence.id]

    def begin_plan(self, running: Collection[Sequence]) -> None:
        """Free the blocks that have left the window.

        This waits for a new plan, because within one, another sequence could overwrite blocks that are still read.
        The window is that of the last planned token, which a preempted sequence may have to compute again.
        """
        freed = self._freed_tokens
        reach = self._window + self._block_tokens
        for sequence in [each for each in running if each.computed_tokens - freed[each.id] >= reach]:
            table = self._tables[sequence.id]
            visible = self._first_visible(sequence.computed_tokens - 1)
            for index in range(freed[sequence.id] // self._block_tokens, visible):
                if table[index] != _NO_BLOCK:
                    self._pool.release([table[index]])
                    table[index] = _NO_BLOCK
            freed[sequence.id] = visible * self._block_tokens

    def _first_visible(self, position: int) -> int:
        return max(0, position + 1 - self._window) // self._block_tokens
