"""Loads a rank's part of a model, sizes its KV cache and warms up its runner. Every rank of a worker runs this."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ropeway.kernels.interface import BLOCK_TOKENS, Kernels, UnsupportedError
from ropeway.telemetry.logs import phase
from ropeway.worker import host
from ropeway.worker.adapters.packing import load_adapter
from ropeway.worker.adapters.sources import FOLDERS_ONLY, Finder
from ropeway.worker.adapters.tables import BaseRows
from ropeway.worker.cache_specs import cache_groups, state_bytes
from ropeway.worker.execution.buckets import decode_buckets_for
from ropeway.worker.execution.model_runner import ModelRunner
from ropeway.worker.execution.warm_up import check_logits, forms_of_batch, warm_up_every_size
from ropeway.worker.loading.weights import RandomWeights, Safetensors, Weights
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.config import read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.models.vision.tower import Tower
from ropeway.worker.ranks import ALONE, Ranks
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.speculation.vocabularies import check_same_tokens
from ropeway.worker.startup.backends import choose_kernels
from ropeway.worker.startup.fingerprint import worker_fingerprint
from ropeway.worker.startup.kernel_check import check_kernels, check_replay
from ropeway.worker.startup.limits import AdapterRoom, Device, batch_limits, batched_tokens, draft_limits, with_images
from ropeway.worker.startup.pool_size import added_tokens, gpu_memory, lora_elements, spare_memory, with_measured_pools
from ropeway.worker.startup.tower import image_bytes, load_tower, tower_config_of, warm_up_tower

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
    tower: Tower | None
    # Only rank 0 has these.
    draft: tuple[Decoder, ModelRunner] | None
    adapters: "Watcher | None"


def prepare(folder: Path, settings: WorkerSettings, ranks: Ranks = ALONE, finder: Finder = FOLDERS_ONLY) -> Prepared:
    config, settings = _model_and_settings(folder, settings)
    tower_config = tower_config_of(folder, config, settings)
    context = _longest_context(config, settings)
    if settings.draft_model and ranks.rank == 0:
        check_same_tokens(folder, Path(settings.draft_model))
    kernels = choose_kernels(settings)
    on_gpu = kernels.device.type == "cuda"
    # The warm-up may run an iteration's tokens as one sequence.
    tokens = batched_tokens(settings, kernels.device.type)
    positions = max(context, tokens)
    spare_rotary_rows = tokens if tower_config and tower_config.position_axes else 0
    with phase("Loaded the weights"):
        weights = open_weights(folder, settings, kernels, ranks)
        head_weights = _head_weights(folder, config, settings, kernels)
        model = Decoder(config, weights, kernels, positions, ranks, head_weights, spare_rotary_rows)
        draft = _draft_model(settings, kernels, positions) if ranks.rank == 0 else None
        tower = load_tower(tower_config, weights, model, settings) if tower_config else None
    host.return_freed_memory()  # Matrices were copied and stacked before they were packed.
    adapters = _adapters(model, weights, settings, finder) if settings.has_adapters and ranks.rank == 0 else None
    limits = _batch_limits(model, draft, adapters, settings)
    if tower:
        limits = with_images(limits, settings, kernels.device.type, config, tower.config)
    replaced = {}
    if settings.kernel_check:
        with phase("Checked the kernels"):
            replaced = check_kernels(model, limits, draft, tower)
        host.return_freed_memory()
    if not on_gpu or not all(fallback.capturable for fallback in replaced.values()):
        settings = replace(settings, cuda_graphs=False)
    with phase("Prepared the kernels"):
        if tower:
            warm_up_tower(tower)
        limits = with_measured_pools(model, limits, settings, draft, image_bytes(tower, settings))
        runner = _warmed_up(model, limits, settings, tower)
        with _naming_the_draft_model():
            draft_runner = _warmed_up(draft, draft_limits(limits, draft.config), settings) if draft else None
    fallbacks = {method: fallback.name for method, fallback in replaced.items()} | dict(ranks.fallbacks)
    if any(each and each.stopped_replaying for each in (runner, draft_runner)):
        fallbacks["graphs"] = "eager launches"
    fingerprint = worker_fingerprint(config, weights.digest(), kernels, tower.config if tower else None)
    context = min(context, limits.max_sequence_tokens)
    drafting = (draft, draft_runner) if draft and draft_runner else None
    return Prepared(settings, model, runner, fingerprint, context, fallbacks, tower, drafting, adapters)


def _batch_limits(
    model: Decoder, draft: Decoder | None, adapters: "Watcher | None", settings: WorkerSettings
) -> Limits:
    """Every rank chooses the same limits, from what only rank 0 has loaded and from the least memory of any."""
    room = AdapterRoom()
    if adapters:
        added = int(adapters.max_vocab_size) - model.config.vocab_size
        room = AdapterRoom(settings.max_loras, int(adapters.max_size), added)
    draft_state = state_bytes(cache_groups(draft.config.cache_specs)) if draft else 0
    room, draft_state = model.ranks.collect((room, draft_state))[0]
    device = model.kernels.device
    total_bytes = model.ranks.least(gpu_memory(settings)[1]) if device.type == "cuda" else 0
    memory = Device(device.type, BLOCK_TOKENS, total_bytes, spare_memory(model, settings))
    return batch_limits(settings, memory, model.config, draft_state, AdapterRoom(*room))


def _model_and_settings(folder: Path, settings: WorkerSettings) -> tuple[ModelConfig, WorkerSettings]:
    config = read_config(folder)
    if config.rope and settings.max_context_tokens:
        config = replace(config, rope=config.rope.for_context(settings.max_context_tokens))
    if settings.random_weights and config.quantization and not settings.quantize:
        settings = replace(settings, quantize=config.quantization.nearest_flag)
    return config, settings


def open_weights(
    folder: Path, settings: WorkerSettings, kernels: Kernels, ranks: Ranks = ALONE
) -> RandomWeights | Safetensors:
    return RandomWeights(kernels.device) if settings.random_weights else Safetensors(folder, ranks)


def _head_weights(folder: Path, config: ModelConfig, settings: WorkerSettings, kernels: Kernels) -> Weights | None:
    """Open the checkpoint again if its multi-token head is wanted."""
    if settings.speculation_method(kernels.device.type) != "mtp":
        return None
    if config.names.multi_token_head:
        return open_weights(folder, settings, kernels)
    if settings.speculation:
        _log.info("Guesses come from lookup alone, since this family of models has no multi-token head")
    return None


def _adapters(model: Decoder, weights: Weights, settings: WorkerSettings, finder: Finder) -> "Watcher":
    from ropeway.worker.adapters.watcher import Watcher  # The self-test runs where its imports are missing.

    watcher = Watcher(settings, finder, partial(load_adapter, model=model, base=BaseRows(model, weights)))
    adapters = watcher.catalog.adapters.values()
    own_rows = max((each.own_row_elements for each in adapters), default=0)
    watcher.max_size = lora_elements(model, [each.adapter.size for each in adapters], own_rows, settings)
    added = added_tokens(model, [each.adapter.vocab_size for each in adapters], settings)
    watcher.max_vocab_size = model.config.vocab_size + added
    return watcher


def _warmed_up(model: Decoder, limits: Limits, settings: WorkerSettings, tower: Tower | None = None) -> ModelRunner:
    runner = ModelRunner(model, limits, decode_buckets_for(limits) if settings.cuda_graphs else (), tower)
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
        return Decoder(read_config(folder), open_weights(folder, settings, kernels), kernels, positions)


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
    if settings.kv_cache_tokens and not config.windowed_layers:
        return min(context, -(-settings.kv_cache_tokens // BLOCK_TOKENS) * BLOCK_TOKENS)
    return context
