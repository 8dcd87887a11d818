"""How much memory the KV pool and the adapters get. The ranks of a worker all take the least that any can have."""

import gc
from dataclasses import replace

import torch

from ropeway.kernels.interface import BLOCK_TOKENS, UnsupportedError
from ropeway.kernels.lora import adapter_elements
from ropeway.worker import host
from ropeway.worker.execution.kv_cache import block_bytes, swap_buffer_bytes
from ropeway.worker.execution.model_runner import ModelRunner
from ropeway.worker.execution.warm_up import warm_up_the_largest
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.models.layers.vocabulary import ALIGNMENT
from ropeway.worker.ranks import Ranks
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.settings import MAX_DEFAULT_SWAP_BYTES, WorkerSettings

_GRAPH_BYTES_PER_LAYER = 128 << 10  # An allowance for the driver's own record of a graph's launches.
_USUAL_RANK = 16
_USUAL_ADDED_TOKENS = 1024


def pool_blocks(
    model: Decoder, limits: Limits, buckets: tuple[int, ...], settings: WorkerSettings, draft: Decoder | None = None
) -> int:
    """What was asked for, or else the worker's share of memory, up to what its slots could ever fill.

    A draft model has a pool of as many blocks.
    """
    models = [model] if draft is None else [model, draft]
    size, groups = sum(block_bytes(each.config, each.kernels) for each in models), len(limits.windows)
    if model.kernels.device.type == "cuda":
        (free, total), flag = _gpu_memory_at_peak(models, limits, buckets), "--gpu-memory-utilization"
        if settings.preemption == "swap":
            free -= swap_buffer_bytes(model.config, model.kernels)
        share = _gpu_share(free, total, settings)
    else:
        free, flag = _host_memory(model.ranks), "--cpu-memory-utilization"
        states = limits.snapshot_rows.stop * model.config.delta_net.state_bytes if model.config.delta_net else 0
        taken = states + limits.lora_elements * model.kernels.lora_dtype.itemsize
        share, free = int(free * settings.cpu_memory_utilization) - taken, free - taken
    if settings.kv_cache_tokens:
        blocks = groups * -(-settings.kv_cache_tokens // BLOCK_TOKENS)
        if blocks * size > free:
            room = max(0, free) // size // groups * BLOCK_TOKENS
            raise UnsupportedError(f"--kv-cache-tokens is {settings.kv_cache_tokens}, but free memory holds {room}")
        return blocks
    if share < groups * size:
        raise UnsupportedError(f"no memory is left for the KV cache: raise {flag}, or lower --max-num-batched-tokens")
    fillable = groups * limits.max_num_seqs * -(-model.config.positions // BLOCK_TOKENS)
    return model.ranks.least(min(share // size, fillable))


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
        return int(_host_memory(model.ranks) * settings.cpu_memory_utilization)
    torch.cuda.empty_cache()
    return model.ranks.least(_gpu_share(*torch.cuda.mem_get_info(), settings))


def _host_memory(ranks: Ranks) -> int:
    """Return each rank's part of what is free."""
    used, limit = host.memory()
    all_used: int = sum(ranks.collect(used))
    return min(ranks.least(host.free_memory()), limit - all_used) // ranks.size


def _gpu_share(free: int, total: int, settings: WorkerSettings) -> int:
    return free - int(total * (1 - settings.gpu_memory_utilization))


def swap_blocks(model: Decoder, blocks: int, settings: WorkerSettings) -> int:
    """The host's pool. By default it is as large as the device's, within 4 GiB and a quarter of what is free."""
    if settings.preemption != "swap":
        return 0
    size = block_bytes(model.config, model.kernels)
    free = _host_memory(model.ranks) - (blocks * size if model.kernels.device.type == "cpu" else 0)
    if settings.swap_tokens is None:
        return max(0, min(blocks, min(free // 4, MAX_DEFAULT_SWAP_BYTES) // size))
    if (wanted := -(-settings.swap_tokens // BLOCK_TOKENS)) * size > free:
        room = max(0, free) // size * BLOCK_TOKENS
        raise UnsupportedError(f"--swap-tokens is {settings.swap_tokens}, but the host's free memory holds {room}")
    return wanted


def _gpu_memory_at_peak(models: list[Decoder], limits: Limits, buckets: tuple[int, ...]) -> tuple[int, int]:
    """Free and total bytes, while torch still holds what the largest graphs and the largest prefill needed."""
    torch.cuda.empty_cache()
    target, *drafts = models
    runners = [ModelRunner(target, limits, buckets)]
    runners += [ModelRunner(draft, replace(limits, max_loras=0, added_tokens=0), buckets) for draft in drafts]
    for runner in runners:
        warm_up_the_largest(runner)
    free, total = torch.cuda.mem_get_info()
    graphs = len(buckets) + len(runner.prefill_buckets) + sum(rows <= limits.max_draft_rows for rows in buckets)
    graphs *= 2 if limits.max_loras else 1
    free -= graphs * sum(model.config.layers for model in models) * _GRAPH_BYTES_PER_LAYER
    del runner, runners
    gc.collect()
    torch.cuda.empty_cache()
    return free, total
