"""Routes tokens to experts, and adds up what the experts return. No launch depends on which experts are chosen."""
# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from ropeway.kernels.interface import Routing

_PAIRS_AT_ONCE = 1024
_COLUMNS = 1024


def route(logits: Tensor, top_k: int, renormalize: bool) -> Routing:
    tokens, experts = logits.shape
    chosen, rows = (logits.new_empty(tokens, top_k, dtype=torch.int32) for _ in range(2))
    row_tokens, row_experts = (logits.new_empty(tokens * top_k, dtype=torch.int32) for _ in range(2))
    weights = logits.new_empty(tokens, top_k, dtype=torch.float32)
    starts = logits.new_empty(experts + 1, dtype=torch.int32)
    columns = triton.next_power_of_2(experts)
    _choose_experts[(tokens,)](
        chosen, weights, logits, logits.stride(0), experts, columns, top_k, renormalize, num_warps=1
    )
    _sort_by_expert[(experts,)](rows, row_tokens, row_experts, starts, chosen, tokens * top_k, top_k, _PAIRS_AT_ONCE)
    return Routing(weights, rows, row_tokens, row_experts, starts)


def combine(x: Tensor, routing: Routing, shared: Tensor | None, gate: Tensor | None) -> Tensor:
    (tokens, top_k), width = routing.rows.shape, x.shape[1]
    out = x.new_empty(tokens, width)
    _combine[tokens, triton.cdiv(width, _COLUMNS)](
        out,
        x,
        x.stride(0),
        routing.rows,
        routing.weights,
        shared,
        None if shared is None else shared.stride(0),
        gate,
        None if gate is None else gate.stride(0),
        top_k,
        width,
        _COLUMNS,
        enable_fp_fusion=False,
    )
    return out


@triton.jit
def expert_rows(starts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, TILE_ROWS: tl.constexpr) -> tl.tuple:
    """Each expert's rows are cut into tiles. Return a tile's expert, its first row, and the end of the expert's rows.

    All three are 0 past the last tile.
    """
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    begin = tl.load(starts + experts, experts < EXPERTS, 0)
    end = tl.load(starts + experts + 1, experts < EXPERTS, 0)
    tiles = tl.cdiv(end - begin, TILE_ROWS)
    own_number = tile - (tl.cumsum(tiles, 0) - tiles)
    here = (own_number >= 0) & (own_number < tiles)
    first_row = tl.sum(tl.where(here, begin + own_number * TILE_ROWS, 0))
    return tl.sum(tl.where(here, experts, 0)).to(tl.int64), first_row.to(tl.int64), tl.sum(tl.where(here, end, 0))


@triton.jit
def _choose_experts(
    chosen: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    EXPERTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    """Whatever the logits are, the experts are distinct."""
    token, experts = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    row = tl.load(logits + token * stride + experts, experts < EXPERTS, float("-inf")).to(tl.float32)
    comparable = tl.where(row == row, row, float("-inf"))
    ranks = tl.full((COLUMNS,), TOP_K, tl.int32)
    for rank in range(TOP_K):
        free = (ranks == TOP_K) & (experts < EXPERTS)
        best_logit = tl.max(tl.where(free, comparable, float("-inf")))
        best = tl.min(tl.where(free & (comparable == best_logit), experts, COLUMNS))
        ranks = tl.where(experts == best, rank, ranks)
    taken = ranks < TOP_K
    shares = tl.exp(row - tl.max(comparable))
    whole = tl.sum(tl.where(taken, shares, 0.0) if RENORMALIZE else shares)
    tl.store(chosen + token * TOP_K + ranks, experts, taken)
    tl.store(weights + token * TOP_K + ranks, shares / whole, taken)


@triton.jit(do_not_specialize=["pair_count"])
def _sort_by_expert(
    rows: tl.tensor,
    tokens: tl.tensor,
    row_experts: tl.tensor,
    starts: tl.tensor,
    chosen: tl.tensor,
    pair_count: tl.tensor,
    TOP_K: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """One expert counts the pairs of the experts before it, and then numbers its own."""
    expert = tl.program_id(0)
    earlier = tl.zeros((PAIRS,), tl.int32)
    for first in range(0, pair_count, PAIRS):
        pairs = first + tl.arange(0, PAIRS)
        earlier += (tl.load(chosen + pairs, pairs < pair_count, expert) < expert).to(tl.int32)
    next_row = tl.sum(earlier)
    tl.store(starts + expert, next_row)
    for first in range(0, pair_count, PAIRS):
        pairs = first + tl.arange(0, PAIRS)
        own = tl.load(chosen + pairs, pairs < pair_count, -1) == expert
        own_rows = next_row + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(rows + pairs, own_rows, own)
        tl.store(tokens + own_rows, pairs // TOP_K, own)
        tl.store(row_experts + own_rows, expert, own)
        next_row += tl.sum(own.to(tl.int32))
    tl.store(starts + expert + 1, next_row, expert == tl.num_programs(0) - 1)


@triton.jit
def _combine(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    shared_stride: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    sums = tl.zeros((COLUMNS,), tl.float32)
    if shared is not None:
        sums = tl.load(shared + token * shared_stride + columns, inside).to(tl.float32)
    if gate is not None:
        sums /= 1 + tl.exp(-tl.load(gate + token * gate_stride).to(tl.float32))
    for rank in tl.static_range(TOP_K):
        row = tl.load(rows + token * TOP_K + rank).to(tl.int64)
        sums += tl.load(x + row * x_stride + columns, inside).to(tl.float32) * tl.load(weights + token * TOP_K + rank)
    tl.store(out + token * WIDTH + columns, sums, inside)
