"""Two layers of each family's vision tower, against `reference`."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.loadtest.selftest.findings import Bench, Check
from ropeway.loadtest.selftest.kernel_checks import equal, modes
from ropeway.loadtest.selftest.model_checks import TOLERANCE, count_compiles
from ropeway.worker.loading.weights import RandomWeights
from ropeway.worker.models.config import parse_config
from ropeway.worker.models.vision.architecture import CHANNELS, TowerConfig
from ropeway.worker.models.vision.config import parse_tower_config
from ropeway.worker.models.vision.tower import Tower
from ropeway.worker.startup.tower import warm_up_tower


def check_towers(bench: Bench) -> Iterator[Check]:
    device, text = torch.device(bench.device), parse_config(bench.scale.small_model)
    weights = RandomWeights(device)
    for settings in bench.scale.towers:
        config = parse_tower_config(settings, text)
        assert config is not None
        config = replace(config, max_tokens=min(config.max_tokens, 280), pixel_scales=(1 / 255,) * CHANNELS)
        crops = _crops(config)
        reference = Tower(config, weights, ReferenceKernels(device))
        expected = torch.cat([reference.embed(pixels) for pixels in crops])
        for kernels, mode in modes(bench):
            name, tower = f"{config.family}, {mode}", Tower(config, weights, kernels)
            warm_up_tower(tower)
            compiles = count_compiles(bench)
            first, again = (torch.cat([tower.embed(pixels) for pixels in crops]).float() for _ in range(2))
            errors = (first - expected).norm(dim=1) / expected.norm(dim=1)
            yield Check(f"whole tower, {name}", float(errors.max()), TOLERANCE[device.type])
            yield equal(f"a tower gives the same bits again, {name}", first, again)
            if device.type == "cuda":
                yield Check(f"kernels compiled after the tower's warm-up, {name}", compiles())


def _crops(config: TowerConfig) -> list[Tensor]:
    grids = [(1, 1), (7, 5), (13, 19)]
    sizes = [(rows * config.token_side, columns * config.token_side) for rows, columns in grids]
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randint(256, (*size, CHANNELS), dtype=torch.uint8, generator=generator)
        for size in ([(config.side, config.side)] if config.side else sizes)
    ]
