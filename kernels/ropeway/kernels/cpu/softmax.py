"""A softmax that is computed for one split of the keys at a time, and merged in the splits' order.

Scores are in base 2. A query's state is its weighted sum of values, then the total of the weights, then the peak
score to which the weights are relative.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, types
from numba.core import cgutils

from ropeway.kernels.cpu.native import I32, I64, Float, Pointer, call, fma, inline, instruction
from ropeway.kernels.cpu.vector import (
    LANES,
    VECTOR,
    emit_fma,
    emit_fold,
    emit_larger,
    emit_load,
    emit_splat,
    emit_store,
    largest,
)

LOG2_E = math.log2(math.e)
STATE_TAIL = LANES  # Floats after the sums. A whole cache line keeps the next state aligned.
_TOTAL, _PEAK = range(2)
_LOWEST = -3e38  # The peak of a state that has seen no key. Unlike -inf, it can be subtracted from itself.
_RANGE = 60.0  # A weight of 2**-60 or less is zero, so that no product is denormal.
_ROUNDER = 12582912.0  # Adding 1.5 * 2**23 rounds to a whole number, and leaves it in the low bits.
_SERIES = 0.009582853, 0.055906426, 0.24024099, 0.6931242, 1.0  # Of 2**x for |x| <= 1/2, the highest power first.


def _emit_exp2(builder: Any, x: Any) -> Any:
    """2**x for x <= 0, of a float or a vector. It keeps NaN, and is exactly 1 at 0.

    Its error of 3 parts in 10**6 is under a hundredth of that of a value in float16.
    """
    lanes = getattr(x.type, "count", 0)
    wholes, suffix = (ir.VectorType(I32, lanes), f"v{lanes}f32") if lanes else (I32, "f32")

    def constant(value: float, kind: Any = x.type) -> Any:
        return kind([value] * lanes if lanes else value)

    x = builder.select(builder.fcmp_ordered("<", x, constant(-_RANGE)), constant(-_RANGE), x)
    fraction = builder.fsub(x, call(builder, f"llvm.rint.{suffix}", x.type, x))
    # The exponent's bias is _RANGE and not 127, which makes the lowest power zero. The series makes up the rest.
    exponent = builder.bitcast(builder.fadd(x, constant(_ROUNDER + _RANGE)), wholes)
    power = builder.bitcast(builder.shl(exponent, constant(23, wholes)), x.type)
    series, *terms = (constant(term * 2 ** (127 - _RANGE)) for term in _SERIES)
    for term in terms:
        series = call(builder, f"llvm.fma.{suffix}", x.type, series, fraction, term)
    return builder.fmul(series, power)


exp2 = instruction(types.float32, types.float32)(_emit_exp2)


def _emit_weights(builder: Any, scores: Any, vectors: Any, peaks: Any) -> Any:
    """Replace each score by its weight, and return each lane's total. Whole vectors of zeros change no bit of it."""
    totals = cgutils.alloca_once_value(builder, VECTOR([0.0] * LANES))
    with cgutils.for_range(builder, vectors) as loop:
        pointer = builder.gep(scores, [builder.mul(loop.index, I64(LANES))])
        weights = _emit_exp2(builder, builder.fsub(emit_load(builder, pointer), peaks))
        emit_store(builder, weights, pointer)
        builder.store(builder.fadd(builder.load(totals), weights), totals)
    return builder.load(totals)


@instruction(types.float32, None, types.int64, types.float32)
def _exponentiate(builder: Any, scores: Any, vectors: Any, peak: Any) -> Any:
    """Replace one query's scores by their weights, and return the total."""
    totals = _emit_weights(builder, scores, vectors, emit_splat(builder, peak))
    return emit_fold(builder, totals, lambda builder, a, b: builder.fadd(a, b))


@instruction(types.void, None, None, types.int64)
def weigh_lanes(builder: Any, totals: Any, scores: Any, keys: Any) -> None:
    """Do a whole softmax but for its division, where each key has a vector of scores and each query a lane."""
    peaks = cgutils.alloca_once_value(builder, VECTOR([_LOWEST] * LANES))
    with cgutils.for_range(builder, keys) as loop:
        row = emit_load(builder, builder.gep(scores, [builder.mul(loop.index, I64(LANES))]))
        builder.store(emit_larger(builder, builder.load(peaks), row), peaks)
    emit_store(builder, _emit_weights(builder, scores, keys, builder.load(peaks)), totals)


@instruction(types.void, None, types.float32, None, types.float32)
def _add_scaled(builder: Any, x: Any, factor: Any, other: Any, other_factor: Any) -> None:
    """`x = x * factor + other * other_factor`, for one vector."""
    added = builder.fmul(emit_load(builder, other), emit_splat(builder, other_factor))
    emit_store(builder, emit_fma(builder, emit_load(builder, x), emit_splat(builder, factor), added), x)


@inline
def clear(state: Pointer, head_dim: int) -> None:
    for i in range(head_dim):
        state[i] = 0
    state[head_dim + _TOTAL], state[head_dim + _PEAK] = 0, _LOWEST


@inline
def weigh(state: Pointer, head_dim: int, scores: Pointer, first: int, end: int, width: int) -> None:
    """Turn scores[first:end] into weights and the rest of scores[:width] into zeros. Set the total and the peak."""
    for i in range(first):
        scores[i] = -np.inf
    for i in range(end, width):
        scores[i] = -np.inf
    peak = max(largest(scores, width), float32(_LOWEST))
    state[head_dim + _TOTAL], state[head_dim + _PEAK] = _exponentiate(scores, width // LANES, peak), peak


@inline
def merge(state: Pointer, later: Pointer, head_dim: int) -> None:
    """Add to a state that of the next split. Merging into a clear state copies it exactly."""
    peak, later_peak = state[head_dim + _PEAK], later[head_dim + _PEAK]
    top = max(peak, later_peak)
    factor, later_factor = exp2(peak - top), exp2(later_peak - top)
    for first in range(0, head_dim, LANES):
        _add_scaled(state + first, factor, later + first, later_factor)
    state[head_dim + _TOTAL] = fma(state[head_dim + _TOTAL], factor, later[head_dim + _TOTAL] * later_factor)
    state[head_dim + _PEAK] = top


@inline
def add_sink(state: Pointer, head_dim: int, sink: Float) -> None:
    """Add to a finished state's total the weight of a score in base e. It is infinite if the keys' are negligible."""
    excess = sink * float32(LOG2_E) - state[head_dim + _PEAK]
    ratio = exp2(-abs(excess))
    state[head_dim + _TOTAL] += float32(1) / ratio if excess > 0 else ratio


@inline
def finish(out: Pointer, state: Pointer, head_dim: int) -> None:
    total = state[head_dim + _TOTAL]
    for i in range(head_dim):
        out[i] = state[i] / total
