"""Loads a model, sizes its KV cache and warms up the engine that serves it."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from ropeway.kernels.interface import BLOCK_TOKENS, Kernels, UnsupportedError
from ropeway.telemetry.logs import phase
from ropeway.worker import host
from ropeway.worker.cache_setup import for_recurrent_layers, frees_windows, with_state_rows
from ropeway.worker.devices import resolve_device
from ropeway.worker.engine import Engine
from ropeway.worker.execution.buckets import decode_buckets_for
from ropeway.worker.execution.kv_cache import block_bytes
from ropeway.worker.execution.model_runner import ModelRunner
from ropeway.worker.execution.pool_size import pool_blocks, spare_memory, swap_blocks
from ropeway.worker.execution.warm_up import check_logits, warm_up_every_size
from ropeway.worker.fingerprint import worker_fingerprint
from ropeway.worker.loading.weights import RandomWeights, Safetensors
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.cache_groups import cache_groups
from ropeway.worker.models.config import read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.setup import caps, scheduler_for
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.speculation.draft_model import DraftModel
from ropeway.worker.speculation.setup import check_same_tokens, speculative_scheduler, with_draft_rows

_log = logging.getLogger(__name__)
_KV_DTYPES = {"auto": None, "int8": torch.int8, "fp8": torch.float8_e4m3fn}


@dataclass(frozen=True)
class Worker:
    engine: Engine
    vocab_size: int
    fingerprint: str
    exact: bool
    max_context_tokens: int
    memory: Callable[[], tuple[int, int]] = host.memory  # Bytes in use on its device, and the limit.


def start(folder: Path, settings: WorkerSettings) -> Worker:
    if conflict := settings.conflict():
        raise UnsupportedError(conflict)
    config, settings = _model_and_settings(folder, settings)
    context = _longest_context(config, settings)
    if settings.draft_model:
        check_same_tokens(folder, Path(settings.draft_model))
    kernels = choose_kernels(settings)
    on_gpu = kernels.device.type == "cuda"
    gpu_bytes = _gpu_memory(kernels.device)[1] if on_gpu else 0
    limits = caps(settings, kernels.device.type, BLOCK_TOKENS, gpu_bytes)
    limits = with_draft_rows(limits, settings, kernels.device.type)
    limits = replace(limits, windows=tuple(group.window for group in cache_groups(config)))
    positions = max(
        context, limits.max_num_batched_tokens
    )  # The warm-up may run an iteration's tokens as one sequence.
    with phase("Loaded the weights"):
        weights = _weights(folder, settings, kernels)
        model = Decoder(config, weights, kernels, positions)
        draft = _draft_model(settings, kernels, positions)
    if config.delta_net:
        limits = with_state_rows(limits, config.delta_net.state_bytes, spare_memory(kernels.device, settings), settings)
    with phase("Prepared the kernels"):
        buckets = decode_buckets_for(limits) if on_gpu and settings.cuda_graphs else ()
        blocks = pool_blocks(model, limits, buckets, settings, draft)
        limits = replace(limits, blocks=blocks, swap_blocks=swap_blocks(model, blocks, settings))
        runner = _warmed_up(model, limits, buckets)
        drafter = _drafter(draft, limits, buckets) if draft else None
    pool_tokens = limits.pool_tokens
    _log.info(
        "%s: up to %d sequences and %d tokens an iteration; a KV cache of %d tokens (%d MiB)",
        kernels.device,
        limits.max_num_seqs,
        limits.max_num_batched_tokens,
        pool_tokens,
        limits.blocks * block_bytes(config, kernels) >> 20,
    )
    if limits.snapshots:
        _log.info("There is room for %d snapshots of recurrent state", limits.snapshots)
    if settings.preemption == "swap":
        _log.info("The host's pool holds %d swapped tokens", limits.swap_blocks * BLOCK_TOKENS)
    scheduler = (
        speculative_scheduler(limits, settings, drafter) if limits.max_draft_rows else scheduler_for(limits, settings)
    )
    engine = Engine(scheduler, runner, time.monotonic, depth=2 if on_gpu else 1)
    fingerprint = worker_fingerprint(config, weights.digest(), kernels)
    memory = partial(_gpu_memory, kernels.device) if on_gpu else host.memory
    return Worker(engine, config.vocab_size, fingerprint, kernels.exact, min(context, pool_tokens), memory)


def _model_and_settings(folder: Path, settings: WorkerSettings) -> tuple[ModelConfig, WorkerSettings]:
    config = read_config(folder)
    if config.has_vision_tower:
        _log.info("Serving the text model of this checkpoint. Its vision tower is not loaded, and images are refused")
    if config.rope and settings.max_context_tokens:
        config = replace(config, rope=config.rope.for_context(settings.max_context_tokens))
    if settings.random_weights and config.quantization and not settings.quantize:
        settings = replace(settings, quantize=config.quantization.format)
    if config.delta_net:
        settings = for_recurrent_layers(settings)
    return replace(config, frees_windows=frees_windows(settings)), settings


def _weights(folder: Path, settings: WorkerSettings, kernels: Kernels) -> RandomWeights | Safetensors:
    return RandomWeights(kernels.device) if settings.random_weights else Safetensors(folder)


def _warmed_up(model: Decoder, limits: Limits, buckets: tuple[int, ...]) -> ModelRunner:
    runner = ModelRunner(model, limits, buckets)
    if model.kernels.device.type == "cuda":
        warm_up_every_size(runner)
    check_logits(runner)  # On a CPU this is the whole warm-up, since each kernel serves every size.
    return runner


def _draft_model(settings: WorkerSettings, kernels: Kernels, positions: int) -> Decoder | None:
    if not settings.draft_model:
        return None
    folder = Path(settings.draft_model)
    with _naming_the_draft_model():
        config = read_config(folder)
        if config.delta_net:
            raise UnsupportedError("recurrent layers cannot take back a wrong draft")
        return Decoder(config, _weights(folder, settings, kernels), kernels, positions)


def _drafter(draft: Decoder, limits: Limits, buckets: tuple[int, ...]) -> DraftModel:
    """Its runner has the target's slots and blocks, but checks no drafts and swaps nothing."""
    limits = replace(limits, swap_blocks=0, max_draft_rows=0)
    with _naming_the_draft_model():
        runner = _warmed_up(draft, limits, decode_buckets_for(limits) if buckets else ())
    return DraftModel(runner, limits, draft.config.vocab_size, draft.max_positions, time.monotonic)


