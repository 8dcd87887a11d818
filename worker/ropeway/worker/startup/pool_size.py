"""How much memory the KV pool and the adapters get. The ranks of a worker all take the least that any can have."""

import gc

import torch

from ropeway.kernels.interface import BLOCK_TOKENS, UnsupportedError
from ropeway.kernels.lora import adapter_elements
from ropeway.worker import host
from ropeway.worker.cache_specs import state_bytes
from ropeway.worker.execution.block_copier import COPY_BUFFER_BYTES
from ropeway.worker.execution.buckets import decode_buckets_for
from ropeway.worker.execution.cache_memory import block_bytes
from ropeway.worker.execution.model_runner import ModelRunner
from ropeway.worker.execution.warm_up import warm_up_the_largest
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.models.layers.vocabulary import ALIGNMENT
from ropeway.worker.ranks import Ranks
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.settings import CUDA_CONTEXT_BYTES, GIB, WorkerSettings
from ropeway.worker.startup.host_tier import asked_tier_bytes, default_tier_bytes
from ropeway.worker.startup.limits import (
    device_state_bytes,
    divided_for_context,
    draft_limits,
    pool_blocks,
    with_pools,
    with_tiers,
)

_GRAPH_BYTES_PER_LAYER = 128 << 10  # An allowance for the driver's own record of a graph's launches.
_POOLED_INPUTS = 4
_USUAL_RANK = 16
_USUAL_ADDED_TOKENS = 1024


