"""Kernels that work on each row alone: gather, residual and norm, activation and gate."""
# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from ropeway.kernels.interface import GELU_CUBIC, GELU_LINEAR, Activation, Linear, Norm

_COLUMNS = 1024  # One 16-byte access for each thread of four warps.
_GELU_LINEAR, _GELU_CUBIC = tl.constexpr(GELU_LINEAR), tl.constexpr(GELU_CUBIC)
_ROOT_OF_HALF = tl.constexpr(0.5**0.5)


def gather(
    x: Tensor, rows: Tensor, dtype: torch.dtype, scales: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    width, columns = x.shape[1], _COLUMNS if scales is None else 2 * _COLUMNS
    if out is None:
        out = x.new_empty(len(rows), width, dtype=dtype)
    _gather[len(rows), triton.cdiv(width, columns)](
        out, out.stride(0), x, x.stride(0), scales, rows, width, columns, enable_fp_fusion=False
    )
    return out


def normalize(x: Tensor, norm: Norm, add: Tensor | None, out: Tensor | None) -> Tensor:
    rows, width = x.shape
    if out is None:
        out = x.new_empty(rows, width)
    columns = triton.next_power_of_2(width)
    add_stride = None if add is None else add.stride(0)
    _normalize[(rows,)](
        out,
        x,
        x.stride(0),
        add,
        add_stride,
        norm.weight,
        norm.bias,
        norm.eps,
        width,
        columns,
        num_warps=warps_for_row(columns),
        enable_fp_fusion=False,
    )
    return out


def warps_for_row(columns: int) -> int:
    return min(max(columns // 512, 1), 16)


def map_inputs(x: Tensor, layer: Linear, experts: Tensor | None = None, sources: Tensor | None = None) -> Tensor:
    """Order and scale each row's columns as the layer, or the row's expert in it, takes them.

    With `sources`, the result has those rows of `x`.
    """
    rows, width = len(x if sources is None else sources), x.shape[1]
    out = x.new_empty(rows, width)
    _map_inputs[rows, triton.cdiv(width, _COLUMNS)](
        out, x, x.stride(0), layer.order, layer.input_scales, experts, sources, width, _COLUMNS
    )
    return out


def gated(x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(rows, width)
    _gated[rows, triton.cdiv(width, _COLUMNS)](
        out, x, x.stride(0), gate, gate.stride(0), activation, width, _COLUMNS, enable_fp_fusion=False
    )
    return out


def clamped_swiglu(x: Tensor, gate: Tensor, limit: float, alpha: float) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(rows, width)
    _clamped_swiglu[rows, triton.cdiv(width, _COLUMNS)](
        out, x, x.stride(0), gate, gate.stride(0), float(limit), float(alpha), width, _COLUMNS, enable_fp_fusion=False
    )
    return out


def activate(x: Tensor, activation: Activation) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(rows, width)
    _activate[rows, triton.cdiv(width, _COLUMNS)](
        out, x, x.stride(0), activation, width, _COLUMNS, enable_fp_fusion=False
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _gather(
    out: tl.tensor,
    out_stride: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    source = tl.load(rows + row).to(tl.int64)
    values = tl.load(x + source * stride + columns, inside)
    if scales is not None:
        values = values.to(tl.float32) * tl.load(scales + source)
    tl.store(out + row * out_stride + columns, values, inside)


@triton.jit
def _normalize(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    add: tl.tensor,
    add_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    gain = tl.load(weight + columns, inside)
    values = tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32)
    if add is not None:
        values += tl.load(add + row * add_stride + columns, inside, 0.0).to(tl.float32)
    centred = values
    if bias is not None:
        centred = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps) * gain
    if bias is not None:
        normed += tl.load(bias + columns, inside)
    tl.store(out + row * WIDTH + columns, normed, inside)
    if add is not None:  # After the sum, by when every warp has read the row.
        tl.store(x + row * x_stride + columns, values, inside)


@triton.jit
def _map_inputs(
    out: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    orders: tl.tensor,
    scales: tl.tensor,
    experts: tl.tensor,
    sources: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    own = columns if experts is None else tl.load(experts + row) * WIDTH + columns
    source = row if sources is None else tl.load(sources + row).to(tl.int64)
    values = tl.load(x + source * stride + tl.load(orders + own, inside), inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, values * tl.load(scales + own, inside), inside)


@triton.jit
def _gated(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    gate = tl.load(gates + row * gates_stride + columns, inside).to(tl.float32)
    value = tl.load(x + row * x_stride + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, _activation(gate, ACTIVATION) * value, inside)


@triton.jit
def _clamped_swiglu(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    gate = tl.load(gates + row * gates_stride + columns, inside).to(tl.float32)
    value = tl.load(x + row * x_stride + columns, inside).to(tl.float32)
    gate = tl.where(gate > limit, limit, gate)  # `tl.minimum` would hide a NaN.
    value = tl.where(value < -limit, -limit, tl.where(value > limit, limit, value))
    tl.store(out + row * WIDTH + columns, (value + 1) * gate * _activation(alpha * gate, "sigmoid"), inside)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 / (1 + tl.exp(-2 * x)) - 1


@triton.jit
def _activate(
    out: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    value = tl.load(x + row * stride + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, _activation(value, ACTIVATION), inside)


@triton.jit
def _activation(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        activated = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "gelu_erf":
        activated = 0.5 * x * (1 + tl.erf(x * _ROOT_OF_HALF))
    elif ACTIVATION == "tanh":
        activated = tanh(x)
    else:
        logit = x * (x * x * _GELU_CUBIC + _GELU_LINEAR) if ACTIVATION == "gelu" else x
        activated = (1.0 if ACTIVATION == "sigmoid" else x) / (1 + tl.exp(-logit))
    return activated
