"""Tracks which blocks of the KV cache are in use, which are free, and which hold a cached prefix."""

from collections import OrderedDict
from collections.abc import Callable

from ropeway.worker.scheduling.cache.holdings import Holdings, Tier


class BlockPool:
    """Hands out reference-counted blocks, and keeps the prefix cache.

    A block is reserved first, and taken only when it is written, so a prompt that was admitted can always finish.
    A full block may be cached under its hash. Other sequences can then share it, and after the last has released it,
    it stays in the cache until its space is needed.

    A reference may be covered by a reservation that its holder keeps, and uses again for block after block. A block
    with only such references takes nothing more from `available`, and gives nothing back.
    """

    def __init__(self, size: int, holdings: Holdings, tier: Tier = Tier.DEVICE, first: int = 0) -> None:
        self.size = size
        self._holdings = holdings
        self._tier = tier
        self.available = size  # The blocks that are neither in use nor reserved. Evictable ones count.
        self.ref_counts: dict[int, int] = {}  # It has an entry only for a block that is in use.
        self._covered: dict[int, int] = {}  # For a block that has covered references, how many.
        self.cached_blocks: dict[bytes, int] = {}  # By hash.
        self._hash_of: dict[int, bytes] = {}
        self._free = list(reversed(range(first, first + size)))  # A stack keeps the touched part of the pool small.
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Cached and not in use, least recently used first.
        self._lined_up: OrderedDict[int, None] = OrderedDict()  # Like those, but older, and announced by `line_up`.
        self.eviction_listeners: list[Callable[[bytes], None]] = []
        self.on_cached: Callable[[bytes, str], None] | None = None  # It gets the hash and the scope, if there is one.

    @property
    def next_in_line(self) -> int:
        """The number of blocks that can be taken before one that is neither free nor lined up."""
        return len(self._free) + len(self._lined_up)

    def reserve(self, count: int) -> bool:
        """Set `count` blocks aside. Return False, and reserve none, if there are not that many."""
        if count > self.available:
            return False
        self.available -= count
        return True

    def take(self) -> int:
        """Turn one reservation into a block. A cached block is evicted only if no free one is left."""
        assert self.size - len(self.ref_counts) > self.available, "a block was taken without a reservation"
        block = self._free.pop() if self._free else self._evict()
        self.ref_counts[block] = 1
        return block

    def cache_block(self, block: int, block_hash: bytes, scope: str = "") -> None:
        """Add a full block to the prefix cache, unless another with the same hash is there already.

        A block that comes with its request's cache scope may be written to disk.
        """
        if block_hash not in self.cached_blocks:
            self.cached_blocks[block_hash] = block
            self._hash_of[block] = block_hash
            self._holdings.added(block_hash, self._tier)
            if self.on_cached and scope:
                self.on_cached(block_hash, scope)

    def share(self, block: int) -> None:
        """Add a reference to a cached block. If it had no plain one, one block fewer is available."""
        ref_count = self.ref_counts.get(block, 0)
        if ref_count == self._covered.get(block, 0):
            assert self.available, "a reserved block was shared"
            self.available -= 1
        if not ref_count:
            self._leave_line(block)
        self.ref_counts[block] = ref_count + 1

    def share_covered(self, block: int) -> None:
        """Add a covered reference to a cached block."""
        if block not in self.ref_counts:
            self._leave_line(block)
        self.ref_counts[block] = self.ref_counts.get(block, 0) + 1
        self._covered[block] = self._covered.get(block, 0) + 1

    def take_covered(self) -> int:
        """Take a block, and leave its reservation standing."""
        block = self.take()
        self._covered[block] = 1
        return block

    def uncover(self, blocks: list[int]) -> None:
        """Make a covered reference to each block a plain one. The caller must then release it, or its reservation."""
        for block in blocks:
            self.available -= not self.plain_references(block)
            if covered := self._covered.pop(block) - 1:
                self._covered[block] = covered

    def plain_references(self, block: int) -> int:
        return self.ref_counts.get(block, 0) - self._covered.get(block, 0)

    def release(self, blocks: list[int], reserved: int = 0) -> None:
        """Drop a reference to each of a sequence's blocks, and give back the reservations that it never took.

        Its last block will be evicted first, because a cached block is of no use without those before it.
        """
        self.available += reserved
        for block in reversed(blocks):
            ref_count = self.ref_counts.pop(block) - 1  # A double free raises here.
            if ref_count:
                self.ref_counts[block] = ref_count
                self.available += ref_count == self._covered.get(block)
                continue
            self.available += 1
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._free.append(block)

    def touch(self, block_hash: bytes) -> None:
        """Make a cached block the last to be evicted."""
        block = self.cached_blocks[block_hash]
        if block not in self.ref_counts:
            self._leave_line(block)
            self._evictable[block] = None

    def drop(self, block_hash: bytes) -> None:
        """Free a cached block that is not in use."""
        block = self.cached_blocks[block_hash]
        self._leave_line(block)
        self._uncache(block)
        self._free.append(block)

    def line_up(self, count: int) -> list[bytes]:
        """Return the hashes of the blocks that so many takes would evict, except those that were returned before."""
        hashes = []
        for _ in range(min(count - self.next_in_line, len(self._evictable))):
            block, _ = self._evictable.popitem(last=False)
            self._lined_up[block] = None
            hashes.append(self._hash_of[block])
        return hashes

    def _leave_line(self, block: int) -> None:
        del (self._evictable if block in self._evictable else self._lined_up)[block]

    def _evict(self) -> int:
        block, _ = (self._lined_up or self._evictable).popitem(last=False)
        self._uncache(block)
        return block

    def _uncache(self, block: int) -> None:
        block_hash = self._hash_of.pop(block)
        del self.cached_blocks[block_hash]
        self._holdings.removed(block_hash, self._tier)
        for listener in self.eviction_listeners:
            listener(block_hash)
