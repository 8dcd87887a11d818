"""Keeps the groups of a model's layers in step, so that the scheduler sees one cache.

The device runs plans in order, and within a plan it copies, then stores keys and values, then attends. So a block
counts as written as soon as the write is planned, even if its writer is then cancelled or preempted.
"""

from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

from ropeway.worker.cache_specs import AttentionSpec, by_pool
from ropeway.worker.scheduling.cache.block_pool import BlockPool
from ropeway.worker.scheduling.cache.hashes import BlockHasher
from ropeway.worker.scheduling.cache.holdings import Holdings
from ropeway.worker.scheduling.cache.host_pool import HostPool
from ropeway.worker.scheduling.cache.manager import CacheManager, Changes
from ropeway.worker.scheduling.cache.paged import PagedManager
from ropeway.worker.scheduling.cache.recurrent import StateManager
from ropeway.worker.scheduling.cache.windowed import WindowManager
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Copy, NewBlock, Swap
from ropeway.worker.scheduling.sequence import Request, Sequence


@dataclass(frozen=True, slots=True)
class WaitingKVState:
    """The block hashes of a waiting request, and what it has on the host."""

    block_hashes: list[bytes]  # One for each full block, or none without a prefix cache.
    swapped_tokens: int = 0
    host_blocks: tuple[tuple[int, ...], ...] = ()  # For each group.


class _SharedPool(NamedTuple):
    blocks: BlockPool
    managers: list[PagedManager]


