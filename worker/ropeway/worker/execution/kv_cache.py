"""The memory behind the block pool, and behind the host's pool that blocks are swapped to."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ropeway.kernels.eight_bit import LIMITS
from ropeway.kernels.interface import BLOCK_TOKENS, Kernels, KVCache
from ropeway.worker.execution.state_memory import StateMemory
from ropeway.worker.execution.transfer import staging, upload
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.cache_groups import cache_groups
from ropeway.worker.models.layers.decoder_layer import Cache
from ropeway.worker.scheduling.cache.host_pool import runs_of

_SLAB_BYTES = 256 << 20
_SWAP_BUFFER_BYTES = 64 << 20  # Copying this much keeps the bus busy for far longer than its launches take.
_WORD = torch.int64  # Swap moves every format as words, which all of torch's indexing kernels support.


def _parts(config: ModelConfig, kernels: Kernels) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """A block's keys in one layer: their shape and format, and then those of their scales, if they have any."""
    rows = config.kv_heads, BLOCK_TOKENS
    return [((*rows, config.head_dim), kernels.kv_dtype)] + [(rows, torch.float32)] * (kernels.kv_dtype in LIMITS)


def block_bytes(config: ModelConfig, kernels: Kernels) -> int:
    layers = len(cache_groups(config)[0].layers)
    return 2 * layers * sum(math.prod(shape) * dtype.itemsize for shape, dtype in _parts(config, kernels))


def swap_buffer_bytes(config: ModelConfig, kernels: Kernels) -> int:
    """Return the most device memory that `KVMemory` allocates beside the pool when it has blocks to swap to."""
    return _swap_buffer_blocks(config, kernels) * block_bytes(config, kernels)


def _swap_buffer_blocks(config: ModelConfig, kernels: Kernels) -> int:
    """Only the GPU back end has a swap buffer. On a CPU it would save no launch and copy every byte twice."""
    return max(1, _SWAP_BUFFER_BYTES // block_bytes(config, kernels)) if kernels.name == "cuda" else 0


class KVMemory:
    """It is not initialised: no kernel uses an unwritten position, and on a CPU untouched pages are free."""

    def __init__(
        self,
        config: ModelConfig,
        kernels: Kernels,
        blocks: int,
        swap_blocks: int = 0,
        state_rows: int = 1,
        block_tables: Tensor | None = None,
    ) -> None:
        """A model with several groups of layers needs `block_tables`, which has one for each."""
        groups = cache_groups(config)
        depth = len(groups[0].layers)
        pools = [kernels.allocate((depth, 2, blocks, *shape), dtype) for shape, dtype in _parts(config, kernels)]
        self.states = StateMemory(config.delta_net, kernels, state_rows) if config.delta_net else None
        caches: dict[int, Cache] = dict(self.states.layers) if self.states else {}
        for number, group in enumerate(groups):
            assert block_tables is not None or number == 0
            table = block_tables[number] if number and block_tables is not None else None
            for at, layer in enumerate(group.layers):
                caches[layer] = replace(KVCache(*(half for pool in pools for half in pool[at])), block_tables=table)
        self.layers = [caches[layer] for layer in range(config.layers)]
        self._device = kernels.device
        self._buffer_blocks = min(swap_blocks, _swap_buffer_blocks(config, kernels))
        self._swappers = [_Swapper(pool, swap_blocks, self._buffer_blocks) for pool in pools if swap_blocks]
        self._rows_of_block_0 = np.arange(2 * depth) * blocks

    def swap(self, to_host: bool, blocks: tuple[int, ...], host_blocks: tuple[int, ...]) -> None:
        """A GPU copies in its stream's order, after the iterations launched so far, and the host does not wait."""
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
        self._pool = pool.flatten(3).flatten(0, 1).view(_WORD)  # [2 * layers, blocks, words]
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
