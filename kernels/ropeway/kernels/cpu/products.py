"""Prepares a product's activations for its weights' format, and divides it into tasks."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ropeway.kernels.cpu import activations, int16, linear, rowwise
from ropeway.kernels.cpu.launcher import EMPTY, Launcher, or_empty, strided
from ropeway.kernels.cpu.tasks import STRETCH, stretches
from ropeway.kernels.cpu.tile import TILE_ROWS
from ropeway.kernels.cpu.vector import LANES
from ropeway.kernels.interface import Linear, Routing

_INPUT_BYTES_PER_TASK = 192 << 10  # A task's rows stay in the second-level cache while its panels pass over them.
_NO_EXPERTS = torch.empty(0, dtype=torch.int32)


class Products:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def dense(self, x: Tensor, layer: Linear, activation: int = activations.NONE) -> Tensor:
        if layer.format == "int16":
            return self._in_int16(x, layer, activation)
        x, x_scales = self._tile_inputs(x, layer, _NO_EXPERTS)
        tiles = -(-x.shape[0] // TILE_ROWS)
        row_parts = -(-tiles // max(4, _INPUT_BYTES_PER_TASK // (4 * TILE_ROWS * x.shape[1])))
        # A narrow layer has too few panels for the threads, and then its rows are cut finer.
        row_parts = max(row_parts, min(tiles, -(-4 * self._launcher.threads // len(layer.weight))))
        # One tile is bound by memory, which likes long runs. More are bound by arithmetic, which likes an even load.
        parts = row_parts, self._launcher.threads * (1 if tiles == 1 else 8)
        if activation == activations.NONE:
            return self._multiply(linear.linear, x, x_scales, layer, *parts, _NO_EXPERTS, 0)
        return self._multiply(linear.activated_linear, x, x_scales, layer, *parts, activation)

    def by_expert(self, x: Tensor, layer: Linear, routing: Routing) -> Tensor:
        x, x_scales = self._tile_inputs(x, layer, routing.experts)
        most_used = min(x.shape[0], layer.weight.shape[0])
        column_parts = -(-4 * self._launcher.threads // max(1, routing.rows.shape[1]))
        by_expert = routing.starts, len(routing.starts) - 1
        return self._multiply(linear.linear, x, x_scales, layer, most_used, column_parts, *by_expert)

    def round_blocks(self, x: Tensor, height: int) -> tuple[Tensor, Tensor]:
        """Return a matrix in pairs of int16, in groups of `height` rows, and its scales."""
        groups = -(-len(x) // height)
        shape = groups, -(-x.shape[1] // int16.BLOCK), height
        pairs = self._launcher.new(math.prod(shape), int16.PAIRS).view(torch.int32).view(*shape, int16.PAIRS)
        scales = self._launcher.new(math.prod(shape), 1).view(shape)
        self._launcher.launch(int16.round_blocks, groups, pairs, scales, height, *strided(x), *x.shape)
        return pairs, scales

    def _in_int16(self, x: Tensor, layer: Linear, activation: int) -> Tensor:
        pairs, scales = self.round_blocks(x, TILE_ROWS)
        tiles, panels = len(pairs), len(layer.weight)
        out = self._launcher.new(tiles * TILE_ROWS, panels * LANES)
        row_parts = -(-tiles // max(4, _INPUT_BYTES_PER_TASK // (2 * TILE_ROWS * layer.inputs)))
        column_parts = min(panels, 8 * self._launcher.threads)
        operands = out, pairs, scales, layer.weight, or_empty(layer.scales), layer.bias, layer.inputs
        parts = tiles, row_parts, panels, column_parts
        self._launcher.launch(int16.multiply_blocks, row_parts * column_parts, *operands, *parts, activation)
        return out[: len(x), : layer.outputs]

    def _tile_inputs(self, x: Tensor, layer: Linear, row_experts: Tensor) -> tuple[Tensor, Tensor]:
        """Return the activations as the layer's tile takes them, and for int8 the scale of each row."""
        (rows, width), depth = x.shape, layer.weight.shape[-2]
        if layer.order is not None:
            ordered = self._launcher.new(rows, width)
            orders = layer.order, layer.input_scales, row_experts, row_experts.shape[0]
            self._launcher.by_stretches(rowwise.map_inputs, rows, width, ordered, *strided(x), *orders)
            x = ordered
        if layer.format == "int8":
            pairs, scales = self._launcher.new(rows, depth), self._launcher.new(rows, 1)
            self._launcher.launch(rowwise.round_rows, rows, width, *strided(pairs), scales, *strided(x))
            return pairs, scales
        if layer.format in ("int4", "fp4"):
            groups = self._launcher.new(rows, depth * (2 + layer.group // 4))
            length = STRETCH + -STRETCH % layer.group
            operands = width, *strided(groups), *strided(x), layer.group, length
            self._launcher.launch(rowwise.round_groups, rows * stretches(width, length), *operands)
            return groups, EMPTY
        if layer.format in ("fp8", "uint8") and width % layer.group:
            padded = self._launcher.new(rows, depth * layer.group)
            self._launcher.by_stretches(rowwise.pad, *padded.shape, padded, *strided(x), width)
            return padded, EMPTY
        return x, EMPTY

    def _multiply(
        self,
        kernel: Callable[..., None],
        x: Tensor,
        x_scales: Tensor,
        layer: Linear,
        row_parts: int,
        column_parts: int,
        *last: Any,
    ) -> Tensor:
        """Launch a kernel of `linear`. `last` is the arguments in which they differ."""
        rows, (panels, depth, step) = x.shape[0], layer.weight.shape[-3:]
        out, column_parts = self._launcher.new(rows, panels * LANES), min(panels, column_parts)
        weights = layer.weight, or_empty(layer.scales), layer.bias, panels, depth, step
        parts = column_parts, rows, row_parts, *last
        self._launcher.launch(kernel, row_parts * column_parts, *strided(out), *strided(x), x_scales, *weights, *parts)
        return out[:, : layer.outputs]
