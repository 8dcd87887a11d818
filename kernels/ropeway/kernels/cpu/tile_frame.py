"""What the tiles of every weight format share: where their operands are, and how they prefetch."""

from typing import Any

from ropeway.kernels.cpu.native import I64, emit_prefetch
from ropeway.kernels.cpu.vector import LANES


class TileFrame:
    """Emits the code for a fixed number of rows and panels, from panel `first` on."""

    def __init__(self, builder: Any, rows: int, panels: int, first: Any, operands: list[Any]) -> None:
        self._builder, self._first, self._panels = builder, first, panels
        self._out, self._start, (x, x_stride), (w, self._w_stride, panel_stride), self._depth, self._ahead = operands
        self._cells = [(row, panel) for row in range(rows) for panel in range(panels)]
        self._inputs = [builder.gep(x, [builder.mul(x_stride, I64(row))]) for row in range(rows)]
        starts = [builder.mul(panel_stride, builder.add(first, I64(panel))) for panel in range(panels)]
        self._columns = [builder.gep(w, [start]) for start in starts]

    def _cell(self, matrix: Any, row: int, panel: int) -> Any:
        builder, (base, stride) = self._builder, matrix
        column = builder.mul(builder.add(self._first, I64(panel)), I64(LANES))
        return builder.gep(base, [builder.add(builder.mul(stride, I64(row)), column)])

    def _weights(self, k: Any) -> list[Any]:
        return [self._builder.gep(column, [self._builder.mul(k, self._w_stride)]) for column in self._columns]

    def _prefetch(self, lines: int) -> None:
        builder, (cursor, step) = self._builder, self._ahead
        for _ in range(lines):
            emit_prefetch(builder, builder.load(cursor))
            builder.store(builder.gep(builder.load(cursor), [step]), cursor)
