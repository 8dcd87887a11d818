"""Reads matrices of fp8, NVFP4 and MXFP4 weights. Scales for activations are not read."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ropeway.kernels.errors import UnsupportedError
from ropeway.kernels.fp4 import MX_GROUP, NV_GROUP
from ropeway.kernels.weight import FP8_GROUP, Weight
from ropeway.worker.loading.part import Part
from ropeway.worker.loading.quantization import Quantization
from ropeway.worker.loading.stored_matrix import StoredMatrix
from ropeway.worker.loading.weights import Weights

_BYTES, _FP8 = (torch.uint8,), (torch.float8_e4m3fn,)
_FP8_NAN, _MX_NAN = 0x7F, 0xFF  # The kernels would read them as numbers.


def fp8(matrix: StoredMatrix, stored: Tensor, scales_name: str, config: Quantization) -> Weight:
    block, shape = _fp8_block(matrix.weights.shape(scales_name), matrix.outputs, matrix.inputs, config)
    return _fp8(matrix, stored, matrix.weights.read(scales_name, *shape), block)


def fp8_experts(
    weights: Weights, name: str, count: int, outputs: int, inputs: int, config: Quantization
) -> Iterator[Callable[[Part], Weight]]:
    """Yield a reader for each expert of a tensor that holds them all, as transformers' quantiser leaves it."""
    block, shape = _fp8_block(weights.shape(f"{name}_scale_inv")[1:], outputs, inputs, config)
    stored = weights.read(name, count, outputs, inputs, dtypes=_FP8)
    scales = weights.read(f"{name}_scale_inv", count, *shape)

    def read(expert: int, part: Part) -> Weight:
        return _fp8(StoredMatrix.of(weights, name, outputs, inputs, part), stored[expert], scales[expert], block)

    return (partial(read, expert) for expert in range(count))


def nvfp4(matrix: StoredMatrix) -> Weight:
    """The whole matrix has one more scale, by which ModelOpt multiplies, and compressed-tensors divides."""
    weights, name, outputs, inputs, _, _ = matrix
    if f"{name}.weight_scale_2" in weights:
        codes_name, factor = f"{name}.weight", _one_number(weights, f"{name}.weight_scale_2")
    else:
        codes_name, factor = f"{name}.weight_packed", 1 / _one_number(weights, f"{name}.weight_global_scale")
    codes = weights.read(codes_name, outputs, -(-inputs // 2), dtypes=_BYTES)
    scales = weights.read(f"{name}.weight_scale", outputs, -(-inputs // NV_GROUP), dtypes=_FP8)
    weight = _fp4(matrix, codes, scales.view(torch.uint8), NV_GROUP, factor)
    if weight.scales is not None and (weight.scales >= _FP8_NAN).any():
        raise UnsupportedError(f"{name}.weight_scale holds NaN or a negative number")
    return weight


def mxfp4_experts(
    weights: Weights, name: str, count: int, outputs: int, inputs: int
) -> Iterator[Callable[[Part], Weight]]:
    """Yield a reader for each expert of two tensors that hold them all, as gpt-oss's do."""
    groups = -(-inputs // MX_GROUP)
    codes = weights.read(f"{name}_blocks", count, outputs, groups, MX_GROUP // 2, dtypes=_BYTES)
    scales = weights.read(f"{name}_scales", count, outputs, groups, dtypes=_BYTES)
    if scales.max() == _MX_NAN:
        raise UnsupportedError(f"{name}_scales holds NaN")

    def read(expert: int, part: Part) -> Weight:
        matrix = StoredMatrix.of(weights, name, outputs, inputs, part)
        return _fp4(matrix, codes[expert].flatten(1), scales[expert], MX_GROUP, torch.ones(1))

    return (partial(read, expert) for expert in range(count))


def _fp8_block(
    shape: tuple[int, ...], outputs: int, inputs: int, config: Quantization
) -> tuple[tuple[int, int], tuple[int, ...]]:
    """Given the shape of the stored scales, return the outputs and inputs that share one, and the shape to expect."""
    if math.prod(shape) == 1:
        return (outputs, inputs), shape
    if config.fp8_block is None or shape in ((outputs,), (outputs, 1)):
        return (1, inputs), (outputs,) if len(shape) == 1 else (outputs, 1)
    down, across = -(-outputs // config.fp8_block[0]), -(-inputs // config.fp8_block[1])
    return config.fp8_block, (down, 1, across, 1) if len(shape) == 4 else (down, across)  # The first is ModelOpt's.


def _fp8(matrix: StoredMatrix, stored: Tensor, scales: Tensor, block: tuple[int, int]) -> Weight:
    _, name, outputs, inputs, rows, columns = matrix
    height, width = block
    octets = stored.view(torch.uint8)[:, columns.start : columns.stop][rows]
    if (octets & _FP8_NAN == _FP8_NAN).any():
        raise UnsupportedError(f"{name}.weight holds NaN")
    by_block = scales.float().view(-(-outputs // height), -1)
    group_starts = torch.arange(columns.start, columns.stop, FP8_GROUP)
    by_group = by_block[torch.arange(outputs)[rows] // height][:, group_starts // width]
    return Weight(octets.view(stored.dtype), by_group, group=FP8_GROUP, scaled_by_row=width >= inputs)


def _fp4(matrix: StoredMatrix, codes: Tensor, scales: Tensor, group: int, factor: Tensor) -> Weight:
    values, columns = matrix.unpacked(codes, 4), matrix.columns
    own_scales = scales[:, columns.start // group : -(-columns.stop // group)][matrix.rows]
    return Weight(values, own_scales, group=group, unsigned_format="fp4", row_scales=factor.repeat(len(values), 1))


def _one_number(weights: Weights, name: str) -> Tensor:
    """Return a tensor of one element, however many dimensions it is stored with."""
    return weights.read(name, *(1 for _ in weights.shape(name))).float().view(1)
