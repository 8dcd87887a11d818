"""A rank packs a float32 and a token id into an int64, so that a plain maximum finds the best token.

The greater value ranks higher, then the lower id. No two ranks are equal, so the order of a reduction cannot matter.
"""
# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

LOWEST = tl.constexpr(-(2**63))
_ALL_BUT_SIGN = tl.constexpr(2**31 - 1)


@triton.jit
def rank(values: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """NaN ranks as +inf, where it cannot go unnoticed."""
    bits = tl.where(values == values, values, float("inf")).to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & _ALL_BUT_SIGN), bits)
    return ordered.to(tl.int64) << 32 | (ids ^ _ALL_BUT_SIGN).to(tl.int64)


@triton.jit
def value_of(ranks: tl.tensor) -> tl.tensor:
    ordered = (ranks >> 32).to(tl.int32)
    size = tl.abs(ordered).to(tl.float32, bitcast=True)
    return tl.where(ordered < 0, -size, size)


@triton.jit
def id_of(ranks: tl.tensor) -> tl.tensor:
    return ranks.to(tl.int32) ^ _ALL_BUT_SIGN


@triton.jit
def next_best(ranks: tl.tensor, previous: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(ranks < previous, ranks, LOWEST))
