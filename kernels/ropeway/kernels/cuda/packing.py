"""Lays quantised weights out for `packed_matmul`."""

import torch
from torch import Tensor
from torch.nn import functional

from ropeway.kernels.four_bit import group_words
from ropeway.kernels.interface import Linear
from ropeway.kernels.weight import Weight

STEP_INPUTS = 128  # int4 and fp8 rows are read so many inputs at a time.


def pack_quantized(weight: Weight, bias: Tensor | None, device: torch.device) -> Linear:
    """int8 has a scale for each output. The other formats' scales are `[groups, outputs]`.

    An int4 row is padded to whole steps. A step's first 64 inputs are the low halves of its bytes, and the rest are the
    high halves. Its scales are `four_bit.group_words`. fp8 is kept as bytes, which any chip can load.
    """
    assert weight.scales is not None
    outputs, inputs = weight.values.shape
    values, scales = weight.values.to(device), weight.scales.to(device)
    if weight.zeros is not None:
        halves = functional.pad(values, (0, -inputs % STEP_INPUTS)).view(outputs, -1, 2, STEP_INPUTS // 2)
        values = (halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1)
        words = group_words(scales, weight.zeros.to(device))
        scales = functional.pad(words, (0, -words.shape[1] % (STEP_INPUTS // weight.group)))
    elif weight.format == "fp8":
        values = values.view(torch.uint8)
    scales = scales.flatten() if weight.format == "int8" else scales.T.contiguous()
    return Linear(
        values.contiguous(), bias, outputs, inputs, scales, weight.format, weight.group, *weight.input_map(device)
    )
