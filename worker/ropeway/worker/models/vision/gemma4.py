"""Gemma 4's tower, whose layers are like its decoder's: RMSNorms around each block and of each head, and a gate."""

import math

import torch
from torch import Tensor

from ropeway.kernels.interface import Norm, PackedBatch
from ropeway.worker.loading.loader import Loader, Modules, as_floats
from ropeway.worker.models.vision.architecture import TowerConfig
from ropeway.worker.models.vision.parts import Patches, cell_means, float_linear, pack_floats, within_any

_UNBOUNDED = (-math.inf, math.inf)


class Gemma4:
    def __init__(self, config: TowerConfig, root: Loader) -> None:
        self._config, self._kernels = config, root.kernels
        model = within_any(root, ("model.", ""), "vision_tower.encoder.layers.0.input_layernorm.weight")
        body, width = model.within("vision_tower."), config.hidden_size
        self._patches = float_linear(body, Modules(("patch_embedder.input_proj",), (width,), config.patch_values))
        positions = body.tensor("patch_embedder.position_embedding_table", 2, config.positions, width)
        self._columns, self._rows = (pack_floats(body, table) for table in positions)
        self.layers = [_Layer(config, body.within(f"encoder.layers.{i}.")) for i in range(config.layers)]
        self._standard = (
            (body.floats("std_bias", width), body.floats("std_scale", width)) if config.standardized else ()
        )
        self._norm = _plain_norm(config, model, width)
        self._projection = float_linear(
            model, Modules(("embed_vision.embedding_projection",), (config.out_size,), width)
        )

    def embed(self, patches: Patches) -> tuple[Tensor, Tensor]:
        kernels = self._kernels
        positions = kernels.add(kernels.embed(patches.columns, self._columns), kernels.embed(patches.rows, self._rows))
        return kernels.linear(patches.values, self._patches), positions

    def connect(self, x: Tensor, update: Tensor) -> Tensor:
        kernels = self._kernels
        means = cell_means(self._config, kernels, kernels.add(x, update))
        scaled = means.float() * math.sqrt(self._config.hidden_size)  # The bias takes most of it, so it needs 32 bits.
        if self._standard:
            bias, scale = self._standard
            scaled = (scaled - bias) * scale
        return kernels.linear(kernels.normalize(scaled.to(kernels.dtype), self._norm), self._projection)


class _Layer:
    def __init__(self, config: TowerConfig, loader: Loader) -> None:
        self._config, self._kernels = config, loader.kernels
        width, wide, heads = config.hidden_size, config.intermediate_size, config.heads * config.head_dim
        blocks = "input", "post_attention", "pre_feedforward", "post_feedforward"
        self._norms = [loader.norm(f"{name}_layernorm", width, config.norm_eps) for name in blocks]
        attention, mlp = loader.within("self_attn."), loader.within("mlp.")
        self._qkv = _Products(config, attention, ("q_proj", "k_proj", "v_proj"), heads, width, rotated=2)
        self._out = _Products(config, attention, ("o_proj",), width, heads)
        self._up = _Products(config, mlp, ("gate_proj", "up_proj"), wide, width)
        self._down = _Products(config, mlp, ("down_proj",), width, wide)
        queries, keys = (
            _in_kernel_order(attention.floats(f"{name}.weight", config.head_dim), config.head_dim)
            for name in ("q_norm", "k_norm")
        )
        self._head_norms = (
            Norm(queries * math.sqrt(config.head_dim), config.norm_eps),  # This model does not scale its scores.
            Norm(keys, config.norm_eps),
            _plain_norm(config, loader, config.head_dim),
        )

    def __call__(
        self, x: Tensor, update: Tensor | None, batch: PackedBatch, rotary: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        kernels = self._kernels
        before_attention, after_attention, before_mlp, after_mlp = self._norms
        update = self._attend(kernels.normalize(x, before_attention, update), batch, rotary)
        update = kernels.normalize(update, after_attention)
        gate, up = self._up(kernels.normalize(x, before_mlp, update)).chunk(2, dim=1)
        return x, kernels.normalize(self._down(kernels.gated(up, gate, self._config.activation)), after_mlp)

    def _attend(self, x: Tensor, batch: PackedBatch, rotary: Tensor | None) -> Tensor:
        qkv = self._qkv(x)
        for heads, norm in zip(qkv.chunk(3, dim=1), self._head_norms, strict=True):
            self._kernels.normalize_heads(heads, norm)
        return self._out(self._kernels.encoder_attention(qkv, self._config.heads, batch, rotary))


class _Products:
    """Linear modules that have one input. A checkpoint may bound each one's inputs and outputs.

    Their matrices are stacked, unless they bound the input differently.
    """

    def __init__(
        self, config: TowerConfig, loader: Loader, names: tuple[str, ...], outputs: int, inputs: int, rotated: int = 0
    ) -> None:
        """The first `rotated` modules give heads that rotate."""
        self._kernels = loader.kernels
        matrices = [as_floats(loader.matrix(f"{name}.linear", outputs, inputs)) for name in names]
        matrices[:rotated] = [_in_kernel_order(matrix, config.head_dim) for matrix in matrices[:rotated]]
        input_bounds = [_bounds(config, loader, f"{name}.input") for name in names]
        self._output_bounds = [_bounds(config, loader, f"{name}.output") for name in names]
        if len(set(input_bounds)) == 1:
            matrices = [torch.cat(matrices)]
        self._products = [
            (loader.kernels.pack_for_many_rows(each.contiguous()), bounds)
            for each, bounds in zip(matrices, input_bounds, strict=False)
        ]

    def __call__(self, x: Tensor) -> Tensor:
        """Return the outputs, side by side. `x` may be overwritten."""
        kernels, alone = self._kernels, len(self._products) == 1
        outs = [
            kernels.linear(self._clamped(x if alone else x.clone(), bounds), each) for each, bounds in self._products
        ]
        out = outs[0] if alone else torch.cat(outs, dim=1)
        for part, bounds in zip(out.chunk(len(self._output_bounds), dim=1), self._output_bounds, strict=True):
            self._clamped(part, bounds)
        return out

    def _clamped(self, x: Tensor, bounds: tuple[float, float]) -> Tensor:
        if bounds != _UNBOUNDED:
            self._kernels.clamp(x, *bounds)
        return x


def _bounds(config: TowerConfig, loader: Loader, name: str) -> tuple[float, float]:
    if not config.clipped or not loader.has_tensor(f"{name}_min"):
        return _UNBOUNDED
    return float(loader.tensor(f"{name}_min")), float(loader.tensor(f"{name}_max"))


def _in_kernel_order(channels: Tensor, head_dim: int) -> Tensor:
    """Reorder the heads along the first axis for `Tower`'s rotation, whose pairs are for rows and then for columns.

    As stored, a head's first half rotates by the column and its second by the row, and each half pairs its own halves.
    The kernels pair the halves of the whole head. Queries and keys get the same order, so no score changes.
    """
    by_axis: Tensor = channels.unflatten(0, (-1, 2, 2, head_dim // 4))
    return by_axis.flip(1).transpose(1, 2).flatten(0, 3)


def _plain_norm(config: TowerConfig, loader: Loader, width: int) -> Norm:
    return Norm(torch.ones(width, device=loader.kernels.device), config.norm_eps)
