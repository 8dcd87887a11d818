"""Rows of floats as whole numbers with a scale: int8 for the cache and for 4-bit weights, int16 for int8 weights."""

from typing import Any

import numpy as np
import torch
from numba import float32, types

from ropeway.kernels.cpu.arm import HAS_SDOT
from ropeway.kernels.cpu.dot_tile import BLOCK_INPUTS, split_bytes
from ropeway.kernels.cpu.native import Float, Pointer, from_bits, inline, instruction, pointer_to, to_bits
from ropeway.kernels.eight_bit import LIMITS, SMALLEST_SCALE

INT8_LIMIT, INT16_LIMIT = LIMITS[torch.int8], 32767.0
_as_shorts, _as_bytes = pointer_to(types.int16), pointer_to(types.int8)


@instruction(types.int32, types.int32, types.int32)
def _larger(builder: Any, a: Any, b: Any) -> Any:
    """numba's own arithmetic widens to 64 bits, which would halve the vectors."""
    return builder.select(builder.icmp_signed(">", a, b), a, b)


@instruction(types.int32, types.int32, types.int32)
def _plus(builder: Any, a: Any, b: Any) -> Any:
    return builder.add(a, b)


@inline
def scale_of(x: Pointer, width: int, limit: float) -> Float:
    """As `eight_bit.quantize` has it. Magnitudes are compared as bits, where NaN is the largest and so is kept."""
    top = np.int32(0)
    for i in range(width):
        top = _larger(top, to_bits(abs(x[i])))
    scale = from_bits(top) / float32(limit)
    return float32(SMALLEST_SCALE) if scale < float32(SMALLEST_SCALE) else scale


@inline
def nearest(x: Float) -> int:
    """Adding 1.5 * 2**23 leaves the nearest whole number in the low 16 bits. Only those may be stored."""
    return to_bits(x + float32(12582912.0))  # type: ignore[no-any-return]


@inline
def round_to_pairs(out: Pointer, x: Pointer, width: int) -> Float:
    """Write `x` as int16, as the int8 tile takes it, and return its scale. What follows it meets weights of zero."""
    scale, shorts = scale_of(x, width, INT16_LIMIT), _as_shorts(out)
    inverse = float32(1) / scale
    for i in range(width):
        shorts[i] = nearest(x[i] * inverse)
    if HAS_SDOT:
        for block in range(-(-width // BLOCK_INPUTS)):
            split_bytes(shorts + block * BLOCK_INPUTS)
    return scale


@inline
def round_to_groups(out: Pointer, x: Pointer, width: int, group: int) -> None:
    """Write `x` as the 4-bit tile takes it. A short last group is filled with zeros."""
    for first in range(0, width, group):
        target, source, count = out + first // group * (2 + group // 4), x + first, min(group, width - first)
        scale, values = scale_of(source, count, INT8_LIMIT), _as_bytes(target + 2)
        inverse = float32(1) / scale
        for i in range(count):
            values[i] = nearest(source[i] * inverse)
        for i in range(count, group):
            values[i] = 0
        total = np.int32(0)
        for i in range(count):
            total = _plus(total, values[i])
        target[0], target[1] = scale, total
