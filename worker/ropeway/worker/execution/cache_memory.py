"""The memory behind all the pools of a model's cache."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from ropeway.kernels.interface import BLOCK_TOKENS, Kernels
from ropeway.worker.cache_specs import AttentionSpec, CacheGroup, by_pool, cache_groups, token_bytes
from ropeway.worker.execution.block_memory import BlockMemory
from ropeway.worker.execution.state_memory import StateMemory
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.layers.decoder_layer import Cache
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Copy, Swap


def block_bytes(config: ModelConfig, kernels: Kernels) -> int:
    """Return the memory of one block in each of a model's groups."""
    return BLOCK_TOKENS * token_bytes(cache_groups(config.cache_specs), kernels.kv_dtype.itemsize)


def padding_blocks(limits: Limits) -> list[int]:
    """For each block table, return the block that padding writes to. It follows those that the scheduler hands out."""
    return [limits.blocks_in(group.pool) for group in limits.groups if isinstance(group.spec, AttentionSpec)]


def plain_caches(config: ModelConfig, kernels: Kernels, blocks: int, state_rows: int = 1) -> list[Cache]:
    """Give each layer memory of its own, so that one block table serves them all and nothing is ever freed."""
    return [
        BlockMemory(spec, 1, kernels, blocks).caches[0]
        if isinstance(spec, AttentionSpec)
        else StateMemory(spec, 1, kernels, state_rows).caches[0]
        for spec in config.cache_specs
    ]


class CacheMemory:
    """Owns the pools, on the device and on the host, and gives each layer its part.

    A GPU copies in its stream's order, after the iterations launched so far, and the host does not wait.
    """

    def __init__(self, groups: Sequence[CacheGroup], limits: Limits, kernels: Kernels, block_tables: Tensor) -> None:
        self._pools: list[BlockMemory | StateMemory] = []
        self.paged: list[tuple[BlockMemory, Tensor]] = []  # Each pool of blocks, with its groups' block tables.
        caches: dict[int, Cache] = {}
        tables = iter([None, *block_tables[1:]])  # A batch carries the first.
        for own_groups in by_pool(groups):
            spec, layers, number, _ = own_groups[0]
            if isinstance(spec, AttentionSpec):
                blocks = limits.blocks_in(number) + 1 + len(own_groups) * len(limits.branch_slots)
                memory = BlockMemory(spec, len(layers), kernels, blocks, limits.swap_blocks_in(number))
                self._pools.append(memory)
                first_table = groups.index(own_groups[0])
                self.paged.append((memory, block_tables[first_table : first_table + len(own_groups)]))
                for group, table in zip(own_groups, tables, strict=False):
                    for layer, cache in zip(group.layers, memory.caches, strict=False):
                        caches[layer] = replace(cache, block_tables=table)
            else:
                rows = limits.snapshot_rows.stop
                states = StateMemory(spec, len(layers), kernels, rows, limits.swap_states, limits.max_draft_rows)
                self._pools.append(states)
                caches.update(zip(layers, states.caches, strict=True))
        self.caches = [caches[layer] for layer in sorted(caches)]
        self.parts = [pool.parts for pool in self._pools]  # For each pool, as a `BlockCopier` takes them.
        # Whether some layer leaves a span's drafts out of its cache, until it is told that they were accepted.
        self.replays_drafts = any(isinstance(pool, StateMemory) for pool in self._pools)

    def copy(self, copy: Copy | Swap) -> None:
        pool = self._pools[copy.pool]
        if isinstance(copy, Swap):
            pool.swap(copy.to_host, copy.blocks, copy.host_blocks)
        else:
            assert isinstance(pool, StateMemory), "sequences share blocks, and never copy them"
            pool.copy(copy.source, copy.target)
