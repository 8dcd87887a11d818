"""Lays quantised weights out for `packed_matmul`, and reads them back."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ropeway.kernels.four_bit import group_words, scales_and_zeros
from ropeway.kernels.interface import Linear
from ropeway.kernels.weight import Weight

STEP_INPUTS = 128  # int4 and fp8 rows are read so many inputs at a time.
_QUARTER = STEP_INPUTS // 4


def pack_quantized(weight: Weight, bias: Tensor | None, device: torch.device) -> Linear:
    """int8 has a scale for each output. The other formats' scales are `[groups, outputs]`.

    An int4 row is padded to whole steps. A step is 32 words of 16 bits, and nibble n of word w is input 32 n + w. Its
    scales are `four_bit.group_words`. fp8 is kept as bytes, which any chip can load.
    """
    assert weight.scales is not None
    outputs, inputs = weight.values.shape
    values, scales = weight.values.to(device), weight.scales.to(device)
    if weight.zeros is not None:
        quarters = functional.pad(values, (0, -inputs % STEP_INPUTS)).view(outputs, -1, 2, 2, _QUARTER)
        octets = quarters[:, :, :, 0] | quarters[:, :, :, 1] << 4
        values = octets.transpose(2, 3).flatten(1).view(torch.int16)
        words = group_words(scales, weight.zeros.to(device))
        scales = functional.pad(words, (0, -words.shape[1] % (STEP_INPUTS // weight.group)))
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
    octets = values.view(torch.uint8).view(len(values), -1, _QUARTER, 2).transpose(2, 3)
    values = torch.stack([octets & 15, octets >> 4], dim=3).flatten(1)[:, : layer.inputs]
    return Weight(values, *scales_and_zeros(scales), layer.group, layer.order, layer.input_scales)