def with_measured_pools(
    model: Decoder, limits: Limits, settings: WorkerSettings, draft: Decoder | None = None, image_bytes: int = 0
) -> Limits:
    """Size the pools by the memory that the largest iteration leaves. A draft model gets as many blocks.

    `image_bytes` are set aside for images, which may need them while that iteration runs.
    """
    models = [(model, limits)]
    if draft:
        models.append((draft, draft_limits(limits, draft.config)))
    on_gpu = model.kernels.device.type == "cuda"
    tier = asked_tier_bytes(settings, _host_memory(model.ranks, settings))
    if on_gpu:
        free, total = _gpu_memory_at_peak(models, settings)
        copiers = (settings.preemption == "swap") + (settings.kv_host_gib != 0) + bool(settings.kv_disk)
        free -= copiers * COPY_BUFFER_BYTES + image_bytes
        share = _gpu_share(free, total, settings)
    else:
        taken = tier + image_bytes + sum(device_state_bytes(own_limits) for _, own_limits in models)
        taken += limits.lora_elements * model.kernels.lora_dtype.itemsize
        free = _host_memory(model.ranks, settings)
        share = int(free * settings.cpu_memory_utilization) - taken
        free -= taken
    value_bytes = model.kernels.kv_dtype.itemsize
    draft_bytes = block_bytes(draft.config, draft.kernels) if draft else 0
    agreed_share = model.ranks.least(share)
    agreed_draft_bytes = model.ranks.collect(draft_bytes)[0]  # Only rank 0 has the draft model.
    limits = divided_for_context(
        limits, settings, model.config.positions, agreed_share, value_bytes, agreed_draft_bytes
    )
    size = limits.block_bytes(value_bytes) + draft_bytes
    blocks = pool_blocks(limits, settings, model.config.positions, share // size)
    _check_pool(blocks, free // size, settings, on_gpu)
    blocks = model.ranks.least(blocks)
    host_bytes = _host_memory(model.ranks, settings) - tier if on_gpu else model.ranks.least(free - blocks * size)
    limits = with_pools(limits, settings, blocks, limits.block_bytes(value_bytes), host_bytes)
    return with_tiers(limits, settings, value_bytes, host_tier_bytes(model, limits, settings))


def pooling_blocks(model: Decoder, limits: Limits, settings: WorkerSettings) -> int:
    """Size the pool of a decoder that embeds or scores. On a GPU, torch must still hold what an iteration needed.

    No input waits there for tokens, so a few of the longest are enough, and other models can have the rest of memory.
    """
    size = block_bytes(model.config, model.kernels)
    on_gpu = model.kernels.device.type == "cuda"
    if on_gpu:
        free, total = gpu_memory(settings)
        share = _gpu_share(free, total, settings)
    else:
        free = _host_memory(model.ranks, settings) - device_state_bytes(limits)
        share = spare_memory(model, settings) - device_state_bytes(limits)
    tokens = _POOLED_INPUTS * model.max_positions + limits.max_num_batched_tokens
    enough = tokens // BLOCK_TOKENS + limits.max_num_seqs
    blocks = pool_blocks(limits, settings, model.max_positions, min(enough, share // size))
    _check_pool(blocks, free // size, settings, on_gpu)
    return blocks


def _check_pool(blocks: int, free_blocks: int, settings: WorkerSettings, on_gpu: bool) -> None:
    if settings.kv_cache_tokens and blocks > free_blocks:
        room = max(0, free_blocks) * BLOCK_TOKENS
        raise UnsupportedError(f"--kv-cache-tokens is {settings.kv_cache_tokens}, but free memory holds {room}")
    if blocks < 1:
        flag = "--gpu-memory-utilization" if on_gpu else "--cpu-memory-utilization"
        other = "--kv-host-gib" if settings.kv_host_gib and not on_gpu else "--max-num-batched-tokens"
        raise UnsupportedError(f"no memory is left for the KV cache: raise {flag}, or lower {other}")


def host_tier_bytes(model: Decoder, limits: Limits, settings: WorkerSettings) -> int:
    """Return the size of each rank's host tier, once the pools are sized and before they are allocated.

    A CPU has none by default, since its KV pool can use the same memory with no copy.
    """
    free = _host_memory(model.ranks, settings)
    if settings.kv_host_gib is not None or model.kernels.device.type != "cuda" or not settings.prefix_cache:
        return asked_tier_bytes(settings, free)
    free -= limits.swap_blocks * limits.block_bytes(model.kernels.kv_dtype.itemsize)
    free -= limits.swap_states * state_bytes(limits.groups)
    gpus = model.ranks.size if settings.host_memory_gib else torch.cuda.device_count()  # Those that share the limit.
    return model.ranks.least(default_tier_bytes(free, _host_limit(settings), gpus))


def lora_elements(model: Decoder, sizes: list[int], own_rows: int, settings: WorkerSettings) -> int:
    """Return the size of the pool of adapters, given those that there are at the start. The largest always fits.

    `own_rows` is the most that any has for rows of the embedding and the head. That can be many times the usual size,
    so it is added to the room, or such an adapter would run only alone.
    """
    usual = adapter_elements(model.shard.segment_shapes, _USUAL_RANK, model.kernels.lora_dtype)
    wanted = settings.max_loras * usual + own_rows
    if not settings.lora_file:  # No more can come.
        wanted = min(wanted, sum(max(size, usual) for size in sizes))
    return max([wanted, *sizes])


def added_tokens(model: Decoder, vocab_sizes: list[int], settings: WorkerSettings) -> int:
    """Return how many tokens an adapter may add to the model's, given the vocabularies of those at the start."""
    needed = max(vocab_sizes, default=0) - model.config.vocab_size
    room = max(needed, _USUAL_ADDED_TOKENS if settings.lora_file else 0)
    return room + -room % ALIGNMENT


def spare_memory(model: Decoder, settings: WorkerSettings) -> int:
    """Return the bytes of a rank's share that nothing has taken yet."""
    if model.kernels.device.type != "cuda":
        return int(_host_memory(model.ranks, settings) * settings.cpu_memory_utilization)
    torch.cuda.empty_cache()
    return model.ranks.least(_gpu_share(*gpu_memory(settings), settings))


def gpu_memory(settings: WorkerSettings) -> tuple[int, int]:
    """Return the free and total bytes of the GPU, or of this worker's part of it."""
    free, total = torch.cuda.mem_get_info()
    if not settings.gpu_memory_gib:
        return free, total
    total = min(total, int(settings.gpu_memory_gib * GIB))
    return min(free, total - torch.cuda.memory_reserved() - CUDA_CONTEXT_BYTES), total


def _host_limit(settings: WorkerSettings) -> int:
    _, limit = host.memory()
    return min(limit, int(settings.host_memory_gib * GIB)) if settings.host_memory_gib else limit


def _host_memory(ranks: Ranks, settings: WorkerSettings) -> int:
    """Return each rank's part of what is free."""
    used, _ = host.memory()
    all_used: int = sum(ranks.collect(used))
    return min(ranks.least(host.free_memory()), _host_limit(settings) - all_used) // ranks.size


def _gpu_share(free: int, total: int, settings: WorkerSettings) -> int:
    return free - int(total * (1 - settings.gpu_memory_utilization))


def _gpu_memory_at_peak(models: list[tuple[Decoder, Limits]], settings: WorkerSettings) -> tuple[int, int]:
    """Free and total bytes, while torch still holds what the largest graphs and the largest prefill needed."""
    torch.cuda.empty_cache()
    graphs = settings.cuda_graphs
    runners = [ModelRunner(model, limits, decode_buckets_for(limits) if graphs else ()) for model, limits in models]
    for runner in runners:
        warm_up_the_largest(runner)
    free, total = gpu_memory(settings)
    for runner, (model, _) in zip(runners, models, strict=True):
        free -= _graph_count(runner) * model.config.layers * _GRAPH_BYTES_PER_LAYER
    del runner, runners
    gc.collect()
    torch.cuda.empty_cache()
    return free, total


def _graph_count(runner: ModelRunner) -> int:
    with_drafts = sum(rows <= runner.limits.max_draft_rows for rows in runner.decode_buckets)
    graphs = len(runner.decode_buckets) + len(runner.prefill_buckets) + with_drafts
    return 2 * graphs if runner.adapters else graphs
