"""Arithmetic whose order is fixed, so that its result depends on neither the batch nor the width of the vector unit."""

from typing import Any

from llvmlite import ir
from numba import float32, types
from numba.core import cgutils

from ropeway.kernels.cpu.native import F32, I32, I64, Float, Pointer, call, fma, from_bits, inline, instruction, to_bits

LANES = 16  # LLVM maps this onto as many registers as it takes.
VECTOR = ir.VectorType(F32, LANES)


def emit_load(builder: Any, pointer: Any, kind: Any = VECTOR) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def emit_store(builder: Any, vector: Any, pointer: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)


def emit_shuffle(builder: Any, low: Any, high: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(low, high, ir.VectorType(I32, len(lanes))(lanes))


def emit_splat(builder: Any, value: Any, lanes: int = LANES) -> Any:
    """One value, in every lane."""
    one = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, I32(0))
    return emit_shuffle(builder, one, one, [0] * lanes)


def emit_spread(builder: Any, pointer: Any, element: Any = F32, lanes: int = LANES) -> Any:
    """One value from memory, in every lane."""
    return emit_splat(builder, emit_load(builder, pointer, element), lanes)


@instruction(types.void, None, None)
def scale_lanes(builder: Any, x: Any, factors: Any) -> None:
    """Multiply one vector by another, in place."""
    emit_store(builder, builder.fmul(emit_load(builder, x), emit_load(builder, factors)), x)


@instruction(types.void, None, None, types.int64)
def keep_lanes(builder: Any, out: Any, x: Any, bits: Any) -> None:
    """Copy one vector, with -inf in each lane whose bit is clear."""
    kept = builder.bitcast(builder.trunc(bits, ir.IntType(LANES)), ir.VectorType(ir.IntType(1), LANES))
    emit_store(builder, builder.select(kept, emit_load(builder, x), VECTOR([float("-inf")] * LANES)), out)


def emit_fold(builder: Any, lanes: Any, merge: Any) -> Any:
    """One value from a vector, by merging its lanes in halves."""
    for half in (8, 4, 2, 1):
        lanes = merge(builder, lanes, emit_shuffle(builder, lanes, lanes, [i ^ half for i in range(LANES)]))
    return builder.extract_element(lanes, I32(0))


def _reduction(start: float, step: Any, merge: Any) -> Any:
    """Fold whole vectors lane by lane, then fold the lanes in halves."""

    def emit(builder: Any, x: Any, vectors: Any) -> Any:
        lanes = cgutils.alloca_once_value(builder, VECTOR([start] * LANES))
        with cgutils.for_range(builder, vectors) as loop:
            value = emit_load(builder, builder.gep(x, [builder.mul(loop.index, I64(LANES))]))
            builder.store(step(builder, builder.load(lanes), value), lanes)
        return emit_fold(builder, builder.load(lanes), merge)

    return instruction(types.float32, None, types.int64)(emit)


def _add(builder: Any, a: Any, b: Any) -> Any:
    return builder.fadd(a, b)


def emit_larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


_sum = _reduction(0.0, _add, _add)
_sum_of_squares = _reduction(0.0, lambda builder, lanes, x: emit_fma(builder, x, x, lanes), _add)
_max = _reduction(float("-inf"), emit_larger, emit_larger)


@inline
def total(x: Pointer, count: int) -> Float:
    result = _sum(x, count // LANES)
    for i in range(count - count % LANES, count):
        result += x[i]
    return result


@inline
def total_of_squares(x: Pointer, count: int) -> Float:
    result = _sum_of_squares(x, count // LANES)
    for i in range(count - count % LANES, count):
        result = fma(x[i], x[i], result)
    return result


@inline
def largest(x: Pointer, count: int) -> Float:
    """NaN is passed over."""
    result = _max(x, count // LANES)
    for i in range(count - count % LANES, count):
        result = x[i] if x[i] > result else result
    return result


@inline
def exp(x: Float) -> Float:
    """e**x for x <= 0, to 3 parts in 10**7, in a form that vectorises. It is 0 below -87, and keeps NaN."""
    # Adding 1.5 * 2**23 rounds x / ln 2 to a whole number n, and leaves n in the low bits.
    shifted = fma(x, 1.4426950408889634, 12582912.0)
    n = shifted - float32(12582912.0)
    r = fma(n, 1.9046542121259336e-09, fma(n, -0.6931471824645996, x))
    series = fma(fma(fma(fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6), r, 0.5), r, 1.0), r, 1.0)
    return float32(0) if x < float32(-87) else series * from_bits((to_bits(shifted) + 127) << 23)


@inline
def times_sigmoid(x: Float, of: Float) -> Float:
    small = exp(-abs(of))
    return x * (float32(1) if of >= 0 else small) / (float32(1) + small)


@inline
def rotate(x: Pointer, heads: int, head_dim: int, cos: Pointer) -> None:
    """Apply RoPE in place to adjacent heads. The sines follow the cosines."""
    half = head_dim // 2
    sin = cos + half
    for head in range(heads):
        low, high = x + head * head_dim, x + head * head_dim + half
        for i in range(half):
            low[i], high[i] = low[i] * cos[i] - high[i] * sin[i], high[i] * cos[i] + low[i] * sin[i]
