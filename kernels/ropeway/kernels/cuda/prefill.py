"""Attention for prefill chunks.

A chunk's queries for one KV head form rows, token by token and head by head. A program takes one tile of those rows,
so a group of any size fills the tensor cores and shares each read of the cache.
"""
# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

from ropeway.kernels.cuda.attention_tiles import MAX_SPLITS, Tiles
from ropeway.kernels.cuda.chunk_tiles import locate_tile, most_tiles, tile_number
from ropeway.kernels.cuda.quantize import scales_of
from ropeway.kernels.cuda.softmax import attend, empty_state, first_visible, merge, result, splits_reached, with_sinks
from ropeway.kernels.interface import AttentionOptions, Batch, KVCache


def attend_chunks(
    out: Tensor, queries: Tensor, cache: KVCache, batch: Batch, options: AttentionOptions, tiles: Tiles
) -> None:
    """Fill the rows of `out` that follow the decodes."""
    _, kv_heads, _, head_dim = cache.keys.shape
    group = queries.shape[1] // head_dim // kv_heads
    _attend_chunks[kv_heads, most_tiles(batch, group, tiles.prefill_rows)](
        out,
        queries,
        queries.stride(0),
        cache.keys,
        cache.values,
        cache.keys.stride(0),
        cache.keys.stride(1),
        scales_of(cache),
        batch.query_starts,
        batch.positions,
        batch.slots,
        batch.block_tables,
        batch.block_tables.stride(0),
        options.window,
        options.sinks,
        batch.last_seen,
        batch.counts,
        GROUP=group,
        HEAD_DIM=head_dim,
        DIMS=triton.next_power_of_2(head_dim),
        ROWS=tiles.prefill_rows,
        KEYS=tiles.keys,
        UNMASKED_KEYS=tiles.unmasked_keys,
        STRIPE=tiles.stripe,
        SPLITS=MAX_SPLITS if tiles.exact else 1,
        num_warps=tiles.prefill_warps,
        num_stages=tiles.stages,
        enable_fp_fusion=False,
    )


@triton.jit(
    do_not_specialize=["query_starts", "positions", "slots", "block_tables", "table_stride", "last_seen", "counts"]
)
def _attend_chunks(
    out: tl.tensor,
    queries: tl.tensor,
    query_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_stride: tl.tensor,
    head_stride: tl.tensor,
    scales: tl.tuple,
    query_starts: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    window: tl.tensor,
    sinks: tl.tensor,
    last_seen: tl.tensor,
    counts: tl.tensor,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    UNMASKED_KEYS: tl.constexpr,
    STRIPE: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    if tile_number(query_starts, counts, GROUP, ROWS) < 0:
        return
    chunk_start, length, first_row = locate_tile(query_starts, counts, GROUP, ROWS)
    if first_row >= length * GROUP:
        return
    block_table, head = block_tables + tl.load(slots + chunk_start) * table_stride, tl.program_id(0) * head_stride
    pages = (keys + head, values + head, block_stride, block_table, tl.program_id(0))
    offsets, real = _cells(query_stride, chunk_start, length, first_row, GROUP, HEAD_DIM, DIMS, ROWS)
    group = tl.load(queries + offsets, real, 0.0)

    origin = tl.load(positions + chunk_start)
    at, first = origin + (first_row + tl.arange(0, ROWS)[:, None]) // GROUP, origin + first_row // GROUP
    start, end = first_visible(first, window), origin + tl.minimum((first_row + ROWS - 1) // GROUP + 1, length)
    if last_seen is not None:  # A row attends as if it were at the last position that it sees, with a longer window.
        tokens = chunk_start + tl.minimum((first_row + tl.arange(0, ROWS)[:, None]) // GROUP, length - 1)
        last = tl.load(last_seen + tokens)
        if window is not None:
            window += last - at
        at = last
        end = tl.load(last_seen + chunk_start + end - 1 - origin) + 1
    state = empty_state(ROWS, DIMS)
    if SPLITS > 1:  # The sums of a decode, in the same order.
        for split in range(splits_reached(end - 1, SPLITS, STRIPE * KEYS)):
            part = empty_state(ROWS, DIMS)
            part = attend(
                part, group, at, window, pages, scales, start, end, split, SPLITS, HEAD_DIM, KEYS, STRIPE, True
            )
            state = merge(state, part)
    else:
        if window is None:  # Keys before the tile's first token need no mask.
            start = first // UNMASKED_KEYS * UNMASKED_KEYS
            state = attend(state, group, at, window, pages, scales, 0, start, 0, 1, HEAD_DIM, UNMASKED_KEYS, 1, False)
        state = attend(state, group, at, window, pages, scales, start, end, 0, 1, HEAD_DIM, KEYS, 1, True)

    # Located afresh, because addresses kept through the loops would spill out of the registers.
    chunk_start, length, first_row = locate_tile(query_starts, counts, GROUP, ROWS)
    out_stride = tl.num_programs(0) * GROUP * HEAD_DIM
    offsets, real = _cells(out_stride, chunk_start, length, first_row, GROUP, HEAD_DIM, DIMS, ROWS)
    if sinks is not None:
        state = with_sinks(state, tl.load(sinks + tl.program_id(0) * GROUP + (first_row + tl.arange(0, ROWS)) % GROUP))
    tl.store(out + offsets, result(state), real)


@triton.jit
def _cells(
    stride: tl.tensor,
    chunk_start: tl.tensor,
    length: tl.tensor,
    first_row: tl.tensor,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """Where this program's tile lies in a `[tokens, heads * head_dim]` matrix, and which of its cells are real."""
    rows, dims = first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, DIMS)[None, :]
    tokens, heads = chunk_start + rows // GROUP, tl.program_id(0) * GROUP + rows % GROUP
    return tokens.to(tl.int64) * stride + heads * HEAD_DIM + dims, (rows < length * GROUP) & (dims < HEAD_DIM)
