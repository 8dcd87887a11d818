"""Kernels that change a matrix where it lies, which may be some columns of a wider one."""
# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

from ropeway.kernels.cuda.rowwise import tanh, warps_for_row
from ropeway.kernels.interface import NO_ROW, Norm

_COLUMNS = 1024  # One 16-byte access for each thread of four warps.
_NO_ROW = tl.constexpr(NO_ROW)


def normalize_heads(x: Tensor, norm: Norm) -> None:
    head_dim = len(norm.weight)
    heads, dims = x.shape[1] // head_dim, triton.next_power_of_2(head_dim)
    at_once = max(1, _COLUMNS // dims)
    _normalize_heads[len(x), triton.cdiv(heads, at_once)](
        x,
        x.stride(0),
        norm.weight,
        float(norm.eps),
        HEADS=heads,
        HEAD_DIM=head_dim,
        DIMS=dims,
        AT_ONCE=at_once,
        num_warps=warps_for_row(at_once * dims),
        enable_fp_fusion=False,
    )


def soft_cap(logits: Tensor, cap: float) -> None:
    rows, width = logits.shape
    _soft_cap[rows, triton.cdiv(width, _COLUMNS)](
        logits, logits.stride(0), float(cap), width, _COLUMNS, enable_fp_fusion=False
    )


def replace_rows(x: Tensor, source: Tensor, rows: Tensor) -> None:
    width = x.shape[1]
    _replace_rows[len(x), triton.cdiv(width, _COLUMNS)](x, x.stride(0), source, source.stride(0), rows, width, _COLUMNS)


@triton.jit
def _normalize_heads(
    x: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    heads, dims = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None], tl.arange(0, DIMS)[None, :]
    cells = x + tl.program_id(0).to(tl.int64) * stride + heads * HEAD_DIM + dims
    inside = (heads < HEADS) & (dims < HEAD_DIM)
    values = tl.load(cells, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / HEAD_DIM + eps)
    tl.store(cells, values * scale * tl.load(weight + dims, dims < HEAD_DIM), inside)


@triton.jit
def _soft_cap(logits: tl.tensor, stride: tl.tensor, cap: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    cells, inside = _own_cells(logits, stride, WIDTH, COLUMNS)
    tl.store(cells, cap * tanh(tl.load(cells, inside) / cap), inside)


@triton.jit(do_not_specialize=["rows"])
def _replace_rows(
    x: tl.tensor,
    stride: tl.tensor,
    source: tl.tensor,
    source_stride: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.load(rows + tl.program_id(0)).to(tl.int64)
    if row != _NO_ROW:
        cells, inside = _own_cells(x, stride, WIDTH, COLUMNS)
        columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        tl.store(cells, tl.load(source + row * source_stride + columns, inside), inside)


@triton.jit
def _own_cells(x: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """Pointers to this program's columns of its row, and their mask."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    return x + tl.program_id(0).to(tl.int64) * stride + columns, columns < WIDTH
