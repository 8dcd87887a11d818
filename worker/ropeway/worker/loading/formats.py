"""Reads a matrix of a quantised checkpoint. GPTQ, AWQ and compressed-tensors all become one 4-bit `Weight`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ropeway.kernels.errors import UnsupportedError
from ropeway.kernels.four_bit import GROUPS
from ropeway.kernels.weight import FP8_GROUP, Weight
from ropeway.worker.loading.part import WHOLE_MATRIX, Part
from ropeway.worker.loading.quantization import Quantization
from ropeway.worker.loading.weights import Weights

_INT32, _FP8 = (torch.int32,), (torch.float8_e4m3fn,)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # The place in a word of each of its eight outputs.
_ONE_IN_EACH_NIBBLE = 0x11111111
_SYMMETRIC_ZERO = 8


def read_quantized(
    weights: Weights, name: str, outputs: int, inputs: int, config: Quantization, part: Part = WHOLE_MATRIX
) -> Weight | None:
    """Return None if the checkpoint leaves this matrix in floats. Only the values of `part` are unpacked."""
    matrix = _Matrix(weights, name, outputs, inputs, part.row_index, range(inputs)[part.columns])
    if f"{name}.qweight" in weights and config.method in ("gptq", "gptq_v2", "awq"):
        return (_awq if config.method == "awq" else _gptq)(matrix, config)
    if f"{name}.weight_packed" in weights:
        return _compressed_tensors(matrix, config)
    for scales in (f"{name}.weight_scale_inv", f"{name}.weight_scale"):  # Despite its name, the first multiplies too.
        if scales in weights:
            return _fp8(matrix, scales, config)
    return None


class _Matrix(NamedTuple):
    """A stored matrix, and the part of it that is wanted. Its first column must begin a group."""

    weights: Weights
    name: str
    outputs: int
    inputs: int
    rows: Tensor | slice
    columns: range

    def unpacked(self, words: Tensor) -> Tensor:
        """Return the part's values, given a row of words for each output."""
        own_words = words[:, self.columns.start // 8 : -(-self.columns.stop // 8)]
        return _nibbles(own_words[self.rows])[:, : len(self.columns)]


def _gptq(matrix: _Matrix, config: Quantization) -> Weight:
    weights, name, outputs, inputs, _, _ = matrix
    group = _group_size(config, inputs, counts=weights.shape(f"{name}.scales")[:1])
    count = -(-inputs // group)
    packed = weights.read(f"{name}.qweight", -(-inputs // 8), outputs, dtypes=_INT32)
    zeros = weights.read(f"{name}.qzeros", count, -(-outputs // 8), dtypes=_INT32)
    if config.method == "gptq":  # It stores each zero point less one. A 0 borrows from its neighbour in the word.
        zeros = zeros + _ONE_IN_EACH_NIBBLE
    zeros = _nibbles(zeros)[:, :outputs]
    if config.symmetric and (zeros != _SYMMETRIC_ZERO).any():  # Some tools store them by the other convention.
        zeros = torch.full_like(zeros, _SYMMETRIC_ZERO)
        weights.note(f"{name}.qzeros", "symmetric")
    scales = weights.read(f"{name}.scales", count, outputs)
    order = _order(weights, f"{name}.g_idx", inputs, group)
    return _int4(matrix, matrix.unpacked(packed.T), scales.T, zeros.T, group, order)


def _awq(matrix: _Matrix, config: Quantization) -> Weight:
    weights, name, outputs, inputs, rows, columns = matrix
    group = config.groups[0] or inputs
    count = -(-inputs // group)

    def by_output(words: Tensor, wanted: Tensor) -> Tensor:
        own_words, places = (wanted // 8).unique(return_inverse=True)
        return _nibbles(words[:, own_words])[:, 8 * places + torch.tensor(_AWQ_NIBBLES)[wanted % 8]].T

    every_output = torch.arange(outputs)
    packed = weights.read(f"{name}.qweight", inputs, -(-outputs // 8), dtypes=_INT32)
    zeros = weights.read(f"{name}.qzeros", count, -(-outputs // 8), dtypes=_INT32)
    scales = weights.read(f"{name}.scales", count, outputs)
    values = by_output(packed[columns.start : columns.stop], every_output[rows])
    return _int4(matrix, values, scales.T, by_output(zeros, every_output), group, None)


def _compressed_tensors(matrix: _Matrix, config: Quantization) -> Weight:
    """Its signed values and zero points are stored plus 8."""
    weights, name, outputs, inputs, _, _ = matrix
    scales_name, zeros_name = f"{name}.weight_scale", f"{name}.weight_zero_point"
    group = _group_size(config, inputs, counts=weights.shape(scales_name)[1:])
    scales = weights.read(scales_name, outputs, -(-inputs // group))
    packed = weights.read(f"{name}.weight_packed", outputs, -(-inputs // 8), dtypes=_INT32)
    if zeros_name not in weights:
        zeros = torch.full(scales.shape, _SYMMETRIC_ZERO)
    elif weights.shape(zeros_name) == scales.shape:  # Older releases did not pack them.
        zeros = weights.read(zeros_name, *scales.shape, dtypes=(torch.int8,)) + _SYMMETRIC_ZERO
    else:
        zeros = _nibbles(weights.read(zeros_name, -(-outputs // 8), scales.shape[1], dtypes=_INT32).T)[:, :outputs].T
    order = _order(weights, f"{name}.weight_g_idx", inputs, group)
    return _int4(matrix, matrix.unpacked(packed), scales, zeros, group, order)


def _fp8(matrix: _Matrix, scales_name: str, config: Quantization) -> Weight:
    weights, name, outputs, inputs, rows, columns = matrix
    stored = weights.read(f"{name}.weight", outputs, inputs, dtypes=_FP8)
    octets = stored.view(torch.uint8)[:, columns.start : columns.stop][rows]
    if (octets & 0x7F == 0x7F).any():  # The kernels would read it as a number.
        raise UnsupportedError(f"{name}.weight holds NaN")
    shape = weights.shape(scales_name)
    if math.prod(shape) == 1:
        height, width = outputs, inputs
    elif config.fp8_block is None or shape in ((outputs,), (outputs, 1)):
        height, width = 1, inputs
        shape = (outputs,) if len(shape) == 1 else (outputs, 1)
    else:
        height, width = config.fp8_block
        shape = -(-outputs // height), -(-inputs // width)
    scales = weights.read(scales_name, *shape).float().view(-(-outputs // height), -1)
    group_starts = torch.arange(columns.start, columns.stop, FP8_GROUP)
    scales = scales[torch.arange(outputs)[rows] // height][:, group_starts // width]
    return Weight(octets.view(stored.dtype), scales, group=FP8_GROUP, scaled_by_row=width >= inputs)


def _group_size(config: Quantization, inputs: int, counts: tuple[int, ...]) -> int:
    """Matrices may differ in the size of their groups. `counts` is the part of the scales' shape that counts them."""
    sizes = [each or inputs for each in config.groups or (0,)]
    return next((each for each in sizes if counts == (-(-inputs // each),)), sizes[0])


def _nibbles(words: Tensor) -> Tensor:
    """Return each word of a row as its eight 4-bit values, the lowest first."""
    octets = words.flatten().view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], dim=1).view(len(words), 8 * words.shape[1])


def _order(weights: Weights, name: str, inputs: int, group: int) -> Tensor | None:
    """With activation order, each input names its group. Return the inputs sorted by group, unless they are so."""
    if name not in weights:
        return None
    groups, order = weights.read(name, inputs, dtypes=(torch.int32, torch.int64)).sort(stable=True)
    if not torch.equal(groups.long(), torch.arange(inputs) // group):
        raise UnsupportedError(f"{name} does not put the inputs into groups of {group}")
    return None if torch.equal(order, torch.arange(inputs)) else order.int()


def _int4(matrix: _Matrix, values: Tensor, scales: Tensor, zeros: Tensor, group: int, order: Tensor | None) -> Weight:
    """`values` are the part's, and the rest are the whole matrix's.

    A larger group than the kernels take becomes several, with the same scale and zero point.
    """
    rows, columns = matrix.rows, matrix.columns
    if order is not None and len(columns) < matrix.inputs:
        raise UnsupportedError(
            f"{matrix.name} is stored in activation order, which quantization_config does not say, "
            "so tensor parallelism cannot split its inputs: use --exact"
        )
    size = GROUPS[-1] if group >= matrix.inputs else math.gcd(group, GROUPS[-1])
    sources = torch.arange(columns.start, columns.stop, size) // group
    values = values if order is None else values[:, order]
    return Weight(values, scales[rows].float()[:, sources], zeros[rows].float()[:, sources], size, order)
