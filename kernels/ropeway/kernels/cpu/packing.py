"""Lays weights out in panels of 16 outputs, so that a tile reads its weights in one straight run."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ropeway.kernels.cpu.arm import HAS_SDOT, INT8_RUN, INT8_STEP
from ropeway.kernels.cpu.dot_tile import BLOCK_INPUTS
from ropeway.kernels.cpu.group_tile import FP8_SCALE_FACTOR
from ropeway.kernels.cpu.nibbles import FP4_SCALE_FACTORS
from ropeway.kernels.cpu.vector import LANES
from ropeway.kernels.four_bit import group_words, scales_and_zeros
from ropeway.kernels.interface import Linear
from ropeway.kernels.weight import Weight

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]
_SLICE_WEIGHTS = 1 << 20
# In 4 bits: a column's adjacent bytes, and how many inputs apart the two halves of a byte are.
_INT4_RUN, _INT4_APART = (INT8_RUN, BLOCK_INPUTS) if HAS_SDOT else (4, 4)
_RUN_DTYPES = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def pack(weight: Weight, bias: Tensor | None, allocate: Allocate) -> Linear:
    """The packed weight is `[panels, depth, step]`, and its dtype tells the tile its format."""
    outputs, inputs = weight.values.shape
    panels = -(-outputs // LANES)
    lay_out = _LAYOUTS[weight.format]
    slice_panels = max(1, _SLICE_WEIGHTS // (LANES * inputs))
    packed = None
    for first in range(0, panels, slice_panels):
        part = lay_out(weight.rows(slice(first * LANES, (first + slice_panels) * LANES)))
        if packed is None:
            packed = allocate((panels, part.shape[1], part[0, 0].numel()), part.dtype)
        packed[first : first + slice_panels].view(part.shape).copy_(part)
    assert packed is not None
    start = _padded_bias(bias, panels)
    scales = _output_scales(weight)
    return Linear(packed, start, outputs, inputs, scales, weight.format, weight.group, *weight.input_map(packed.device))


def pack_int16(pairs: Tensor, scales: Tensor, shape: torch.Size, bias: Tensor | None, allocate: Allocate) -> Linear:
    """Pack what `int16.round_blocks` wrote for groups of LANES outputs, as `[panels, blocks, pairs, LANES]`."""
    panels = pairs.transpose(2, 3)
    packed = allocate(panels.shape, panels.dtype).copy_(panels)
    outputs, inputs = shape
    return Linear(packed, _padded_bias(bias, len(packed)), outputs, inputs, scales, "int16")


def unpack(layer: Linear, outputs: slice) -> Weight:
    first, end, _ = outputs.indices(layer.outputs)
    panels = layer.weight[first // LANES : -(-end // LANES)]
    if layer.format == "int16":
        assert layer.scales is not None
        levels = panels.transpose(2, 3).contiguous().view(torch.int16)
        blocks = levels * layer.scales[first // LANES :][: len(panels), ..., None]
        return Weight(blocks.transpose(1, 2).flatten(2).flatten(0, 1)[: end - first, : layer.inputs])
    count, depth, _ = panels.shape

    def by_output(x: Tensor) -> Tensor:
        """[panels, depth, LANES, ...] -> [outputs, depth * ...]"""
        return x.transpose(1, 2).reshape(count * LANES, -1)[: end - first]

    def heads(dtype: torch.dtype) -> Tensor:
        return by_output(panels.view(dtype)[..., :LANES])

    def after_heads(head_bytes: int, run: int = 1) -> Tensor:
        return by_output(panels.view(torch.uint8)[..., head_bytes * LANES :].reshape(count, -1, LANES, run))

    def nibbles(head_bytes: int) -> Tensor:
        octets = after_heads(head_bytes, _INT4_RUN).unflatten(1, (-1, _INT4_APART))
        return torch.cat([octets & 15, octets >> 4], dim=2).flatten(1)

    scales = zeros = row_scales = None
    if layer.format in ("int4", "uint8"):
        scales, zeros = scales_and_zeros(heads(torch.int32))
        values = nibbles(4) if layer.format == "int4" else after_heads(4)
    elif layer.format == "fp8":
        scales, values = heads(torch.float32) / FP8_SCALE_FACTOR, after_heads(4).view(torch.float8_e4m3fn)
    elif layer.format == "fp4":
        assert layer.scales is not None
        scales, values = heads(torch.uint8), nibbles(1)
        row_scales = layer.scales[first:end, None] / FP4_SCALE_FACTORS[layer.group]
    elif layer.scales is not None:
        scales, values = layer.scales[first:end, None], by_output(panels.view(count, -1, LANES, INT8_RUN))
    else:
        halves = 2 if panels.dtype == torch.bfloat16 else 1
        values = by_output(panels.view(count, depth, -1, halves).transpose(2, 3).flatten(2))
    weight = Weight(values[:, : layer.inputs], scales, zeros, layer.group, layer.order, layer.input_scales)
    return replace(weight, unsigned_format=layer.format, row_scales=row_scales)


def _output_scales(weight: Weight) -> Tensor | None:
    if weight.row_scales is not None:
        return _in_panels(weight.row_scales * FP4_SCALE_FACTORS[weight.group]).flatten()
    return _in_panels(weight.scales).flatten() if weight.scales is not None and weight.format == "int8" else None


def _padded_bias(bias: Tensor | None, panels: int) -> Tensor:
    """Return the values from which a tile's sums start."""
    start = torch.zeros(panels * LANES)
    if bias is not None:
        start[: len(bias)] = bias
    return start


