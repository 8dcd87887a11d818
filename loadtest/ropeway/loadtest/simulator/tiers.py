"""Prices the transfers between a simulated worker's device and its tiers. No bytes move, and no file is written."""

from collections import OrderedDict
from collections.abc import Iterable
from functools import partial
from itertools import takewhile

from ropeway.loadtest.simulator.clock import VirtualClock
from ropeway.loadtest.simulator.devices import Device
from ropeway.loadtest.simulator.runner import ConstantRunner
from ropeway.worker.scheduling.limits import TierLimits
from ropeway.worker.scheduling.plan import Plan
from ropeway.worker.scheduling.transfers import Finished, FinishedTransfers, Load, Lookup, Moves, Save, Touch, Write

_FILE_SECONDS = 20e-6  # To find a file, whether or not it is then read or written. This is assumed.


class VirtualFolder:
    """Stands for one rank's part of the folder that all workers share. It evicts the least recently used blocks."""

    def __init__(self, max_bytes: int) -> None:
        self.sizes: OrderedDict[bytes, int] = OrderedDict()  # By key.
        self._free_bytes = max_bytes

    def use(self, key: bytes, size: int) -> None:
        """Add a block if it is missing, and count it as used."""
        self._free_bytes += self.sizes.pop(key, 0) - size
        self.sizes[key] = size
        while self._free_bytes < 0:
            self._free_bytes += self.sizes.popitem(last=False)[1]


class TieredRunner(ConstantRunner):
    """Runs transfers in a queue for each kind, as a worker's threads do.

    What the folder has is settled when a transfer is queued, except that a block is there only once it is written.
    """

    def __init__(
        self,
        limits: TierLimits,
        device: Device,
        folder: VirtualFolder,
        clock: VirtualClock,
        finished: FinishedTransfers,
    ) -> None:
        super().__init__()
        self._block_bytes = limits.block_bytes
        self._device = device
        self._folder = folder
        self._clock = clock
        self._finished = finished
        self._free_at = dict.fromkeys(("copy", "lookup", "read", "write", "touch"), 0.0)

    def launch_forward(self, plan: Plan) -> None:
        self.launch_transfers(plan)
        super().launch_forward(plan)

    def launch_transfers(self, plan: Plan) -> None:
        for transfer in plan.transfers:
            match transfer:
                case Save():
                    self._queue("copy", transfer.id, [True], self._copy_seconds([transfer.moves]))
                case Load(from_disk=()):
                    self._queue("copy", transfer.id, [True], self._copy_seconds(transfer.from_host))
                case Load():
                    self._read(transfer)
                case Lookup():
                    self._look_up(transfer)
                case Write():
                    self._write(transfer)
                case Touch():
                    self._touch(transfer)

    def _look_up(self, lookup: Lookup) -> None:
        rows = ([each + suffix in self._folder.sizes for _, suffix in lookup.groups] for each in lookup.hashes)
        results = [found for row in takewhile(lambda row: row[0], rows) for found in row]
        self._queue("lookup", lookup.id, results, (len(results) + 1) * _FILE_SECONDS)

    def _read(self, load: Load) -> None:
        """Read once the host's blocks are copied, and stop at a block that is missing or would come too late."""
        self._free_at["copy"] = self._start_of("copy") + self._copy_seconds(load.from_host)
        start = self._start_of("read")
        seconds = max(0.0, self._free_at["copy"] - start)
        results = [True]
        for pool, key, _, _ in load.from_disk:
            if start + seconds + self._file_seconds(pool) > self._clock.now() + load.timeout:
                break
            results.append(key in self._folder.sizes)
            if not results[-1]:
                break
            self._folder.use(key, self._block_bytes[pool])
            seconds += self._file_seconds(pool)
        self._queue("read", load.id, results, seconds)

    def _write(self, write: Write) -> None:
        def add_to_folder() -> None:
            for block in write.blocks:
                self._folder.use(block.key, self._block_bytes[block.pool])

        present = self._folder.sizes
        seconds = sum(_FILE_SECONDS if each.key in present else self._file_seconds(each.pool) for each in write.blocks)
        self._queue("write", write.id, [True] * len(write.blocks), seconds)
        self._clock.at(self._free_at["write"], add_to_folder)

    def _touch(self, touch: Touch) -> None:
        keys = [key for _, blocks in touch.prefixes for _, key in reversed(blocks)]
        for key in filter(self._folder.sizes.__contains__, keys):
            self._folder.sizes.move_to_end(key)
        self._queue("touch", touch.id, [], len(keys) * _FILE_SECONDS)

    def _queue(self, kind: str, transfer_id: int, results: list[bool], seconds: float) -> None:
        self._free_at[kind] = self._start_of(kind) + seconds
        self._clock.at(self._free_at[kind], partial(self._finished.add, Finished(transfer_id, tuple(results), seconds)))

    def _start_of(self, kind: str) -> float:
        return max(self._clock.now(), self._free_at[kind])

    def _copy_seconds(self, moves: Iterable[Moves]) -> float:
        size = sum(len(each.blocks) * self._block_bytes[each.pool] for each in moves)
        return size / self._device.host_bytes_per_second

    def _file_seconds(self, pool: int) -> float:
        return _FILE_SECONDS + self._block_bytes[pool] / self._device.disk_bytes_per_second
