"""The memory behind the block pool."""

from ropeway.kernels.interface import BLOCK_TOKENS, Kernels, KVCache
from ropeway.worker.models.config import ModelConfig


def block_bytes(config: ModelConfig, kernels: Kernels) -> int:
    return 2 * config.layers * config.kv_heads * BLOCK_TOKENS * config.head_dim * kernels.kv_dtype.itemsize


def allocate(config: ModelConfig, kernels: Kernels, blocks: int) -> list[KVCache]:
    """Left uninitialised: no kernel lets an unwritten slot reach a result, and on a CPU untouched pages are free."""
    shape = config.layers, 2, blocks, config.kv_heads, BLOCK_TOKENS, config.head_dim
    return [KVCache(keys, values) for keys, values in kernels.allocate_kv(shape)]
