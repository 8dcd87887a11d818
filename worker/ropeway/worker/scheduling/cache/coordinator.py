"""Tracks where each sequence's keys and values are: in its own blocks, in shared ones, or swapped out to the host.

The device runs plans in order, and within a plan it swaps, then stores keys and values, then attends. So a block counts
as written as soon as the write is planned, even if its writer is then cancelled or preempted.
"""

from array import array
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from hashlib import blake2b
from itertools import chain, islice, takewhile

from ropeway.worker.scheduling.cache.block_pool import BlockPool
from ropeway.worker.scheduling.cache.host_pool import HostPool
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import NewBlock, StateCopy, Swap
from ropeway.worker.scheduling.sequence import Request, Sequence

NO_BLOCK = -1  # In a sequence's blocks, it stands for one that is out of its layers' window.


@dataclass(frozen=True, slots=True)
class WaitingKVState:
    """The block hashes and swapped-out blocks of a waiting request."""

    block_hashes: list[bytes]  # One for each full block. It is empty with no prefix cache.
    swapped_tokens: int = 0
    host_blocks: tuple[int, ...] = ()


class KVCacheManager:
    """Allocates the blocks of sequences, and collects the table entries and swaps that the next plan must carry."""

    def __init__(self, limits: Limits, prefix_cache: bool) -> None:
        self._prefix_cache = prefix_cache
        self._block_tokens = limits.block_tokens
        self._groups = len(limits.windows)  # So many blocks hold each `block_tokens` tokens.
        self._headroom_tokens = limits.headroom_tokens
        self._original_context = limits.original_context
        self._pool = BlockPool(limits.blocks)
        self._host_pool = HostPool(limits.swap_blocks)
        # These are keyed by slot and table index. If a slot changes hands within a plan, the later entry must win.
        self._new_blocks: dict[tuple[int, int], NewBlock] = {}
        self._swaps: list[Swap] = []

    @property
    def usage(self) -> float:
        """The share of the blocks that running sequences hold."""
        return len(self._pool.ref_counts) / self._pool.size

    def take_changes(self) -> tuple[tuple[NewBlock, ...], tuple[Swap, ...]]:
        """Return the new entries of the block tables and the swaps since the last call."""
        new_blocks = tuple(self._new_blocks.values())
        swaps = tuple(self._swaps)
        self._new_blocks.clear()
        self._swaps.clear()
        return new_blocks, swaps

    def take_state_copies(self) -> tuple[StateCopy, ...]:
        return ()

    def begin_plan(self, running: Collection[Sequence]) -> None:
        """Act on where the last plan left the sequences."""

    def cut_chunks(self, sizes: dict[Sequence, int]) -> dict[Sequence, int]:
        """Return the sizes of a plan's chunks, shortened where the cache needs one to end."""
        return sizes

    def initial_state(self, request: Request) -> WaitingKVState:
        """Hash a new request's blocks once, since they are looked up at every attempt to admit it."""
        block_hashes: list[bytes] = []
        if self._prefix_cache:
            self._extend_hashes(block_hashes, request, request.prompt + request.output)
        return WaitingKVState(block_hashes)

    def discard(self, kv_state: WaitingKVState) -> None:
        """Free the host blocks of a request that no longer waits."""
        self._host_pool.release(kv_state.host_blocks)

    def can_allocate(
        self, request: Request, kv_state: WaitingKVState, staying: list[Sequence], victims: list[Sequence]
    ) -> bool:
        """Return whether the request's whole prefill would fit once the victims were preempted.

        The request and the sequences that stay must also have room to grow, or one of them would soon be preempted.
        """
        ref_counts = self._pool.ref_counts
        victim_refs = Counter(chain.from_iterable(map(self._held_blocks, victims)))
        freed = sum(count == ref_counts[block] for block, count in victim_refs.items())
        freed += sum(victim.reserved_blocks for victim in victims)

        # A cache hit takes no block from the pool only if a sequence that stays holds it already.
        hits = self._cache_hits(kv_state.block_hashes, 0, request)
        shared = sum(block == NO_BLOCK or ref_counts.get(block, 0) > victim_refs[block] for block in hits)
        max_length = len(request.prompt) + request.max_tokens - 1
        length = min(request.prefill_tokens + self._headroom_tokens, max_length)
        needed = self._blocks_for(length) - shared

        spare = self._pool.available + freed - needed
        if spare < 0:
            return False
        return spare >= sum(map(self._headroom_blocks, staying))

    def admit(self, sequence: Sequence, kv_state: WaitingKVState) -> None:
        """Give a new sequence its cached and swapped-out blocks, and reserve blocks for the rest of its prefill.

        `can_allocate` must have allowed it.
        """
        sequence.block_hashes = kv_state.block_hashes
        self.reuse_cached_blocks(sequence)
        cached = len(sequence.blocks)
        sequence.reserved_blocks = self._blocks_for(sequence.prefill_tokens) - cached
        self._pool.reserve(sequence.reserved_blocks)
        if kv_state.swapped_tokens > sequence.computed_tokens:
            self.allocate_prefill(sequence, kv_state.swapped_tokens - sequence.computed_tokens)
            blocks = tuple(sequence.blocks[cached:])
            self._swaps.append(Swap(to_host=False, blocks=blocks, host_blocks=kv_state.host_blocks[cached:]))
        self.discard(kv_state)

    def reuse_cached_blocks(self, sequence: Sequence) -> None:
        """Skip the next blocks of a prefill for as long as the prefix cache has them."""
        if sequence.computed_tokens % self._block_tokens:
            return  # It is partway through a block of its own.
        first = sequence.computed_tokens // self._block_tokens
        hits = self._cache_hits(sequence.block_hashes, first, sequence.request)
        for block in hits:
            if sequence.reserved_blocks:
                sequence.reserved_blocks -= 1
                self._pool.release([], reserved=1)
            if block == NO_BLOCK:
                sequence.blocks.append(block)
            else:
                self._pool.share(block)
                self._append(sequence, block)
        sequence.computed_tokens += len(hits) // self._groups * self._block_tokens
        sequence.num_cached_blocks += len(hits) // self._groups

    def without_duplicates(self, prefills: list[Sequence]) -> list[Sequence]:
        """Leave out each prefill whose next block an earlier one will compute. It gets that block from the cache."""
        kept = []
        next_hashes: set[bytes] = set()
        for sequence in prefills:
            index, offset = divmod(sequence.computed_tokens, self._block_tokens)
            if index < min(len(sequence.block_hashes), self._shareable_blocks(sequence.request)):
                block_hash = sequence.block_hashes[index]
                if block_hash in next_hashes and offset == 0:  # One that has begun its own copy must finish it.
                    continue
                next_hashes.add(block_hash)
            kept.append(sequence)
        return kept

    def allocate_prefill(self, sequence: Sequence, tokens: int) -> None:
        """Count the next tokens of a prefill as computed, and take their blocks from the sequence's reservation."""
        sequence.computed_tokens += tokens
        while len(sequence.blocks) < self._blocks_for(sequence.computed_tokens):
            sequence.reserved_blocks -= 1
            self._append(sequence, self._pool.take())
        self.cache_full_blocks(sequence, sequence.computed_tokens)

    def allocate_decode(self, sequence: Sequence) -> bool:
        """Give a decoding sequence one more block in each table. Return False if too few are available."""
        if not self._pool.reserve(self._groups):
            return False
        for _ in range(self._groups):
            self._append(sequence, self._pool.take())
        return True

    def allocate_drafts(self, sequence: Sequence, tokens: int) -> bool:
        """Add one block if the sequence's blocks cannot hold this many tokens. Return False if none is available."""
        return len(sequence.blocks) >= self._blocks_for(tokens) or self.allocate_decode(sequence)

    def release_unused(self, sequence: Sequence) -> None:
        """Free the blocks past a sequence's computed tokens, so that nobody is preempted for want of them."""
        while len(sequence.blocks) > self._blocks_for(sequence.computed_tokens):
            self._pool.release([sequence.blocks.pop()])
            self._new_blocks.pop(self._table_entry(sequence, len(sequence.blocks)), None)

    def cache_full_blocks(self, sequence: Sequence, tokens: int) -> None:
        """Add the full blocks among the sequence's first `tokens` to the prefix cache."""
        if not self._prefix_cache:
            return
        block_hashes = sequence.block_hashes
        full_blocks = tokens // self._block_tokens
        if len(block_hashes) < full_blocks:
            unhashed = sequence.tokens_from(len(block_hashes) * self._block_tokens)
            self._extend_hashes(block_hashes, sequence.request, unhashed)
        for index in range(sequence.num_cached_blocks, full_blocks):
            self._cache_block(sequence, index)
        sequence.num_cached_blocks = max(sequence.num_cached_blocks, full_blocks)

    def swap_out(self, sequence: Sequence, remainder: Request) -> WaitingKVState:
        """Copy the sequence's blocks to the host if they all fit; otherwise it is recomputed later.

        The tokens that `remainder` must run again for their logits are left out.
        """
        tokens = min(sequence.computed_tokens, remainder.skippable_tokens)
        count = self._blocks_for(tokens)
        if not 0 < count <= self._host_pool.available:
            return WaitingKVState(sequence.block_hashes)
        host_blocks = self._host_pool.take(count)
        self._swaps.append(Swap(to_host=True, blocks=tuple(sequence.blocks[:count]), host_blocks=host_blocks))
        return WaitingKVState(sequence.block_hashes, tokens, host_blocks)

    def release(self, sequence: Sequence) -> None:
        self._pool.release(self._held_blocks(sequence), sequence.reserved_blocks)

    def _held_blocks(self, sequence: Sequence) -> list[int]:
        return sequence.blocks

    def _cache_block(self, sequence: Sequence, index: int) -> None:
        self._pool.cache_block(sequence.blocks[index], sequence.block_hashes[index])

    def _table_entry(self, sequence: Sequence, at: int) -> tuple[int, int]:
        """Return the row and the column in the block tables of one of the sequence's blocks."""
        return sequence.slot, at

    def _cache_hits(self, block_hashes: list[bytes], first: int, request: Request) -> list[int]:
        """Return the cached blocks of a prefill, from the index `first` up to the first miss."""
        cached_blocks = self._pool.cached_blocks
        end = max(first, self._shareable_blocks(request))
        found = takewhile(cached_blocks.__contains__, islice(block_hashes, first, end))
        return [cached_blocks[block_hash] for block_hash in found]

    def _shareable_blocks(self, request: Request) -> int:
        """Count the blocks that may come from the cache: those that hold no token whose logits are needed."""
        return request.skippable_tokens // self._block_tokens

    def _extend_hashes(self, block_hashes: list[bytes], request: Request, tokens: tuple[int, ...]) -> None:
        """Append a hash for each full block of `tokens`, which follow the blocks that are hashed already.

        A hash covers the block's tokens and the hash before it, and the chain starts from the request's cache scope,
        adapter and rotary factors. It is cryptographic, so that no tenant can forge another's hash.
        """
        if block_hashes:
            block_hash = block_hashes[-1]
        else:
            block_hash = blake2b(request.scheduling.cache_scope.encode(), digest_size=32).digest()
            if request.adapter:
                block_hash = blake2b(request.adapter.digest.encode(), key=block_hash, digest_size=32).digest()
            if self._original_context and self._original_context.holds(request):
                block_hash = blake2b(key=block_hash, person=b"short factors", digest_size=32).digest()
        data = array("I", tokens).tobytes()
        block_bytes = 4 * self._block_tokens
        for end in range(block_bytes, len(data) + 1, block_bytes):
            block_hash = blake2b(block_hash + data[end - block_bytes : end], digest_size=16).digest()
            block_hashes.append(block_hash)

    def _headroom_blocks(self, sequence: Sequence) -> int:
        """Count the blocks that the sequence needs for its headroom, beyond those that it holds or has reserved."""
        needed = self._blocks_for(sequence.length_after(self._headroom_tokens))
        return needed - len(sequence.blocks) - sequence.reserved_blocks

    def _append(self, sequence: Sequence, block: int) -> None:
        entry = self._table_entry(sequence, len(sequence.blocks))
        self._new_blocks[entry] = NewBlock(*entry, block)
        sequence.blocks.append(block)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_tokens) * self._groups
