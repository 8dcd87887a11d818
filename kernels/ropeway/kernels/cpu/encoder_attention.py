"""Attention in both directions within each of many packed inputs, in float32 and with no cache.

Sixteen queries make a panel, so each has a lane of its own and its softmax needs no sum across lanes. Every sum runs
over the input's keys in order, so no result depends on where the input lies in the batch.
"""

import math

import numpy as np
from numba import float32

from ropeway.kernels.cpu.native import Pointer, inline, prefetch
from ropeway.kernels.cpu.softmax import weigh_lanes
from ropeway.kernels.cpu.tasks import share
from ropeway.kernels.cpu.tile import TILE_ROWS, multiply
from ropeway.kernels.cpu.vector import LANES, rotate

TASK_ROWS = 64  # A task takes one head of the panels of queries that begin in so many rows.
_KEYS_AT_ONCE = 128  # Their values and weights stay in the first-level cache while the tiles pass over them.
_LOG2_E = math.log2(math.e)


def scratch_floats(head_dim: int, stride: int, keys: int) -> int:
    """Return the room for zeros, totals, a panel of queries, their sums, and their scores for so many keys."""
    return LANES * (2 + head_dim + stride + keys)


def gather_heads(
    row: int,
    _: Pointer,
    tokens: int,
    heads: int,
    head_dim: int,
    stride: int,
    out: Pointer,
    qkv: Pointer,
    qkv_stride: int,
    rotary: Pointer,
    rotary_stride: int,
    rotates: int,
    positions: Pointer,
) -> None:
    """Rotate in place, and copy keys and values to `[2 * heads, tokens, stride]`, where a head's rows are adjacent.

    Rows that are a multiple of 4 kB apart, as those of `qkv` may be, would compete for a few of a cache's sets.
    """
    x = qkv + row * qkv_stride
    if rotates:
        rotate(x, 2 * heads, head_dim, rotary + positions[row] * rotary_stride)
    for head in range(2 * heads):
        target, source = out + (head * tokens + row) * stride, x + (heads + head) * head_dim
        for i in range(head_dim):
            target[i] = source[i]
        for i in range(head_dim, stride):
            target[i] = 0


@inline
def _lay_out_queries(panel: Pointer, queries: tuple[Pointer, int], rows: int, head_dim: int) -> None:
    """Write a row for each channel, scaled so that the scores are in base 2. Spare lanes repeat the last query."""
    scale = float32(_LOG2_E / math.sqrt(head_dim))
    for i in range(head_dim):
        for lane in range(LANES):
            panel[i * LANES + lane] = queries[0][min(lane, rows - 1) * queries[1] + i] * scale


@inline
def _score(scores: Pointer, zeros: Pointer, queries: Pointer, keys: Pointer, count: int, dims: tuple[int, int]) -> None:
    """Write a row for each key, with a lane for each query."""
    head_dim, stride = dims
    tiles = -(-count // TILE_ROWS)
    for tile in range(tiles):
        first = min(tile * TILE_ROWS, max(0, count - TILE_ROWS))  # A full tile that overlaps is as fast as a short one.
        out, x = (scores + first * LANES, LANES), (keys + first * stride, stride)
        multiply(min(count, TILE_ROWS), 1, out, (zeros, 0), x, (queries, LANES, 0), head_dim, (keys, 0), None)


@inline
def _mix(sums: Pointer, rows: int, weights: Pointer, values: Pointer, count: int, stride: int) -> None:
    """Write a row for each query: the sum of the values, weighted by its lane."""
    for i in range(rows * stride):
        sums[i] = 0
    tiles = -(-rows // TILE_ROWS)
    for key in range(0, count, _KEYS_AT_ONCE):
        depth = min(_KEYS_AT_ONCE, count - key)
        for tile in range(tiles):
            first, end = share(rows, tile, tiles)
            out, x = (sums + first * stride, stride), (weights + key * LANES + first, 1, LANES)
            w = values + key * stride, stride, LANES
            multiply(end - first, stride // LANES, out, out, x, w, depth, (values, 0), None)


@inline
def _attend_panel(
    scratch: Pointer,
    out: tuple[Pointer, int],
    queries: tuple[Pointer, int],
    keys: Pointer,
    values: Pointer,
    dims: tuple[int, int],
    own_input: tuple[int, int],
    row: int,
    reach: int,
) -> None:
    """Attend for one head of up to 16 queries from `row` on."""
    head_dim, stride = dims
    zeros, totals, panel = scratch, scratch + LANES, scratch + 2 * LANES
    sums = panel + LANES * head_dim
    scores = sums + LANES * stride
    rows = min(LANES, own_input[1] - row)
    first, end = max(own_input[0], row - reach), min(own_input[1], row + rows + reach)
    _lay_out_queries(panel, (queries[0] + row * queries[1], queries[1]), rows, head_dim)
    # No prefetcher guesses these short runs, which lie a whole row apart.
    for lane in range(LANES):
        zeros[lane] = 0
        for i in range(0, head_dim, LANES):
            prefetch(out[0] + (row + lane) * out[1] + i)
            prefetch(queries[0] + (row + rows + lane) * queries[1] + i)
    _score(scores, zeros, panel, keys + first * stride, end - first, dims)
    for lane in range(rows):
        for key in range(first, row + lane - reach):
            scores[(key - first) * LANES + lane] = -np.inf
        for key in range(row + lane + reach + 1, end):
            scores[(key - first) * LANES + lane] = -np.inf
    weigh_lanes(totals, scores, end - first)
    _mix(sums, rows, scores, values + first * stride, end - first, stride)
    for lane in range(rows):
        target, source, factor = out[0] + (row + lane) * out[1], sums + lane * stride, float32(1) / totals[lane]
        for i in range(head_dim):
            target[i] = source[i] * factor


def attend_packed(
    task: int,
    scratch: Pointer,
    tokens: int,
    heads: int,
    head_dim: int,
    stride: int,
    gathered: Pointer,
    qkv: Pointer,
    qkv_stride: int,
    out: Pointer,
    starts: Pointer,
    inputs: int,
    reach: int,
) -> None:
    head, part = divmod(task, -(-tokens // TASK_ROWS))
    low, high = part * TASK_ROWS, min(tokens, (part + 1) * TASK_ROWS)
    results, queries = (out + head * head_dim, heads * head_dim), (qkv + head * head_dim, qkv_stride)
    keys, values = gathered + head * tokens * stride, gathered + (heads + head) * tokens * stride
    for number in range(inputs):
        start, end = starts[number] + 0, starts[number + 1] + 0
        if start >= high:
            break
        for row in range(max(start, low + (start - low) % LANES), min(end, high), LANES):
            _attend_panel(scratch, results, queries, keys, values, (head_dim, stride), (start, end), row, reach)
    for row in range(max(low, starts[inputs]), high):
        for i in range(head_dim):
            results[0][row * results[1] + i] = 0
