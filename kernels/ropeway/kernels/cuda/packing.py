"""Lays quantised weights out for `packed_matmul`, and reads them back."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ropeway.kernels import fp4
from ropeway.kernels.four_bit import group_words, scales_and_zeros
from ropeway.kernels.interface import Linear
from ropeway.kernels.weight import Weight

STEP_INPUTS = 128  # Rows that have groups are read so many inputs at a time.
_QUARTER = STEP_INPUTS // 4
# For each fp4 code of a 16-bit word: the place of its sign, and the lowest of its other three bits. These take the
# fewest shifts to reach their places in a bfloat16, which are the first code's.
_FP4_PLACES = ((15, 6), (12, 3), (14, 9), (13, 0))


def pack_quantized(weight: Weight, bias: Tensor | None, device: torch.device) -> Linear:
    """int8 has a scale for each output. The other formats' scales are `[groups, outputs]`.

    An int4 row is padded to whole steps. A step is 32 words of 16 bits, and nibble n of word w is input 32 n + w. Its
    scales are `four_bit.group_words`, as uint8's are. fp8 is kept as bytes, which any chip can load. fp4 is like int4,
    but see `_FP4_PLACES` and `_fp4_scales`.
    """
    assert weight.scales is not None
    outputs, inputs = weight.values.shape
    values, scales = weight.values.to(device), weight.scales.to(device)
    if weight.format == "int4":
        quarters = functional.pad(values, (0, -inputs % STEP_INPUTS)).view(outputs, -1, 2, 2, _QUARTER)
        octets = quarters[:, :, :, 0] | quarters[:, :, :, 1] << 4
        values = octets.transpose(2, 3).flatten(1).view(torch.int16)
    if weight.zeros is not None:
        words = group_words(scales, weight.zeros.to(device))
        scales = functional.pad(words, (0, -words.shape[1] % (STEP_INPUTS // weight.group)))
    elif weight.row_scales is not None:
        values, scales = _fp4_words(values), _fp4_scales(scales, weight.row_scales.to(device), weight.group)
    elif weight.format == "fp8":
        values = values.view(torch.uint8)
    scales = scales.flatten() if weight.format == "int8" else scales.T.contiguous()
    layer = Linear(
        values.contiguous(), bias, outputs, inputs, scales, weight.format, weight.group, *weight.input_map(device)
    )
    return replace(layer, scaled_by_row=weight.scaled_by_row)


def unpack(layer: Linear, outputs: slice) -> Weight:
    values = layer.weight[outputs]
    if layer.scales is None:
        return Weight(values)
    if layer.format == "int8":
        return Weight(values, layer.scales[outputs, None], group=layer.group)
    scales = layer.scales[:, outputs].T
    if layer.format == "fp8":
        return Weight(values.view(torch.float8_e4m3fn), scales, group=layer.group)
    if layer.format == "fp4":
        return _unpack_fp4(values, scales, layer)
    if layer.format == "int4":
        octets = values.view(torch.uint8).view(len(values), -1, _QUARTER, 2).transpose(2, 3)
        values = torch.stack([octets & 15, octets >> 4], dim=3).flatten(1)[:, : layer.inputs]
    input_map = layer.order, layer.input_scales
    return Weight(values, *scales_and_zeros(scales), layer.group, *input_map, unsigned_format=layer.format)


def _fp4_words(codes: Tensor) -> Tensor:
    quarters = functional.pad(codes, (0, -codes.shape[1] % STEP_INPUTS)).view(len(codes), -1, 4, _QUARTER)
    words = torch.zeros_like(quarters[:, :, 0], dtype=torch.int16)
    for quarter, (sign, lowest) in zip(quarters.short().unbind(2), _FP4_PLACES, strict=True):
        words |= quarter >> 3 << sign | (quarter & 7) << lowest
    return words.flatten(1)


def _fp4_scales(octets: Tensor, row_scales: Tensor, group: int) -> Tensor:
    """Return words: each row's own scale as float32, and then those of its groups, with a byte for each quarter.

    A step of NVFP4 has one word for the first halves of its quarters, and one for the second. The kernel needs each
    group's scale to be below 2. It reads NVFP4's as 256 times smaller, and MXFP4's are divided by the row's largest.
    """
    if group == fp4.NV_GROUP:
        row_scales = row_scales * 256
    else:
        largest = octets.amax(1, keepdim=True)
        row_scales = row_scales * fp4.group_scales(largest, group)
        octets = (octets.short() - largest + fp4.MX_BIAS).clamp(min=0).byte()
    steps = functional.pad(octets, (0, -octets.shape[1] % (STEP_INPUTS // group)))
    words = steps.reshape(len(steps), -1, 4, _QUARTER // group).transpose(2, 3).flatten().view(torch.int32)
    return torch.cat([row_scales.view(torch.int32), words.view(len(steps), -1)], dim=1)


def _unpack_fp4(words: Tensor, scales: Tensor, layer: Linear) -> Weight:
    steps = words.view(len(words), -1, _QUARTER)
    quarters = [((steps >> sign & 1) << 3 | steps >> lowest & 7).byte() for sign, lowest in _FP4_PLACES]
    codes = torch.stack(quarters, dim=2).flatten(1)[:, : layer.inputs]
    row_scales = scales[:, :1].view(torch.float32) / (256 if layer.group == fp4.NV_GROUP else 1)
    octets = scales[:, 1:].flatten().contiguous().view(torch.uint8).view(len(words), -1, _QUARTER // layer.group, 4)
    octets = octets.transpose(2, 3).flatten(1)
    return Weight(codes, octets, group=layer.group, unsigned_format="fp4", row_scales=row_scales)
