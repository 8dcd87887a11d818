"""The tiers, as the scheduler sees them."""

from ropeway.worker.scheduling.cache.block_pool import BlockPool
from ropeway.worker.scheduling.cache.coordinator import KVCacheCoordinator
from ropeway.worker.scheduling.cache.holdings import Tier
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.sequence import Sequence
from ropeway.worker.scheduling.tiers.disk_tier import DiskTier
from ropeway.worker.scheduling.tiers.host_tier import HostTier
from ropeway.worker.scheduling.tiers.in_flight import InFlight
from ropeway.worker.scheduling.tiers.loader import Loader
from ropeway.worker.scheduling.tiers.rates import Rates
from ropeway.worker.scheduling.tiers.used_prefixes import UsedPrefixes
from ropeway.worker.scheduling.transfers import FinishedTransfers, Transfer

_LEAD_ITERATIONS = 3  # A save is seen to have finished within so many plans, if the bus keeps up.
_POLL_SECONDS = 0.001  # While a request waits for a transfer.
_IDLE_POLL_SECONDS = 0.01
_STALL_SECONDS = 5.0  # A worker with no requests does not stay up for a folder that has been silent so long.


class Tiers:
    def __init__(self, limits: Limits, cache: KVCacheCoordinator, finished: FinishedTransfers) -> None:
        sizes = limits.tiers
        assert sizes is not None
        self.rates = Rates()
        self.finishes_transfers = True  # Whether a worker with no requests stays up for them.
        self._block_tokens = limits.block_tokens
        self._in_flight = InFlight(finished)
        self._hosts: list[HostTier] = []
        self._disks: list[DiskTier] = []
        self._paged: list[tuple[HostTier, int]] = []  # With the number of each one's groups.
        iteration_blocks = -(-limits.max_num_batched_tokens // limits.block_tokens)
        for number, device in enumerate(cache.pools):
            groups = sum(group.pool == number for group in limits.groups)
            host = BlockPool(sizes.host_blocks[number], cache.holdings, Tier.HOST)
            lead = _LEAD_ITERATIONS * groups * iteration_blocks if cache.is_reserved(number) else -(-device.size // 4)
            tier = HostTier(number, device, host, lead if sizes.keeps_evicted else 0, self._in_flight)
            self._hosts.append(tier)
            if cache.is_reserved(number):
                self._paged.append((tier, groups))
            if sizes.disk_bytes:
                capacity = sizes.disk_bytes // sizes.block_bytes[number]
                self._disks.append(DiskTier(tier, capacity, cache.holdings, self._in_flight, lambda: self.rates.now))
        self.loader = Loader(limits, cache, self._hosts, self._disks, self.rates, self._in_flight)
        self._used = UsedPrefixes(cache, self._in_flight)
        self._progress_at = 0.0
        self._paused = False  # Whether the last plan computed nothing.

    @property
    def busy(self) -> bool:
        """Whether blocks are still on their way somewhere, and worth waiting for."""
        if not self.finishes_transfers:
            return False
        if not self._in_flight:
            return any(disk.backlog for disk in self._disks)
        return self.rates.now - self._progress_at < _STALL_SECONDS

    def ready_at(self, otherwise: float, has_requests: bool) -> float:
        """Return when to plan again. A plan with no tokens is repeated only as often as transfers are polled."""
        if not self._paused:
            return self.rates.now if self.busy else otherwise
        if has_requests:
            return self.rates.now + _POLL_SECONDS if self._in_flight else otherwise
        return self.rates.now + _IDLE_POLL_SECONDS if self.busy else otherwise

    def collect(self, now: float) -> None:
        """Take in the transfers that have finished. Call this first in a plan."""
        self.rates.now = now
        if not self._in_flight or self._in_flight.collect():
            self._progress_at = now

    def start_due(self) -> None:
        """Call this before the plan's chunks are cached, since their blocks are written only after transfers start."""
        for disk in self._disks:
            disk.write_backlog()
        self._used.start_due(self.rates.now)
        self.loader.start_due()
        for host in self._hosts:
            host.save_ahead()

    def retire(self, sequence: Sequence) -> None:
        self.loader.forget(sequence)
        if self._disks:
            self._used.add(sequence)

    def prefill_budget(self, budget: int) -> int:
        """Hold prefills back from blocks that are still being saved. Decodes take few, and never wait."""
        for tier, groups in self._paged:
            if (spare := tier.spare_blocks()) is not None:
                budget = min(budget, spare // groups * self._block_tokens)
        return budget

    def take_transfers(self, computes: bool) -> tuple[Transfer, ...]:
        """Return the transfers that the plan starts."""
        self._paused = not computes
        return self._in_flight.take_planned()
