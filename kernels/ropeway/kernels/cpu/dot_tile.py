"""The int8 and 4-bit tiles for Arm's `sdot` and `smmla`. Their sums are exact, so they give the other tiles' bits.

Both multiply rows of bytes by blocks of weights. A block is 8 inputs of a panel, in runs of `INT8_RUN` for each column.
In 4 bits, a byte has one block's weight in its low half and the next block's in its high half.

An int16 activation is `256 * high + low + 128`, for two signed bytes, so a row of them is two rows of bytes. One more
row, of constants, gives every row the term for the 128.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ropeway.kernels.cpu.arm import HAS_SMMLA, INT8_RUN, INT8_STEP
from ropeway.kernels.cpu.group_tile import emit_add_group
from ropeway.kernels.cpu.native import F32, I32, I64, call, instruction
from ropeway.kernels.cpu.nibbles import Nibbles
from ropeway.kernels.cpu.tile_frame import TileFrame
from ropeway.kernels.cpu.vector import LANES, emit_fma, emit_load, emit_shuffle, emit_spread, emit_store

BLOCK_INPUTS = 8
_BLOCK_VECTORS = 2  # A vector of words is also a cache line.
_QUAD = 4  # The columns whose results fill a register.
_I8 = ir.IntType(8)
_BYTES, _WORDS, _FLOATS = ir.VectorType(_I8, 16), ir.VectorType(I32, _QUAD), ir.VectorType(F32, _QUAD)
_SUM_REGISTERS = 20  # Of NEON's 32. With more, too few are left for the operands, and LLVM spills.


@instruction(types.void, None)
def split_bytes(builder: Any, shorts: Any) -> None:
    """Turn a block's int16 activations into their low bytes and then their high bytes, in place."""
    octets = emit_load(builder, shorts, _BYTES)
    split = emit_shuffle(builder, octets, octets, [*range(0, 16, 2), *range(1, 16, 2)])
    emit_store(builder, builder.xor(split, _BYTES([-128] * BLOCK_INPUTS + [0] * BLOCK_INPUTS)), shorts)


class _Sums:
    """The int32 sums of some rows of bytes, for some quads of columns.

    With `sdot` a register has one row of a quad. With `smmla` it has two rows of half of a quad.
    """

    def __init__(self, builder: Any, rows: int, quads: int) -> None:
        self._builder = builder
        self._quads = [
            [cgutils.alloca_once_value(builder, _WORDS(None)) for _ in range(self.registers(rows))]
            for _ in range(quads)
        ]

    @staticmethod
    def registers(rows: int) -> int:
        """Return how many registers each quad takes."""
        return rows + rows % 2 if HAS_SMMLA else rows

    def add(self, quad: int, weights: list[Any], rows: Sequence[Any]) -> None:
        """Add one block. The quad's weights are two registers, and each row is a vector of two words."""
        builder = self._builder
        for number, register in enumerate(self._quads[quad]):
            total = builder.load(register)
            if HAS_SMMLA:
                first = number - number % 2
                pair = emit_shuffle(builder, rows[first], rows[min(first + 1, len(rows) - 1)], [0, 1, 2, 3])
                total = self._emit("smmla", total, pair, weights[number % 2])
            else:
                for word, weight in enumerate(weights):
                    spread = emit_shuffle(builder, rows[number], rows[number], [word] * _QUAD)
                    total = self._emit("sdot", total, weight, spread)
            builder.store(total, register)

    def result(self, row: int, quad: int) -> Any:
        builder, registers = self._builder, self._quads[quad]
        if not HAS_SMMLA:
            return builder.load(registers[row])
        pair, member = divmod(row, 2)
        halves = [builder.load(register) for register in registers[2 * pair : 2 * pair + 2]]
        return emit_shuffle(builder, halves[0], halves[1], [2 * member + lane for lane in (0, 1, 4, 5)])

    def _emit(self, name: str, total: Any, *factors: Any) -> Any:
        octets = [self._builder.bitcast(factor, _BYTES) for factor in factors]
        return call(self._builder, f"llvm.aarch64.neon.{name}.v4i32.v16i8", _WORDS, total, *octets)


