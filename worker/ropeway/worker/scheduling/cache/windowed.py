"""The manager of attention layers that have a sliding window."""

from collections import Counter
from collections.abc import Collection, Container

from ropeway.worker.scheduling.cache.block_pool import BlockPool
from ropeway.worker.scheduling.cache.host_pool import HostPool
from ropeway.worker.scheduling.cache.manager import Changes
from ropeway.worker.scheduling.cache.paged import NO_BLOCK, PagedManager
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.sequence import Sequence


class WindowManager(PagedManager):
    """Frees the blocks that layers with a sliding window can no longer see.

    A prefill that needs more than a window and a chunk reserves only so many blocks, until it takes its last one. That
    reservation covers every block that it holds, hits included, so it can finish even if those that it frees are
    shared. A shorter prefill reserves as in any other group, so a hit that others hold costs it nothing.
    """

    def __init__(
        self, group: int, limits: Limits, pool: BlockPool, host_pool: HostPool, changes: Changes, window: int
    ) -> None:
        super().__init__(group, limits, pool, host_pool, changes)
        self._window = window
        self._most_blocks = limits.window_blocks(window)
        self._freed_tokens: dict[int, int] = {}  # By sequence id, the tokens in its blocks that have left the window.
        self._covered: set[int] = set()  # The ids of the prefills that have such a reservation.

    def longest_hit(self, hashes: list[bytes], first: int, end: int, cached: Container[bytes]) -> int:
        """Search backwards, since only the blocks in the window of the token after the hit must be cached."""
        index = end
        while index > max(first, self._first_visible(end * self._block_tokens)):
            index -= 1
            if hashes[index] + self.suffix not in cached:
                end = index
        return end

    def held_blocks(self, sequence: Sequence) -> list[int]:
        return [] if sequence.id in self._covered else self._visible_blocks(sequence)

    def reserved_blocks(self, sequence: Sequence) -> int:
        return self._most_blocks if sequence.id in self._covered else sequence.reserved_blocks

    def blocks_needed(self, hashes: list[bytes], skipped: int, blocks: int, leaving: Counter[int]) -> int:
        if self._is_long(skipped, blocks):
            return self._most_blocks
        return super().blocks_needed(hashes, skipped, blocks, leaving)

    def add(self, sequence: Sequence, known_blocks: int) -> None:
        super().add(sequence, known_blocks)
        start = sequence.computed_tokens
        self._freed_tokens[sequence.id] = self._skip_to_visible(sequence, start) * self._block_tokens
        if self._is_long(start, -(-sequence.prefill_tokens // self._block_tokens)):
            self._covered.add(sequence.id)
            self._pool.reserve(self._most_blocks)

    def reserve(self, sequence: Sequence, blocks: int) -> None:
        if sequence.id not in self._covered:
            super().reserve(sequence, blocks)

    def unreserve(self, sequence: Sequence, blocks: int) -> None:
        if sequence.id not in self._covered:
            super().unreserve(sequence, blocks)

    def use_hit(self, sequence: Sequence, blocks: int) -> None:
        self._free_before(sequence, self._first_visible(blocks * self._block_tokens))
        super().use_hit(sequence, blocks)

    def allocate(self, sequence: Sequence, blocks: int) -> None:
        take = self._pool.take_covered if sequence.id in self._covered else self._pool.take
        for _ in range(blocks):
            self._append(sequence, take())

    def end_reservation(self, sequence: Sequence, kept: int) -> None:
        """Give back a long prefill's reservation, except for what it holds and the `kept` blocks that it takes next."""
        if sequence.id in self._covered:
            self._covered.remove(sequence.id)
            self._pool.uncover(self._visible_blocks(sequence))
            self._pool.release([], reserved=self._most_blocks - kept)

    def free(self, sequence: Sequence) -> None:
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
        """End a span where it would hold more than a window and a chunk, or outgrow a reservation that covers it."""
        end = self._freed_tokens[sequence.id] + self._most_blocks * self._block_tokens
        if sequence.id in self._covered:
            return min(end, (sequence.blocks + sequence.reserved_blocks) * self._block_tokens)
        return end

    def _free_before(self, sequence: Sequence, end: int) -> None:
        """Free a table's blocks up to this index. The earliest will be evicted first."""
        table = self._tables[sequence.id]
        for index in range(self._freed_tokens[sequence.id] // self._block_tokens, min(end, len(table))):
            if sequence.id in self._covered:
                self._pool.uncover([table[index]])
            self._pool.release([table[index]])
            table[index] = NO_BLOCK
        self._freed_tokens[sequence.id] = end * self._block_tokens

    def _visible_blocks(self, sequence: Sequence) -> list[int]:
        return self._tables[sequence.id][self._freed_tokens[sequence.id] // self._block_tokens :]

    def _is_long(self, start: int, blocks: int) -> bool:
        """Return whether a prefill from this position needs more than a window and a chunk to fill so many blocks."""
        return blocks - self._first_visible(start) > self._most_blocks

    def _share(self, sequence: Sequence, block: int) -> None:
        share = self._pool.share_covered if sequence.id in self._covered else self._pool.share
        share(block)

    def _take_for_import(self, sequence: Sequence) -> int:
        return self._pool.take_covered() if sequence.id in self._covered else super()._take_for_import(sequence)

    def _first_visible(self, position: int) -> int:
        return max(0, position + 1 - self._window) // self._block_tokens
