"""The partial states of decodes, which are each split's softmax state in device memory.

They lie by split, then by KV head, then by token and query head. So one decode's rows for a KV head are adjacent.
"""
# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from ropeway.kernels.cuda.attention_tiles import MAX_SPLITS
from ropeway.kernels.cuda.softmax import empty_state, merge

MIN_LANES = tl.constexpr(2)  # Shortens the wait for one long sequence in a large batch.
_MAX_SPLITS = tl.constexpr(MAX_SPLITS)


@triton.jit
def count_lanes(units: tl.tensor, busy: tl.tensor) -> tl.tensor:
    """How many programs each unit of `decode` has, so that there are `busy` in all."""
    return tl.minimum(tl.maximum(tl.cdiv(busy, tl.maximum(units, 1)), MIN_LANES), _MAX_SPLITS)


@triton.jit
def first_partial(
    split: tl.tensor,
    kv_head: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """The row of the partial state of a token's first query for a KV head. The decodes have `tokens` in all."""
    return ((split * KV_HEADS + kv_head) * tokens + token) * GROUP


@triton.jit
def store_partial(partials: tl.tuple, rows: tl.tensor, real: tl.tensor, state: tl.tuple) -> None:
    peaks, totals, weighted = _pointers(partials, rows, state[2].shape[1])
    tl.store(peaks, state[0], real)
    tl.store(totals, state[1], real)
    tl.store(weighted, state[2], real[:, None])


@triton.jit
def load_partial(partials: tl.tuple, rows: tl.tensor, real: tl.tensor, DIMS: tl.constexpr) -> tl.tuple:
    """The state is read past the L1 cache, since another multiprocessor wrote it."""
    peaks, totals, weighted = _pointers(partials, rows, DIMS)
    peak = tl.load(peaks, real, 0.0, cache_modifier=".cg")
    total = tl.load(totals, real, 1.0, cache_modifier=".cg")
    return peak, total, tl.load(weighted, real[:, None], 0.0, cache_modifier=".cg")


@triton.jit
def merge_partials(
    partials: tl.tuple, rows: tl.tensor, real: tl.tensor, splits: tl.tensor, stride: tl.tensor, DIMS: tl.constexpr
) -> tl.tuple:
    """The merged state of some rows of the first splits, whose states are `stride` rows apart."""
    ROWS: tl.constexpr = rows.shape[0]
    state = empty_state(ROWS, DIMS)
    for split in tl.range(splits, loop_unroll_factor=4 if ROWS * DIMS <= 2048 else 1):
        state = merge(state, load_partial(partials, rows + split * stride, real, DIMS))
    return state


@triton.jit
def _pointers(partials: tl.tuple, rows: tl.tensor, DIMS: tl.constexpr) -> tl.tuple:
    peaks, totals, weighted = partials
    return peaks + rows, totals + rows, weighted + rows.to(tl.int64)[:, None] * DIMS + tl.arange(0, DIMS)[None, :]
