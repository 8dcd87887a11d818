"""Loads a model that embeds or scores, checks its kernels, sizes any KV cache and warms up its runner."""

import gc
import logging
from dataclasses import dataclass, replace
from functools import partial

import torch

from ropeway.kernels.interface import BLOCK_TOKENS, UnsupportedError
from ropeway.telemetry.logs import phase
from ropeway.worker import host
from ropeway.worker.cache_specs import cache_groups, state_bytes
from ropeway.worker.execution.pooling.chunked_runner import ChunkedRunner
from ropeway.worker.execution.pooling.packed_runner import PackedRunner
from ropeway.worker.execution.pooling.warm_up import PoolingRunner, check_vectors, warm_up, warm_up_every_size
from ropeway.worker.models.encoder_architecture import EncoderConfig
from ropeway.worker.models.pooling import PooledDecoder, PooledEncoder, load_pooling_model
from ropeway.worker.models.pooling_config import PoolingConfig
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.pooling.scheduler import PoolingScheduler
from ropeway.worker.scheduling.pooling.spans import ChunkedInputs, WholeInputs
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.backends import choose_kernels
from ropeway.worker.startup.kernel_check import check_calls, traced_pooling_calls
from ropeway.worker.startup.limits import Device, pooling_limits
from ropeway.worker.startup.pool_size import pooling_blocks, spare_memory
from ropeway.worker.startup.preparation import open_weights

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedPooling:
    model: PooledEncoder | PooledDecoder
    scheduler: PoolingScheduler
    runner: PoolingRunner
    max_context_tokens: int
    fallbacks: dict[str, str]  # What replaces each kernel that failed its check.


def prepare_pooling(config: PoolingConfig, settings: WorkerSettings) -> PreparedPooling:
    if flag := settings.generation_flag():
        does = "embeds" if config.pipeline.task == "embed" else "scores"
        raise UnsupportedError(f"{flag} is for a model that generates text, but this one {does}")
    if isinstance(config.body, EncoderConfig):
        settings = replace(settings, kv_dtype="auto")  # It has no cache, so this must not change its fingerprint.
    kernels = choose_kernels(settings)
    with phase("Loaded the weights"):
        weights = partial(open_weights, settings=settings, kernels=kernels)
        model = load_pooling_model(config, weights, kernels, settings.max_context_tokens)
    host.return_freed_memory()
    replaced = {}
    if settings.kernel_check:
        with phase("Checked the kernels"):
            replaced = check_calls(kernels, traced_pooling_calls(model, _limits(model, settings)))
        host.return_freed_memory()
    with phase("Prepared the kernels"):
        scheduler, runner = scheduler_and_runner(model, settings)
        if kernels.device.type == "cuda":
            warm_up_every_size(runner, model.max_positions)
        check_vectors(runner)
    limits = runner.limits
    _log.info(
        "%s: up to %d inputs and %d tokens an iteration; %s",
        kernels.device,
        limits.max_num_seqs,
        limits.max_num_batched_tokens,
        f"a KV cache of {limits.pool_tokens} tokens" if limits.blocks else "no KV cache",
    )
    context = min(model.max_positions, limits.max_sequence_tokens or model.max_positions)
    fallbacks = {method: fallback.name for method, fallback in replaced.items()}
    return PreparedPooling(model, scheduler, runner, context, fallbacks)


def scheduler_and_runner(
    model: PooledEncoder | PooledDecoder, settings: WorkerSettings
) -> tuple[PoolingScheduler, PoolingRunner]:
    limits = _limits(model, settings)
    if isinstance(model, PooledEncoder):
        return PoolingScheduler(WholeInputs(limits), settings.priority_ageing), PackedRunner(model, limits)
    limits = replace(limits, blocks=_measured_blocks(model, limits, settings))
    spans = ChunkedInputs(limits, settings.prefix_cache and _can_skip_prefixes(model), model.config.padding_id)
    return PoolingScheduler(spans, settings.priority_ageing), ChunkedRunner(model, limits)


def _can_skip_prefixes(model: PooledDecoder) -> bool:
    """A cached block lacks its tokens' final states. Snapshots of recurrent state would cut every input in two."""
    return not model.pools_every_row and not state_bytes(cache_groups(model.decoder.config.cache_specs))


def _limits(model: PooledEncoder | PooledDecoder, settings: WorkerSettings) -> Limits:
    device = Device(model.kernels.device.type, BLOCK_TOKENS)
    if isinstance(model, PooledEncoder):
        return pooling_limits(settings, device, decoder=None)
    device = device._replace(spare_bytes=spare_memory(model.decoder, settings))
    return pooling_limits(settings, device, model.decoder.config)


def _measured_blocks(model: PooledDecoder, limits: Limits, settings: WorkerSettings) -> int:
    """Return the blocks that fit beside the largest iteration."""
    if model.kernels.device.type != "cuda":
        return pooling_blocks(model.decoder, limits, settings)
    runner = ChunkedRunner(model, limits)
    warm_up(runner, runner.most_tokens, limits.max_num_seqs, model.max_positions)
    blocks = pooling_blocks(model.decoder, limits, settings)
    del runner
    gc.collect()
    torch.cuda.empty_cache()
    return blocks
