"""The memory behind the block pool, and behind the host's pool that blocks are swapped to."""

import math

import torch
from torch import Tensor

from ropeway.kernels.eight_bit import LIMITS
from ropeway.kernels.interface import BLOCK_TOKENS, Kernels, KVCache
from ropeway.worker.execution.transfer import staging
from ropeway.worker.models.architecture import ModelConfig

_SLAB_BYTES = 256 << 20


def _parts(config: ModelConfig, kernels: Kernels) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """A block's keys in one layer: their shape and format, and then those of their scales, if they have any."""
    rows = config.kv_heads, BLOCK_TOKENS
    return [((*rows, config.head_dim), kernels.kv_dtype)] + [(rows, torch.float32)] * (kernels.kv_dtype in LIMITS)


def block_bytes(config: ModelConfig, kernels: Kernels) -> int:
    return 2 * config.layers * sum(math.prod(shape) * dtype.itemsize for shape, dtype in _parts(config, kernels))


def _host_blocks(count: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """In slabs of just under a power of two, since torch rounds pinned memory up to one."""
    slab = max(1, _SLAB_BYTES // (math.prod(shape) * dtype.itemsize))
    return [block for at in range(0, count, slab) for block in staging((min(slab, count - at), *shape), dtype, device)]


class KVMemory:
    """Left uninitialised: no kernel lets an unwritten slot reach a result, and on a CPU untouched pages are free."""

    def __init__(self, config: ModelConfig, kernels: Kernels, blocks: int, swap_blocks: int = 0) -> None:
        parts, outer = _parts(config, kernels), (config.layers, 2)
        self._device = [kernels.allocate((*outer, blocks, *shape), dtype) for shape, dtype in parts]
        self._host = [_host_blocks(swap_blocks, (*outer, *shape), dtype, kernels.device) for shape, dtype in parts]
        self.layers = [KVCache(*(half for part in self._device for half in part[at])) for at in range(config.layers)]

    def swap(self, to_host: bool, blocks: tuple[int, ...], host_blocks: tuple[int, ...]) -> None:
        """A GPU copies in its stream's order, after the iterations launched so far, and the host does not wait."""
        for device, host in zip(self._device, self._host, strict=True):
            for block, host_block in zip(blocks, host_blocks, strict=True):
                here, there = device[:, :, block], host[host_block]
                target, source = (there, here) if to_host else (here, there)
                target.copy_(source, non_blocking=True)
