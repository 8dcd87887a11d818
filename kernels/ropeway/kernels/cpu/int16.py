"""Products of many rows, with both weights and activations rounded to int16. They are about as precise as float16.

One instruction multiplies twice as many int16 as floats. Each block of 256 inputs has a scale that makes its length at
most the root of 2**31, so by Cauchy and Schwarz no sum of a block overflows int32. Those sums are exact and are added
in order, so a row's bits depend on neither the batch nor the processor.
"""

import math
from typing import Any

from llvmlite import ir
from numba import float32, types
from numba.core import cgutils

from ropeway.kernels.cpu.activations import NONE, apply
from ropeway.kernels.cpu.arm import IS_ARM
from ropeway.kernels.cpu.native import I32, I64, Pointer, emit_prefetch, instruction, pointer_to
from ropeway.kernels.cpu.rounding import INT16_LIMIT, nearest, scale_of
from ropeway.kernels.cpu.tasks import share
from ropeway.kernels.cpu.tile import TILE_ROWS, emit_add_pair_products
from ropeway.kernels.cpu.tile_frame import emit_before_later_loads
from ropeway.kernels.cpu.vector import (
    LANES,
    VECTOR,
    emit_fma,
    emit_load,
    emit_shuffle,
    emit_spread,
    emit_store,
    total_of_squares,
)

BLOCK = 256
FEWEST_OUTPUTS = 256  # With fewer, rounding the activations takes about as long as it saves.
PAIRS = BLOCK // 2
_UNROLLED = 4  # Pairs.
_LENGTH = 46300.0  # Of a block. Rounding adds at most half the root of BLOCK.
_SMALLEST_SCALE = 2.0**-60  # A value whose square underflows, and so adds nothing to the length, rounds to zero.
assert (_LENGTH + math.sqrt(BLOCK)) ** 2 < 2**31
_SHORT = ir.IntType(16)
_as_shorts = pointer_to(types.int16)


def round_blocks(
    group: int,
    _: Pointer,
    out: Pointer,
    scales: Pointer,
    height: int,
    x: Pointer,
    x_stride: int,
    rows: int,
    width: int,
) -> None:
    """Write int16 `[groups, blocks, height, BLOCK]` and its scales, with zeros past the last row and the last input."""
    blocks = -(-width // BLOCK)
    for member in range(height):
        row = group * height + member
        for block in range(blocks):
            at = (group * blocks + block) * height + member
            target, source = _as_shorts(out) + at * BLOCK, x + row * x_stride + block * BLOCK
            count = min(BLOCK, width - block * BLOCK) if row < rows else 0
            scale = max(scale_of(source, count, INT16_LIMIT), float32(_SMALLEST_SCALE))
            by_length = math.sqrt(total_of_squares(source, count)) / float32(_LENGTH)
            scales[at] = scale if by_length < scale else by_length  # It keeps NaN.
            inverse = float32(1) / scales[at]
            for i in range(count):
                target[i] = nearest(source[i] * inverse)
            for i in range(count, BLOCK):
                target[i] = 0


def _emit_add_pairs(builder: Any, cell: Any, pair: Any, weights: Any) -> None:
    """Add to a row's sums the products of one pair of its inputs. Arm has no pmaddwd, and takes each apart (smlal)."""
    if not IS_ARM:
        emit_add_pair_products(builder, cell, emit_spread(builder, pair, I32), weights)
        return
    total, inputs = builder.load(cell), builder.bitcast(pair, _SHORT.as_pointer())
    for place in (0, 1):
        spread = emit_spread(builder, builder.gep(inputs, [I64(place)]), _SHORT)
        own = emit_shuffle(builder, weights, weights, list(range(place, 2 * LANES, 2)))
        total = builder.add(total, builder.mul(builder.sext(spread, total.type), builder.sext(own, total.type)))
    builder.store(emit_before_later_loads(builder, total), cell)


@instruction(types.void, None, None, None, None, types.int64, None)
def _add_block(builder: Any, out: Any, start: Any, x: Any, w: Any, pairs: Any, ahead: Any) -> None:
    """`out = start + x @ w` for one block of a full tile.

    `out` and `start` are (pointer, row stride), and `x` and `w` are (pointer, scales).
    A quarter of a block of weights is prefetched at `ahead`.
    """
    (x, x_scales), (w, w_scales) = (cgutils.unpack_tuple(builder, each) for each in (x, w))
    wholes, shorts = ir.VectorType(I32, LANES), ir.VectorType(_SHORT, 2 * LANES)
    sums = [cgutils.alloca_once_value(builder, wholes([0] * LANES)) for _ in range(TILE_ROWS)]
    with cgutils.for_range_slice(builder, I64(0), pairs, I64(_UNROLLED)) as (first, _):
        inputs, columns = builder.gep(x, [first]), builder.gep(w, [builder.mul(first, I64(LANES))])
        emit_prefetch(builder, builder.gep(ahead, [builder.mul(first, I64(LANES // _UNROLLED))]))
        for pair in range(_UNROLLED):
            weights = emit_load(builder, builder.gep(columns, [I64(pair * LANES)]), shorts)
            for row, total in enumerate(sums):
                _emit_add_pairs(builder, total, builder.gep(inputs, [I64(row * PAIRS + pair)]), weights)

    def row_of(matrix: Any, row: int) -> Any:
        pointer, stride = cgutils.unpack_tuple(builder, matrix)
        return builder.gep(pointer, [builder.mul(stride, I64(row))])

    for row, total in enumerate(sums):
        scale = builder.fmul(emit_spread(builder, builder.gep(x_scales, [I64(row)])), emit_load(builder, w_scales))
        whole = builder.sitofp(builder.load(total), VECTOR)
        emit_store(builder, emit_fma(builder, whole, scale, emit_load(builder, row_of(start, row))), row_of(out, row))


def multiply_blocks(
    task: int,
    _: Pointer,
    out: Pointer,
    x: Pointer,
    x_scales: Pointer,
    weights: Pointer,
    scales: Pointer,
    bias: Pointer,
    inputs: int,
    tiles: int,
    row_parts: int,
    panels: int,
    column_parts: int,
    activation: int,
) -> None:
    """One rectangle of an output that has whole tiles. Each panel is used by all of the rows while it is in cache."""
    row_part, column_part = divmod(task, column_parts)
    (first_tile, end_tile), (first, end) = share(tiles, row_part, row_parts), share(panels, column_part, column_parts)
    blocks, stride = -(-inputs // BLOCK), panels * LANES
    for panel in range(first, end):
        for tile in range(first_tile, end_tile):
            target = out + tile * TILE_ROWS * stride + panel * LANES, stride
            for block in range(blocks):
                rows, columns = (tile * blocks + block) * TILE_ROWS, (panel * blocks + block) * LANES
                start = target if block else (bias + panel * LANES, 0)
                pairs = (min(BLOCK, inputs - block * BLOCK) + 1) // 2
                # Four tiles share the fetching of the next panel.
                ahead = weights + (columns + blocks * LANES) * PAIRS + tile % _UNROLLED * PAIRS * LANES // _UNROLLED
                own_x, w = (x + rows * PAIRS, x_scales + rows), (weights + columns * PAIRS, scales + columns)
                _add_block(target, start, own_x, w, pairs, ahead)
    if activation != NONE:
        for row in range(first_tile * TILE_ROWS, end_tile * TILE_ROWS):
            apply(out + row * stride + first * LANES, (end - first) * LANES, activation)
