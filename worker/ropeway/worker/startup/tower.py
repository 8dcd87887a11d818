"""Loads a model's vision tower, chooses the largest crop that it takes, and warms it up. Every rank runs this."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ropeway.kernels.check.case import Bench, Call
from ropeway.kernels.check.tracer import Tracer
from ropeway.kernels.interface import UnsupportedError
from ropeway.worker.execution.warm_up import powers_of_two
from ropeway.worker.loading.weights import Weights
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.models.vision.architecture import CHANNELS, TowerConfig
from ropeway.worker.models.vision.config import read_tower_config
from ropeway.worker.models.vision.parts import NoTowerError
from ropeway.worker.models.vision.tower import Tower
from ropeway.worker.scheduling.limits import TOWER_LANES, Limits
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.limits import image_cache_tokens
from ropeway.worker.startup.pool_size import spare_memory

_log = logging.getLogger(__name__)
_MEMORY_SHARE = 0.25  # Of what the KV cache could otherwise have.
_ALWAYS_TOKENS = 2048  # Memory never lowers the limit on a crop below this.
_PAUSED_SHARE = 0.2  # Of a crop's working memory, at most so much is held between two of its layers.
_CHECKED_ROWS = 8192  # No product chooses another kernel for more.


def tower_config_of(folder: Path, config: ModelConfig, settings: WorkerSettings) -> TowerConfig | None:
    """Return None if no tower is to be loaded."""
    if not config.has_vision_tower:
        return None
    with _naming_the_tower():
        tower = None if settings.language_model_only else read_tower_config(folder, config)
    if tower is None:
        reason = "of --language-model-only" if settings.language_model_only else "it has no known image processor"
        _log.info("This checkpoint's vision tower is not loaded, because %s. Images are refused", reason)
    return tower


def load_tower(config: TowerConfig, weights: Weights, model: Decoder, settings: WorkerSettings) -> Tower | None:
    """Return None for a checkpoint that was saved without its tower. `model` has taken its memory already."""
    with _naming_the_tower():
        try:
            return Tower(_within_limits(config, model, settings), weights, model.kernels, model.config.quantization)
        except NoTowerError as error:
            _log.warning("Serving text alone, since %s", error)
            return None


def image_bytes(tower: Tower | None, limits: Limits) -> int:
    """Return the memory of the cache of outputs, and of the largest crop in each lane while one of them runs."""
    if tower is None or limits.images is None:
        return 0
    cache = limits.images.cache_tokens * tower.config.out_size * tower.kernels.dtype.itemsize
    return cache + int(tower.working_bytes * (1 + _PAUSED_SHARE * (TOWER_LANES - 1)))


def traced_tower_calls(tower: Tower) -> list[Call]:
    patches = tower.config.max_tokens * tower.config.merge**2
    tracer = Tracer(Bench(tower.kernels, min(patches, _CHECKED_ROWS), samples=1, context=patches))
    with tracer.tracing():
        tower.embed(_black(tower.config, tokens=2))
    return tracer.calls


def warm_up_tower(tower: Tower) -> None:
    """Compile every kernel that a crop can need. A real-sized crop would take a CPU seconds, and it needs none."""
    config = tower.config
    if tower.kernels.device.type == "cuda":
        for tokens in [config.max_tokens] if config.side else reversed(powers_of_two(config.max_tokens)):
            tower.embed(_black(config, tokens))


def _within_limits(config: TowerConfig, model: Decoder, settings: WorkerSettings) -> TowerConfig:
    """Memory for the largest crop is set aside, so it must fit in the context and leave most to the KV cache."""
    if config.side:
        return config
    cache_tokens = image_cache_tokens(settings, model.kernels.device.type)
    config = replace(config, max_tokens=min(config.max_tokens, model.max_positions, cache_tokens))
    share = _MEMORY_SHARE * spare_memory(model, settings) / config.working_bytes(model.kernels.dtype.itemsize)
    tokens = max(int(share * config.max_tokens), _ALWAYS_TOKENS)
    if tokens >= config.max_tokens:
        return config
    _log.info("Memory limits an image to %d pixels, which make %d tokens", tokens * config.token_side**2, tokens)
    return replace(config, max_tokens=tokens)


def _black(config: TowerConfig, tokens: int) -> Tensor:
    return torch.zeros(*config.crop_of(tokens), CHANNELS, dtype=torch.uint8)


@contextmanager
def _naming_the_tower() -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(f"the vision tower: {error}. --language-model-only serves text without it") from None
