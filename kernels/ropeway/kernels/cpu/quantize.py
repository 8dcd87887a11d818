"""`four_bit.quantize` as a kernel. It gives the same bits, in a fraction of the time that torch takes on a CPU."""

import math

from numba import float32

from ropeway.kernels.cpu.native import Float, Pointer, from_bits, inline, to_bits
from ropeway.kernels.cpu.vector import largest, total, total_of_squares
from ropeway.kernels.eight_bit import SMALLEST_SCALE
from ropeway.kernels.four_bit import CLIPPINGS, GRID, GROUP, TOP

SCRATCH_FLOATS = 3 * GROUP


@inline
def _rounded(x: Float) -> Float:
    return (x + float32(1.5 * 2**23)) - float32(1.5 * 2**23)


@inline
def _level(x: Float) -> Float:
    x = x if x > float32(0) else float32(0)
    return x if x < float32(TOP) else float32(TOP)


@inline
def _best_step(whole: Pointer, zero: Float, levels: Pointer, products: Pointer) -> Float:
    best_gain, step = 0.0, 1.0
    for share in CLIPPINGS:
        inverse = float32(TOP / GRID / share)
        for i in range(GROUP):
            levels[i] = _level(_rounded(whole[i] * inverse) + zero) - zero
        for i in range(GROUP):
            products[i] = levels[i] * whole[i]
        of_products = total(products, GROUP) + 0.0
        slope = of_products / max(total_of_squares(levels, GROUP) + 0.0, 1.0)
        if slope * of_products > best_gain:
            best_gain, step = slope * of_products, slope
    return float32(step)


def quantize_int4(
    row: int,
    scratch: Pointer,
    values: Pointer,
    scales: Pointer,
    zeros: Pointer,
    matrix: Pointer,
    input_scales: Pointer,
    inputs: int,
) -> None:
    whole, levels, products = scratch, scratch + GROUP, scratch + 2 * GROUP
    groups = -(-inputs // GROUP)
    for group in range(groups):
        first, count = row * inputs + group * GROUP, min(GROUP, inputs - group * GROUP)
        source, target = matrix + first, values + first
        for i in range(count):
            whole[i] = source[i] / input_scales[group * GROUP + i]
        for i in range(count, GROUP):
            whole[i] = 0
        for i in range(GROUP):
            levels[i] = -whole[i]
        low, high = min(-largest(levels, GROUP), float32(0)), max(largest(whole, GROUP), float32(0))
        unit = max(float32((high - low) * (1 / GRID)), float32(SMALLEST_SCALE))
        for i in range(GROUP):
            whole[i] = _rounded(whole[i] / unit)
        zero = _level(_rounded(low / unit * float32(-TOP / GRID)))
        step = _best_step(whole, zero, levels, products)
        for i in range(count):
            target[i] = to_bits(_level(_rounded(whole[i] / step) + zero) + float32(2**23))
        is_finite = math.isfinite(total(whole, GROUP))
        scales[row * groups + group] = from_bits(to_bits(step * unit) & -256) if is_finite else float32(math.nan)
        zeros[row * groups + group] = zero
