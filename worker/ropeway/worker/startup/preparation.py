"""Loads a rank's part of a model, sizes its KV cache and warms up its runner. Every rank of a worker runs this."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ropeway.kernels.interface import BLOCK_TOKENS, Kernels, UnsupportedError
from ropeway.telemetry.logs import phase
from ropeway.worker import host
from ropeway.worker.adapters.packing import load_adapter
from ropeway.worker.adapters.sources import FOLDERS_ONLY, Finder
from ropeway.worker.adapters.tables import BaseRows
from ropeway.worker.execution.buckets import decode_buckets_for
from ropeway.worker.execution.model_runner import ModelRunner
from ropeway.worker.execution.warm_up import check_logits, forms_of_batch, warm_up_every_size
from ropeway.worker.loading.weights import RandomWeights, Safetensors, Weights
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.cache_groups import cache_groups
from ropeway.worker.models.config import read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.ranks import ALONE, Ranks
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.original_context import OriginalContext
from ropeway.worker.scheduling.setup import caps
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.speculation.draft_model import DraftModel
from ropeway.worker.speculation.setup import check_same_tokens, with_draft_rows
from ropeway.worker.startup.backends import choose_kernels
from ropeway.worker.startup.fingerprint import worker_fingerprint
from ropeway.worker.startup.kernel_check import check_kernels, check_replay
from ropeway.worker.startup.limits import for_recurrent_layers, frees_windows, with_state_rows
from ropeway.worker.startup.pool_size import added_tokens, lora_elements, pool_blocks, spare_memory, swap_blocks

if TYPE_CHECKING:
    from ropeway.worker.adapters.watcher import Watcher

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    settings: WorkerSettings  # As the model has narrowed them.
    model: Decoder
    runner: ModelRunner
    fingerprint: str
    max_context_tokens: int
    fallbacks: dict[str, str]  # What replaces each kernel or collective that failed its check.
    # Only rank 0 has these.
    drafter: DraftModel | None
    adapters: "Watcher | None"


def prepare(folder: Path, settings: WorkerSettings, ranks: Ranks = ALONE, finder: Finder = FOLDERS_ONLY) -> Prepared:
    config, settings = _model_and_settings(folder, settings)
    context = _longest_context(config, settings)
    if settings.draft_model and ranks.rank == 0:
        check_same_tokens(folder, Path(settings.draft_model))
    kernels = choose_kernels(settings)
    on_gpu = kernels.device.type == "cuda"
    gpu_bytes = ranks.least(torch.cuda.mem_get_info(kernels.device)[1]) if on_gpu else 0
    limits = caps(settings, kernels.device.type, BLOCK_TOKENS, gpu_bytes)
    limits = with_draft_rows(limits, settings, kernels.device.type)
    limits = replace(limits, windows=tuple(group.window for group in cache_groups(config)))
    if config.original_context:
        limits = replace(limits, original_context=OriginalContext(config.original_context))
    # The warm-up may run an iteration's tokens as one sequence.
    positions = max(context, limits.max_num_batched_tokens)
    with phase("Loaded the weights"):
        weights = _weights(folder, settings, kernels, ranks)
        model = Decoder(config, weights, kernels, positions, ranks)
        draft = _draft_model(settings, kernels, positions) if ranks.rank == 0 else None
    host.return_freed_memory()  # Matrices were copied and stacked before they were packed.
    adapters = None
    if settings.has_adapters:
        adapters = _adapters(model, weights, settings, finder) if ranks.rank == 0 else None
        elements, vocab_size = ranks.collect(adapters and (adapters.max_size, adapters.max_vocab_size))[0]
        added = vocab_size - config.vocab_size
        limits = replace(limits, max_loras=settings.max_loras, lora_elements=elements, added_tokens=added)
    if model.config.delta_net:
        limits = with_state_rows(limits, model.config.delta_net.state_bytes, spare_memory(model, settings), settings)
    replaced = {}
    if settings.kernel_check:
        with phase("Checked the kernels"):
            replaced = check_kernels(model, limits, draft)
        host.return_freed_memory()
    if not all(fallback.capturable for fallback in replaced.values()):
        settings = replace(settings, cuda_graphs=False)
    with phase("Prepared the kernels"):
        buckets = decode_buckets_for(limits) if on_gpu and settings.cuda_graphs else ()
        blocks = pool_blocks(model, limits, buckets, settings, draft)
        limits = replace(limits, blocks=blocks, swap_blocks=swap_blocks(model, blocks, settings))
        runner = _warmed_up(model, limits, buckets, settings)
        draft_runner = _draft_runner(draft, limits, buckets, settings) if draft else None
    drafter = None
    if draft and draft_runner:
        vocab_size = draft.config.vocab_size
        drafter = DraftModel(draft_runner, draft_runner.limits, vocab_size, draft.max_positions, time.monotonic)
    fallbacks = {method: fallback.name for method, fallback in replaced.items()} | dict(ranks.fallbacks)
    if any(each and each.stopped_replaying for each in (runner, draft_runner)):
        fallbacks["graphs"] = "eager launches"
    fingerprint = worker_fingerprint(config, weights.digest(), kernels)
    context = min(context, limits.pool_tokens)
    return Prepared(settings, model, runner, fingerprint, context, fallbacks, drafter, adapters)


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


def _weights(
    folder: Path, settings: WorkerSettings, kernels: Kernels, ranks: Ranks = ALONE
) -> RandomWeights | Safetensors:
    return RandomWeights(kernels.device) if settings.random_weights else Safetensors(folder, ranks)


def _adapters(model: Decoder, weights: Weights, settings: WorkerSettings, finder: Finder) -> "Watcher":
    from ropeway.worker.adapters.watcher import Watcher  # The self-test runs where its imports are missing.

    watcher = Watcher(settings, finder, partial(load_adapter, model=model, base=BaseRows(model, weights)))
    adapters = watcher.catalog.adapters.values()
    own_rows = max((each.own_row_elements for each in adapters), default=0)
    watcher.max_size = lora_elements(model, [each.adapter.size for each in adapters], own_rows, settings)
    added = added_tokens(model, [each.adapter.vocab_size for each in adapters], settings)
    watcher.max_vocab_size = model.config.vocab_size + added
    return watcher


def _warmed_up(model: Decoder, limits: Limits, buckets: tuple[int, ...], settings: WorkerSettings) -> ModelRunner:
    runner = ModelRunner(model, limits, buckets)
    for _ in forms_of_batch(runner):
        if model.kernels.device.type == "cuda":
            warm_up_every_size(runner)
        if settings.kernel_check:
            check_replay(runner, model)
        check_logits(runner)  # A CPU needs no more of a warm-up, since each kernel serves every size.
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


def _draft_runner(draft: Decoder, limits: Limits, buckets: tuple[int, ...], settings: WorkerSettings) -> ModelRunner:
    """It has the target's slots and blocks, but checks no drafts, swaps nothing and has no adapters."""
    limits = replace(limits, swap_blocks=0, max_draft_rows=0, max_loras=0, added_tokens=0)
    with _naming_the_draft_model():
        return _warmed_up(draft, limits, decode_buckets_for(limits) if buckets else (), settings)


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
