"""The manager of attention layers, which keep their keys and values in blocks."""

from collections import Counter
from collections.abc import Container

from ropeway.worker.scheduling.cache.block_pool import BlockPool
from ropeway.worker.scheduling.cache.host_pool import HostPool
from ropeway.worker.scheduling.cache.manager import CacheManager, Changes, suffix_of
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import NewBlock, Swap
from ropeway.worker.scheduling.sequence import Sequence

NO_BLOCK = -1  # Stands in a block table for a block that is out of the window.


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
        """Return the blocks to which a sequence has plain references."""
        return self._tables[sequence.id]

    def reserved_blocks(self, sequence: Sequence) -> int:
        return sequence.reserved_blocks

    def blocks_needed(self, hashes: list[bytes], skipped: int, blocks: int, leaving: Counter[int]) -> int:
        """Count what a table of so many blocks would take from the pool, if its first `skipped` tokens were not run.

        A hit takes nothing if it stays in use once the `leaving` references go.
        """
        first = self._first_visible(skipped)
        references = self._pool.plain_references
        hits = map(self._cached_block, hashes[first : skipped // self._block_tokens])
        return blocks - first - sum(references(block) > leaving.get(block, 0) for block in hits if block is not None)

    def add(self, sequence: Sequence, known_blocks: int) -> None:
        self._tables[sequence.id] = []

    def reserve(self, sequence: Sequence, blocks: int) -> None:
        self._pool.reserve(blocks)

    def unreserve(self, sequence: Sequence, blocks: int) -> None:
        self._pool.release([], reserved=blocks)

    def use_hit(self, sequence: Sequence, blocks: int) -> None:
        first = self._skip_to_visible(sequence, blocks * self._block_tokens)
        for block_hash in sequence.block_hashes[first:blocks]:
            block = self._pool.cached_blocks[block_hash + self.suffix]
            self._share(sequence, block)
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
            if table[index] != NO_BLOCK:
                self._pool.cache_block(table[index], sequence.block_hashes[index] + self.suffix, scope)

    def free(self, sequence: Sequence) -> None:
        self._pool.release(self.held_blocks(sequence))
        del self._tables[sequence.id]

    def export_to_host(self, sequence: Sequence, tokens: int) -> Swap | None:
        blocks = self._tables[sequence.id][self._first_visible(tokens) : -(-tokens // self._block_tokens)]
        if NO_BLOCK in blocks or len(blocks) > self._host_pool.available:
            return None
        return Swap(self.pool_number, True, tuple(blocks), self._host_pool.take(len(blocks)))

    def import_from_host(self, sequence: Sequence, tokens: int, host_blocks: tuple[int, ...]) -> None:
        """Share the blocks that the prefix cache still has, and copy only the others."""
        hashes = sequence.block_hashes[: tokens // self._block_tokens]
        copied = {}
        for index, host_block in enumerate(host_blocks, self._skip_to_visible(sequence, tokens)):
            block = self._cached_block(hashes[index]) if index < len(hashes) else None
            if block is None:
                block = self._take_for_import(sequence)
                copied[block] = host_block
            else:
                self._share(sequence, block)
            self._append(sequence, block)
        self._changes.copies.append(Swap(self.pool_number, False, tuple(copied), tuple(copied.values())))

    def free_on_host(self, host_blocks: tuple[int, ...]) -> None:
        self._host_pool.release(host_blocks)

    def _share(self, sequence: Sequence, block: int) -> None:
        self._pool.share(block)

    def _take_for_import(self, sequence: Sequence) -> int:
        self._pool.reserve(1)
        return self._pool.take()

    def _first_visible(self, position: int) -> int:
        """Return the index of the first block that the token at this position attends to."""
        return 0

    def _skip_to_visible(self, sequence: Sequence, position: int) -> int:
        """Fill a table up to the first block that this position attends to, and return its length."""
        table = self._tables[sequence.id]
        table += [NO_BLOCK] * (self._first_visible(position) - len(table))
        return len(table)

    def _cached_block(self, block_hash: bytes) -> int | None:
        return self._pool.cached_blocks.get(block_hash + self.suffix)

    def _append(self, sequence: Sequence, block: int) -> None:
        table = self._tables[sequence.id]
        entry = self._group, sequence.slot, len(table)
        self._changes.new_blocks[entry] = NewBlock(*entry, block)
        table.append(block)
