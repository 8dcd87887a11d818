"""The two products of attention over one split's blocks, for a few queries whose sums stay in registers.

As in `tile`, every output is one chain of fused multiply-adds, in order. Here the other operand is paged. While a
product reads its blocks, it prefetches those that come next, `pace` bytes further on for each cache line that it reads.
"""

# mypy: disable-error-code="untyped-decorator"

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ropeway.kernels.cpu.native import I64, Pointer, emit_prefetch
from ropeway.kernels.cpu.tile import CACHE_LINE, TILE_PANELS, emit_widen
from ropeway.kernels.cpu.tile_frame import emit_add_product
from ropeway.kernels.cpu.vector import LANES, VECTOR, emit_spread, emit_store

QUERY_ROWS = 6  # In a tile. More are slower, even where the registers would hold them.
MAX_HEAD_DIM = 512
# Of queries and of scores. A constant spares registers, and an odd number of cache lines keeps rows in different sets.
ROW_STRIDE = MAX_HEAD_DIM + LANES
_UNROLLED = 4

# One head's elements in block 0, the numbers of a split's blocks, the index of the last, and a block's stride.
Pages = tuple[Pointer, Pointer, int, int]


def _at(builder: Any, pointer: Any, index: Any, stride: Any) -> Any:
    return builder.gep(pointer, [builder.mul(index, stride)])


def _clamped(builder: Any, x: Any, low: Any, high: Any) -> Any:
    x = builder.select(builder.icmp_signed("<", x, low), low, x)
    return builder.select(builder.icmp_signed("<", x, high), x, high)


def _block(builder: Any, pages: Any, index: Any) -> Any:
    """Past the end, this stays on the last block."""
    elements, numbers, last, stride = cgutils.unpack_tuple(builder, pages)
    number = builder.load(builder.gep(numbers, [_clamped(builder, index, I64(0), last)]))
    return _at(builder, elements, builder.sext(number, I64), stride)