@contextmanager
def _naming_the_draft_model() -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(f"--draft-model: {error}") from None


def _longest_context(config: ModelConfig, settings: WorkerSettings) -> int:
    """Return the most tokens that a sequence can have, as far as is known before the KV cache is sized."""
    context = settings.max_context_tokens or config.positions
    if context > config.positions:
        raise UnsupportedError(f"--max-context-tokens is {context}, but the model has {config.positions} positions")
    if settings.kv_cache_tokens:
        return min(context, -(-settings.kv_cache_tokens // BLOCK_TOKENS) * BLOCK_TOKENS)
    return context


def choose_kernels(settings: WorkerSettings) -> Kernels:
    """Each back end is imported only if chosen: one needs numba, the other Triton."""
    device = torch.device(resolve_device(settings.device))
    kv_dtype = _KV_DTYPES[settings.kv_dtype]
    if device.type == "cpu":
        from ropeway.kernels.cpu.backend import CpuKernels

        torch.set_num_threads(1)  # torch's idle threads spin, on the cores that the kernels need.
        return CpuKernels(settings.threads or host.cores(), kv_dtype=kv_dtype, quantize=settings.quantize)

    from ropeway.kernels.cuda.backend import CudaKernels

    torch.cuda.set_device(device)
    return CudaKernels(
        device, exact=settings.exact, graphs=settings.cuda_graphs, kv_dtype=kv_dtype, quantize=settings.quantize
    )


def _gpu_memory(device: torch.device) -> tuple[int, int]:
    free, total = torch.cuda.mem_get_info(device)
    return total - free, total
