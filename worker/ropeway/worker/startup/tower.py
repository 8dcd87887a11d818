"""Loads a model's vision tower, chooses the largest crop that it takes, and warms it up. Every rank runs this."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from ropeway.kernels.check.case import Bench, Call
from ropeway.kernels.check.tracer import Tracer
from ropeway.kernels.interface import BLOCK_TOKENS, Kernels, UnsupportedError
from ropeway.worker.execution.cache_memory import block_bytes
from ropeway.worker.execution.warm_up import powers_of_two
from ropeway.worker.loading.weights import Weights
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.models.vision.architecture import CHANNELS, TowerConfig
from ropeway.worker.models.vision.config import read_tower_config
from ropeway.worker.models.vision.tower import Tower
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.image_memory import ImageMemory
from ropeway.worker.startup.pool_size import spare_memory

_log = logging.getLogger(__name__)
_CHECKED_ROWS = 8192  # No product chooses another kernel for more.


def tower_config_of(folder: Path, config: ModelConfig, settings: WorkerSettings) -> TowerConfig | None:
    """Return None if no tower is to be loaded."""
    if not config.has_vision_tower or settings.language_model_only:
        return None
    with _or_text_alone():
        if tower := read_tower_config(folder, config):
            return tower
        raise UnsupportedError("the checkpoint has no known image processor")
    return None


def load_tower(config: TowerConfig, weights: Weights, model: Decoder, settings: WorkerSettings) -> Tower | None:
    """Return None if the tower cannot be read, or does not fit in the memory that `model` has left."""
    memory = _memory(model.kernels, settings)
    spare = spare_memory(model, settings)
    lowered = memory.within_limits(config, model.max_positions, spare)
    with _or_text_alone():
        _check_room(memory.total_bytes(lowered), spare, model, settings)
        tower = Tower(lowered, weights, model.kernels, model.config.quantization)
        if lowered != config:
            _log.info("The context, --image-cache-tokens and memory allow an image %d tokens", lowered.max_tokens)
        return tower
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


def _check_room(needed: int, spare: int, model: Decoder, settings: WorkerSettings) -> None:
    """Text comes first: the KV cache keeps the size that was asked for, or else half of the spare memory."""
    asked_blocks = -(-(settings.kv_cache_tokens or 0) // BLOCK_TOKENS)
    room = spare - (asked_blocks * block_bytes(model.config, model.kernels) or spare // 2)
    if needed > room:
        raise UnsupportedError(
            f"the vision tower needs {needed >> 20} MiB, and the KV cache leaves {max(0, room) >> 20}; "
            "give a smaller --kv-cache-tokens or --image-cache-tokens"
        )


def _memory(kernels: Kernels, settings: WorkerSettings) -> ImageMemory:
    return ImageMemory(settings, kernels.device.type, kernels.dtype.itemsize)


def _black(config: TowerConfig, tokens: int) -> Tensor:
    return torch.zeros(*config.crop_of(tokens), CHANNELS, dtype=torch.uint8)


@contextmanager
def _or_text_alone() -> Iterator[None]:
    """No fault in its tower keeps a model from serving text."""
    try:
        yield
    except UnsupportedError as error:
        _log.warning("Serving text alone, since %s", error)
