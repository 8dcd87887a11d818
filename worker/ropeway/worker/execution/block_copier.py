"""Copies blocks between a pool on the device and memory on the host, for swap and for the tiers."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ropeway.kernels.interface import Kernels
from ropeway.worker.execution.transfer import pinned, upload
from ropeway.worker.scheduling.cache.host_pool import runs_of

COPY_BUFFER_BYTES = 64 << 20  # Copying this much keeps the bus busy for far longer than its launches take.


class BlockCopier:
    """Owns so many blocks on the host. A GPU copies on the current stream, and the host does not wait.

    A pool has one or two parts, such as values and their scales, each of shape [rows, blocks, words]. On the device a
    block's rows lie far apart. On the host and in the buffer they are adjacent, so a run of blocks is one copy.
    """

    def __init__(self, parts: Sequence[Tensor], kernels: Kernels, host_blocks: int) -> None:
        self._parts = parts
        self._device = kernels.device
        rows, blocks, _ = parts[0].shape
        shapes = [(rows, part.shape[2]) for part in parts]
        dtype = parts[0].dtype
        self._host = [pinned((host_blocks, *shape), dtype, kernels) for shape in shapes]
        self._buffer_blocks = 0  # On a CPU, or with one row, a buffer would save no launch and copy every byte twice.
        if kernels.name == "cuda" and rows > 1:
            self._buffer_blocks = min(host_blocks, max(1, COPY_BUFFER_BYTES // bytes_of_block(parts)))
        self._buffers = [parts[0].new_empty(self._buffer_blocks, *shape) for shape in shapes]
        self._rows_of_block_0 = np.arange(rows) * blocks

    def host_bytes(self, host_block: int) -> list[memoryview]:
        """Return the memory of each part of a block on the host."""
        return [host[host_block].numpy().data.cast("B") for host in self._host]

    def copy(self, to_host: bool, blocks: Sequence[int], host_blocks: Sequence[int]) -> None:
        if not self._buffer_blocks:
            for part, host in zip(self._parts, self._host, strict=True):
                for block, host_block in zip(blocks, host_blocks, strict=True):
                    _copy(to_host, part[:, block], host[host_block])
            return
        for start in range(0, len(blocks), self._buffer_blocks):
            piece = slice(start, start + self._buffer_blocks)
            self._copy_through_buffers(to_host, blocks[piece], host_blocks[piece])

    def _copy_through_buffers(self, to_host: bool, blocks: Sequence[int], host_blocks: Sequence[int]) -> None:
        """Gather the blocks' rows and download them, or upload and scatter them."""
        rows = upload(np.add.outer(blocks, self._rows_of_block_0).ravel(), torch.int64, self._device)
        runs = list(runs_of(host_blocks))
        for part, host, whole_buffer in zip(self._parts, self._host, self._buffers, strict=True):
            buffer = whole_buffer[: len(blocks)]
            if to_host:
                torch.index_select(part.flatten(0, 1), 0, rows, out=buffer.flatten(0, 1))
            for run, on_device in zip(runs, buffer.split([len(run) for run in runs]), strict=True):
                _copy(to_host, on_device, host[run.start : run.stop])
            if not to_host:
                part.flatten(0, 1).index_copy_(0, rows, buffer.flatten(0, 1))


def bytes_of_block(parts: Sequence[Tensor]) -> int:
    return sum(part[:, 0].nbytes for part in parts)


def _copy(to_host: bool, on_device: Tensor, on_host: Tensor) -> None:
    if to_host:
        on_host.copy_(on_device, non_blocking=True)
    else:
        on_device.copy_(on_host, non_blocking=True)
