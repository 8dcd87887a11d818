"""The matrix product under linear layers and attention: a few rows times panels of 16 columns, summed in registers.

Every output is one chain of fused multiply-adds over the depth, in order, whichever tile it falls in. The integer
tile does twice the work in an instruction. Its sums are exact, and join the chain at fixed depths.
"""

# mypy: disable-error-code="untyped-decorator"

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ropeway.kernels.cpu.arm import HAS_SDOT
from ropeway.kernels.cpu.dot_tile import DotTile
from ropeway.kernels.cpu.group_tile import GroupTile
from ropeway.kernels.cpu.native import (
    BFLOAT16,
    FEATURES,
    FLOAT16,
    FP4_GROUPS,
    FP8_GROUPS,
    I32,
    I64,
    INT4_GROUPS,
    UINT8_GROUPS,
    call,
)
from ropeway.kernels.cpu.nibbles import Fp4, Int4
from ropeway.kernels.cpu.rounding import INT8_LIMIT, INT16_LIMIT
from ropeway.kernels.cpu.tile_frame import STRETCH, TileFrame, emit_add_product
from ropeway.kernels.cpu.vector import LANES, VECTOR, emit_fma, emit_load, emit_shuffle, emit_spread, emit_store

# A full tile, with a row of weights for each panel, takes 14 of AVX2's 16 registers, or 18 of AVX-512's 32 wider ones.
# With 24 sums, LLVM spills.
TILE_ROWS, TILE_PANELS = (8, 2) if "+avx512f" in FEATURES else (6, 1)
CACHE_LINE = 64

_WHOLES = ir.VectorType(I32, LANES)
assert 2 * STRETCH * INT8_LIMIT * INT16_LIMIT < 2**31


