"""Attention in both directions within each of many packed inputs, with no cache.

A program takes one head of a tile of one input's queries, and reads that input's keys where they lie in `qkv`. Tiles of
queries and of keys are anchored at the input's first token and have one shape, so no result depends on the batch.
"""
# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

from ropeway.kernels.cuda.chunk_tiles import chunk_of_tile
from ropeway.kernels.cuda.rope import rotate_in_place
from ropeway.kernels.cuda.softmax import LOG2_E, empty_state, result
from ropeway.kernels.interface import PackedBatch

_ROWS = 64  # The fewest that `wgmma` takes. Most inputs are short, so a taller tile would often be half empty.
_MOST_KEYS = 64
_TILE_CELLS = 4096  # Wide heads take fewer keys at a time, so that a pipeline of them fits in every chip's memory.
_FEWEST_DIMS = 16  # For a product.
_WIDEST_FOR_FOUR_WARPS = 128


def attend_packed(qkv: Tensor, heads: int, batch: PackedBatch, rotary: Tensor | None, reach: int | None) -> Tensor:
    tokens, inputs, head_dim = len(qkv), len(batch.skipped), qkv.shape[1] // (3 * heads)
    if rotary is not None:  # Apart, so that a key is rotated once, and then goes straight to the tensor cores.
        rotate_in_place(qkv, 2 * heads, rotary, batch.positions)
    out = qkv.new_empty(tokens, heads * head_dim)
    dims = max(_FEWEST_DIMS, triton.next_power_of_2(head_dim))
    _attend_packed[tokens // _ROWS + inputs + 1, heads](
        out,
        qkv,
        qkv.stride(0),
        batch.starts,
        inputs,
        tokens,
        reach,
        WIDTH=heads * head_dim,
        HEAD_DIM=head_dim,
        DIMS=dims,
        ROWS=_ROWS,
        KEYS=min(_MOST_KEYS, _TILE_CELLS // dims),
        num_warps=4 if dims <= _WIDEST_FOR_FOUR_WARPS else 8,
        num_stages=3,
        enable_fp_fusion=False,
    )
    return out


@triton.jit(do_not_specialize=["starts", "inputs", "tokens"])
def _attend_packed(
    out: tl.tensor,
    qkv: tl.tensor,
    stride: tl.tensor,
    starts: tl.tensor,
    inputs: tl.tensor,
    tokens: tl.tensor,
    reach: tl.tensor,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The spare rows count as one more input, which has no keys and gives zeros."""
    number = chunk_of_tile(starts, 0, inputs + 1, tl.program_id(0), 1, ROWS)
    is_input = number < inputs
    origin = tl.load(starts + number)
    length = tl.load(starts + number + 1, is_input, tokens) - origin
    first_row = (tl.program_id(0) - origin // ROWS - number) * ROWS
    if first_row >= length:
        return
    head = qkv + origin.to(tl.int64) * stride + tl.program_id(1) * HEAD_DIM
    rows, dims = first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, DIMS)[None, :]
    real = (rows < length) & (dims < HEAD_DIM)
    queries = tl.load(head + rows.to(tl.int64) * stride + dims, real, 0.0)

    source = (head + WIDTH, head + 2 * WIDTH, stride)
    end = tl.where(is_input, length, 0)
    state = empty_state(ROWS, DIMS)
    if reach is None:  # Only the last tile of keys needs a mask.
        start = end // KEYS * KEYS
        state = _attend(state, queries, rows, reach, source, 0, start, HEAD_DIM, KEYS, False)
    else:
        start = tl.maximum(first_row - reach, 0) // KEYS * KEYS
        end = tl.minimum(end, first_row + ROWS + reach)
    state = _attend(state, queries, rows, reach, source, start, end, HEAD_DIM, KEYS, True)

    out += (origin + rows).to(tl.int64) * WIDTH + tl.program_id(1) * HEAD_DIM + dims
    tl.store(out, tl.where(is_input, result(state), 0.0), real)


@triton.jit
def _attend(
    state: tl.tuple,
    queries: tl.tensor,
    rows: tl.tensor,
    reach: tl.tensor,
    source: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    HEAD_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Fold the keys from `start` to `end` into `state`. Unless MASKED, they are whole tiles that every query sees."""
    SCALE: tl.constexpr = HEAD_DIM**-0.5 * LOG2_E
    peak, total, weighted = state
    keys, values, stride = source
    in_tile, dims = tl.arange(0, KEYS), tl.arange(0, queries.shape[1])[None, :]
    cells = in_tile[:, None] * stride + dims
    for first in range(start, end, KEYS):
        seen, corner = first + in_tile, tl.cast(first, tl.int64) * stride
        readable = dims < HEAD_DIM
        if MASKED:  # The next input may hold NaN, which a weight of zero would not cancel.
            readable = readable & (seen < end)[:, None]
        scores = tl.dot(queries, tl.trans(tl.load(keys + corner + cells, readable, 0.0)))
        if MASKED:
            visible = seen[None, :] < end
            if reach is not None:
                visible = visible & (tl.abs(seen[None, :] - rows) <= reach)
            scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights, decay, total = _weights(scores, peak, new_peak, total, SCALE)
        peak = new_peak
        tile = tl.load(values + corner + cells, readable, 0.0)
        weighted = tl.dot(weights.to(queries.dtype), tile, weighted * decay[:, None])
    return peak, total, weighted


@triton.jit
def _weights(
    scores: tl.tensor, peak: tl.tensor, new_peak: tl.tensor, total: tl.tensor, SCALE: tl.constexpr
) -> tl.tuple:
    """Return a tile's weights, the factor by which earlier sums shrink, and the new sum of weights.

    `softmax.attend` has the same lines. A call there makes ptxas spill registers for heads of 256 on Hopper.
    """
    weights = tl.exp2(tl.fma(scores, SCALE, -new_peak[:, None]))
    decay = tl.exp2(peak - new_peak)
    return weights, decay, total * decay + tl.sum(weights, 1)
