"""`four_bit.quantize` as a kernel. It gives the same bits, in a fraction of the time that torch takes on a CPU."""

import math

from numba import float32

from ropeway.kernels.cpu.native import Float, Pointer, from_bits, inline, to_bits
from ropeway.kernels.cpu.vector import largest, total, total_of_squares
from ropeway.kernels.eight_bit import SMALLEST_SCALE
from ropeway.kernels.four_bit import CLIPPINGS, GRID, GROUP, TOP, ZERO_STEP

SCRATCH_FLOATS = 3 * GROUP


@inline
def _rounded(x: Float) -> Float:
    return (x + float32(1.5 * 2**23)) - float32(1.5 * 2**23)


@inline
def _level(x: Float) -> Float:
    x = x if x > float32(0) else float32(0)
    return _rounded(x if x < float32(TOP) else float32(TOP))


@inline
def _best_fit(whole: Pointer, low: Float, high: Float, levels: Pointer, products: Pointer) -> tuple[Float, Float]:
    of_weights = total(whole, GROUP) + 0.0
    best_gain, step, best_levels = -math.inf, 1.0, 0.0
    for low_share, high_share in CLIPPINGS:
        bottom = float32(low_share) * low
        inverse = float32(1) / max(float32(high_share) * high - bottom, float32(1)) * float32(TOP)
        for i in range(GROUP):
            levels[i] = _level((whole[i] - bottom) * inverse)
        for i in range(GROUP):
            products[i] = levels[i] * whole[i]
        of_levels = total(levels, GROUP) + 0.0
        covariance = GROUP * (total(products, GROUP) + 0.0) - of_levels * of_weights
        variance = GROUP * (total_of_squares(levels, GROUP) + 0.0) - of_levels * of_levels
        slope = covariance / variance if variance > 0 else abs(of_weights) / (GROUP * TOP)
        if slope * covariance > best_gain:
            best_gain, step, best_levels = slope * covariance, max(slope, 1.0), of_levels
    zero = (best_levels - of_weights / step) * (1 / GROUP / ZERO_STEP)
    return float32(step), float32(round(min(max(0.0, zero), (TOP + 1) / ZERO_STEP)) * ZERO_STEP)


def quantize_int4(
    row: int, scratch: Pointer, values: Pointer, scales: Pointer, zeros: Pointer, matrix: Pointer, inputs: int
) -> None:
    whole, levels, products = scratch, scratch + GROUP, scratch + 2 * GROUP
    groups = -(-inputs // GROUP)
    for group in range(groups):
        first, count = row * inputs + group * GROUP, min(GROUP, inputs - group * GROUP)
        source, target = matrix + first, values + first
        for i in range(count):
            whole[i] = source[i]
        for i in range(count, GROUP):
            whole[i] = 0
        for i in range(GROUP):
            levels[i] = -whole[i]
        low, high = min(-largest(levels, GROUP), float32(0)), max(largest(whole, GROUP), float32(0))
        unit = max(float32((high - low) * (1 / GRID)), float32(SMALLEST_SCALE))
        for i in range(GROUP):
            whole[i] = _rounded(whole[i] / unit)
        step, zero = _best_fit(whole, low / unit, high / unit, levels, products)
        for i in range(count):
            target[i] = to_bits(_level(whole[i] / step + zero) + float32(2**23))
        is_finite = math.isfinite(total(whole, GROUP))
        scales[row * groups + group] = from_bits(to_bits(step * unit) & -256) if is_finite else float32(math.nan)
        zeros[row * groups + group] = zero
