"""The memory behind a pool of blocks, and behind the host's pool that they are swapped to."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ropeway.kernels.eight_bit import LIMITS
from ropeway.kernels.interface import BLOCK_TOKENS, Kernels, KVCache
from ropeway.worker.cache_specs import AttentionSpec
from ropeway.worker.execution.transfer import staging, upload
from ropeway.worker.scheduling.cache.host_pool import runs_of

_SLAB_BYTES = 256 << 20
SWAP_BUFFER_BYTES = 64 << 20  # Copying this much keeps the bus busy for far longer than its launches take.
_WORD = torch.int64  # Copies move every format as words, which all of torch's indexing kernels support.


class BlockMemory:
    """Owns the KV tensors and the swap pool. A block has room for one group of layers.

    Nothing is initialised: no kernel uses an unwritten position, and on a CPU untouched pages are free.
    """

    def __init__(self, spec: AttentionSpec, layers: int, kernels: Kernels, blocks: int, swap_blocks: int = 0) -> None:
        shape = layers, 2, blocks, spec.kv_heads, BLOCK_TOKENS
        pools = [kernels.allocate((*shape, spec.head_dim), kernels.kv_dtype)]
        if kernels.kv_dtype in LIMITS:
            pools.append(kernels.allocate(shape, torch.float32))  # These are the scales.
        self.caches = [KVCache(*(half for pool in pools for half in pool[layer])) for layer in range(layers)]
        self._pools = [pool.flatten(3).flatten(0, 1).view(_WORD) for pool in pools]  # [2 * layers, blocks, words]
        self._device = kernels.device
        self._buffer_blocks = 0  # On a CPU, a swap buffer would save no launch and copy every byte twice.
        if kernels.name == "cuda":
            block_bytes = sum(pool.nbytes for pool in pools) // blocks
            self._buffer_blocks = min(swap_blocks, max(1, SWAP_BUFFER_BYTES // block_bytes))
        self._swappers = [_Swapper(pool, swap_blocks, self._buffer_blocks) for pool in self._pools if swap_blocks]
        self._rows_of_block_0 = np.arange(2 * layers) * blocks

    def copy_blocks(self, sources: Tensor, targets: Tensor) -> None:
        for pool in self._pools:
            pool.index_copy_(1, targets, pool.index_select(1, sources))

    def swap(self, to_host: bool, blocks: tuple[int, ...], host_blocks: tuple[int, ...]) -> None:
        if not self._buffer_blocks:
            for swapper in self._swappers:
                swapper.copy_each_block(to_host, blocks, host_blocks)
            return
        for start in range(0, len(blocks), self._buffer_blocks):
            group = slice(start, start + self._buffer_blocks)
            rows = upload(np.add.outer(blocks[group], self._rows_of_block_0).ravel(), torch.int64, self._device)
            for swapper in self._swappers:
                swapper.copy_through_buffer(to_host, rows, host_blocks[group])


class _Swapper:
    """Moves the keys and values of blocks, or their scales, between the device's pool and the host's.

    On the device a block is a row for each layer's keys and a row for its values, and those rows lie far apart.
    In the host's pool and in the swap buffer they are adjacent, so a run of blocks is one contiguous copy.
    """

    def __init__(self, pool: Tensor, swap_blocks: int, buffer_blocks: int) -> None:
        self._pool = pool
        rows, _, words = self._pool.shape
        self._buffer = self._pool.new_empty(buffer_blocks, rows, words)
        # A slab is just under a power of two in size, since torch rounds pinned memory up to one.
        self._slab_blocks = max(1, _SLAB_BYTES // (rows * words * _WORD.itemsize))
        sizes = [min(self._slab_blocks, swap_blocks - at) for at in range(0, swap_blocks, self._slab_blocks)]
        self._slabs = [staging((size, rows, words), _WORD, pool.device) for size in sizes]

    def copy_each_block(self, to_host: bool, blocks: tuple[int, ...], host_blocks: tuple[int, ...]) -> None:
        for block, host_block in zip(blocks, host_blocks, strict=True):
            slab, at = divmod(host_block, self._slab_blocks)
            on_device = self._pool[:, block]
            on_host = self._slabs[slab][at]
            if to_host:
                on_host.copy_(on_device)
            else:
                on_device.copy_(on_host)

    def copy_through_buffer(self, to_host: bool, rows: Tensor, host_blocks: tuple[int, ...]) -> None:
        """Gather the pool's `rows` and download them, or upload and scatter them. They must fit in the buffer."""
        pool = self._pool.flatten(0, 1)
        buffer = self._buffer[: len(host_blocks)]
        host_runs = list(self._host_runs(host_blocks))
        buffer_runs = buffer.split([len(run) for run in host_runs])
        if to_host:
            torch.index_select(pool, 0, rows, out=buffer.flatten(0, 1))
            for on_host, on_device in zip(host_runs, buffer_runs, strict=True):
                on_host.copy_(on_device, non_blocking=True)
        else:
            for on_host, on_device in zip(host_runs, buffer_runs, strict=True):
                on_device.copy_(on_host, non_blocking=True)
            pool.index_copy_(0, rows, buffer.flatten(0, 1))

    def _host_runs(self, host_blocks: tuple[int, ...]) -> Iterator[Tensor]:
        """Yield the memory of the blocks, in order, in pieces that end where a run or a slab does."""
        for run in runs_of(host_blocks):
            while run:
                slab, at = divmod(run.start, self._slab_blocks)
                piece = self._slabs[slab][at : at + len(run)]
                yield piece
                run = run[len(piece) :]