def _in_panels(x: Tensor, multiple: int = 1) -> Tensor:
    """[rows, columns] -> [panels, LANES, columns], with zeros up to whole panels and a multiple of columns."""
    rows, columns = x.shape
    if rows % LANES or columns % multiple:
        x = functional.pad(x, (0, -columns % multiple, 0, -rows % LANES))
    return x.contiguous().view(-1, LANES, x.shape[1])


def _in_runs(x: Tensor, run: int) -> Tensor:
    """[panels, LANES, columns] -> [panels, runs, LANES], where an element is `run` adjacent bytes of a row."""
    return x.view(_RUN_DTYPES[run]).transpose(1, 2).contiguous()


def _floats(weight: Weight) -> Tensor:
    halves = 2 if weight.values.dtype == torch.bfloat16 else 1  # Columns j and j + 8 share a word: see the tile.
    return _in_panels(weight.values).view(-1, halves, LANES // halves, weight.values.shape[1]).transpose(1, 3)


def _int8_pairs(weight: Weight) -> Tensor:
    """A step is a pair of inputs, even where more than two of a column's weights are adjacent."""
    runs = _in_runs(_in_panels(weight.values, INT8_STEP), INT8_RUN)
    return runs.view(torch.int8).view(len(runs), -1, 2 * LANES)


def _fp8_groups(weight: Weight) -> Tensor:
    assert weight.scales is not None
    return _groups(weight.scales * FP8_SCALE_FACTOR, _bytes(weight), torch.uint8)


def _uint8_groups(weight: Weight) -> Tensor:
    return _groups(_group_words(weight), _bytes(weight), torch.int64)


def _int4_groups(weight: Weight) -> Tensor:
    return _groups(_group_words(weight), _nibbles(weight), torch.int32)


def _fp4_groups(weight: Weight) -> Tensor:
    assert weight.scales is not None
    return _groups(weight.scales, _nibbles(weight), torch.uint32)


def _groups(scales: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
    """Put each group's scales, given as `[outputs, groups]`, before its values. `dtype` stands for the format."""
    heads = _in_panels(scales).transpose(1, 2).contiguous().view(torch.uint8)
    return torch.cat([heads, values.view(torch.uint8).view(*heads.shape[:2], -1)], dim=2).view(dtype)


def _group_words(weight: Weight) -> Tensor:
    assert weight.scales is not None
    assert weight.zeros is not None
    return group_words(weight.scales, weight.zeros)


def _bytes(weight: Weight) -> Tensor:
    return _in_panels(weight.values.view(torch.uint8), weight.group).transpose(1, 2).contiguous()


def _nibbles(weight: Weight) -> Tensor:
    quads = _in_panels(weight.values, weight.group).view(torch.int32).unflatten(2, (-1, 2, _INT4_APART // 4))
    return _in_runs((quads[..., 0, :] | quads[..., 1, :] << 4).flatten(2), _INT4_RUN)


_LAYOUTS = {
    "float": _floats,
    "int8": _int8_pairs,
    "fp8": _fp8_groups,
    "uint8": _uint8_groups,
    "int4": _int4_groups,
    "fp4": _fp4_groups,
}
