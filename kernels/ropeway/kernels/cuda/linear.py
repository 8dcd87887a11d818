"""Chooses who computes a linear layer when its rows need not be batch-invariant: a Triton kernel, or a library.

A small batch is bound by reading the weights, so quantised ones are read as they are. A large one is bound by
arithmetic, which the libraries do faster. The limits are powers of two, so that a warm-up meets both sides of each.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ropeway.kernels.cuda import packed_matmul, rowwise
from ropeway.kernels.cuda.gpu import Gpu
from ropeway.kernels.cuda.quantize import quantize_rows
from ropeway.kernels.cuda.widen import widen_matrix
from ropeway.kernels.interface import Linear

MAX_PACKED_ROWS = 1024  # Past this, widening the whole matrix for cuBLAS is a small part of the product.
MAX_FP8_ROWS = 128  # `_scaled_mm` needs no widening, so it takes over sooner.
_FP8_ALIGNMENT = 16


def linear(x: Tensor, layer: Linear, gpu: Gpu, dtype: torch.dtype) -> Tensor:
    if layer.format == "float":
        return cublas(x, layer.weight, layer.bias, dtype)
    if len(x) > MAX_FP8_ROWS and dtype == x.dtype and suits_scaled_mm(layer, gpu):
        return scaled_mm(*quantize_rows(x), layer, dtype)
    if len(x) <= MAX_PACKED_ROWS:
        return packed_matmul.linear(x, layer, gpu, dtype, exact=False)
    if layer.order is not None:
        x = rowwise.map_inputs(x, layer)
    return cublas(x, widen_matrix(layer, x.dtype), layer.bias, dtype)


def cublas(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`dtype` is that of `x`, or float32 to keep the sums as the tensor cores made them."""
    if dtype == x.dtype:
        return functional.linear(x, weight, bias)
    out = torch.mm(x, weight.T, out_dtype=dtype)
    return out if bias is None else out.add_(bias)


def suits_scaled_mm(layer: Linear, gpu: Gpu) -> bool:
    aligned = layer.inputs % _FP8_ALIGNMENT == 0 and layer.outputs % _FP8_ALIGNMENT == 0
    return layer.format == "fp8" and layer.scaled_by_row and gpu.has_fp8 and aligned


def scaled_mm(x: Tensor, x_scales: Tensor, layer: Linear, dtype: torch.dtype) -> Tensor:
    """Multiply fp8 activations, which have a scale for each row, by fp8 weights."""
    assert layer.scales is not None
    weight = layer.weight.view(torch.float8_e4m3fn)
    return torch._scaled_mm(x, weight.T, x_scales.view(-1, 1), layer.scales[:1], layer.bias, out_dtype=dtype)
