"""Attention over the prefixes that decodes share, which reads their keys once for each tile of a group's rows.

It leaves each row's state for each split among the partial states, and `decode` goes on from there. The splits and the
tiles of keys are those of a decode alone, so a row's sum keeps its order, and its bits.
"""
# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

from ropeway.kernels.cuda.attention_tiles import Tiles
from ropeway.kernels.cuda.gpu import MAX_REGISTERS
from ropeway.kernels.cuda.partials import first_partial, store_partial
from ropeway.kernels.cuda.prefix_groups import PrefixGroups, prefix_of, rows_of, shared_tiles
from ropeway.kernels.cuda.quantize import scales_of
from ropeway.kernels.cuda.rope import norm_arguments, rotated_queries
from ropeway.kernels.cuda.softmax import attend, empty_state, first_visible, splits_reached
from ropeway.kernels.interface import Batch, KVCache, Norm


def attend_prefixes(
    partials: tuple[Tensor, ...],
    queries: Tensor,
    cache: KVCache,
    batch: Batch,
    window: int | None,
    tiles: Tiles,
    group: int,
    groups: PrefixGroups,
    programs: int,
    rotary: Tensor | None,
    norms: tuple[Norm, Norm] | None,
) -> None:
    _, kv_heads, _, head_dim = cache.keys.shape
    _attend_prefixes[(programs,)](
        groups.summary,
        groups.members,
        groups.tiles,
        partials,
        queries,
        queries.stride(0),
        rotary,
        None if rotary is None else batch.rotary_rows,
        norm_arguments(norms),
        cache.keys,
        cache.values,
        cache.keys.stride(0),
        cache.keys.stride(1),
        scales_of(cache),
        batch.counts,
        batch.query_starts,
        batch.positions,
        batch.block_tables,
        batch.block_tables.stride(0),
        window,
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        DIMS=triton.next_power_of_2(head_dim),
        ROWS=tiles.shared_rows(window),
        KEYS=tiles.keys,
        STRIPE=tiles.stripe,
        num_warps=tiles.decode_warps,
        num_stages=tiles.stages,
        maxnreg=MAX_REGISTERS,
        enable_fp_fusion=False,
    )


@triton.jit(do_not_specialize=["rotary_rows", "counts", "query_starts", "positions", "block_tables", "table_stride"])
def _attend_prefixes(
    summary: tl.tensor,
    members: tl.tensor,
    tiles: tl.tensor,
    partials: tl.tuple,
    queries: tl.tensor,
    query_stride: tl.tensor,
    rotary: tl.tensor,
    rotary_rows: tl.tensor,
    norms: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    block_stride: tl.tensor,
    head_stride: tl.tensor,
    scales: tl.tuple,
    counts: tl.tensor,
    query_starts: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    window: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    STRIPE: tl.constexpr,
) -> None:
    """The programs take the tasks in turn, so a batch that shares nothing starts only a few, which end at once."""
    count, splits = shared_tiles(summary)
    MASKED: tl.constexpr = window is not None
    # Addresses that were hoisted out of this loop would spill out of the registers.
    for task in tl.range(tl.program_id(0), count * KV_HEADS * splits, tl.num_programs(0), disable_licm=True):
        tile, kv_head, split = task % count, task // count % KV_HEADS, task // (count * KV_HEADS)
        slot, end = prefix_of(tiles, tile)
        if split < splits_reached(end - 1, splits, STRIPE * KEYS):
            tokens, heads, real = rows_of(tiles, tile, members, GROUP, ROWS)
            at = tl.load(positions + tokens)[:, None]
            rows = (queries + tokens.to(tl.int64) * query_stride + (kv_head * GROUP + heads) * HEAD_DIM)[:, None]
            if rotary is None:
                dims = tl.arange(0, DIMS)[None, :]
                group = tl.load(rows + dims, real[:, None] & (dims < HEAD_DIM), 0.0)
            else:
                angles = at if rotary_rows is None else tl.load(rotary_rows + tokens)[:, None]
                group = rotated_queries(rows, real[:, None], angles, rotary, norms, HEAD_DIM, DIMS)

            table, head = block_tables + slot * table_stride, kv_head * head_stride
            pages = (keys + head, values + head, block_stride, table, kv_head)
            start = first_visible(tl.min(at), window)
            state = empty_state(ROWS, DIMS)
            state = attend(
                state, group, at, window, pages, scales, start, end, split, splits, HEAD_DIM, KEYS, STRIPE, MASKED
            )

            all_tokens = tl.load(query_starts + tl.load(counts))
            own = first_partial(split, kv_head, tokens, all_tokens, KV_HEADS, GROUP) + heads
            store_partial(partials, own, real, state)
