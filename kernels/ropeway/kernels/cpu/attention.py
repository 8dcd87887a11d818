"""Paged attention, reading blocks in place. Prefill and decode are the same code, and give the same bits.

The rows of a pass over the cache are queries of one sequence that share a KV head. A key that a row may not see gets a
weight of exactly zero, which leaves its sums as they would be alone.

A pass has one tile. That of a decode with drafts has several, which take turns at a stripe of blocks, so that it comes
from memory once. Prefill is bound by arithmetic, and gains nothing from that.

With an int8 cache, queries are rounded to int16 for the integer tile, and a value's scale goes into its weight.
"""

import math

import numpy as np
from numba import float32

from ropeway.kernels.cpu.native import Pointer, inline, is_int8, prefetch
from ropeway.kernels.cpu.rounding import round_to_pairs
from ropeway.kernels.cpu.tile import CACHE_LINE, multiply
from ropeway.kernels.cpu.vector import LANES, exp, largest, scale_lanes, total
from ropeway.kernels.interface import BLOCK_TOKENS

assert BLOCK_TOKENS == LANES, "a block of keys is one panel"
QUERY_ROWS = 6  # In a tile. More are slower, even where the registers would hold them.
PASS_ROWS = 8 * QUERY_ROWS  # The most. Each has a score for every key, in scratch memory.
_STRIPE = 8  # Blocks. This stripe and the next fit in any second-level cache.
_AHEAD = 2  # Blocks between the one in use and the one being fetched.


def scratch_floats(rows: int, head_dim: int, blocks: int) -> int:
    return LANES + 2 * PASS_ROWS + rows * (3 * head_dim + (blocks + 1) * BLOCK_TOKENS)


@inline
def _block(pages: tuple[Pointer, Pointer, Pointer, int, int], turn: int) -> Pointer:
    """A pass reads its blocks of keys, then its blocks of values. Past the end, this stays on the last."""
    keys, values, table, blocks, block_size = pages
    if turn < blocks:
        return keys + table[turn] * block_size
    return values + table[min(turn - blocks, blocks - 1)] * block_size


