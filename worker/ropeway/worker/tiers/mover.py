"""Runs one rank's part of the plans' transfers, on threads."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ropeway.kernels.interface import Kernels
from ropeway.worker.cache_specs import CacheGroup
from ropeway.worker.execution.block_copier import BlockCopier
from ropeway.worker.scheduling.limits import TierLimits
from ropeway.worker.scheduling.transfers import Finished, Load, Lookup, Moves, Save, Touch, Transfer, Write
from ropeway.worker.tiers.disk_blocks import DiskBlocks
from ropeway.worker.tiers.folder import BlockFolder
from ropeway.worker.tiers.lane import Lane
from ropeway.worker.tiers.streams import SideStream, mark

_log = logging.getLogger(__name__)


class Mover:
    """Copies, lookups, reads and writes each have a thread, so none waits for another kind.

    Every load passes through the copies' thread, so it follows the saves of the blocks that it overwrites.
    """

    def __init__(
        self,
        parts: Sequence[Sequence[Tensor]],
        groups: Sequence[CacheGroup],
        limits: TierLimits,
        kernels: Kernels,
        folder: BlockFolder | None,
        report: Callable[[Finished], None],
    ) -> None:
        """`parts` has each pool's memory on the device. `report` is called on the threads."""
        self._device = kernels.device
        self._report = report
        self._hosts = [BlockCopier(each, kernels, size) for each, size in zip(parts, limits.host_blocks, strict=True)]
        self._stream = SideStream(kernels.device)
        self._disk = DiskBlocks(folder, parts, groups, kernels) if folder else None
        self._copies = Lane("kv-copy")
        self._lookups = Lane("kv-lookup")
        self._reads = Lane("kv-read")
        self._writes = Lane("kv-write")
        self._touches = Lane("kv-touch")

    def start(self, transfers: Sequence[Transfer]) -> None:
        """Start transfers after all that the device has been given so far."""
        launched = mark(self._device)
        now = time.monotonic()
        for transfer in transfers:
            match transfer:
                case Save(_, moves):
                    self._run(self._copies, transfer, partial(self._copy, True, [moves], launched))
                case Load(_, moves, from_disk=()):
                    self._run(self._copies, transfer, partial(self._copy, False, moves, launched))
                case Load(_, moves):
                    copied = self._copies.submit(partial(self._copy, False, moves, launched))
                    self._run(self._reads, transfer, partial(self._read, transfer, copied.result, now))
                case Lookup():
                    self._run(self._lookups, transfer, partial(self._look_up, transfer, now))
                case Write():
                    self._run(self._writes, transfer, partial(self._write, transfer))
                case Touch():
                    self._run(self._touches, transfer, partial(self._touch, transfer))

    def _run(self, lane: Lane, transfer: Transfer, job: Callable[[], list[bool]]) -> None:
        def run_and_report() -> None:
            began = time.monotonic()
            results = []
            try:
                results = job()
            except Exception:
                _log.exception("A transfer of KV blocks failed, so their tokens are computed")
            self._report(Finished(transfer.id, tuple(results), time.monotonic() - began))

        lane.submit(run_and_report)

    def _copy(self, to_host: bool, moves: Sequence[Moves], after: Any) -> list[bool]:
        with self._stream.copying(after):
            for pool, blocks, host_blocks in moves:
                self._hosts[pool].copy(to_host, blocks, host_blocks)
        return [True]

    def _read(self, load: Load, wait_for_copies: Callable[[], list[bool]], started_at: float) -> list[bool]:
        assert self._disk is not None
        return wait_for_copies() + self._disk.read(load.from_disk, started_at + load.timeout)

    def _look_up(self, lookup: Lookup, started_at: float) -> list[bool]:
        assert self._disk is not None
        return self._disk.look_up(lookup, started_at + lookup.timeout)

    def _touch(self, touch: Touch) -> list[bool]:
        assert self._disk is not None
        for scope, keys in touch.prefixes:
            self._disk.touch(scope, keys)
        return []

    def _write(self, write: Write) -> list[bool]:
        assert self._disk is not None
        return [self._disk.write(block, self._hosts[block.pool]) for block in write.blocks]