class DotTile(TileFrame):
    """Multiplies rows by one panel, in as few passes over the depth as leave its sums in registers."""

    def in_integers(self, row_scales: Any, column_scales: Any) -> None:
        builder, height = self._builder, len(self._inputs)
        constants = builder.bitcast(ir.VectorType(_I8, BLOCK_INPUTS)([-128] * BLOCK_INPUTS), ir.VectorType(I32, 2))
        with self._stretches() as (begin, pairs), self._passes(2 * height + 1) as (sums, columns):
            with cgutils.for_range(builder, builder.udiv(pairs, I64(INT8_STEP // 2))) as loop:
                self._prefetch_share(INT8_STEP // BLOCK_INPUTS, len(columns))
                first = builder.add(begin, builder.mul(loop.index, I64(INT8_STEP // 2)))
                for block in range(INT8_STEP // BLOCK_INPUTS):
                    k = builder.add(first, I64(block * BLOCK_INPUTS // 2))
                    rows = [half for x in self._inputs for half in self._halves(builder.gep(x, [k]))]
                    for quad, column in enumerate(columns):
                        sums.add(quad, self._quad_of_block(self._weights(k)[0], column), [*rows, constants])

            so_far = self._so_far(begin)
            for quad, column in enumerate(columns):
                of_columns = emit_load(builder, self._at((column_scales, I64(0)), 0, column), _FLOATS)
                for row in range(height):
                    high = builder.shl(sums.result(2 * row + 1, quad), _WORDS([8] * _QUAD))
                    low = builder.sub(sums.result(2 * row, quad), sums.result(2 * height, quad))
                    whole = builder.sitofp(builder.add(high, low), _FLOATS)
                    of_row = emit_spread(builder, builder.gep(row_scales, [I64(row)]), F32, _QUAD)
                    scale = builder.fmul(of_row, of_columns)
                    result = emit_fma(builder, whole, scale, emit_load(builder, self._at(so_far, row, column), _FLOATS))
                    emit_store(builder, result, self._at(self._out, row, column))

    def in_four_bits(self, nibbles: Nibbles) -> None:
        """The operands are those of `GroupTile`'s. The running results stay in `out`, to spare registers."""
        builder = self._builder
        levels = partial(nibbles.emit_levels, builder)
        for at in self._cells:
            emit_store(builder, emit_load(builder, self._cell(self._start, *at)), self._cell(self._out, *at))
        vectors = self._group_vectors(nibbles.head_words)
        with cgutils.for_range(builder, self._depth) as group:
            (head,) = self._weights(group.index)
            offset = builder.mul(group.index, builder.mul(vectors, I64(2)))
            inputs = [builder.gep(row, [offset]) for row in self._inputs]
            self._prefetch(1)
            with self._passes(len(inputs)) as (sums, columns):
                with cgutils.for_range_slice(builder, I64(1), vectors, I64(_BLOCK_VECTORS)) as (vector, _):
                    self._prefetch_share(1, len(columns))
                    blocks = self._group_vector(head, nibbles.head_words, vector)
                    halves = [self._halves(builder.gep(x, [builder.mul(vector, I64(2))])) for x in inputs]
                    firsts, seconds = zip(*halves, strict=True)
                    for quad, column in enumerate(columns):
                        octets = self._quad_of_block(blocks, column)
                        sums.add(quad, [levels(builder.and_(each, _BYTES([15] * 16))) for each in octets], firsts)
                        sums.add(quad, [levels(builder.lshr(each, _BYTES([4] * 16))) for each in octets], seconds)

                for quad, column in enumerate(columns):
                    factors = nibbles.emit_factors(builder, head, self._panel(0), column, _QUAD)
                    for row, x in enumerate(inputs):
                        cell = self._at(self._out, row, column)
                        whole = builder.sitofp(sums.result(row, quad), _FLOATS)
                        emit_add_group(builder, cell, whole, *factors, x)

    @contextmanager
    def _passes(self, rows: int) -> Iterator[tuple[_Sums, list[Any]]]:
        """Loop across the panel. Each pass has new sums, and the first column of each of its quads."""
        builder = self._builder
        quads = max(count for count in (1, 2, 4) if count * _Sums.registers(rows) <= _SUM_REGISTERS)
        with cgutils.for_range_slice(builder, I64(0), I64(LANES), I64(quads * _QUAD)) as (first, _):
            yield _Sums(builder, rows, quads), [builder.add(first, I64(quad * _QUAD)) for quad in range(quads)]

    def _prefetch_share(self, blocks: int, quads: int) -> None:
        """Prefetch as many cache lines as a pass of this width reads from the blocks."""
        self._prefetch(blocks * _BLOCK_VECTORS * quads * _QUAD // LANES)

    def _at(self, matrix: Any, row: int, column: Any) -> Any:
        return self._builder.gep(self._cell(matrix, row, 0), [column])

    def _halves(self, pointer: Any) -> list[Any]:
        """Load 16 bytes of activations, as two rows for `_Sums.add`."""
        words = emit_load(self._builder, pointer, _WORDS)
        return [emit_shuffle(self._builder, words, words, lanes) for lanes in ([0, 1], [2, 3])]

    def _quad_of_block(self, block: Any, column: Any) -> list[Any]:
        """Load four columns of a block: for `smmla` two columns to a register, and for `sdot` four inputs."""
        builder = self._builder
        first = builder.gep(builder.bitcast(block, cgutils.voidptr_t), [builder.mul(column, I64(INT8_RUN))])
        apart = _BYTES.count if HAS_SMMLA else INT8_RUN * LANES
        return [emit_load(builder, builder.gep(first, [I64(offset)]), _BYTES) for offset in (0, apart)]