@inline
def _softmax(scores: Pointer, first: int, end: int, width: int) -> float:
    """Turn scores[first:end] into weights and the rest of scores[:width] into zeros. Return their sum."""
    for i in range(first):
        scores[i] = -np.inf
    for i in range(end, width):
        scores[i] = -np.inf
    top = largest(scores, width)
    for i in range(width):
        scores[i] = exp(scores[i] - top)
    own = first - first % LANES  # Whole vectors of the row's own keys: the sum's order is then the same in any pass.
    return total(scores + own, -(-end // LANES) * LANES - own)  # type: ignore[no-any-return]


@inline
def _cut(token: int, slots: Pointer, uncut: int) -> int:
    """Move a boundary between tasks to the end of the sequence that it would divide, among the first `uncut` tokens."""
    while 0 < token < uncut and slots[token] == slots[token - 1]:
        token += 1
    return token


@inline
def _turn(turn: int, rows: int, tiles: int, blocks: int, stripe: int) -> tuple[int, int, range, int]:
    """Return a tile's first row, its number of rows, its stripe's blocks, and how far ahead of them it fetches.

    The tiles are even, since a short one waits on its own sums. Those that find their stripe cached fetch the next.
    """
    number, tile = divmod(turn, tiles)
    top, end = rows * tile // tiles, rows * (tile + 1) // tiles
    return top, end - top, range(number * stripe, min((number + 1) * stripe, blocks)), stripe if tile else _AHEAD


def attention(
    task: int,
    scratch: Pointer,
    tokens: int,
    tokens_per_task: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    window: int,
    out: Pointer,
    queries: Pointer,
    query_stride: int,
    keys: Pointer,
    values: Pointer,
    key_scales: Pointer,
    value_scales: Pointer,
    positions: Pointer,
    slots: Pointer,
    tables: Pointer,
    table_stride: int,
    starts: Pointer,
    drafted: Pointer,
    threads: int,
) -> None:
    """One KV head, for a few adjacent tokens. A decode keeps its drafts, unless that would leave threads idle."""
    parts = -(-tokens // tokens_per_task)
    # A block's heads are adjacent in memory, so they follow each other. A chunk's end is the most work: it goes first.
    kv_head, part = task % kv_heads, parts - 1 - task // kv_heads
    group, head_size, scale = heads // kv_heads, BLOCK_TOKENS * head_dim, float32(1 / math.sqrt(head_dim))
    keys, values = keys + kv_head * head_size, values + kv_head * head_size
    key_scales, value_scales = key_scales + kv_head * BLOCK_TOKENS, value_scales + kv_head * BLOCK_TOKENS
    zeros, totals = scratch, scratch + LANES
    q_scales, q = totals + PASS_ROWS, totals + 2 * PASS_ROWS
    for i in range(LANES):
        zeros[i] = 0

    # Queries are numbered token * group + member.
    drafts_end = starts[drafted[0]]
    uncut = drafts_end if drafted[0] * kv_heads >= threads else 0
    query = _cut(part * tokens_per_task, slots, uncut) * group
    end = _cut(min((part + 1) * tokens_per_task, tokens), slots, uncut) * group
    while query < end:
        slot, rows = slots[query // group], 1
        most_rows = PASS_ROWS if query // group < drafts_end else QUERY_ROWS
        while rows < most_rows and query + rows < end and slots[(query + rows) // group] == slot:
            rows += 1
        tiles = -(-rows // QUERY_ROWS)
        pairs, sums, scores = q + rows * head_dim, q + 2 * rows * head_dim, q + 3 * rows * head_dim
        x, depth, step = (pairs, head_dim // 2, 2 * LANES) if is_int8(keys) else (q, head_dim, LANES)
        for row in range(rows):
            token, member = divmod(query + row, group)
            source = queries + token * query_stride + (kv_head * group + member) * head_dim
            for i in range(head_dim):
                q[row * head_dim + i], sums[row * head_dim + i] = source[i] * scale, 0
            if is_int8(keys):
                q_scales[row] = round_to_pairs(pairs + row * head_dim, q + row * head_dim, head_dim)

        # From here, key positions count from the start of the first block that the pass sees.
        skipped, first = divmod(max(0, positions[query // group] + 1 - window), BLOCK_TOKENS)
        table, origin = tables + slot * table_stride + skipped, skipped * BLOCK_TOKENS
        seen = positions[(query + rows - 1) // group] + 1 - origin
        blocks = -(-seen // BLOCK_TOKENS)
        width = (blocks | 1) * BLOCK_TOKENS  # An odd number of cache lines keeps the rows in different sets.
        pages = keys, values, table, blocks, kv_heads * head_size
        scale_pages = key_scales, value_scales, table, blocks, kv_heads * BLOCK_TOKENS
        stripe = blocks if tiles == 1 else _STRIPE
        turns = -(-blocks // stripe) * tiles
        for turn in range(turns):
            top, count, own_blocks, lead = _turn(turn, rows, tiles, blocks, stripe)
            inputs = x + top * head_dim, head_dim
            for b in own_blocks:
                if is_int8(keys):
                    prefetch(_block(scale_pages, b + lead))
                target, panel = (scores + top * width + b * BLOCK_TOKENS, width), (_block(pages, b), step, 0)
                ahead, scales = (_block(pages, b + lead), CACHE_LINE), (q_scales + top, _block(scale_pages, b))
                multiply(count, 1, target, (zeros, 0), inputs, panel, depth, ahead, scales)
        for row in range(rows):
            after = positions[(query + row) // group] + 1
            own_first = max(0, after - window) - origin
            totals[row] = _softmax(scores + row * width, own_first, after - origin, blocks * BLOCK_TOKENS)
        for turn in range(turns):
            top, count, own_blocks, lead = _turn(turn, rows, tiles, blocks, stripe)
            weights, running = scores + top * width, (sums + top * head_dim, head_dim)
            for b in own_blocks:
                if is_int8(keys):
                    prefetch(_block(scale_pages, blocks + b + lead))
                    for row in range(
                        count
                    ):  # An unwritten position's weight may become NaN, but lies outside low:high.
                        scale_lanes(weights + row * width + b * BLOCK_TOKENS, _block(scale_pages, blocks + b))
                low, high = max(first, b * BLOCK_TOKENS), min(seen, (b + 1) * BLOCK_TOKENS)
                panels = _block(pages, blocks + b) + low % BLOCK_TOKENS * head_dim, head_dim, LANES
                ahead = _block(pages, blocks + b + lead), CACHE_LINE
                multiply(
                    count, head_dim // LANES, running, running, (weights + low, width), panels, high - low, ahead, None
                )

        for row in range(rows):
            token, member = divmod(query + row, group)
            result = out + (token * heads + kv_head * group + member) * head_dim
            for i in range(head_dim):
                result[i] = sums[row * head_dim + i] / totals[row]
        query += rows
