"""Tracks the free blocks of the host's pool, to which preempted sequences are swapped."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence


def runs_of(blocks: Sequence[int]) -> Iterator[range]:
    """Split a list of blocks, in its own order, into runs of consecutive numbers."""
    first = 0
    for end in range(1, len(blocks) + 1):
        if end == len(blocks) or blocks[end] != blocks[end - 1] + 1:
            yield range(blocks[first], blocks[end - 1] + 1)
            first = end


class HostPool:
    """Hands out blocks in as few runs as it can, because a GPU makes one copy for each run."""

    def __init__(self, size: int) -> None:
        self.available = size
        self._free = [range(size)] if size else []  # In order, and no two of them touch.

    def take(self, count: int) -> tuple[int, ...]:
        """Take `count` of the available blocks from the lowest run that holds them all, or else from the longest."""
        self.available -= count
        taken: list[int] = []
        while len(taken) < count:
            wanted = count - len(taken)
            useful = [min(len(run), wanted) for run in self._free]
            at = useful.index(max(useful))
            run = self._free.pop(at)
            taken += run[:wanted]
            if len(run) > wanted:
                self._free.insert(at, run[wanted:])
        return tuple(taken)

    def release(self, blocks: Sequence[int]) -> None:
        """Give blocks back, and join them to the free runs on either side."""
        self.available += len(blocks)
        for run in runs_of(blocks):
            at = bisect_left(self._free, run.start, key=lambda free: free.start)
            if at < len(self._free) and self._free[at].start == run.stop:
                run = range(run.start, self._free.pop(at).stop)
            if at > 0 and self._free[at - 1].stop == run.start:
                at -= 1
                run = range(self._free.pop(at).start, run.stop)
            self._free.insert(at, run)
