"""The memory behind the block pool."""

import torch

from ropeway.kernels.interface import BLOCK_TOKENS, Kernels, KVCache
from ropeway.worker.models.config import ModelConfig


def block_bytes(config: ModelConfig, kernels: Kernels) -> int:
    return 2 * config.layers * config.kv_heads * BLOCK_TOKENS * config.head_dim * kernels.kv_dtype.itemsize


def allocate(config: ModelConfig, kernels: Kernels, blocks: int) -> list[KVCache]:
    """Left uninitialised: no kernel lets an unwritten slot reach a result, and on a CPU untouched pages are free."""
    shape = config.layers, 2, blocks, config.kv_heads, BLOCK_TOKENS, config.head_dim
    pool = torch.empty(shape, dtype=kernels.kv_dtype, device=kernels.device)
    return [KVCache(keys, values) for keys, values in pool]
