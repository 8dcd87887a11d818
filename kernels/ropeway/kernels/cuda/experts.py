"""Routes tokens to experts, and adds up what the experts return. No launch depends on which experts are chosen."""
# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from ropeway.kernels.interface import MIN_SCORE_TOTAL, Routing, RoutingOptions

_BLOCK_TOKENS = 16
_BLOCK_SCORES = 4096  # More would not fit in registers.
_COUNTS_AT_ONCE = 512
_COLUMNS = 1024
_MIN_SCORE_TOTAL = tl.constexpr(MIN_SCORE_TOTAL)


def route(logits: Tensor, top_k: int, renormalize: bool, options: RoutingOptions) -> Routing:
    """Sorts by counting, in blocks of tokens, so each pair is read once. A single block needs no running sum."""
    tokens, experts = logits.shape
    most_scores = _BLOCK_SCORES if options.sigmoid_bias is None else _BLOCK_SCORES // 2  # Its weights take as many.
    block_tokens = min(_BLOCK_TOKENS, most_scores // triton.next_power_of_2(experts))
    blocks = max(1, triton.cdiv(tokens, block_tokens))
    chosen, places, rows = (logits.new_empty(tokens, top_k, dtype=torch.int32) for _ in range(3))
    row_tokens, row_experts = (logits.new_empty(tokens * top_k, dtype=torch.int32) for _ in range(2))
    weights = logits.new_empty(tokens, top_k, dtype=torch.float32)
    counts = logits.new_empty(blocks, experts, dtype=torch.int32)
    starts = logits.new_empty(experts + 1, dtype=torch.int32)
    shape = tokens, experts, top_k, block_tokens
    rule = renormalize, options.sigmoid_bias, options.scales, options.groups, options.top_groups
    _choose_experts[(blocks,)](chosen, places, weights, counts, logits, logits.stride(0), *shape, *rule)
    if blocks > 1:
        _accumulate_counts[(experts,)](counts, blocks, experts, _COUNTS_AT_ONCE)
    _place_pairs[(blocks,)](rows, row_tokens, row_experts, starts, chosen, places, counts, *shape)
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


@triton.jit(do_not_specialize=["token_count"])
def _choose_experts(
    chosen: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    token_count: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    sigmoid_bias: tl.tensor,
    scales: tl.tensor,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
) -> None:
    """Also counts the block's pairs of each expert, and gives each pair its place among those.

    Whatever the logits are, a token's experts are distinct.
    """
    COLUMNS: tl.constexpr = triton.next_power_of_2(EXPERTS)
    block, experts = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    tokens = block * TOKENS + tl.arange(0, TOKENS)[:, None]
    real = tokens < token_count
    scores = tl.load(logits + tokens * stride + experts, real & (experts < EXPERTS), 0.0).to(tl.float32)
    if sigmoid_bias is not None:
        shares = 1 / (1 + tl.exp(-scores))
        scores = shares + tl.load(sigmoid_bias + experts, experts < EXPERTS, 0.0)
    scores = tl.where(experts < EXPERTS, scores, float("-inf"))
    comparable = tl.where(scores == scores, scores, float("-inf"))
    if TOP_GROUPS < GROUPS:
        comparable = _within_best_groups(comparable, experts, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)
    ranks = tl.full((TOKENS, COLUMNS), TOP_K, tl.int32)
    for rank in range(TOP_K):
        free = (ranks == TOP_K) & (experts < EXPERTS)
        best_score = tl.max(tl.where(free, comparable, float("-inf")), 1, keep_dims=True)
        best = tl.min(tl.where(free & (comparable == best_score), experts, COLUMNS), 1, keep_dims=True)
        ranks = tl.where(experts == best, rank, ranks)
    taken = ranks < TOP_K
    if sigmoid_bias is None:
        shares = tl.exp(scores - tl.max(comparable, 1, keep_dims=True))
        whole = tl.sum(tl.where(taken, shares, 0.0) if RENORMALIZE else shares, 1, keep_dims=True)
    else:
        whole = tl.sum(tl.where(taken, shares, 0.0), 1, keep_dims=True) + _MIN_SCORE_TOTAL if RENORMALIZE else 1.0
    if scales is not None:
        shares *= tl.load(scales + experts, experts < EXPERTS, 0.0)

    pairs, is_pair = tokens * TOP_K + ranks, taken & real
    tl.store(chosen + pairs, experts, is_pair)
    tl.store(weights + pairs, shares / whole, is_pair)
    tl.store(places + pairs, tl.cumsum(is_pair.to(tl.int32), 0) - 1, is_pair)
    tl.store(counts + block * EXPERTS + experts, tl.sum(is_pair.to(tl.int32), 0, keep_dims=True), experts < EXPERTS)


@triton.jit
def _within_best_groups(
    scores: tl.tensor, experts: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    """The scores, with -inf outside the groups whose best two have the largest sums."""
    groups = experts // SIZE
    sums = tl.full(scores.shape, float("-inf"), tl.float32)  # Each expert has its group's.
    for group in range(GROUPS):
        own = tl.where(groups == group, scores, float("-inf"))
        best, place = tl.max(own, 1, return_indices=True, keep_dims=True)
        second = tl.max(tl.where(experts == place, float("-inf"), own), 1, keep_dims=True)
        sums = tl.where(groups == group, best + second, sums)
    kept = tl.full(scores.shape, float("-inf"), tl.float32)
    for _ in range(TOP_GROUPS):
        is_best = groups == tl.argmax(sums, 1, keep_dims=True) // SIZE
        kept = tl.where(is_best, scores, kept)
        sums = tl.where(is_best, float("-inf"), sums)
    return kept


@triton.jit(do_not_specialize=["block_count"])
def _accumulate_counts(counts: tl.tensor, block_count: tl.tensor, EXPERTS: tl.constexpr, BLOCKS: tl.constexpr) -> None:
    """Add to each block's count of one expert those of the blocks before it."""
    earlier = block_count * 0
    for first in range(0, block_count, BLOCKS):
        blocks = first + tl.arange(0, BLOCKS)
        cells = counts + blocks * EXPERTS + tl.program_id(0)
        own = tl.load(cells, blocks < block_count, 0)
        tl.store(cells, earlier + tl.cumsum(own, 0), blocks < block_count)
        earlier += tl.sum(own)


@triton.jit(do_not_specialize=["token_count"])
def _place_pairs(
    rows: tl.tensor,
    row_tokens: tl.tensor,
    row_experts: tl.tensor,
    starts: tl.tensor,
    chosen: tl.tensor,
    places: tl.tensor,
    counts: tl.tensor,
    token_count: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """A pair's row follows those of lower experts, then its own expert's in earlier blocks, then in its own block."""
    block, experts = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    totals = tl.load(counts + (tl.num_programs(0) - 1) * EXPERTS + experts, experts < EXPERTS, 0)
    earlier = tl.load(counts + (block - 1) * EXPERTS + experts, (experts < EXPERTS) & (block > 0), 0)
    ends = tl.cumsum(totals, 0)
    if block == 0:
        tl.store(starts, 0)
        tl.store(starts + 1 + experts, ends, experts < EXPERTS)

    pairs = block * (TOKENS * TOP_K) + tl.arange(0, TOKENS * triton.next_power_of_2(TOP_K))
    real = pairs < tl.minimum((block + 1) * TOKENS, token_count) * TOP_K
    own_experts = tl.load(chosen + pairs, real, 0)
    own_rows = tl.gather(ends - totals + earlier, own_experts, 0) + tl.load(places + pairs, real, 0)
    tl.store(rows + pairs, own_rows, real)
    tl.store(row_tokens + own_rows, pairs // TOP_K, real)
    tl.store(row_experts + own_rows, own_experts, real)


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
