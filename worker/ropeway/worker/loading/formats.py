"""Reads a matrix of a quantised checkpoint. GPTQ, AWQ and compressed-tensors all become one 4-bit `Weight`."""

import math

import torch
from torch import Tensor

from ropeway.kernels.errors import UnsupportedError
from ropeway.kernels.four_bit import GROUPS
from ropeway.kernels.weight import FP8_GROUP, Weight
from ropeway.worker.loading.quantization import Quantization
from ropeway.worker.loading.weights import Weights

_INT32, _FP8 = (torch.int32,), (torch.float8_e4m3fn,)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # The place in a word of each of its eight outputs.
_ONE_IN_EACH_NIBBLE = 0x11111111
_SYMMETRIC_ZERO = 8


def read_quantized(weights: Weights, name: str, outputs: int, inputs: int, config: Quantization) -> Weight | None:
    """Return None if the checkpoint leaves this matrix in floats."""
    if f"{name}.qweight" in weights and config.method in ("gptq", "gptq_v2", "awq"):
        return (_awq if config.method == "awq" else _gptq)(weights, name, outputs, inputs, config)
    if f"{name}.weight_packed" in weights:
        return _compressed_tensors(weights, name, outputs, inputs, config)
    for scales in (f"{name}.weight_scale_inv", f"{name}.weight_scale"):  # Despite its name, the first multiplies too.
        if scales in weights:
            return _fp8(weights, name, scales, outputs, inputs, config)
    return None


def _gptq(weights: Weights, name: str, outputs: int, inputs: int, config: Quantization) -> Weight:
    group = config.groups[0] or inputs
    count = -(-inputs // group)
    packed = weights.read(f"{name}.qweight", -(-inputs // 8), outputs, dtypes=_INT32)
    zeros = weights.read(f"{name}.qzeros", count, -(-outputs // 8), dtypes=_INT32)
    if config.method == "gptq":  # It stores each zero point less one. A 0 borrows from its neighbour in the word.
        zeros = zeros + _ONE_IN_EACH_NIBBLE
    scales = weights.read(f"{name}.scales", count, outputs)
    order = _order(weights, f"{name}.g_idx", inputs, group)
    return _int4(_nibbles(packed.T)[:, :inputs], scales.T, _nibbles(zeros)[:, :outputs].T, group, order)


def _awq(weights: Weights, name: str, outputs: int, inputs: int, config: Quantization) -> Weight:
    group = config.groups[0] or inputs
    count = -(-inputs // group)

    def by_output(part: str, rows: int) -> Tensor:
        words = weights.read(f"{name}.{part}", rows, -(-outputs // 8), dtypes=_INT32)
        return _nibbles(words).view(rows, -1, 8)[..., _AWQ_NIBBLES].flatten(1)[:, :outputs].T

    scales = weights.read(f"{name}.scales", count, outputs)
    return _int4(by_output("qweight", inputs), scales.T, by_output("qzeros", count), group, None)


def _compressed_tensors(weights: Weights, name: str, outputs: int, inputs: int, config: Quantization) -> Weight:
    """Its signed values and zero points are stored plus 8. Its matrices may differ in the size of their groups."""
    scales_name, zeros_name = f"{name}.weight_scale", f"{name}.weight_zero_point"
    sizes = [each or inputs for each in config.groups or (0,)]
    group = next((each for each in sizes if weights.shape(scales_name) == (outputs, -(-inputs // each))), sizes[0])
    scales = weights.read(scales_name, outputs, -(-inputs // group))
    packed = weights.read(f"{name}.weight_packed", outputs, -(-inputs // 8), dtypes=_INT32)
    if zeros_name not in weights:
        zeros = torch.full(scales.shape, _SYMMETRIC_ZERO)
    elif weights.shape(zeros_name) == scales.shape:  # Older releases did not pack them.
        zeros = weights.read(zeros_name, *scales.shape, dtypes=(torch.int8,)) + _SYMMETRIC_ZERO
    else:
        zeros = _nibbles(weights.read(zeros_name, -(-outputs // 8), scales.shape[1], dtypes=_INT32).T)[:, :outputs].T
    order = _order(weights, f"{name}.weight_g_idx", inputs, group)
    return _int4(_nibbles(packed)[:, :inputs], scales, zeros, group, order)


def _fp8(weights: Weights, name: str, scales_name: str, outputs: int, inputs: int, config: Quantization) -> Weight:
    values = weights.read(f"{name}.weight", outputs, inputs, dtypes=_FP8)
    if (values.view(torch.uint8) & 0x7F).amax() == 0x7F:  # The kernels would read it as a number.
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
    scales = scales[torch.arange(outputs) // height][:, torch.arange(0, inputs, FP8_GROUP) // width]
    return Weight(values, scales, group=FP8_GROUP)


def _nibbles(words: Tensor) -> Tensor:
    """Return each word of a row as its eight 4-bit values, the lowest first."""
    octets = words.flatten().view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], dim=1).view(len(words), -1)


def _order(weights: Weights, name: str, inputs: int, group: int) -> Tensor | None:
    """With activation order, each input names its group. Return the inputs sorted by group, unless they are so."""
    if name not in weights:
        return None
    groups, order = weights.read(name, inputs, dtypes=(torch.int32, torch.int64)).sort(stable=True)
    if not torch.equal(groups.long(), torch.arange(inputs) // group):
        raise UnsupportedError(f"{name} does not put the inputs into groups of {group}")
    return None if torch.equal(order, torch.arange(inputs)) else order.int()


def _int4(values: Tensor, scales: Tensor, zeros: Tensor, group: int, order: Tensor | None) -> Weight:
    """A larger group than the kernels take becomes several, with the same scale and zero point."""
    inputs = values.shape[1]
    size = GROUPS[-1] if group >= inputs else math.gcd(group, GROUPS[-1])
    sources = torch.arange(0, inputs, size) // group
    values = values if order is None else values[:, order]
    return Weight(values, scales.float()[:, sources], zeros.float()[:, sources], size, order)
