"""Reduces each input's rows to one, and scales rows to unit length.

An input's tiles are anchored at its first pooled row, so its sums have the same order in any batch.
"""
# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from ropeway.kernels.cuda.rowwise import warps_for_row
from ropeway.kernels.interface import MIN_LENGTH, PoolingMode

_ROWS, _COLUMNS = 64, 64  # A row of a tile is one line of the cache, so even one input makes several programs.
_MIN_LENGTH = tl.constexpr(MIN_LENGTH)


def pool(x: Tensor, starts: Tensor, skipped: Tensor, modes: tuple[PoolingMode, ...]) -> Tensor:
    inputs, width = len(skipped), x.shape[1]
    out = x.new_empty(inputs, len(modes) * width)
    for mode, part in zip(modes, out.split(width, dim=1), strict=True):
        _pool[inputs, triton.cdiv(width, _COLUMNS)](
            part, out.stride(0), x, x.stride(0), starts, skipped, mode, width, _ROWS, _COLUMNS, enable_fp_fusion=False
        )
    return out


def unit_length(x: Tensor) -> Tensor:
    rows, width = x.shape
    out, columns = x.new_empty(rows, width, dtype=torch.float32), triton.next_power_of_2(width)
    _unit_length[(rows,)](out, x, x.stride(0), width, columns, num_warps=warps_for_row(columns), enable_fp_fusion=False)
    return out


@triton.jit(do_not_specialize=["starts", "skipped"])
def _pool(
    out: tl.tensor,
    out_stride: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    starts: tl.tensor,
    skipped: tl.tensor,
    MODE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    number = tl.program_id(0)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    skip = tl.load(skipped + number)
    start, end = tl.load(starts + number) + skip, tl.load(starts + number + 1)
    if MODE == "first" or MODE == "last":
        row = start if MODE == "first" else end - 1
        pooled = tl.load(x + row.to(tl.int64) * stride + columns, inside & (start < end), 0.0).to(tl.float32)
    else:
        pooled = _reduce(x + columns[None, :], stride, inside[None, :], start, end, skip, MODE, ROWS)
    tl.store(out + number.to(tl.int64) * out_stride + columns, tl.where(start < end, pooled, 0.0), inside)


@triton.jit
def _reduce(
    x: tl.tensor,
    stride: tl.tensor,
    inside: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    skip: tl.tensor,
    MODE: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """`x` is a row of pointers, and `inside` its mask. Threads share their results only once, after the loop."""
    NEUTRAL: tl.constexpr = -float("inf") if MODE == "max" else 0.0
    running = tl.full((ROWS, x.shape[1]), NEUTRAL, tl.float32)
    for first in range(start, end, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        values = tl.load(x + rows.to(tl.int64) * stride, inside & (rows < end), NEUTRAL).to(tl.float32)
        if MODE == "max":
            running = tl.maximum(running, values, tl.PropagateNan.ALL)
        elif MODE == "weighted_mean":
            running += values * (rows - start + skip + 1).to(tl.float32)
        else:
            running += values

    count = (end - start).to(tl.float32)
    if MODE == "max":  # `tl.max` passes over NaN, which must reach the result so that it is refused.
        pooled = tl.max(running, 0) + tl.sum(tl.where(running == running, 0.0, running), 0)
    elif MODE == "mean":
        pooled = tl.sum(running, 0) / count
    elif MODE == "mean_sqrt_length":
        pooled = tl.sum(running, 0) * tl.rsqrt(count)
    else:
        pooled = tl.sum(running, 0) / (count * (skip + (count + 1) / 2))
    return pooled


@triton.jit
def _unit_length(out: tl.tensor, x: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    values = tl.load(x + row * stride + columns, inside, 0.0).to(tl.float32)
    length = tl.maximum(tl.sqrt(tl.sum(values * values)), _MIN_LENGTH, tl.PropagateNan.ALL)
    tl.store(out + row * WIDTH + columns, values / length, inside)
