"""Requests with images through the whole engine, against `reference`, and the time that a tower takes."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ropeway.kernels.check.batches import Span, with_images
from ropeway.kernels.interface import NO_ROW, Batch, ImageRows
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.loadtest.selftest import rig
from ropeway.loadtest.selftest.findings import Bench, Check, Figure
from ropeway.loadtest.selftest.model_checks import (
    SQUEEZED,
    TOLERANCE,
    answer_error,
    count_compiles,
    count_waits,
    run_to_end,
)
from ropeway.worker.loading.weights import RandomWeights
from ropeway.worker.models.config import parse_config, read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.models.vision.architecture import CHANNELS, TowerConfig
from ropeway.worker.models.vision.config import parse_tower_config, read_tower_config
from ropeway.worker.models.vision.tower import Tower
from ropeway.worker.scheduling.sequence import Crop, Request

# In one family an image's tokens see each other, and in the other they have three positions each.
# By the model's type: those of its text half and of its tower, and its processor's settings.
_MODELS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "gemma4": ("gemma4_text", "gemma4", {"max_soft_tokens": 70}),
    "qwen3_5_moe": ("qwen3_5_moe_text", "qwen3_5", {"patch_size": 16, "max_pixels": 70 * 32**2}),
}
_LENGTHS = [(130, 8), (9, 30), (20, 8)]
_IMAGES = [[(60, (7, 9))], [], [(2, (2, 3)), (10, (4, 2))]]  # For each request: first tokens, with rows and columns.
_SPARE_ROTARY_ROWS = 256  # For any one request's tokens.


def check_images(bench: Bench) -> Iterator[Check]:
    """The reference is given the back end's own embeddings, which the step `towers` checks."""
    device = torch.device(bench.device)
    for family, (text_family, tower_family, processor) in _MODELS.items():
        text = _of_type(bench.scale.families, text_family) | {"use_bidirectional_attention": "vision"}
        config = _of_type(bench.scale.towers, tower_family) | {"model_type": family, "text_config": text}
        own_bench = replace(bench, scratch=bench.scratch / family)  # Other steps' models have no processor.
        own_bench.scratch.mkdir(exist_ok=True)
        (own_bench.scratch / "preprocessor_config.json").write_text(json.dumps(processor))
        engine = rig.engine_of(own_bench, config, **SQUEEZED)

        described, weights = read_config(own_bench.scratch), RandomWeights(device)
        tower_config = read_tower_config(own_bench.scratch, described)
        assert tower_config is not None
        requests = _requests(text, tower_config)
        compiles, waits = count_compiles(bench), count_waits(bench, engine)
        run = run_to_end(engine, requests)
        yield Check(f"kernels compiled for images, {family}", compiles())
        if device.type == "cuda":
            yield Check(f"launches with images that waited for the GPU, {family}", len(waits))

        tower = Tower(tower_config, weights, rig.kernels_of(bench))
        reference = Decoder(described, weights, ReferenceKernels(), spare_rotary_rows=_SPARE_ROTARY_ROWS)
        errors = [
            answer_error(reference, each, run.answers[each.key], partial(_with_crops, reference, tower, each.crops))
            for each in requests
        ]
        yield Check(f"whole model with images, {family}", float(torch.stack(errors).max()), TOLERANCE[device.type])


def time_tower(bench: Bench) -> Iterator[Figure]:
    settings = _of_type(bench.scale.towers, "gemma3")
    config = parse_tower_config(settings, parse_config(bench.scale.small_model))
    assert config is not None
    config = replace(config, layers=bench.scale.tower_layers)
    tower = Tower(config, RandomWeights(torch.device(bench.device)), rig.kernels_of(bench))
    height, width = config.crop_of(config.max_tokens)
    seconds = rig.median_seconds(bench, partial(tower.embed, torch.randint(256, (height, width, CHANNELS)).byte()))
    detail = {"teraflops_a_second": config.layers * config.step_flops(height, width) / seconds / 1e12}
    yield Figure("one image, Gemma 3's tower", 1000 * seconds, "ms", detail)


def _of_type(configs: tuple[dict[str, Any], ...], model_type: str) -> dict[str, Any]:
    return next(config for config in configs if config["model_type"] == model_type)


def _requests(text: dict[str, Any], tower: TowerConfig) -> list[Request]:
    """The first image is longer than the window and lies across the end of a chunk. One request has none."""
    draw = np.random.default_rng(0)

    def crop(start: int, grid: tuple[int, int]) -> Crop:
        height, width = (count * tower.token_side for count in grid)
        pixels, name = draw.integers(256, size=(height, width, CHANNELS), dtype=np.uint8), draw.bytes(32)
        return Crop(start, grid[0] * grid[1], name, name, height, width, pixels)

    requests = zip(rig.requests_of(text, _LENGTHS, {"top_logprobs": 10}), _IMAGES, strict=True)
    return [replace(request, crops=tuple(crop(*image) for image in images)) for request, images in requests]


def _with_crops(reference: Decoder, tower: Tower, crops: tuple[Crop, ...], batch: Batch) -> Batch:
    """Return the batch of one whole sequence, with its images."""
    if not crops:
        return batch
    embeddings = torch.cat([tower.embed(torch.tensor(crop.pixels)).float().cpu() for crop in crops])
    rows = torch.full_like(batch.positions, NO_ROW)
    rows[[row for crop in crops for row in range(crop.start, crop.end)]] = torch.arange(len(embeddings)).int()
    batch = replace(batch, images=ImageRows(embeddings, rows))
    if tower.config.bidirectional:
        batch = with_images(batch, [Span(0, crop.start, crop.end) for crop in crops])
    return _with_three_axes(reference, tower.config, crops, batch) if tower.config.position_axes else batch


def _with_three_axes(reference: Decoder, tower: TowerConfig, crops: tuple[Crop, ...], batch: Batch) -> Batch:
    """Give every token a spare row of the rotary table, in which each pair turns by its own axis's position."""
    table, tokens = reference.spare_rotary, len(batch.positions)
    assert table is not None
    assert tower.position_axes is not None
    positions = torch.arange(tokens).repeat(3, 1)
    for crop in crops:
        grid = tower.grid(crop.height, crop.width)
        first = int(positions[0, crop.start])
        positions[:, crop.start : crop.end] = first + torch.from_numpy(np.indices((1, *grid))).flatten(1)
        positions[:, crop.end :] += max(grid) - crop.tokens
    axes = tower.position_axes + (0,) * (table.shape[1] // 2 - len(tower.position_axes))
    table[-tokens:] = table.gather(0, positions[list(2 * axes)].T)
    return replace(batch, rotary_rows=batch.positions + len(table) - tokens)