class _Sums:
    """Emits the code for a fixed number of rows and panels. A panel's rows are adjacent in memory."""

    def __init__(self, builder: Any, rows: int, panels: int, element: Any, pace: Any) -> None:
        self._builder, self._element, self._pace = builder, element, pace
        zeros = VECTOR([0.0] * LANES)
        self._sums = [[cgutils.alloca_once_value(builder, zeros) for _ in range(panels)] for _ in range(rows)]

    def add(self, x: Any, panels: list[Any], k: Any) -> None:
        """Add one step of the depth."""
        builder = self._builder
        weights = [emit_widen(builder, _at(builder, panel, k, I64(LANES)), self._element) for panel in panels]
        for row, sums in enumerate(self._sums):
            spread = emit_spread(builder, builder.gep(x, [builder.add(k, I64(row * ROW_STRIDE))]))
            for weight, total in zip(weights, sums, strict=True):
                emit_add_product(builder, total, spread, weight, len(self._sums) * len(sums))

    def sweep(self, x: Any, panels: list[Any], depth: Any, ahead: list[Any]) -> None:
        """Go down the whole depth, which is a multiple of 4, and prefetch from each address in `ahead`."""
        builder = self._builder
        lines = self.lines(_UNROLLED)
        with cgutils.for_range(builder, builder.udiv(depth, I64(_UNROLLED))) as loop:
            for start in ahead:
                for line in range(lines):
                    emit_prefetch(
                        builder, self.paced(start, builder.add(builder.mul(loop.index, I64(lines)), I64(line)))
                    )
            for i in range(_UNROLLED):
                self.add(x, panels, builder.add(builder.mul(loop.index, I64(_UNROLLED)), I64(i)))

    def fetch_panel(self, panel: Any) -> None:
        """Prefetch one block's part of a panel of values into the first-level cache."""
        start = self._builder.bitcast(panel, cgutils.voidptr_t)
        for line in range(self.lines(LANES)):
            emit_prefetch(self._builder, self._builder.gep(start, [I64(line * CACHE_LINE)]), cache_level=1)

    def lines(self, depth: int) -> int:
        """Return the cache lines in so many rows of a panel."""
        return int(depth * LANES * self._element.bitwidth // 8 // CACHE_LINE)

    def paced(self, start: Any, lines: Any) -> Any:
        return _at(self._builder, self._builder.bitcast(start, cgutils.voidptr_t), lines, self._pace)

    def store(self, out: Any, stride: Any, first_panel: Any) -> None:
        builder = self._builder
        for row, sums in enumerate(self._sums):
            start = _at(builder, _at(builder, out, I64(row), stride), first_panel, I64(LANES))
            for panel, total in enumerate(sums):
                emit_store(builder, builder.load(total), builder.gep(start, [I64(panel * LANES)]))


def _cover(builder: Any, rows: Any, first: Any, end: Any, emit: Callable[[int, int, Any], None]) -> None:
    """Emit the tiles for a range of panels. Few rows take several at once, or each sum would wait on its own result."""
    for height in range(1, QUERY_ROWS + 1):
        with builder.if_then(builder.icmp_signed("==", rows, I64(height))):
            done = first
            widest = max(wide for wide in (1, 2, 4) if wide * (height + 1) <= TILE_PANELS * (QUERY_ROWS + 1))
            for width in sorted({widest, 1}, reverse=True):
                count = builder.sdiv(builder.sub(end, done), I64(width))
                with cgutils.for_range(builder, count) as loop:
                    emit(height, width, builder.add(done, builder.mul(loop.index, I64(width))))
                done = builder.add(done, builder.mul(count, I64(width)))


@intrinsic
def score(_: Any, rows: Any, out: Any, queries: Any, head_dim: Any, keys: Any, span: Any, ahead: Any, pace: Any) -> Any:
    """Write the queries' products with the keys of the blocks from `span[0]` up to `span[1]`."""
    element = keys[0].dtype

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, out, queries, head_dim, keys, span, ahead, pace = arguments

        def emit(height: int, width: int, first: Any) -> None:
            sums = _Sums(builder, height, width, element, pace)
            indices = [builder.add(first, I64(i)) for i in range(width)]
            blocks, later = ([_block(builder, pages, index) for index in indices] for pages in (keys, ahead))
            sums.sweep(queries, blocks, head_dim, later)
            sums.store(out, I64(ROW_STRIDE), first)

        first, end = cgutils.unpack_tuple(builder, span)
        _cover(builder, rows, first, end, emit)

    return types.void(types.int64, out, queries, types.int64, keys, span, ahead, types.int64), generate


@intrinsic
def mix(_: Any, rows: Any, out: Any, weights: Any, head_dim: Any, values: Any, span: Any, ahead: Any, pace: Any) -> Any:
    """Write the weighted sums of the values from position `span[0]` up to `span[1]`. `out` has its row stride.

    No other value is read, since one that no query sees may be NaN.
    """
    element = values[0].dtype

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, out, weights, head_dim, values, span, ahead, pace = arguments
        low, high = cgutils.unpack_tuple(builder, span)
        blocks = builder.udiv(low, I64(LANES)), builder.udiv(builder.add(high, I64(LANES - 1)), I64(LANES))

        def emit(height: int, width: int, first_panel: Any) -> None:
            sums = _Sums(builder, height, width, element, pace)
            numbers = [builder.add(first_panel, I64(i)) for i in range(width)]
            with cgutils.for_range_slice(builder, *blocks, I64(1)) as (index, _):
                origin = builder.mul(index, I64(LANES))
                x, block, later = (
                    builder.gep(weights, [origin]),
                    _block(builder, values, index),
                    _block(builder, ahead, index),
                )
                panels = [_at(builder, block, number, I64(LANES * LANES)) for number in numbers]
                if width == 1:  # The processor's own prefetcher cannot guess where the panel goes on.
                    following = _block(builder, values, builder.add(index, I64(1)))
                    sums.fetch_panel(_at(builder, following, first_panel, I64(LANES * LANES)))
                first, end = (_clamped(builder, builder.sub(edge, origin), I64(0), I64(LANES)) for edge in (low, high))
                is_whole = builder.icmp_signed("==", builder.sub(end, first), I64(LANES))
                with builder.if_else(is_whole, likely=True) as (whole, partly):
                    with whole:
                        starts = [sums.paced(later, builder.mul(number, I64(sums.lines(LANES)))) for number in numbers]
                        sums.sweep(x, panels, I64(LANES), starts)
                    with partly, cgutils.for_range_slice(builder, first, end, I64(1)) as (k, _):
                        sums.add(x, panels, k)
            target, stride = cgutils.unpack_tuple(builder, out)
            sums.store(target, stride, first_panel)

        _cover(builder, rows, I64(0), builder.udiv(head_dim, I64(LANES)), emit)

    return types.void(types.int64, out, weights, types.int64, values, span, ahead, types.int64), generate
