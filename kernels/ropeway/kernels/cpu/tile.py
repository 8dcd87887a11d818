"""The matrix product under linear layers and attention: a few rows times panels of 16 columns, summed in registers.

Every output is one chain of fused multiply-adds over the depth, in order, whichever tile it falls in.
"""

# mypy: disable-error-code="untyped-decorator"

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ropeway.kernels.cpu.native import BFLOAT16, F32, FLOAT16, I32, I64, emit_prefetch
from ropeway.kernels.cpu.vector import LANES, VECTOR, emit_fma, emit_load, emit_shuffle, emit_store

TILE_ROWS = 6
# A full tile, with a row of weights for each panel, takes 14 registers: of AVX2's 16, or of AVX-512's 32 wider ones.
TILE_PANELS = 2 if binding.get_host_cpu_features().get("avx512f") else 1
CACHE_LINE = 64


def _emit_widen(builder: Any, pointer: Any, element: Any) -> Any:
    """One row of a panel, as float32."""
    if element == FLOAT16:
        return builder.fpext(emit_load(builder, pointer, ir.VectorType(ir.HalfType(), LANES)), VECTOR)
    if element == BFLOAT16:
        # Each 32-bit word holds columns j and j + 8, so a shift and a mask widen both with no shuffle.
        words = ir.VectorType(I32, LANES // 2)
        pairs = emit_load(builder, pointer, words)
        low, high = builder.shl(pairs, words([16] * words.count)), builder.and_(pairs, words([-65536] * words.count))
        return builder.bitcast(emit_shuffle(builder, low, high, list(range(LANES))), VECTOR)
    return emit_load(builder, pointer)


@intrinsic
def widen(_: Any, out: Any, row: Any) -> Any:
    """Copy one row of a panel out as float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit_store(builder, _emit_widen(builder, arguments[1], row.dtype), arguments[0])

    return types.void(out, row), generate


def _emit_tile(builder: Any, rows: int, panels: int, first: Any, element: Any, operands: list[Any]) -> None:
    (out, out_stride), (start, start_stride), (x, x_stride), (w, w_stride, panel_stride), depth, ahead = operands
    cursor, ahead_step = ahead

    def cell(base: Any, stride: Any, row: int, panel: int) -> Any:
        column = builder.mul(builder.add(first, I64(panel)), I64(LANES))
        return builder.gep(base, [builder.add(builder.mul(stride, I64(row)), column)])

    cells = [(row, panel) for row in range(rows) for panel in range(panels)]
    sums = {at: cgutils.alloca_once_value(builder, emit_load(builder, cell(start, start_stride, *at))) for at in cells}
    inputs = [builder.gep(x, [builder.mul(x_stride, I64(row))]) for row in range(rows)]
    columns = [builder.gep(w, [builder.mul(panel_stride, builder.add(first, I64(panel)))]) for panel in range(panels)]

    def accumulate(k: Any) -> None:
        weights = [_emit_widen(builder, builder.gep(column, [builder.mul(k, w_stride)]), element) for column in columns]
        for row in range(rows):
            one = builder.insert_element(VECTOR(None), builder.load(builder.gep(inputs[row], [k]), typ=F32), I32(0))
            spread = emit_shuffle(builder, one, one, [0] * LANES)
            for panel in range(panels):
                running = sums[row, panel]
                builder.store(emit_fma(builder, spread, weights[panel], builder.load(running)), running)

    with cgutils.for_range(builder, builder.lshr(depth, I64(1))) as loop:
        for _ in range(panels * 2 * LANES * element.bitwidth // 8 // CACHE_LINE):
            emit_prefetch(builder, builder.load(cursor))
            builder.store(builder.gep(builder.load(cursor), [ahead_step]), cursor)
        even = builder.shl(loop.index, I64(1))
        accumulate(even)
        accumulate(builder.add(even, I64(1)))
    with builder.if_then(builder.trunc(depth, ir.IntType(1)), likely=False):
        accumulate(builder.sub(depth, I64(1)))
    for at in cells:
        emit_store(builder, builder.load(sums[at]), cell(out, out_stride, *at))


@intrinsic
def multiply(_: Any, rows: Any, panels: Any, out: Any, start: Any, x: Any, w: Any, depth: Any, ahead: Any) -> Any:
    """`out = start + x @ w`, for up to TILE_ROWS rows.

    `out`, `start` and `x` are (pointer, row stride). `w` is (pointer, row stride, panel stride), in any weight format.
    `ahead` is (pointer, bytes): for each cache line of `w` that it reads, it prefetches there and moves on by that
    much. With that, the next weights arrive while these are in use.
    """
    element = w[0].dtype

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, panels, *matrices, depth, ahead = arguments
        pointer, step = cgutils.unpack_tuple(builder, ahead)
        cursor = cgutils.alloca_once_value(builder, builder.bitcast(pointer, cgutils.voidptr_t))
        operands = [*(cgutils.unpack_tuple(builder, matrix) for matrix in matrices), depth, (cursor, step)]
        for height in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", rows, I64(height))):
                # Few rows take several panels at once, or each sum would wait on its own last result.
                done = I64(0)
                widest = max(wide for wide in (1, 2, 4) if wide * (height + 1) <= TILE_PANELS * (TILE_ROWS + 1))
                for width in sorted({widest, 1}, reverse=True):
                    count = builder.sdiv(builder.sub(panels, done), I64(width))
                    with cgutils.for_range(builder, count) as loop:
                        first = builder.add(done, builder.mul(loop.index, I64(width)))
                        _emit_tile(builder, height, width, first, element, operands)
                    done = builder.add(done, builder.mul(count, I64(width)))

    def strided(matrix: Any) -> Any:
        return types.Tuple([matrix[0], *[types.int64] * (len(matrix) - 1)])

    return types.void(
        types.int64, types.int64, *map(strided, (out, start, x, w)), types.int64, strided(ahead)
    ), generate
