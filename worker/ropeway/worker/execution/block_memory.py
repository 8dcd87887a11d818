"""The memory behind a pool of blocks, and behind the host's pool that they are swapped to."""

import torch
from torch import Tensor

from ropeway.kernels.eight_bit import LIMITS
from ropeway.kernels.interface import BLOCK_TOKENS, Kernels, KVCache
from ropeway.worker.cache_specs import AttentionSpec
from ropeway.worker.execution.block_copier import BlockCopier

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
        self.parts = [pool.flatten(3).flatten(0, 1).view(_WORD) for pool in pools]  # [2 * layers, blocks, words]
        self._swap_pool = BlockCopier(self.parts, kernels, swap_blocks) if swap_blocks else None

    def copy_blocks(self, sources: Tensor, targets: Tensor) -> None:
        for pool in self.parts:
            pool.index_copy_(1, targets, pool.index_select(1, sources))

    def swap(self, to_host: bool, blocks: tuple[int, ...], host_blocks: tuple[int, ...]) -> None:
        assert self._swap_pool is not None
        self._swap_pool.copy(to_host, blocks, host_blocks)
