"""Looks blocks up in the folder, reads them to the device and writes them from the host."""

import logging
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from fractions import Fraction
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

from torch import Tensor

from ropeway.kernels.interface import Kernels
from ropeway.protos.block_hashes import HASH_BYTES
from ropeway.worker.cache_specs import CacheGroup, by_pool
from ropeway.worker.execution.block_copier import BlockCopier, bytes_of_block
from ropeway.worker.scheduling.cache.manager import suffix_of
from ropeway.worker.scheduling.transfers import DiskBlock, Lookup
from ropeway.worker.tiers.folder import BlockFolder
from ropeway.worker.tiers.lane import Lane
from ropeway.worker.tiers.streams import SideStream

_log = logging.getLogger(__name__)
Value = TypeVar("Value")
_READ_BUFFER_BYTES = 16 << 20  # For each pool.
_READERS = 4  # A network file system answers several reads as soon as one.
_HASHES_PER_CALL = 64
_WARNING_INTERVAL_SECONDS = 60.0


class DiskBlocks:
    """A lookup or a read ends by its deadline with what it has so far, since other threads call the file system.

    While a call that was given up on still hangs, they all miss at once. That call can touch only the read buffer.
    One thread may look up while another reads and a third writes.
    """

    def __init__(
        self, folder: BlockFolder, parts: Sequence[Sequence[Tensor]], groups: Sequence[CacheGroup], kernels: Kernels
    ) -> None:
        self._folder = folder
        room = [len(first.layers) for first, *_ in by_pool(groups)]
        # For each key's suffix, the part of a block that its group's layers fill.
        self._shares = {suffix_of(at): Fraction(len(each.layers), room[each.pool]) for at, each in enumerate(groups)}
        self._part_counts = [len(each) for each in parts]
        self._buffer_blocks = [max(1, _READ_BUFFER_BYTES // bytes_of_block(each)) for each in parts]
        self._buffers = [BlockCopier(each, kernels, n) for each, n in zip(parts, self._buffer_blocks, strict=True)]
        self._stream = SideStream(kernels.device)
        self._callers = Lane("kv-disk-call", _READERS + 1)
        self._hanging: set[Future[Any]] = set()
        self._next_warning = 0.0
        weakref.finalize(self, folder.close)

    def look_up(self, lookup: Lookup, deadline: float) -> list[bool]:
        results: list[bool] = []
        for start in range(0, len(lookup.hashes), _HASHES_PER_CALL):
            hashes = lookup.hashes[start : start + _HASHES_PER_CALL]
            for found in self._call([partial(self._find, lookup, hashes)], deadline):
                results += found
            if len(results) < (start + len(hashes)) * len(lookup.groups):
                break
        return results

    def read(self, blocks: Sequence[DiskBlock], deadline: float) -> list[bool]:
        """Stop after the piece in which a block is missing, since the hit ends there."""
        results: list[bool] = []
        for pool, group in groupby(blocks, key=lambda each: each.pool):
            own, size = list(group), self._buffer_blocks[pool]
            for start in range(0, len(own), size):
                piece = own[start : start + size]
                read = self._read_piece(piece, deadline)
                results += read
                if sum(read) < len(piece):
                    return results
        return results

    def write(self, block: DiskBlock, host: BlockCopier) -> bool:
        parts = enumerate(self._own_bytes(block.key, host, block.block))
        return all(self._folder.write(block.scope, _file_key(block.pool, block.key, at), data) for at, data in parts)

    def touch(self, scope: str, keys: Sequence[tuple[int, bytes]]) -> None:
        files = [_file_key(pool, key, part) for pool, key in keys for part in range(self._part_counts[pool])]
        self._folder.touch(scope, files)

    def _own_bytes(self, key: bytes, host: BlockCopier, host_block: int) -> list[memoryview]:
        """Leave out the layers that a small group lacks, which may still hold another tenant's keys and values."""
        share = self._shares[key[HASH_BYTES:]]
        return [part[: int(share * part.nbytes)] for part in host.host_bytes(host_block)]

    def _find(self, lookup: Lookup, hashes: Sequence[bytes]) -> list[bool]:
        results: list[bool] = []
        for block_hash in hashes:
            row = [self._folder.has(lookup.scope, _file_key(pool, block_hash + end, 0)) for pool, end in lookup.groups]
            if not row[0]:
                break
            results += row
        return results

    def _read_piece(self, blocks: Sequence[DiskBlock], deadline: float) -> list[bool]:
        buffer = self._buffers[blocks[0].pool]
        share = -(-len(blocks) // _READERS)
        calls = [partial(self._fill, buffer, blocks[at : at + share], at) for at in range(0, len(blocks), share)]
        results = [whole for each in self._call(calls, deadline) for whole in each]
        places = [place for place, whole in enumerate(results) if whole]
        with self._stream.copying():
            buffer.copy(False, [blocks[place].block for place in places], places)
        return results

    def _fill(self, buffer: BlockCopier, blocks: Sequence[DiskBlock], first_place: int) -> list[bool]:
        results = []
        for place, (pool, key, scope, _) in enumerate(blocks, first_place):
            parts = enumerate(self._own_bytes(key, buffer, place))
            results.append(all(self._folder.read(scope, _file_key(pool, key, at), into) for at, into in parts))
        return results

    def _call(self, calls: Sequence[Callable[[], Value]], deadline: float) -> list[Value]:
        """Return the results of all the calls, or none if any is late."""
        if self._hanging or time.monotonic() >= deadline:
            return []
        futures = [self._callers.submit(call) for call in calls]
        _, late = wait(futures, deadline - time.monotonic())
        if not late:
            return [future.result() for future in futures]
        for future in late:
            self._hanging.add(future)
            future.add_done_callback(self._hanging.discard)
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARNING_INTERVAL_SECONDS
            _log.warning("--kv-disk is slower than computing, or does not answer, so tokens are computed")
        return []


def _file_key(pool: int, key: bytes, part: int) -> bytes:
    """An 8-bit block has two parts, its values and its scales, and each is a file."""
    return key + bytes([pool, part])