def _emit_unpacked(builder: Any, pairs: Any) -> Any:
    """A row of bfloat16 in one byte shuffle, where joining two halves would take three turns of the multiply-add units.

    The load itself repeats the row. An index picks a byte from its own group of 16, and 0x80 gives zero.
    """
    octets = ir.VectorType(ir.IntType(8), 4 * LANES)
    twice = builder.bitcast(emit_shuffle(builder, pairs, pairs, [*range(LANES // 2)] * 2), octets)
    firsts = (4 * (column % 4) + 2 * (column // 8) for column in range(LANES))
    picks = octets([index for first in firsts for index in (0x80, 0x80, first, first + 1)])
    return builder.bitcast(call(builder, "llvm.x86.avx512.pshuf.b.512", octets, twice, picks), VECTOR)


def emit_widen(builder: Any, pointer: Any, element: Any) -> Any:
    """One row of a panel, as float32."""
    if element == FLOAT16:
        return builder.fpext(emit_load(builder, pointer, ir.VectorType(ir.HalfType(), LANES)), VECTOR)
    if element == BFLOAT16:
        # Each 32-bit word holds columns j and j + 8, so a shift and a mask widen both with no shuffle.
        words = ir.VectorType(I32, LANES // 2)
        pairs = emit_load(builder, pointer, words)
        if "+avx512bw" in FEATURES:
            return _emit_unpacked(builder, pairs)
        low, high = builder.shl(pairs, words([16] * words.count)), builder.and_(pairs, words([-65536] * words.count))
        return builder.bitcast(emit_shuffle(builder, low, high, list(range(LANES))), VECTOR)
    if element == types.int8:
        return builder.sitofp(emit_load(builder, pointer, ir.VectorType(ir.IntType(8), LANES)), VECTOR)
    return emit_load(builder, pointer)


@intrinsic
def widen(_: Any, out: Any, row: Any) -> Any:
    """Copy one row of a panel out as float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit_store(builder, emit_widen(builder, arguments[1], row.dtype), arguments[0])

    return types.void(out, row), generate


def _emit_pair_products(builder: Any, inputs: Any, weights: Any) -> Any:
    """For each column, the sum of its pair's two products. LLVM knows this shape as one instruction (pmaddwd)."""
    wide = ir.VectorType(I32, 2 * LANES)
    shorts = builder.bitcast(inputs, ir.VectorType(ir.IntType(16), wide.count))
    products = builder.mul(builder.sext(shorts, wide), builder.sext(weights, wide))
    return builder.add(*(emit_shuffle(builder, products, products, list(range(i, wide.count, 2))) for i in (0, 1)))


def _emit_pinned(builder: Any, wholes: Any) -> Any:
    """The same value, through an empty instruction that needs both of its AVX2 registers and keeps its place.

    Zen 3 runs two products and then two sums faster than LLVM's order, which alternates them. Units that fuse a product
    with its sum must be left free to.
    """
    if "+avx2" not in FEATURES or FEATURES & {"+avx512f", "+avxvnni"}:
        return wholes
    halves = [emit_shuffle(builder, wholes, wholes, list(range(i, i + LANES // 2))) for i in (0, LANES // 2)]
    kinds = [half.type for half in halves]
    both = builder.asm(ir.FunctionType(ir.LiteralStructType(kinds), kinds), "", "=x,=x,0,1", halves, side_effect=True)
    return emit_shuffle(builder, builder.extract_value(both, 0), builder.extract_value(both, 1), list(range(LANES)))


def emit_add_pair_products(builder: Any, cell: Any, inputs: Any, weights: Any) -> None:
    """Add to one sum of an integer tile. Each lane of `inputs` has the same pair of int16."""
    products = _emit_pinned(builder, _emit_pair_products(builder, inputs, weights))
    builder.store(_emit_pinned(builder, builder.add(builder.load(cell), products)), cell)


class _Tile(TileFrame):
    def in_floats(self, element: Any) -> None:
        builder = self._builder
        starts = {at: emit_load(builder, self._cell(self._start, *at)) for at in self._cells}
        sums = {at: cgutils.alloca_once_value(builder, start) for at, start in starts.items()}

        def accumulate(k: Any) -> None:
            weights = [emit_widen(builder, pointer, element) for pointer in self._weights(k)]
            for row, inputs in enumerate(self._inputs):
                spread = emit_spread(builder, builder.gep(inputs, [builder.mul(k, self._x_step)]))
                for panel, weight in enumerate(weights):
                    emit_add_product(builder, sums[row, panel], spread, weight, len(sums))

        self._sweep(I64(0), self._depth, LANES * element.bitwidth // 8, accumulate)
        for at in self._cells:
            emit_store(builder, builder.load(sums[at]), self._cell(self._out, *at))

    def in_integers(self, row_scales: Any, column_scales: Any) -> None:
        builder, pairs = self._builder, ir.VectorType(ir.IntType(8), 2 * LANES)

        def accumulate(k: Any) -> None:
            weights = [emit_load(builder, pointer, pairs) for pointer in self._weights(k)]
            for row, inputs in enumerate(self._inputs):
                spread = emit_spread(builder, builder.gep(inputs, [k]), I32)
                for panel, weight in enumerate(weights):
                    emit_add_pair_products(builder, sums[row, panel], spread, weight)

        with self._stretches() as (begin, steps):
            sums = {at: cgutils.alloca_once_value(builder, _WHOLES([0] * LANES)) for at in self._cells}
            self._sweep(begin, steps, pairs.count, accumulate)
            so_far = self._so_far(begin)
            for row, panel in self._cells:
                of_row = emit_spread(builder, builder.gep(row_scales, [I64(row)]))
                scale = builder.fmul(of_row, emit_load(builder, self._cell((column_scales, I64(0)), row, panel)))
                whole = builder.sitofp(builder.load(sums[row, panel]), VECTOR)
                result = emit_fma(builder, whole, scale, emit_load(builder, self._cell(so_far, row, panel)))
                emit_store(builder, result, self._cell(self._out, row, panel))

    def _sweep(self, begin: Any, steps: Any, step_bytes: int, accumulate: Callable[[Any], None]) -> None:
        """Go down the depth, with a prefetch for each cache line of weights."""
        builder = self._builder
        unrolled = max(2, CACHE_LINE // step_bytes)
        rounds = builder.udiv(steps, I64(unrolled))
        with cgutils.for_range(builder, rounds) as loop:
            self._prefetch(self._panels * unrolled * step_bytes // CACHE_LINE)
            k = builder.add(begin, builder.mul(loop.index, I64(unrolled)))
            for i in range(unrolled):
                accumulate(builder.add(k, I64(i)))
        with cgutils.for_range(builder, builder.urem(steps, I64(unrolled))) as loop:
            accumulate(builder.add(builder.add(begin, builder.mul(rounds, I64(unrolled))), loop.index))


@intrinsic
def multiply(
    _: Any, rows: Any, panels: Any, out: Any, start: Any, x: Any, w: Any, depth: Any, ahead: Any, scales: Any
) -> Any:
    """`out = start + x @ w`, for up to TILE_ROWS rows.

    `out`, `start` and `x` are (pointer, row stride). `w` is (pointer, row stride, panel stride), in any weight format.
    With a `w` of floats, `x` may have a third entry: its stride along the depth.
    `ahead` is (pointer, bytes): for each cache line of `w` that it reads, it prefetches there and moves on by that
    much. With that, the next weights arrive while these are in use.

    `scales` is None or (the rows', the columns'). With them an int8 `w` takes the integer tile, where a step of the
    depth is a pair: two int16 in a word of `x`, and two adjacent int8 for each column. fp4 takes the columns' alone.
    Arm's `dot_tile` also counts pairs, but takes whole steps of `INT8_STEP` inputs, in its own order.
    The other integer types of `w` stand for the groups of `group_tile`.
    """
    element = w[0].dtype
    in_integers = element == types.int8 and scales != types.none
    widths = [1, 2, 4] if element == FLOAT16 else [1, TILE_PANELS]  # Only adapters pass more panels.
    if in_integers and HAS_SDOT:
        widths = [1]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, panels, *matrices, depth, ahead, scales = arguments
        pointer, step = cgutils.unpack_tuple(builder, ahead)
        cursor = cgutils.alloca_once_value(builder, builder.bitcast(pointer, cgutils.voidptr_t))
        operands = [*(cgutils.unpack_tuple(builder, matrix) for matrix in matrices), depth, (cursor, step)]
        for height in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", rows, I64(height))):
                # Few rows take several panels at once, or each sum would wait on its own last result.
                done = I64(0)
                widest = max(wide for wide in widths if wide * (height + 1) <= TILE_PANELS * (TILE_ROWS + 1))
                for width in sorted({widest, TILE_PANELS, 1}, reverse=True):
                    count = builder.sdiv(builder.sub(panels, done), I64(width))
                    with cgutils.for_range(builder, count) as loop:
                        first = builder.add(done, builder.mul(loop.index, I64(width)))
                        frame = builder, height, width, first, operands
                        if element == INT4_GROUPS:
                            (DotTile if HAS_SDOT else GroupTile)(*frame).in_four_bits(Int4())
                        elif element == FP4_GROUPS:
                            nibbles = Fp4(builder, operands[3][1], builder.extract_value(scales, 1))
                            (DotTile if HAS_SDOT else GroupTile)(*frame).in_four_bits(nibbles)
                        elif element == FP8_GROUPS:
                            GroupTile(*frame).in_fp8()
                        elif element == UINT8_GROUPS:
                            GroupTile(*frame).in_uint8()
                        elif in_integers:
                            (DotTile if HAS_SDOT else _Tile)(*frame).in_integers(*cgutils.unpack_tuple(builder, scales))
                        else:
                            _Tile(*frame).in_floats(element)
                    done = builder.add(done, builder.mul(count, I64(width)))

    def strided(matrix: Any) -> Any:
        return types.Tuple([matrix[0], *[types.int64] * (len(matrix) - 1)])

    matrices = map(strided, (out, start, x, w))
    return types.void(types.int64, types.int64, *matrices, types.int64, strided(ahead), scales), generate
