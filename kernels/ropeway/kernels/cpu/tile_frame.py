"""What the tiles of every weight format share: where their operands are, and how they prefetch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ropeway.kernels.cpu.arm import IS_ARM
from ropeway.kernels.cpu.native import I64, emit_prefetch
from ropeway.kernels.cpu.vector import LANES, emit_fma, emit_shuffle

STRETCH = 256  # Pairs of int8 weights that are summed as int32 before the sum moves to float32.


class TileFrame:
    """Emits the code for a fixed number of rows and panels, from panel `first` on."""

    def __init__(self, builder: Any, rows: int, panels: int, first: Any, operands: list[Any]) -> None:
        self._builder, self._first, self._panels = builder, first, panels
        self._out, self._start, inputs, (w, self._w_stride, panel_stride), self._depth, self._ahead = operands
        x, x_stride, self._x_step = inputs if len(inputs) == 3 else (*inputs, I64(1))
        self._cells = [(row, panel) for row in range(rows) for panel in range(panels)]
        self._inputs = [builder.gep(x, [builder.mul(x_stride, I64(row))]) for row in range(rows)]
        starts = [builder.mul(panel_stride, builder.add(first, I64(panel))) for panel in range(panels)]
        self._columns = [builder.gep(w, [start]) for start in starts]

    def _cell(self, matrix: Any, row: int, panel: int) -> Any:
        builder, (base, stride) = self._builder, matrix
        column = builder.mul(self._panel(panel), I64(LANES))
        return builder.gep(base, [builder.add(builder.mul(stride, I64(row)), column)])

    def _weights(self, k: Any) -> list[Any]:
        return [self._builder.gep(column, [self._builder.mul(k, self._w_stride)]) for column in self._columns]

    def _panel(self, panel: int) -> Any:
        return self._builder.add(self._first, I64(panel))

    def _group_vectors(self, head_words: int) -> Any:
        """Return the vectors of words in a group of 4-bit weights, with its head counted as one."""
        return self._builder.udiv(self._builder.add(self._w_stride, I64(LANES - head_words)), I64(LANES))

    def _group_vector(self, head: Any, head_words: int, number: Any) -> Any:
        """Return the address of one of those, other than the head."""
        builder = self._builder
        return builder.gep(head, [builder.add(builder.mul(number, I64(LANES)), I64(head_words - LANES))])

    @contextmanager
    def _stretches(self) -> Iterator[tuple[Any, Any]]:
        """Loop down the depth of an int8 tile. Each stretch has its first pair and its number of pairs."""
        builder = self._builder
        with cgutils.for_range_slice(builder, I64(0), self._depth, I64(STRETCH)) as (begin, _):
            left = builder.sub(self._depth, begin)
            yield begin, builder.select(builder.icmp_signed("<", left, I64(STRETCH)), left, I64(STRETCH))

    def _so_far(self, begin: Any) -> list[Any]:
        """Return the matrix that the stretch from `begin` adds to."""
        fresh = self._builder.icmp_signed("==", begin, I64(0))
        return [self._builder.select(fresh, *either) for either in zip(self._start, self._out, strict=True)]

    def _prefetch(self, lines: int) -> None:
        builder, (cursor, step) = self._builder, self._ahead
        for _ in range(lines):
            emit_prefetch(builder, builder.load(cursor))
            builder.store(builder.gep(builder.load(cursor), [step]), cursor)


def emit_add_product(builder: Any, cell: Any, inputs: Any, weights: Any, cells: int) -> None:
    """Add to one sum of a float tile that has `cells` of them."""
    total = emit_fma(builder, inputs, weights, builder.load(cell))
    is_crowded = IS_ARM and cells >= 4
    builder.store(emit_before_later_loads(builder, total) if is_crowded else total, cell)


def emit_before_later_loads(builder: Any, vector: Any) -> Any:
    """Return the same value, through an empty instruction that needs its four NEON registers and that no load may pass.

    LLVM would otherwise load every row's input at once, and spill sums to make room.
    """
    parts = [emit_shuffle(builder, vector, vector, list(range(i, i + 4))) for i in range(0, LANES, 4)]
    kinds = [part.type for part in parts]
    signature = ir.FunctionType(ir.LiteralStructType(kinds), kinds)
    same = builder.asm(signature, "", "=w,=w,=w,=w,0,1,2,3,~{memory}", parts, side_effect=True)
    parts = [builder.extract_value(same, i) for i in range(4)]
    low, high = (emit_shuffle(builder, parts[i], parts[i + 1], list(range(8))) for i in (0, 2))
    return emit_shuffle(builder, low, high, list(range(LANES)))
