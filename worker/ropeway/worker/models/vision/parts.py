"""What a family of towers supplies, and the parts that several families share."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ropeway.kernels.interface import Kernels, Linear, Norm, PackedBatch, UnsupportedError
from ropeway.kernels.weight import Weight
from ropeway.worker.loading.loader import Loader, Modules, as_floats
from ropeway.worker.models.vision.architecture import TowerConfig


class Patches(NamedTuple):
    """A crop's patches, cell by cell, and in a cell row by row. Merging a cell then needs only a view."""

    values: Tensor  # [patches, patch_values], by row, column and channel
    rows: Tensor  # [patches], each one's place in the crop
    columns: Tensor  # [patches]
    height: int  # In patches.
    width: int


class Layer(Protocol):
    def __call__(
        self, x: Tensor, update: Tensor | None, batch: PackedBatch, rotary: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the residual stream, and the update to it that the next norm is to add."""


class Family(Protocol):
    @property
    def layers(self) -> Sequence[Layer]: ...

    def embed(self, patches: Patches) -> tuple[Tensor, Tensor]:
        """Return the patches' embeddings, and those of their positions."""

    def connect(self, x: Tensor, update: Tensor) -> Tensor:
        """Turn the last layer's result into a row for each token, as wide as the decoder."""


class LayerNames(NamedTuple):
    """Without `.weight` or `.bias`. Where there are several, their matrices are stacked in that order."""

    attention_norm: str
    qkv: tuple[str, ...]
    attention_out: str
    mlp_norm: str
    up: str
    down: str


class PlainLayer:
    """A vision transformer's usual layer: a LayerNorm before each block, and a bias in every product."""

    def __init__(self, config: TowerConfig, loader: Loader, names: LayerNames) -> None:
        self._config, self._kernels = config, loader.kernels
        width, wide = config.hidden_size, config.intermediate_size
        self._attention_norm = layer_norm(config, loader, names.attention_norm)
        self._qkv = layer_linear(loader, Modules.of(names.qkv, [width] * 3, width, bias=True))
        self._out = layer_linear(loader, Modules((names.attention_out,), (width,), width, bias=True))
        self._mlp_norm = layer_norm(config, loader, names.mlp_norm)
        self._up = layer_linear(loader, Modules((names.up,), (wide,), width, bias=True))
        self._down = layer_linear(loader, Modules((names.down,), (width,), wide, bias=True))

    def __call__(
        self, x: Tensor, update: Tensor | None, batch: PackedBatch, rotary: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        kernels = self._kernels
        update = self._attend(kernels.normalize(x, self._attention_norm, update), batch, rotary)
        wide = kernels.activated_linear(kernels.normalize(x, self._mlp_norm, update), self._up, self._config.activation)
        return x, kernels.linear(wide, self._down)

    def _attend(self, x: Tensor, batch: PackedBatch, rotary: Tensor | None) -> Tensor:
        kernels = self._kernels
        attended = kernels.encoder_attention(kernels.linear(x, self._qkv), self._config.heads, batch, rotary)
        return kernels.linear(attended, self._out)


def pack_floats(loader: Loader, matrix: Tensor, bias: Tensor | None = None) -> Linear:
    """A tower stays in floats under `--quantize`. It is a small part of a model, and is bound by arithmetic."""
    return loader.kernels.pack(Weight(matrix.contiguous()), bias)


def float_linear(loader: Loader, modules: Modules) -> Linear:
    return pack_floats(loader, as_floats(loader.stacked(modules)), loader.biases(modules))


def layer_linear(loader: Loader, modules: Modules) -> Linear:
    """Pack a matrix of a layer. Those take nearly all of a tower's time."""
    return loader.kernels.pack_for_many_rows(as_floats(loader.stacked(modules)).contiguous(), loader.biases(modules))


def layer_norm(config: TowerConfig, loader: Loader, name: str) -> Norm:
    return loader.norm(name, config.hidden_size, config.norm_eps, bias=True)


def within_any(root: Loader, prefixes: Sequence[str], tensor: str) -> Loader:
    """Return the first prefix under which the checkpoint has the tensor."""
    for prefix in prefixes:
        if root.has_tensor(prefix + tensor):
            return root.within(prefix)
    raise UnsupportedError(f"the checkpoint has no tensor {prefixes[0]}{tensor}")


def cell_means(config: TowerConfig, kernels: Kernels, x: Tensor) -> Tensor:
    starts = torch.arange(0, len(x) + 1, config.merge**2, dtype=torch.int32, device=x.device)
    return kernels.pool(x, starts, torch.zeros_like(starts[1:]), ("mean",))
