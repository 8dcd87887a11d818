"""Chooses a worker's limits, for the server, the simulator and the tests. It needs no torch.

There are two steps, because the memory that is left for the pools depends on the largest iteration.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from ropeway.kernels.errors import UnsupportedError
from ropeway.worker.cache_specs import (
    AttentionSpec,
    by_pool,
    cache_groups,
    divisions,
    state_bytes,
    token_bytes,
    total_share,
)
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.vision.architecture import TowerConfig
from ropeway.worker.scheduling.limits import FULL_ATTENTION, ImageLimits, Limits, TierLimits
from ropeway.worker.scheduling.original_context import OriginalContext
from ropeway.worker.settings import MAX_DEFAULT_SWAP_BYTES, WorkerSettings

_DEFAULT_SEQS = {"cpu": 64, "cuda": 256}
_DEFAULT_BATCHED_TOKENS = {"cpu": 256, "cuda": 8192}
_DEFAULT_ENCODER_TOKENS = {"cpu": 1024, "cuda": 8192}
_DEFAULT_IMAGE_CACHE_TOKENS = {"cpu": 4096, "cuda": 32768}
_LAYER_MATRICES = 12  # A decoder's layer has about as much arithmetic as so many square matrices of its hidden size.
# A GPU with this much memory has room in its KV pool for twice the sequences, which would otherwise wait for a slot.
_LARGE_GPU_BYTES = 70 << 30
_LARGE_GPU_SEQS = 512
# With more rows than these, an iteration is bound by arithmetic, and a draft costs as much as the token that it saves.
_MAX_DRAFT_ROWS = {"cpu": 64, "cuda": 128}
_STATE_SHARE = 0.4  # Of the memory that the weights leave. The KV cache and the activations need the rest.
_SNAPSHOTS_PER_SLOT = 4  # At most.
_DISK_BUFFER_BYTES = 256 << 20  # Blocks pass through the host on their way to disk, even with no tier there.


class Device(NamedTuple):
    type: str
    block_tokens: int
    total_bytes: float = 0  # Only a GPU's matter.
    spare_bytes: float = math.inf  # The part of the worker's share that the weights leave.


class AdapterRoom(NamedTuple):
    """The fields of `Limits` that adapters need."""

    max_loras: int = 0
    lora_elements: int = 0
    added_tokens: int = 0


_NO_ADAPTERS = AdapterRoom()


def batched_tokens(settings: WorkerSettings, device_type: str) -> int:
    """Return the most tokens in an iteration."""
    return settings.max_num_batched_tokens or max(_DEFAULT_BATCHED_TOKENS[device_type], settings.max_num_seqs or 0)


def batch_limits(
    settings: WorkerSettings,
    device: Device,
    model: ModelConfig | None = None,
    draft_state: int = 0,
    adapters: AdapterRoom = _NO_ADAPTERS,
) -> Limits:
    """Choose the limits on an iteration. Each pool has one block for each group, until `with_pools` sizes it.

    `draft_state` is the size of a sequence's recurrent state in the draft model.
    """
    default_slots = _LARGE_GPU_SEQS if device.total_bytes >= _LARGE_GPU_BYTES else _DEFAULT_SEQS[device.type]
    slots = settings.max_num_seqs or default_slots
    tokens = batched_tokens(settings, device.type)
    groups = cache_groups(model.cache_specs) if model else FULL_ATTENTION
    slots, snapshots = _state_rows(min(slots, tokens), state_bytes(groups), draft_state, device.spare_bytes, settings)
    speculates = settings.speculation_method(device.type) != "off"
    original_context = model and model.original_context
    return Limits(
        slots,
        tokens,
        blocks=1,
        block_tokens=device.block_tokens,
        max_draft_rows=min(_MAX_DRAFT_ROWS[device.type], tokens) if speculates else 0,
        groups=groups,
        snapshots=snapshots,
        original_context=OriginalContext(original_context) if original_context else None,
        **adapters._asdict(),
    )


def image_cache_tokens(settings: WorkerSettings, device_type: str) -> int:
    return settings.image_cache_tokens or _DEFAULT_IMAGE_CACHE_TOKENS[device_type]


def with_images(
    limits: Limits, settings: WorkerSettings, device_type: str, model: ModelConfig, tower: TowerConfig
) -> Limits:
    """Add what a vision tower needs. A crop that cannot be cut must fit beside all decodes, whatever the budget."""
    cache_tokens = image_cache_tokens(settings, device_type)
    # Only crops of a fixed size come several to an image.
    image_tokens = cache_tokens if tower.side else min(cache_tokens, tower.max_tokens)
    uncut_tokens = tower.max_tokens if tower.bidirectional else 0
    most_tokens = max(limits.max_num_batched_tokens, limits.max_samples + uncut_tokens)
    token_flops = 2 * _LAYER_MATRICES * model.layers * model.hidden_size**2
    overrun_tokens = most_tokens - limits.max_num_batched_tokens
    images = ImageLimits(tower, cache_tokens, image_tokens, token_flops, overrun_tokens, uncut_tokens)
    return replace(limits, max_num_batched_tokens=most_tokens, images=images)


def pooling_limits(settings: WorkerSettings, device: Device, decoder: ModelConfig | None) -> Limits:
    """Choose the limits of a model that embeds or scores. An encoder has no pools, and no input grows."""
    tokens = settings.max_num_batched_tokens or (None if decoder else _DEFAULT_ENCODER_TOKENS[device.type])
    limits = batch_limits(replace(settings, max_num_batched_tokens=tokens, speculation="off"), device, decoder)
    return replace(limits, blocks=1 if decoder else 0, headroom_tokens=0)


def draft_limits(limits: Limits, draft_model: ModelConfig) -> Limits:
    """A draft model has its target's slots and as many blocks, but checks no drafts, swaps nothing and has no adapters.

    If it is recurrent, each slot has a row in which its state is saved before the guesses.
    """
    groups = cache_groups(draft_model.cache_specs)
    return Limits(
        limits.max_num_seqs,
        limits.max_num_batched_tokens,
        limits.blocks,
        limits.block_tokens,
        headroom_tokens=limits.headroom_tokens,
        groups=groups,
        snapshots=limits.max_num_seqs if state_bytes(groups) else 0,
        original_context=limits.original_context,
    )


def device_state_bytes(limits: Limits) -> int:
    """Return the memory of the recurrent state of all slots and snapshots."""
    return limits.snapshot_rows.stop * state_bytes(limits.groups)


def divided_for_context(
    limits: Limits, settings: WorkerSettings, positions: int, memory: int, value_bytes: int, draft_bytes: int = 0
) -> Limits:
    """Choose the first division of `memory` among the pools that serves the whole context, or else the most of it.

    A draft model takes `draft_bytes` for each block. `--kv-cache-tokens` keeps the usual division, and so its size.
    The tiers are sized later, so windowed layers are left the room that they would need to load from one.
    """
    context = settings.max_context_tokens or positions

    def served(divided: Limits) -> int:
        blocks = memory // (divided.block_bytes(value_bytes) + draft_bytes)
        return min(context, replace(divided, blocks=blocks, tiers=TierLimits((), ())).max_sequence_tokens)

    if settings.kv_cache_tokens:
        return limits
    return max((replace(limits, groups=groups) for groups in divisions(limits.groups)), key=served)


def pool_blocks(limits: Limits, settings: WorkerSettings, positions: int, fitting_blocks: int) -> int:
    """Return the blocks that were asked for, or else those that fit, up to what the slots could ever fill."""
    if settings.kv_cache_tokens:
        return -(-settings.kv_cache_tokens // limits.block_tokens)
    return min(fitting_blocks, limits.max_num_seqs * -(-positions // limits.block_tokens))


def with_pools(
    limits: Limits, settings: WorkerSettings, blocks: int, block_bytes: int, host_bytes: float = math.inf
) -> Limits:
    """Give each group so many blocks, which take `block_bytes` for one in every group, and size the host's pools.

    By default those are as large as the device's, within 4 GiB and a quarter of `host_bytes`. Recurrent state may take
    half of that.
    """
    if settings.preemption != "swap":
        return replace(limits, blocks=blocks)
    room = int(min(MAX_DEFAULT_SWAP_BYTES, host_bytes / 4))
    state = state_bytes(limits.groups)
    states = max(1, min(limits.max_num_seqs, room // 2 // state)) if state else 0
    swap_blocks = max(0, min(blocks, (room - states * state) // block_bytes))
    if settings.swap_tokens is not None:
        swap_blocks = -(-settings.swap_tokens // limits.block_tokens)
        if swap_blocks * block_bytes + states * state > host_bytes:
            tokens = int(max(0, host_bytes - states * state)) // block_bytes * limits.block_tokens
            raise UnsupportedError(
                f"--swap-tokens is {settings.swap_tokens}, but the host's free memory holds {tokens}"
            )
    return replace(limits, blocks=blocks, swap_blocks=swap_blocks, swap_states=states)


def with_tiers(limits: Limits, settings: WorkerSettings, value_bytes: int, host_bytes: int) -> Limits:
    """Divide the host's tier among the pools, whose keys have `value_bytes` each. Recurrent state takes half."""
    if not host_bytes and not settings.kv_disk:
        return limits
    room = host_bytes or _DISK_BUFFER_BYTES
    state = state_bytes(limits.groups)
    tokens = (room // 2 if state else room) // token_bytes(limits.groups, value_bytes)
    block_bytes = []
    host_blocks = []
    for groups in by_pool(limits.groups):
        spec, layers, pool, _ = groups[0]
        if isinstance(spec, AttentionSpec):
            block_bytes.append(len(layers) * limits.block_tokens * spec.token_bytes(value_bytes))
            host_blocks.append(total_share(groups, pool) * max(2, tokens // limits.block_tokens))
        else:
            block_bytes.append(state_bytes(groups))
            host_blocks.append(max(2, room // 2 // state))
    disk_bytes = settings.kv_disk_bytes if settings.kv_disk else 0
    return replace(limits, tiers=TierLimits(tuple(block_bytes), tuple(host_blocks), bool(host_bytes), disk_bytes))


def _state_rows(slots: int, state: int, draft_state: int, memory: float, settings: WorkerSettings) -> tuple[int, int]:
    """Share out the memory for recurrent state, and return the slots and the snapshots. `--max-num-seqs` is kept."""
    slot_bytes = state + 2 * draft_state
    if not slot_bytes:
        return slots, 0
    share = _STATE_SHARE * memory - slot_bytes  # Padding has a row too.
    if not settings.max_num_seqs:
        slots = max(1, int(min(slots, share / (slot_bytes + state / 2))))
    snapshots = 0
    if state:
        most = _SNAPSHOTS_PER_SLOT * slots if settings.prefix_cache else 1
        snapshots = max(1, int(min(most, (share - slots * slot_bytes) / state)))
    if (slots + 1) * slot_bytes + snapshots * state > memory:
        raise UnsupportedError(
            f"the recurrent state of a sequence takes {slot_bytes / 2**20:,.0f} MiB, and memory does not hold that of "
            f"{slots}: lower --max-num-seqs, or use --quantize"
        )
    return slots, snapshots
