"""Runs any family's vision tower: one crop's pixels go in, and an embedding for each of its tokens comes out."""

from collections.abc import Callable, Generator

import torch
from torch import Tensor

from ropeway.kernels.interface import Kernels, PackedBatch
from ropeway.worker.loading.loader import Loader
from ropeway.worker.loading.quantization import Quantization
from ropeway.worker.loading.weights import Weights
from ropeway.worker.models.rotary import rotary_table
from ropeway.worker.models.vision import gemma4, qwen3_5, siglip
from ropeway.worker.models.vision.architecture import CHANNELS, TowerConfig
from ropeway.worker.models.vision.parts import Family, Patches

_HEAD_MULTIPLE = 16  # An encoder's attention pads its heads, so only their upper limit is a decoder's.
_FAMILIES: dict[str, Callable[[TowerConfig, Loader], Family]] = {
    "idefics3": siglip.Idefics3,
    "gemma3": siglip.Gemma3,
    "qwen3_5": qwen3_5.Qwen3_5,
    "gemma4": gemma4.Gemma4,
}


class Tower:
    """Every rank has a whole tower. A crop always runs alone, so its bits never depend on what else there is.

    A tower is never compiled: its kernels are long, and its crops come in many sizes. So it may use torch between
    kernels, to move values or to compute each one apart from the others.
    """

    def __init__(
        self, config: TowerConfig, weights: Weights, kernels: Kernels, quantization: Quantization | None = None
    ) -> None:
        kernels.check_attention(config.heads, config.heads, config.head_dim + -config.head_dim % _HEAD_MULTIPLE)
        self.config = config
        self.kernels = kernels
        self._family = _FAMILIES[config.family](config, Loader(weights, kernels, quantization))
        self._scales = torch.tensor(config.pixel_scales, device=kernels.device)
        self._offsets = torch.tensor(config.pixel_offsets, device=kernels.device)
        self._axis = None  # [the patches along the longest side, 2, pairs of one axis], cosines and sines
        if config.rope:
            table = rotary_table(config.rope, config.max_tokens * config.merge, config.head_dim // 2)
            self._axis = table.unflatten(1, (2, -1)).to(kernels.device)

    def encode(self, pixels: Tensor) -> Generator[None, None, Tensor]:
        """Run a layer each time that this is resumed, and return `[tokens, out_size]`, with the tokens row by row.

        `pixels` is uint8 `[height, width, 3]`, on the host. Anything may run between two layers, and nothing here waits
        for the device.
        """
        patches = self._patches(pixels)
        x, update = self._family.embed(patches)
        batch, rotary = _alone(len(x), x.device), self._rotary(patches)
        del patches
        for number, layer in enumerate(self._family.layers):
            if number:
                yield
            x, update = layer(x, update, batch, rotary)
        return self._family.connect(x, update)

    def embed(self, pixels: Tensor) -> Tensor:
        """Run `encode` to its end."""
        steps = self.encode(pixels)
        while True:
            try:
                next(steps)
            except StopIteration as end:
                embeddings: Tensor = end.value
                return embeddings

    def _patches(self, pixels: Tensor) -> Patches:
        """Pixels past the last whole patch are left out."""
        config, device = self.config, self.kernels.device
        merge, side = config.merge, config.patch_size
        rows, columns = config.grid(*pixels.shape[:2])
        used = pixels.to(device, non_blocking=True)[: rows * config.token_side, : columns * config.token_side]
        cells = used.reshape(rows, merge, side, columns, merge, side, CHANNELS).permute(0, 3, 1, 4, 2, 5, 6)
        values = cells.contiguous().float().mul_(self._scales).add_(self._offsets).to(self.kernels.dtype)
        height, width = rows * merge, columns * merge
        by_row = torch.arange(height * width, dtype=torch.int32, device=device)
        places = by_row.view(rows, merge, columns, merge).transpose(1, 2).flatten()
        return Patches(values.view(-1, config.patch_values), places // width, places % width, height, width)

    def _rotary(self, patches: Patches) -> Tensor | None:
        """Return a rotary table with a row for each patch. Half of a head's pairs turn by row, and half by column."""
        if self._axis is None:
            return None
        return torch.cat([self._axis[patches.rows], self._axis[patches.columns]], dim=2).flatten(1)


def _alone(patches: int, device: torch.device) -> PackedBatch:
    """Return a batch of one input, in which each patch's position is its own row."""
    rows = torch.arange(patches, dtype=torch.int32, device=device)
    starts = torch.arange(0, patches + 1, patches, dtype=torch.int32, device=device)
    return PackedBatch(
        token_ids=rows, positions=rows, token_types=rows, starts=starts, skipped=rows[:1], longest=patches
    )
