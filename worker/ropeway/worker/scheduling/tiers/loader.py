"""Loads what the tiers hold of a new sequence's prefill into the device's prefix cache."""

from collections import ChainMap, Counter
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from ropeway.worker.scheduling.cache.coordinator import KVCacheCoordinator
from ropeway.worker.scheduling.cache.holdings import Tier
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.sequence import Sequence
from ropeway.worker.scheduling.tiers.disk_tier import DiskTier
from ropeway.worker.scheduling.tiers.host_tier import HostTier
from ropeway.worker.scheduling.tiers.in_flight import InFlight
from ropeway.worker.scheduling.tiers.rates import Rates
from ropeway.worker.scheduling.transfers import DiskBlock, Finished, Load, Lookup, Moves

_MIN_LOOKUP_BLOCKS = 4  # A lookup makes a sequence sit out an iteration, in which it could compute about so many.
_LOOKUP_TIMEOUT_SECONDS = 1.0


@dataclass(slots=True)
class _Loading:
    sequence: Sequence
    on_disk: list[dict[bytes, Any]] | None = None  # For each pool, the keys that its lookup found.
    taken: tuple[int, ...] = ()  # For each pool, the blocks that its load is filling.


class _Missing(NamedTuple):
    """The keys that one pool lacks for a hit."""

    tier: HostTier
    from_host: list[bytes]
    from_disk: list[bytes]