class KVCacheCoordinator:
    """Drives a manager for each group. A sequence's block tables grow together, so counts of blocks are per table."""

    def __init__(self, limits: Limits, prefix_cache: bool) -> None:
        self._block_tokens = limits.block_tokens
        self._headroom_tokens = limits.headroom_tokens
        self._hasher = BlockHasher(limits) if prefix_cache else None
        self._changes = Changes()
        self.holdings = Holdings()
        self._managers: list[CacheManager] = []
        self._pools: list[_SharedPool] = []
        self.pools: list[BlockPool] = []  # By number. Those of snapshots follow those of blocks.
        for number, groups in enumerate(by_pool(limits.groups)):
            if isinstance(groups[0].spec, AttentionSpec):
                self._pools.append(self._paged_managers(limits, len(self._managers), len(groups)))
                self._managers += self._pools[-1].managers
                self.pools.append(self._pools[-1].blocks)
            else:
                self.pools.append(BlockPool(limits.snapshots, self.holdings, first=limits.snapshot_rows.start))
                self._managers.append(StateManager(number, limits, self.pools[-1], self._hasher, self._changes))
        self._paged = [each for each in self._managers if isinstance(each, PagedManager)]
        self._windowed = [each for each in self._managers if isinstance(each, WindowManager)]
        self._cached: list[Container[bytes]] = [pool.cached_blocks for pool in self.pools]
        self.suffixes = tuple((manager.pool_number, manager.suffix) for manager in self._managers)
        # If this is set, a sequence that is preempted while a plan is in flight cannot be swapped out.
        self.swaps_only_committed = bool(limits.swap_blocks) and any(m.exports_only_latest for m in self._managers)

    @property
    def usage(self) -> float:
        """The share of the blocks that running sequences hold, in the fullest pool."""
        return max(len(pool.ref_counts) / pool.size for pool, _ in self._pools)

    def is_reserved(self, pool: int) -> bool:
        """Return whether a sequence reserves its prefill's room in this pool. Nobody reserves a snapshot's."""
        return pool < len(self._pools)

    def take_changes(self) -> tuple[tuple[NewBlock, ...], tuple[Copy | Swap, ...]]:
        """Return the new entries of the block tables and the copies since the last call."""
        new_blocks = tuple(self._changes.new_blocks.values())
        self._changes.new_blocks.clear()
        return new_blocks, self.take_copies()

    def take_copies(self) -> tuple[Copy | Swap, ...]:
        copies = tuple(self._changes.copies)
        self._changes.copies.clear()
        return copies

    def begin_plan(self, running: Collection[Sequence]) -> None:
        """Free the blocks that have left a window, and save the snapshots that are due."""
        for manager in self._managers:
            manager.begin_plan(running)

    def initial_state(self, request: Request) -> WaitingKVState:
        """Hash a new request's blocks once, since they are looked up at every attempt to admit it."""
        return WaitingKVState(self._hasher.of_prefill(request) if self._hasher else [])

    def can_allocate(
        self, request: Request, kv_state: WaitingKVState, staying: list[Sequence], victims: list[Sequence]
    ) -> bool:
        """Return whether the request's whole prefill would fit once the victims were preempted.

        The request and the sequences that stay must also have room to grow, or one of them would soon be preempted.
        """
        hashes = kv_state.block_hashes
        skipped = max(self._longest_hit(hashes, 0, request) * self._block_tokens, kv_state.swapped_tokens)
        max_length = len(request.prompt) + request.max_tokens - 1
        length = min(request.prefill_tokens + self._headroom_tokens, max_length)
        # A load keeps its blocks until it finishes, even if its sequence has gone.
        not_loading = [victim for victim in victims if not victim.loading]
        for pool, managers in self._pools:
            leaving = Counter(block for each in managers for victim in victims for block in each.held_blocks(victim))
            freed = sum(count == pool.plain_references(block) for block, count in leaving.items())
            freed += sum(each.reserved_blocks(victim) for each in managers for victim in not_loading)
            needed = sum(each.blocks_needed(hashes, skipped, self._blocks_for(length), leaving) for each in managers)
            spare = pool.available + freed - needed
            if spare < 0 or spare < len(managers) * sum(map(self._headroom_blocks, staying)):
                return False
        return True

    def admit(self, sequence: Sequence, kv_state: WaitingKVState) -> None:
        """Give a new sequence what is cached or swapped out, and reserve blocks for the rest of its prefill.

        `can_allocate` must have allowed it.
        """
        hashes = kv_state.block_hashes
        hit = self._longest_hit(hashes, 0, sequence.request)
        shareable = self._shareable_blocks(hashes, sequence.request)
        known = max(each.longest_hit(hashes, 0, shareable, self._cached[each.pool_number]) for each in self._managers)
        sequence.block_hashes = hashes
        sequence.computed_tokens = max(hit * self._block_tokens, kv_state.swapped_tokens)
        for manager in self._managers:
            manager.add(sequence, known)

        if kv_state.swapped_tokens > hit * self._block_tokens:
            for manager, host_blocks in zip(self._managers, kv_state.host_blocks, strict=True):
                manager.import_from_host(sequence, kv_state.swapped_tokens, host_blocks)
            sequence.blocks = self._blocks_for(kv_state.swapped_tokens)
            self.cache_full_blocks(sequence, kv_state.swapped_tokens)
        elif hit:
            self._use_hit(sequence, hit)
        self.discard(kv_state)
        sequence.reserved_blocks = self._blocks_for(sequence.prefill_tokens) - sequence.blocks
        for paged in self._paged:
            paged.reserve(sequence, sequence.reserved_blocks)

    def reuse_cached_blocks(self, sequence: Sequence) -> None:
        """Skip the next blocks of a prefill for as long as the prefix cache has them."""
        first, offset = divmod(sequence.computed_tokens, self._block_tokens)
        if offset or sequence.loading:
            return  # The sequence is partway through a block of its own, or a load is using its reservations.
        hit = self._longest_hit(sequence.block_hashes, first, sequence.request)
        if hit > first:
            self._unreserve(sequence, hit - first)
            self._use_hit(sequence, hit)

    def longest_hit_in(self, cached: Iterable[Container[bytes]], sequence: Sequence) -> int:
        """Return the blocks that a sequence would have after its next hit, if each pool had these keys."""
        return self._longest_hit(sequence.block_hashes, sequence.blocks, sequence.request, list(cached))

    def keys_of_hit(self, sequence: Sequence, first: int, end: int) -> Iterator[tuple[int, bytes]]:
        """Yield the pool and the key of everything that takes a sequence from `first` blocks to `end`."""
        for manager in self._managers:
            for index in manager.blocks_of_hit(first, end):
                yield manager.pool_number, sequence.block_hashes[index] + manager.suffix

    def without_duplicates(self, prefills: list[Sequence]) -> list[Sequence]:
        """Leave out each prefill whose next block an earlier one will compute, or that waits for a load."""
        kept = []
        next_hashes: set[bytes] = set()
        for sequence in prefills:
            if sequence.loading or any(manager.waits_for_hit(sequence, prefills) for manager in self._managers):
                continue
            index, offset = divmod(sequence.computed_tokens, self._block_tokens)
            if index < self._shareable_blocks(sequence.block_hashes, sequence.request):
                block_hash = sequence.block_hashes[index]
                if block_hash in next_hashes and offset == 0:  # One that has begun its own copy must finish it.
                    continue
                next_hashes.add(block_hash)
            kept.append(sequence)
        return kept

    def longest_span(self, sequence: Sequence, start: int) -> int:
        """Return the most tokens that a span which begins at this position may have."""
        return min(manager.span_end(sequence, start) for manager in self._managers) - start

    def has_room(self, blocks: int) -> bool:
        """Return whether every group could have so many more blocks."""
        for pool, managers in self._pools:  # noqa: SIM110 - A generator would cost more than all of `allocate`.
            if len(managers) * blocks > pool.available:
                return False
        return True

    def allocate(self, sequence: Sequence, tokens: int) -> bool:
        """Give a sequence blocks for its first `tokens`, its reserved ones first. Return False if there are too few.

        The new tokens must be within `longest_span`.
        """
        blocks = self._blocks_for(tokens) - sequence.blocks
        if blocks <= 0:
            return True
        unreserved = blocks - sequence.reserved_blocks
        if unreserved < 0:
            sequence.reserved_blocks -= blocks
        elif self.has_room(unreserved):
            for pool, managers in self._pools:
                pool.reserve(len(managers) * unreserved)
            if sequence.reserved_blocks:
                self._end_reservations(sequence)
        else:
            return False
        sequence.blocks += blocks
        for manager in self._managers:
            manager.allocate(sequence, blocks)
        return True

    def rewind(self, sequence: Sequence, tokens: int) -> None:
        """Count only a sequence's first `tokens` as computed, and free its later blocks.

        Later keys in its last block are overwritten before that block can be cached.
        """
        sequence.computed_tokens = tokens
        if sequence.blocks > self._blocks_for(tokens):
            sequence.blocks = self._blocks_for(tokens)
            for manager in self._managers:
                manager.rewind(sequence, sequence.blocks)

    def cache_full_blocks(self, sequence: Sequence, tokens: int) -> None:
        """Add the full blocks among the sequence's first `tokens` to the prefix cache."""
        indexes = range(sequence.num_cached_blocks, tokens // self._block_tokens)
        if self._hasher is None or not indexes:
            return
        self._hasher.extend(sequence, indexes.stop)
        for manager in self._managers:
            manager.cache_blocks(sequence, indexes)
        sequence.num_cached_blocks = indexes.stop

    def swap_out(self, sequence: Sequence, remainder: Request) -> WaitingKVState:
        """Copy a sequence to the host if every group can export it; otherwise it is recomputed later.

        The tokens that `remainder` must run again for their logits are left out.
        """
        tokens = min(sequence.computed_tokens, remainder.skippable_tokens)
        swaps = [manager.export_to_host(sequence, tokens) for manager in self._managers] if tokens else []
        host_blocks = tuple(swap.host_blocks if swap else () for swap in swaps)
        kv_state = WaitingKVState(sequence.block_hashes, tokens, host_blocks)
        if None in swaps or not any(host_blocks):
            self.discard(kv_state)
            return WaitingKVState(sequence.block_hashes)
        self._changes.copies += filter(None, swaps)
        return kv_state

    def discard(self, kv_state: WaitingKVState) -> None:
        """Free the host's blocks of a request that has left the queue."""
        for manager, host_blocks in zip(self._managers, kv_state.host_blocks, strict=False):
            manager.free_on_host(host_blocks)

    def free(self, sequence: Sequence) -> None:
        self._unreserve(sequence, sequence.reserved_blocks)
        for manager in reversed(self._managers):  # Windowed groups, which serve the fewest hits, are evicted first.
            manager.free(sequence)

    def _paged_managers(self, limits: Limits, first_group: int, groups: int) -> _SharedPool:
        number = limits.groups[first_group].pool
        pool = BlockPool(limits.blocks_in(number), self.holdings)
        shared = limits, pool, HostPool(limits.swap_blocks_in(number)), self._changes
        managers = []
        for group in range(first_group, first_group + groups):
            spec = limits.groups[group].spec
            assert isinstance(spec, AttentionSpec)
            managers.append(WindowManager(group, *shared, spec.window) if spec.window else PagedManager(group, *shared))
        return _SharedPool(pool, managers)

    def _longest_hit(
        self, hashes: list[bytes], first: int, request: Request, cached: list[Container[bytes]] | None = None
    ) -> int:
        """Return the blocks in the longest hit that all groups share. Each shortens the hit until all agree."""
        end = max(first, self._shareable_blocks(hashes, request))
        managers = cycle(self._managers)
        agreeing = 0
        while end > first and agreeing < len(self._managers):
            manager = next(managers)
            hit = manager.longest_hit(hashes, first, end, (cached or self._cached)[manager.pool_number])
            agreeing = agreeing + 1 if hit == end else 1
            end = hit
        return end

    def _use_hit(self, sequence: Sequence, blocks: int) -> None:
        for manager in self._managers:
            manager.use_hit(sequence, blocks)
        sequence.computed_tokens = blocks * self._block_tokens
        sequence.blocks = blocks
        sequence.num_cached_blocks = blocks

    def _end_reservations(self, sequence: Sequence) -> None:
        """Note that a prefill is about to take the last of its blocks."""
        for manager in self._windowed:
            manager.end_reservation(sequence, kept=sequence.reserved_blocks)
        sequence.reserved_blocks = 0

    def _unreserve(self, sequence: Sequence, blocks: int) -> None:
        sequence.reserved_blocks -= blocks
        for manager in self._paged:
            manager.unreserve(sequence, blocks)

    def _shareable_blocks(self, hashes: list[bytes], request: Request) -> int:
        """Count the blocks that may come from the cache: those that hold no token whose logits are needed."""
        return min(len(hashes), request.skippable_tokens // self._block_tokens)

    def _headroom_blocks(self, sequence: Sequence) -> int:
        """Count the blocks that the sequence needs for its headroom, beyond those that it holds or has reserved."""
        needed = self._blocks_for(sequence.length_after(self._headroom_tokens))
        return needed - sequence.blocks - sequence.reserved_blocks

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_tokens)
