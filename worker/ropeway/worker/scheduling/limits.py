"""The sizes of the batch and of the KV cache that a scheduler must stay within."""

import sys
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from ropeway.worker.cache_specs import AttentionSpec, CacheGroup, by_pool, token_bytes, total_share
from ropeway.worker.scheduling.original_context import OriginalContext

# The groups of a model without windows or state. Their shape does not matter to the scheduler.
FULL_ATTENTION = (CacheGroup(AttentionSpec(kv_heads=1, head_dim=1), layers=(0,)),)
_ROWS_PER_BRANCH = 8  # Each branch holds a block of memory, so there is room for one in so many of `max_draft_rows`.
_WINDOWED_CHUNK_SHARE = 4  # A prefill's chunk takes one in so many of a windowed group's blocks, at most.
_MOST_BLOCKS = sys.maxsize >> 16
TOWER_LANES = 4  # The most crops that are partly encoded. Each holds its activations meanwhile.


@dataclass(frozen=True)
class TierLimits:
    """The tuples have an entry for each pool. A snapshot of recurrent state counts as a block."""

    block_bytes: tuple[int, ...]
    host_blocks: tuple[int, ...]
    keeps_evicted: bool = True  # If not, the host's blocks serve only as a buffer for the disk.
    disk_bytes: int = 0


class TowerSizes(Protocol):
    """What scheduling needs to know of a vision tower. `TowerConfig` documents these members."""

    @property
    def steps(self) -> int: ...

    @property
    def bidirectional(self) -> str | None: ...

    def tokens(self, height: int, width: int) -> int: ...

    def step_flops(self, height: int, width: int) -> int: ...


@dataclass(frozen=True)
class ImageLimits:
    tower: TowerSizes
    cache_tokens: int  # The size of the cache of the tower's outputs.
    max_image_tokens: int  # No more than that, nor than the tower takes.
    token_flops: int  # The decoder's arithmetic for one token.
    overrun_tokens: int = 0  # The part of `max_num_batched_tokens` that is only for a crop which cannot be cut.
    uncut_tokens: int = 0  # The size of the largest such crop.

    def blocks(self, block_tokens: int) -> int:
        return -(-self.cache_tokens // block_tokens)

    def step_tokens(self, height: int, width: int) -> int:
        """Return the tokens of prefill that have as much arithmetic as one of the tower's steps for a crop."""
        return -(-self.tower.step_flops(height, width) // self.token_flops)


@dataclass(frozen=True)
class Limits:
    max_num_seqs: int
    max_num_batched_tokens: int
    blocks: int  # For each `share`, a group adds so many to its pool, and `swap_blocks` to the host's.
    block_tokens: int
    swap_blocks: int = 0
    headroom_tokens: int = 64  # A request is admitted only if every sequence could then grow by this much.
    max_draft_rows: int = 0  # The most rows that sample in an iteration that has drafts. 0 turns speculation off.
    groups: tuple[CacheGroup, ...] = FULL_ATTENTION
    snapshots: int = 0  # The rows for snapshots of recurrent state. A model that has such state needs at least one.
    swap_states: int = 0  # The host's rows for the recurrent state of swapped sequences.
    max_loras: int = 0  # The most adapters that the running sequences may have. 0 turns adapters off.
    lora_elements: int = 0  # The most that those adapters' sizes may add up to.
    original_context: OriginalContext | None = None  # Only a model with LongRoPE has one.
    added_tokens: int = 0  # The most tokens that an adapter may have beyond the model's.
    tiers: TierLimits | None = None
    images: ImageLimits | None = None  # Set if a vision tower is loaded.

    def __post_init__(self) -> None:
        assert self.max_num_seqs <= self.max_num_batched_tokens, "every decode needs a token of the budget"
        assert self.max_draft_rows <= self.max_num_batched_tokens, "so does every draft"

    def blocks_in(self, pool: int) -> int:
        return total_share(self.groups, pool) * self.blocks

    def block_bytes(self, value_bytes: int) -> int:
        """Return the memory that all the pools take for each of `blocks`."""
        return self.block_tokens * token_bytes(self.groups, value_bytes)

    def swap_blocks_in(self, pool: int) -> int:
        return total_share(self.groups, pool) * self.swap_blocks

    @property
    def token_budget(self) -> int:
        """The tokens that an iteration is planned to have."""
        return self.max_num_batched_tokens - (self.images.overrun_tokens if self.images else 0)

    @property
    def pool_tokens(self) -> int:
        """The most tokens that the pools hold with none of their blocks freed."""
        return self.blocks * self.block_tokens

    @cached_property
    def max_sequence_tokens(self) -> int:
        """The length of the longest sequence that the empty pools can serve. Windows alone set no limit."""
        pools = [groups for groups in by_pool(self.groups) if isinstance(groups[0].spec, AttentionSpec)]
        return min(map(self._longest_table, pools), default=self.blocks) * self.block_tokens

    def window_blocks(self, window: int) -> int:
        """Return the most blocks that a sequence needs at once in a group with this window.

        Beside the window, those hold a chunk, a crop that cannot be cut, or another window that a tier is loading.
        """
        chunk = min(self.max_num_batched_tokens, self.pool_tokens // _WINDOWED_CHUNK_SHARE)
        added = max(1, chunk, self.images.uncut_tokens if self.images else 0, window if self.tiers else 0)
        return -(-(window + added) // self.block_tokens) + 1  # A window may begin anywhere in a block.

    @property
    def snapshot_rows(self) -> range:
        """The rows of state that hold snapshots. They come after the slots' rows and the padding's."""
        return range(self.max_num_seqs + 1, self.max_num_seqs + 1 + self.snapshots)

    @property
    def max_samples(self) -> int:
        return max(self.max_num_seqs, self.max_draft_rows)

    @property
    def branch_slots(self) -> range:
        """The block tables of an iteration's branches, after the padding's. Recurrent state is too large to branch."""
        paged = all(isinstance(group.spec, AttentionSpec) for group in self.groups)
        branches = -(-self.max_draft_rows // _ROWS_PER_BRANCH) if paged else 0
        return range(self.max_num_seqs + 1, self.max_num_seqs + 1 + branches)

    @property
    def spare_slots(self) -> range:
        """The slots in which drafts sample, by row. They come after the sequences' slots and the padding's."""
        return range(self.max_num_seqs + 1, self.max_num_seqs + 1 + self.max_draft_rows)

    def _longest_table(self, groups: list[CacheGroup]) -> int:
        """Return the length of the longest block tables that the pool of these groups can serve."""
        most = [self.window_blocks(each.window) if each.window else _MOST_BLOCKS for each in groups]

        def needed(length: int) -> int:
            return sum(min(length, blocks) for blocks in most)

        return bisect_right(range(1, _MOST_BLOCKS), self.blocks_in(groups[0].pool), key=needed)
