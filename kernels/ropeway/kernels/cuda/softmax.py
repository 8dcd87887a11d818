"""The online softmax over paged keys and values, which prefill and decode share.

Keys are read in tiles anchored at position 0. A few tiles make a stripe, and stripes are dealt to the splits in turn,
so a key's split follows from its position alone, and a context of any length needs only one state for each split.

A state is each query's (peak score, sum of weights, sum of weighted values), with scores in powers of two. A tile or
split that a query cannot see leaves its state as it was, bit for bit.

Eight-bit keys and values widen exactly. Their scales multiply the scores and the weights, in float32.
"""
# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from ropeway.kernels import interface

_BLOCK_TOKENS = tl.constexpr(interface.BLOCK_TOKENS)
LOG2_E = tl.constexpr(1.4426950408889634)
_NO_PEAK = tl.constexpr(-1e30)  # Finite, because two empty states must not merge to NaN.


@triton.jit
def empty_state(ROWS: tl.constexpr, DIMS: tl.constexpr) -> tl.tuple:
    return tl.full((ROWS,), _NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, DIMS), tl.float32)


@triton.jit
def first_visible(position: tl.tensor, window: tl.tensor) -> tl.tensor:
    return position * 0 if window is None else tl.maximum(position + 1 - window, 0)


@triton.jit
def splits_reached(position: tl.tensor, splits: tl.tensor, STRIPE_KEYS: tl.constexpr) -> tl.tensor:
    return tl.minimum(position // STRIPE_KEYS + 1, splits)


@triton.jit
def attend(
    state: tl.tuple,
    queries: tl.tensor,
    positions: tl.tensor,
    window: tl.tensor,
    pages: tl.tuple,
    scales: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    STRIPE: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Fold one split's share of the keys from `start` to `end` into `state`.

    Unless MASKED, those keys are whole tiles that every query sees.
    """
    SCALE: tl.constexpr = HEAD_DIM**-0.5 * LOG2_E
    peak, total, weighted = state
    keys, values, block_stride, block_table, kv_head = pages
    if scales is not None:
        head = kv_head * _BLOCK_TOKENS
        key_scales, value_scales, scale_stride = scales[0] + head, scales[1] + head, scales[2]
    in_tile, dims = tl.arange(0, KEYS), tl.arange(0, queries.shape[1])[None, :]
    in_block = (in_tile % _BLOCK_TOKENS)[:, None] * HEAD_DIM + dims

    first_step = _tiles_dealt(start // KEYS, split, splits, STRIPE)
    last_step = _tiles_dealt((end + KEYS - 1) // KEYS, split, splits, STRIPE)
    for step in range(first_step, last_step):
        tile = (step // STRIPE * splits + split) * STRIPE + step % STRIPE
        seen = tile * KEYS + in_tile
        entries = block_table + tile * (KEYS // _BLOCK_TOKENS) + in_tile // _BLOCK_TOKENS
        readable = dims < HEAD_DIM
        if MASKED:  # Other positions may hold NaN, which a weight of zero would not cancel.
            live = (seen >= start) & (seen < end)
            blocks = tl.load(entries, live, 0)
            readable = readable & live[:, None]
        else:
            live = tl.full((KEYS,), True, tl.int1)
            blocks = tl.load(entries)
        cache_offsets = blocks.to(tl.int64)[:, None] * block_stride

        scores = tl.dot(queries, tl.trans(tl.load(keys + in_block + cache_offsets, readable, 0.0).to(queries.dtype)))
        if scales is not None:
            cells = blocks * scale_stride + in_tile % _BLOCK_TOKENS  # 32 bits reach 8 GiB of one layer's scales.
            scores *= tl.load(key_scales + cells, live, 0.0)[None, :]
        if MASKED:
            visible = seen[None, :] <= positions
            if window is not None:
                visible = visible & (seen[None, :] > positions - window)
            scores = tl.where(visible, scores, -float("inf"))
        if scales is not None and queries.dtype == tl.float16:
            # A weight times a scale would underflow float16, so the peak is that of the product, which is then 1.
            sizes = tl.log2(tl.load(value_scales + cells, live, 0.0))[None, :]
            new_peak = tl.maximum(peak, tl.max(tl.fma(scores, SCALE, sizes), 1))
        else:
            new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(tl.fma(scores, SCALE, -new_peak[:, None]))
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * decay + tl.sum(weights, 1)
        if scales is not None:
            weights *= tl.load(value_scales + cells, live, 0.0)[None, :]
        widened = tl.load(values + in_block + cache_offsets, readable, 0.0).to(queries.dtype)
        weighted = tl.dot(weights.to(queries.dtype), widened, weighted * decay[:, None])
    return peak, total, weighted


@triton.jit
def merge(state: tl.tuple, other: tl.tuple) -> tl.tuple:
    peak = tl.maximum(state[0], other[0])
    ours, theirs = tl.exp2(state[0] - peak), tl.exp2(other[0] - peak)
    return peak, state[1] * ours + other[1] * theirs, state[2] * ours[:, None] + other[2] * theirs[:, None]


@triton.jit
def with_sinks(state: tl.tuple, sinks: tl.tensor) -> tl.tuple:
    """Add each row's sink, a score that has no value. One that overflows the sum rightly makes the result 0."""
    peak, total, weighted = state
    return peak, total + tl.exp2(sinks * LOG2_E - peak), weighted


@triton.jit
def result(state: tl.tuple) -> tl.tensor:
    _, total, weighted = state
    return weighted * (1 / total)[:, None]


@triton.jit
def _tiles_dealt(tiles: tl.tensor, split: tl.tensor, splits: tl.tensor, STRIPE: tl.constexpr) -> tl.tensor:
    """How many of the first `tiles` fall to `split`."""
    round_tiles = splits * STRIPE
    return tiles // round_tiles * STRIPE + tl.minimum(tl.maximum(tiles % round_tiles - split * STRIPE, 0), STRIPE)
