"""The manager of attention layers that have a sliding window."""

from collections import Counter
from collections.abc import Collection, Container

from ropeway.worker.scheduling.cache.block_pool import BlockPool
from ropeway.worker.scheduling.cache.host_pool import HostPool
from ropeway.worker.scheduling.cache.manager import NO_END, Changes
from ropeway.worker.scheduling.cache.paged import NO_BLOCK, PagedManager
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.sequence import Sequence


class WindowManager(PagedManager):
    """Frees the blocks that layers with a sliding window can no longer see.

    A prefill reserves at most a window and a chunk, and keeps that reservation until it takes its last block. It covers
    every block that the prefill holds, hits included, so the prefill can finish even if those that it frees are shared.
    """

    def __init__(
        self, group: int, limits: Limits, pool: BlockPool, host_pool: HostPool, changes: Changes, window: int
    ) -> None:
        super().__init__(group, limits, pool, host_pool, changes)
        self._window = window
        self._most_blocks = limits.window_blocks(window)
        self._freed_tokens: dict[int, int] = {}  # By sequence id, the tokens in its blocks that have left the window.
        self._reserved: dict[int, int] = {}  # By sequence id, the reservation of each prefill that still has one.

    def longest_hit(self, hashes: list[bytes], first: int, end: int, cached: Container[bytes]) -> int:
        """Search backwards, since only the blocks in the window of the token after the hit must be cached."""
        index = end
        while index > max(first, self._first_visible(end * self._block_tokens)):
            index -= 1
            if hashes[index] + self.suffix not in cached:
                end = index
        return end

    def held_blocks(self, sequence: Sequence) -> list[int]:
        return [] if sequence.id in self._reserved else self._visible_blocks(sequence)

    def reserved_blocks(self, sequence: Sequence) -> int:
        return self._reserved.get(sequence.id, 0)

    def blocks_needed(self, hashes: list[bytes], skipped: int, blocks: int, leaving: Counter[int]) -> int:
        return self._blocks_after(skipped, blocks)

    def add(self, sequence: Sequence, known_blocks: int) -> None:
        super().add(sequence, known_blocks)
        start = sequence.computed_tokens
        self._freed_tokens[sequence.id] = self._skip_to_visible(sequence, start) * self._block_tokens
        self._reserved[sequence.id] = self._blocks_after(start, -(-sequence.prefill_tokens // self._block_tokens))
        self._pool.reserve(self._reserved[sequence.id])

    def use_hit(self, sequence: Sequence, blocks: int) -> None:
        self._free_before(sequence, self._first_visible(blocks * self._block_tokens))
        super().use_hit(sequence, blocks)

    def allocate(self, sequence: Sequence, blocks: int) -> None:
        take = self._pool.take_covered if sequence.id in self._reserved else self._pool.take
        for _ in range(blocks):
            self._append(sequence, take())

    def end_reservation(self, sequence: Sequence, kept: int) -> None:
        """Give back a prefill's reservation, except for the blocks that it holds and the `kept` that it takes next."""
        self._pool.uncover(self._visible_blocks(sequence))
        self._pool.release([], reserved=self._reserved.pop(sequence.id) - kept)

    def free(self, sequence: Sequence) -> None:
        if sequence.id in self._reserved:
            self.end_reservation(sequence, kept=0)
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
            self._free_before(sequence, self._first_visible(sequence.computed_tokens - 1))

    def span_end(self, sequence: Sequence, start: int) -> int:
        """Return the position at which a prefill would have used all of its reservation."""
        reserved = self._reserved.get(sequence.id)
        return NO_END if reserved is None else self._freed_tokens[sequence.id] + reserved * self._block_tokens

    def _free_before(self, sequence: Sequence, end: int) -> None:
        """Free a table's blocks up to this index. The earliest will be evicted first."""
        table = self._tables[sequence.id]
        for index in range(self._freed_tokens[sequence.id] // self._block_tokens, min(end, len(table))):
            if sequence.id in self._reserved:
                self._pool.uncover([table[index]])
            self._pool.release([table[index]])
            table[index] = NO_BLOCK
        self._freed_tokens[sequence.id] = end * self._block_tokens

    def _visible_blocks(self, sequence: Sequence) -> list[int]:
        return self._tables[sequence.id][self._freed_tokens[sequence.id] // self._block_tokens :]

    def _blocks_after(self, start: int, blocks: int) -> int:
        """Count the blocks that a prefill from this position needs at once, to fill a table of so many."""
        return min(self._most_blocks, blocks - self._first_visible(start))

    def _share(self, block: int) -> None:
        self._pool.share_covered(block)

    def _take_for_import(self) -> int:
        return self._pool.take_covered()

    def _first_visible(self, position: int) -> int:
        return max(0, position + 1 - self._window) // self._block_tokens
