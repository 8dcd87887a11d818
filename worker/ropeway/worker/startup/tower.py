"""Loads a model's vision tower, chooses the largest crop that it takes, and warms it up. Every rank runs this."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from ropeway.kernels.check.case import Bench, Call
from ropeway.kernels.check.tracer import Tracer
from ropeway.kernels.interface import Kernels, UnsupportedError
from ropeway.worker.execution.warm_up import powers_of_two
from ropeway.worker.loading.weights import Weights
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.models.vision.architecture import CHANNELS, TowerConfig
from ropeway.worker.models.vision.config import read_tower_config
from ropeway.worker.models.vision.parts import NoTowerError
from ropeway.worker.models.vision.tower import Tower
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.image_memory import ImageMemory
from ropeway.worker.startup.pool_size import spare_memory

_log = logging.getLogger(__name__)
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


def image_bytes(tower: Tower | None, settings: WorkerSettings) -> int:
    return _memory(tower.kernels, settings).reserved_bytes(tower.config) if tower else 0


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
    lowered = _memory(model.kernels, settings).within_limits(config, model.max_positions, spare_memory(model, settings))
    if lowered != config:
        _log.info("The context, --image-cache-tokens and memory allow an image %d tokens", lowered.max_tokens)
    return lowered


def _memory(kernels: Kernels, settings: WorkerSettings) -> ImageMemory:
    return ImageMemory(settings, kernels.device.type, kernels.dtype.itemsize)


def _black(config: TowerConfig, tokens: int) -> Tensor:
    return torch.zeros(*config.crop_of(tokens), CHANNELS, dtype=torch.uint8)


@contextmanager
def _naming_the_tower() -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(f"the vision tower: {error}. --language-model-only serves text without it") from None