class Loader:
    """A sequence sits out iterations while it loads. It has one lookup and one load, and computes whatever is left.

    A load fills blocks that the sequence has reserved. They are then cached, and it finds them as it would any hit.
    """

    def __init__(
        self,
        limits: Limits,
        cache: KVCacheCoordinator,
        hosts: list[HostTier],
        disks: list[DiskTier],
        rates: Rates,
        in_flight: InFlight,
    ) -> None:
        assert limits.tiers is not None
        self.loaded_tokens: Counter[Tier] = Counter()
        self._block_bytes = limits.tiers.block_bytes
        self._block_tokens = limits.block_tokens
        self._cache = cache
        self._hosts = hosts
        self._disks = disks
        self._rates = rates
        self._in_flight = in_flight
        self._loading: dict[int, _Loading] = {}  # By sequence id.
        self._due: list[_Loading] = []  # Those that have no transfer in flight.
        self._arriving: list[set[bytes]] = [set() for _ in hosts]  # For each pool, the keys that are being loaded.

    def add(self, sequence: Sequence) -> None:
        sequence.loading = True
        self._loading[sequence.id] = _Loading(sequence)
        self._due.append(self._loading[sequence.id])

    def forget(self, sequence: Sequence) -> None:
        """The sequence has given back its reservations, but the blocks of its load are not free until that finishes."""
        if loading := self._loading.pop(sequence.id, None):
            self._reserve_again(loading)

    def start_due(self) -> None:
        due, self._due = self._due, []
        for loading in due:
            if loading.sequence.id in self._loading:
                self._advance(loading)

    def _advance(self, loading: _Loading) -> None:
        sequence = loading.sequence
        sequence.loading = False
        self._cache.reuse_cached_blocks(sequence)  # Another's load may have brought them.
        sequence.loading = True
        first, offset = divmod(sequence.computed_tokens, self._block_tokens)
        if offset:  # It was swapped in.
            self._end(sequence)
            return
        in_memory = [ChainMap(each.device.cached_blocks, each.host.cached_blocks, each.saving) for each in self._hosts]
        hits = [self._cache.longest_hit_in(in_memory, sequence)]
        if loading.on_disk:
            anywhere = list(map(ChainMap, in_memory, loading.on_disk))
            hits.insert(0, self._cache.longest_hit_in(anywhere, sequence))
        elif self._disks and self._look_up(loading, hits[0]):
            return

        for hit in (each for each in hits if each > first):
            missing = self._missing(sequence, hit)
            tokens = (hit - first) * self._block_tokens
            if self._must_wait(missing):
                self._due.append(loading)
                return
            if self._rates.beats_computing(self._sizes(missing), tokens):
                self._load(loading, missing, self._rates.timeout(tokens))
                return
        self._end(sequence)

    def _look_up(self, loading: _Loading, first: int) -> bool:
        """Ask the folder for the blocks after the `first`, unless there are too few. Return whether it was asked."""
        request = loading.sequence.request
        hashes = loading.sequence.block_hashes[first : request.skippable_tokens // self._block_tokens]
        if len(hashes) < _MIN_LOOKUP_BLOCKS:
            return False
        scope = request.scheduling.cache_scope
        lookup = Lookup(self._in_flight.next_id(), scope, tuple(hashes), self._cache.suffixes, _LOOKUP_TIMEOUT_SECONDS)
        self._in_flight.start(lookup, partial(self._looked_up, loading, lookup))
        return True

    def _looked_up(self, loading: _Loading, lookup: Lookup, finished: Finished) -> None:
        loading.on_disk = [{} for _ in self._hosts]
        asked = product(lookup.hashes, lookup.groups)
        for (block_hash, (pool, suffix)), found in zip(asked, finished.results, strict=False):
            self._disks[pool].note(block_hash + suffix, found)
            if found:
                loading.on_disk[pool][block_hash + suffix] = None
        self._due.append(loading)

    def _missing(self, sequence: Sequence, hit: int) -> list[_Missing]:
        missing = [_Missing(tier, [], []) for tier in self._hosts]
        for pool, key in self._cache.keys_of_hit(sequence, sequence.blocks, hit):
            tier, from_host, from_disk = missing[pool]
            if key in tier.device.cached_blocks:
                tier.device.touch(key)  # Or the load might evict it.
            else:
                (from_host if key in tier.host.cached_blocks else from_disk).append(key)
        return missing

    def _must_wait(self, missing: list[_Missing]) -> bool:
        """Return whether a key is on its way to the host or the device, or other loads hold all rows for snapshots."""
        for tier, from_host, from_disk in missing:
            keys = from_host + from_disk
            if not (self._arriving[tier.number].isdisjoint(keys) and tier.saving.keys().isdisjoint(from_disk)):
                return True
            if not self._cache.is_reserved(tier.number) and tier.device.available < len(keys):
                return True
        return False

    def _sizes(self, missing: list[_Missing]) -> dict[Tier, int]:
        return {
            Tier.HOST: sum(len(each.from_host) * self._block_bytes[each.tier.number] for each in missing),
            Tier.DISK: sum(len(each.from_disk) * self._block_bytes[each.tier.number] for each in missing),
        }

    def _load(self, loading: _Loading, missing: list[_Missing], timeout: float) -> None:
        scope = loading.sequence.request.scheduling.cache_scope
        moves = []
        reads: list[DiskBlock] = []
        for tier, from_host, from_disk in missing:
            keys = from_host + from_disk
            host_blocks = tuple(tier.host.cached_blocks[key] for key in from_host)
            for host_block in host_blocks:
                tier.host.share(host_block)
            if not self._cache.is_reserved(tier.number):
                tier.device.reserve(len(keys))
            blocks = dict(zip(keys, tier.take_for_load(len(keys)), strict=True))
            self._arriving[tier.number].update(keys)
            moves.append(Moves(tier.number, tuple(blocks[key] for key in from_host), host_blocks))
            reads += [DiskBlock(tier.number, key, scope, blocks[key]) for key in from_disk]
        loading.taken = tuple(len(each.from_host) + len(each.from_disk) for each in missing)
        load = Load(self._in_flight.next_id(), tuple(moves), tuple(reads), timeout)
        self._in_flight.start(load, partial(self._loaded, loading, missing, load))

    def _loaded(self, loading: _Loading, missing: list[_Missing], load: Load, finished: Finished) -> None:
        copied, *read = finished.results or (False,)
        for (tier, from_host, from_disk), moves in zip(missing, load.from_host, strict=True):
            self._arriving[tier.number].difference_update(from_host, from_disk)
            for key, block in zip(from_host if copied else (), moves.blocks, strict=False):
                tier.device.cache_block(block, key)
            tier.host.release(list(moves.host_blocks))
        for (pool, key, _, block), whole in zip(load.from_disk, read, strict=False):
            self._disks[pool].note(key, whole)
            if whole:
                self._hosts[pool].device.cache_block(block, key)
        for tier, moves in zip(self._hosts, load.from_host, strict=True):
            tier.device.release([*moves.blocks, *(each.block for each in load.from_disk if each.pool == tier.number)])

        sizes = self._sizes(missing)
        sizes[Tier.DISK] = sum(self._block_bytes[each.pool] for each in load.from_disk[: len(read)])
        slowest = Tier.DISK if load.from_disk else Tier.HOST
        self._rates.observe_load(slowest, sizes[slowest], finished.seconds)
        sequence = loading.sequence
        if sequence.id in self._loading:
            before = sequence.computed_tokens
            self._reserve_again(loading)
            self._end(sequence)
            self._count(sequence.computed_tokens - before, sizes)

    def _reserve_again(self, loading: _Loading) -> None:
        for tier, count in zip(self._hosts, loading.taken, strict=False):
            if self._cache.is_reserved(tier.number):
                tier.device.reserve(count)

    def _count(self, tokens: int, sizes: dict[Tier, int]) -> None:
        from_disk = tokens * sizes[Tier.DISK] // max(1, sum(sizes.values()))
        self.loaded_tokens.update({Tier.HOST: tokens - from_disk, Tier.DISK: from_disk})

    def _end(self, sequence: Sequence) -> None:
        del self._loading[sequence.id]
        sequence.loading = False
        self._cache.reuse_cached_blocks(sequence)
        if self._disks and sequence.num_cached_blocks:
            scope = sequence.request.scheduling.cache_scope
            for pool, key in self._cache.keys_of_hit(sequence, 0, sequence.num_cached_blocks):
                self._disks[pool].refresh(key, scope)
