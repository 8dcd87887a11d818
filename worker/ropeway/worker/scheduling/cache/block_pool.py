"""Tracks which blocks of the KV cache are in use, which are free, and which hold a cached prefix."""

from collections import OrderedDict

from ropeway.worker.scheduling.cache.holdings import Holdings, Tier


class BlockPool:
    """Hands out reference-counted blocks, and keeps the prefix cache.

    A block is reserved first, and taken only when it is written, so a prompt that was admitted can always finish.
    A full block may be cached under its hash. Other sequences can then share it, and after the last has released it,
    it stays in the cache until its space is needed.
    """

    def __init__(self, size: int, holdings: Holdings) -> None:
        self.size = size
        self._holdings = holdings
        self.available = size  # The blocks that are neither in use nor reserved. Evictable ones count.
        self.ref_counts: dict[int, int] = {}  # It has an entry only for a block that is in use.
        self.cached_blocks: dict[bytes, int] = {}  # By hash.
        self._hash_of: dict[int, bytes] = {}
        self._free = list(reversed(range(size)))  # It is a stack, which keeps the touched part of the pool small.
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Cached and not in use, least recently used first.

    def reserve(self, count: int) -> bool:
        """Set `count` blocks aside. Return False, and reserve none, if there are not that many."""
        if count > self.available:
            return False
        self.available -= count
        return True

    def take(self) -> int:
        """Turn one reservation into a block. A cached block is evicted only if no free one is left."""
        assert len(self._free) + len(self._evictable) > self.available, "a block was taken without a reservation"
        block = self._free.pop() if self._free else self._evict()
        self.ref_counts[block] = 1
        return block

    def cache_block(self, block: int, block_hash: bytes) -> None:
        """Add a full block to the prefix cache, unless another with the same hash is there already."""
        if block_hash not in self.cached_blocks:
            self.cached_blocks[block_hash] = block
            self._hash_of[block] = block_hash
            self._holdings.added(block_hash, Tier.DEVICE)

    def share(self, block: int) -> None:
        """Add a reference to a cached block. If it was not in use, one block fewer is available."""
        if block in self._evictable:
            assert self.available, "a reserved block was shared"
            del self._evictable[block]
            self.available -= 1
        self.ref_counts[block] = self.ref_counts.get(block, 0) + 1

    def release(self, blocks: list[int], reserved: int = 0) -> None:
        """Drop a reference to each of a sequence's blocks, and give back the reservations that it never took.

        Its last block will be evicted first, because a cached block is of no use without those before it.
        """
        self.available += reserved
        for block in reversed(blocks):
            ref_count = self.ref_counts.pop(block) - 1  # A double free raises here.
            if ref_count:
                self.ref_counts[block] = ref_count
                continue
            self.available += 1
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._free.append(block)

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        block_hash = self._hash_of.pop(block)
        del self.cached_blocks[block_hash]
        self._holdings.removed(block_hash, Tier.DEVICE)
        return block
