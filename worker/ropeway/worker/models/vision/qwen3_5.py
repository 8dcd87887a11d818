"""Qwen3.5's tower, which stretches its table of positions over a crop of any size, and merges a cell with an MLP."""

import torch
from torch import Tensor

from ropeway.worker.loading.loader import Loader, Modules
from ropeway.worker.models.vision.architecture import CHANNELS, TowerConfig
from ropeway.worker.models.vision.parts import (
    LayerNames,
    Patches,
    PlainLayer,
    float_linear,
    layer_norm,
    pack_floats,
    within_any,
)

_NAMES = LayerNames(
    attention_norm="norm1",
    qkv=("attn.qkv",),
    attention_out="attn.proj",
    mlp_norm="norm2",
    up="mlp.linear_fc1",
    down="mlp.linear_fc2",
)


class Qwen3_5:
    def __init__(self, config: TowerConfig, root: Loader) -> None:
        self._kernels = root.kernels
        body = within_any(root, ("model.visual.", "visual.", "model.language_model.visual."), "pos_embed.weight")
        width, side = config.hidden_size, config.patch_size
        frames = body.tensor("patch_embed.proj.weight", width, CHANNELS, config.frames, side, side).float().unbind(2)
        filters = sum(frames[1:], start=frames[0])
        bias = body.tensor("patch_embed.proj.bias", width)
        self._patches = pack_floats(body, filters.permute(0, 2, 3, 1).flatten(1), bias)
        positions = body.floats("pos_embed.weight", config.positions**2, width)
        self._positions = positions.view(config.positions, config.positions, width)
        self.layers = [PlainLayer(config, body.within(f"blocks.{i}."), _NAMES) for i in range(config.layers)]
        cell = config.merge**2 * width
        self._final_norm = layer_norm(config, body, "merger.norm")
        self._up = float_linear(body, Modules(("merger.linear_fc1",), (cell,), cell, bias=True))
        self._down = float_linear(body, Modules(("merger.linear_fc2",), (config.out_size,), cell, bias=True))

    def embed(self, patches: Patches) -> tuple[Tensor, Tensor]:
        by_row = _stretched(self._positions, patches.height)
        by_column = _stretched(by_row.transpose(0, 1), patches.width)
        positions = by_column[patches.columns, patches.rows].to(self._kernels.dtype)
        return self._kernels.linear(patches.values, self._patches), positions

    def connect(self, x: Tensor, update: Tensor) -> Tensor:
        kernels = self._kernels
        cells = kernels.normalize(x, self._final_norm, update).reshape(-1, self._up.inputs)
        return kernels.linear(kernels.activated_linear(cells, self._up, "gelu_erf"), self._down)


def _stretched(table: Tensor, length: int) -> Tensor:
    """Interpolate linearly along the first of three axes, so that the ends stay the ends.

    Products and sums are separate operations, since one that torch fused could round differently on another processor.
    """
    last = len(table) - 1
    places = torch.arange(length, dtype=torch.float32, device=table.device) * last / max(1, length - 1)
    below = places.long()
    above, share = (below + 1).clamp(max=last), (places - below).view(-1, 1, 1)
    return table[below].mul_(1 - share).add_(table[above].mul_(share))
