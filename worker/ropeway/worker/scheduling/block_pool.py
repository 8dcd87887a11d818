"""Which blocks of the KV cache are free."""


class BlockPool:
    """A block is reserved first, and taken when it is written. So a prompt that was admitted can always finish."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.available = size  # Neither taken nor reserved.
        self._free = list(reversed(range(size)))  # A stack: reuse keeps the touched part of the pool small.
        self._taken: set[int] = set()

    @property
    def taken(self) -> int:
        return len(self._taken)

    def reserve(self, count: int) -> bool:
        """Set `count` blocks aside, if there are that many."""
        if count > self.available:
            return False
        self.available -= count
        return True

    def take(self) -> int:
        """Turn one reservation into a block."""
        assert len(self._free) > self.available, "a block was taken without a reservation"
        block = self._free.pop()
        self._taken.add(block)
        return block

    def release(self, blocks: list[int], reserved: int = 0) -> None:
        """Give back blocks, and reservations that were never taken."""
        for block in reversed(blocks):
            self._taken.remove(block)  # A second release raises here.
            self._free.append(block)
        self.available += len(blocks) + reserved
