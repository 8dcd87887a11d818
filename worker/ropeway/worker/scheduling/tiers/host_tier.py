"""Copies one pool's blocks to the host, ahead of their eviction from the device."""

from collections.abc import Callable, Iterable
from functools import partial

from ropeway.worker.scheduling.cache.block_pool import BlockPool
from ropeway.worker.scheduling.tiers.in_flight import InFlight
from ropeway.worker.scheduling.transfers import Finished, Moves, Save


class HostTier:
    """A save does not hold its blocks on the device, so it never costs a sequence its room.

    If an iteration takes a block before the save has finished, the copy may be torn, and is thrown away.
    """

    def __init__(self, number: int, device: BlockPool, host: BlockPool, lead: int, in_flight: InFlight) -> None:
        """Blocks are saved when they are `lead` places from eviction. With 0, they are saved only when asked for."""
        self.number = number
        self.device = device
        self.host = host
        self.saving: dict[bytes, int] = {}  # The host's block for each key that is on its way there.
        self.on_save_ended: Callable[[list[bytes]], None] | None = None
        self._lead = lead
        self._in_flight = in_flight
        self._lined_up = 0  # How many blocks have ever joined the line for eviction.
        self._unsaved: dict[bytes, int] = {}  # For each key in line that is still on its way, how many joined before.
        device.eviction_listeners.append(self._evicted)

    def spare_blocks(self) -> int | None:
        """Return how many blocks can be taken before one whose save is unfinished, or None if there is no such one.

        All that joined the line after it are counted as still there, which errs low and needs no search.
        """
        if not self._unsaved:
            return None
        from_first_unsaved = self._lined_up - next(iter(self._unsaved.values()))
        return max(0, self.device.next_in_line - from_first_unsaved)

    def save_ahead(self) -> None:
        """Save half as many more than are due, so that there are few transfers."""
        if self.device.next_in_line < self._lead:
            self._save_next(self._lead + self._lead // 2)

    def take_for_load(self, count: int) -> list[int]:
        """Take reserved blocks for a load that follows. It waits for earlier saves, so these stay valid."""
        if self._lead:
            self._save_next(count)
        saving, self.saving = self.saving, {}
        blocks = [self.device.take() for _ in range(count)]
        self.saving = saving
        return blocks

    def save(self, keys: Iterable[bytes]) -> None:
        """Start to copy those of these cached blocks that the host lacks, for as long as it has room."""
        host = self.host
        started = {}
        for key in keys:
            if key in host.cached_blocks:
                host.touch(key)
            elif key not in self.saving and host.reserve(1):
                started[key] = self.saving[key] = host.take()
        if started:
            moves = Moves(self.number, tuple(self.device.cached_blocks[key] for key in started), (*started.values(),))
            self._in_flight.start(Save(self._in_flight.next_id(), moves), partial(self._saved, started))

    def _save_next(self, count: int) -> None:
        keys = self.device.line_up(count)
        self.save(keys)
        for number, key in enumerate(keys, self._lined_up):
            if key in self.saving:
                self._unsaved.setdefault(key, number)
        self._lined_up += len(keys)

    def _saved(self, host_blocks: dict[bytes, int], finished: Finished) -> None:
        for key, host_block in host_blocks.items():
            if self.saving.get(key) == host_block:
                del self.saving[key]
                self._unsaved.pop(key, None)
                if any(finished.results):
                    self.host.cache_block(host_block, key)
            self.host.release([host_block])
        if self.on_save_ended:
            self.on_save_ended(list(host_blocks))

    def _evicted(self, key: bytes) -> None:
        self.saving.pop(key, None)
        self._unsaved.pop(key, None)
