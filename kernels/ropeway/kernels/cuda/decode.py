"""Attention for sequences with one new token.

A program takes one KV head of one sequence with all of that head's queries, so each key is read once. Splits of the
context run side by side and leave partial states, which a second kernel merges in order.
"""
# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from ropeway.kernels.cuda.attention_tiles import MAX_SPLITS, STAGES, Tiles
from ropeway.kernels.cuda.gpu import Gpu
from ropeway.kernels.cuda.quantize import scales_of
from ropeway.kernels.cuda.softmax import attend, empty_state, first_visible, merge, result, splits_reached
from ropeway.kernels.interface import Batch, KVCache

_PROGRAMS_PER_MULTIPROCESSOR = 8
_MIN_LANES = 2  # Shortens the wait for one long sequence in a large batch.


def attend_decodes(
    out: Tensor, queries: Tensor, cache: KVCache, batch: Batch, window: int | None, tiles: Tiles, gpu: Gpu
) -> None:
    """Fill the first `batch.decodes` rows of `out`."""
    _, kv_heads, _, head_dim = cache.keys.shape
    heads = queries.shape[1] // head_dim
    group, dims = heads // kv_heads, triton.next_power_of_2(head_dim)

    # Lanes are the programs that share a context. An exact result fixes the splits, so there a lane may take several.
    lanes = triton.cdiv(_PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors, batch.decodes * kv_heads)
    lanes = min(max(lanes, _MIN_LANES), MAX_SPLITS)
    splits = MAX_SPLITS if tiles.exact else lanes
    size = (batch.decodes, kv_heads, splits, group)
    partials = tuple(out.new_empty(shape, dtype=torch.float32) for shape in (size, size, (*size, dims)))

    _attend_splits[batch.decodes, kv_heads, lanes](
        partials,
        queries,
        queries.stride(0),
        cache.keys,
        cache.values,
        cache.keys.stride(0),
        cache.keys.stride(1),
        scales_of(cache),
        batch.positions,
        batch.seats,
        batch.block_tables,
        batch.block_tables.stride(0),
        window,
        splits,
        GROUP=group,
        HEAD_DIM=head_dim,
        DIMS=dims,
        ROWS=tiles.decode_rows,
        KEYS=tiles.keys,
        STRIPE=tiles.stripe,
        num_warps=tiles.decode_warps,
        num_stages=STAGES,
        enable_fp_fusion=False,
    )
    _merge_splits[batch.decodes, kv_heads](
        out,
        partials,
        batch.positions,
        splits,
        GROUP=group,
        HEAD_DIM=head_dim,
        DIMS=dims,
        ROWS=triton.next_power_of_2(group),
        STRIPE_KEYS=tiles.stripe * tiles.keys,
        enable_fp_fusion=False,
    )


@triton.jit(do_not_specialize=["positions", "seats", "block_tables", "table_stride", "splits"])
def _attend_splits(
    partials: tl.tuple,
    queries: tl.tensor,
    query_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_stride: tl.tensor,
    head_stride: tl.tensor,
    scales: tl.tuple,
    positions: tl.tensor,
    seats: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    window: tl.tensor,
    splits: tl.tensor,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    STRIPE: tl.constexpr,
) -> None:
    token, kv_head, lane = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    position = tl.load(positions + token)
    block_table = block_tables + tl.load(seats + token) * table_stride
    pages = (keys + kv_head * head_stride, values + kv_head * head_stride, block_stride, block_table, kv_head)

    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    real = rows < GROUP
    heads = queries + token.to(tl.int64) * query_stride + (kv_head * GROUP + rows[:, None]) * HEAD_DIM
    group = tl.load(heads + dims, real[:, None] & (dims < HEAD_DIM), 0.0)

    start, end = first_visible(position, window), position + 1
    for split in range(lane, splits_reached(position, splits, STRIPE * KEYS), tl.num_programs(2)):
        state = empty_state(ROWS, DIMS)
        state = attend(
            state, group, position, window, pages, scales, start, end, split, splits, HEAD_DIM, KEYS, STRIPE, True
        )
        peaks, totals, weighted = _partial(partials, split, splits, GROUP, ROWS, DIMS)
        tl.store(peaks, state[0], real)
        tl.store(totals, state[1], real)
        tl.store(weighted, state[2], real[:, None])


@triton.jit(do_not_specialize=["positions", "splits"])
def _merge_splits(
    out: tl.tensor,
    partials: tl.tuple,
    positions: tl.tensor,
    splits: tl.tensor,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    STRIPE_KEYS: tl.constexpr,
) -> None:
    token, kv_head = tl.program_id(0), tl.program_id(1)
    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    real = rows < GROUP

    state = empty_state(ROWS, DIMS)
    for split in tl.range(splits_reached(tl.load(positions + token), splits, STRIPE_KEYS), loop_unroll_factor=4):
        peaks, totals, weighted = _partial(partials, split, splits, GROUP, ROWS, DIMS)
        state = merge(state, (tl.load(peaks, real), tl.load(totals, real), tl.load(weighted, real[:, None])))

    heads = (token.to(tl.int64) * tl.num_programs(1) + kv_head) * GROUP + rows[:, None]
    tl.store(out + heads * HEAD_DIM + dims, result(state), real[:, None] & (dims < HEAD_DIM))


@triton.jit
def _partial(
    partials: tl.tuple, split: tl.tensor, splits: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr, DIMS: tl.constexpr
) -> tl.tuple:
    """Pointers to a split's state, for this program's sequence and KV head."""
    peaks, totals, weighted = partials
    first = ((tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * splits + split) * GROUP
    rows, dims = tl.arange(0, ROWS), tl.arange(0, DIMS)
    return peaks + first + rows, totals + first + rows, weighted + first * DIMS + (rows[:, None] * DIMS + dims[None, :])
