"""What replaces a GPU kernel that fails its check at a start. All but two are torch's own operations.

They keep a worker serving right answers, at a cost in speed. Routing, LoRA, DeltaNet's recurrence and sampling have no
operation in torch, and so no fallback.
"""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from ropeway.kernels.cuda import packed_matmul, packing, recurrent, sdpa
from ropeway.kernels.cuda.gpu import Gpu
from ropeway.kernels.cuda.linear import cublas, scaled_mm, suits_scaled_mm
from ropeway.kernels.eight_bit import quantize, restore
from ropeway.kernels.errors import UnsupportedError
from ropeway.kernels.expert_stack import one_expert
from ropeway.kernels.interface import MIN_LENGTH, Activation, Fallback, Linear, Norm, PoolingMode, Routing
from ropeway.kernels.reference import encoder
from ropeway.kernels.reference.backend import ACTIVATIONS, ReferenceKernels

_WIDENED_AT_ONCE = 1 << 25  # Weights. Each has several float32 copies on its way.


def by_method(gpu: Gpu, dtype: torch.dtype) -> dict[str, list[Fallback]]:
    """Return the fallbacks of each method of `Kernels` that has any, the fastest first."""
    reference = ReferenceKernels()
    return {
        "embed": [Fallback("torch.index_select", partial(_embed, dtype))],
        "take": [Fallback("torch.index_select", _take)],
        "replace_rows": [Fallback("torch.where", reference.replace_rows)],
        "normalize": [Fallback("torch's norms", _normalize)],
        "normalize_heads": [Fallback("torch's norms", _normalize_heads)],
        "clamped_swiglu": [Fallback("torch's activations", partial(_clamped_swiglu, reference))],
        "soft_cap": [Fallback("torch's activations", reference.soft_cap)],
        "gated": [Fallback("torch's activations", _gated)],
        "activate": [Fallback("torch's activations", _activate)],
        "linear": [
            Fallback("the Triton kernel at every batch size", partial(_packed_at_every_size, gpu)),
            Fallback("torch._scaled_mm", partial(_scaled_where_possible, gpu)),
            Fallback("cuBLAS on widened weights", partial(_widened, dtype)),
        ],
        "logits": [Fallback("cuBLAS on widened weights", partial(_widened, torch.float32))],
        "expert_linear": [
            # On other chips torch itself loops over the experts, and so reads their sizes on the host.
            Fallback("torch's grouped_mm", _grouped, capturable=gpu.capability[0] in (9, 10)),
            Fallback("cuBLAS for each expert", _each_expert, capturable=False),
        ],
        "self_attention": [Fallback("torch's SDPA", sdpa.self_attention, capturable=False)],
        "encoder_attention": [Fallback("torch's SDPA", sdpa.encoder_attention, capturable=False)],
        "pool": [Fallback("torch's reductions", _pool, capturable=False)],
        "unit_length": [Fallback("torch's norms", _unit_length)],
        "delta_rule": [Fallback("the recurrence, a token at a time", recurrent.delta_rule)],
    }


def _embed(dtype: torch.dtype, ids: Tensor, table: Linear) -> Tensor:
    scales = None if table.scales is None else table.scales.index_select(0, ids)
    return restore(table.weight.index_select(0, ids), scales).to(dtype)


def _take(x: Tensor, rows: Tensor, out: Tensor | None = None) -> Tensor:
    taken = x.index_select(0, rows)
    return taken if out is None else out.copy_(taken)


def _normalize(x: Tensor, norm: Norm, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    wide = x.float()
    if add is not None:
        wide = wide + add
        x.copy_(wide)
    if norm.bias is None:
        normed = functional.rms_norm(wide, list(norm.weight.shape), norm.weight, norm.eps)
    else:
        normed = functional.layer_norm(wide, norm.weight.shape, norm.weight, norm.bias, norm.eps)
    return normed.to(x.dtype) if out is None else out.copy_(normed)


def _normalize_heads(x: Tensor, norm: Norm) -> None:
    heads = x.unflatten(1, (-1, len(norm.weight)))
    _normalize(heads, norm, out=heads)


def _clamped_swiglu(reference: ReferenceKernels, x: Tensor, gate: Tensor, limit: float, alpha: float) -> Tensor:
    return reference.clamped_swiglu(x.float(), gate.float(), limit, alpha).to(x.dtype)


def _gated(x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
    return _activate(gate, activation) * x


def _activate(x: Tensor, activation: Activation) -> Tensor:
    return ACTIVATIONS[activation](x)


def _pool(x: Tensor, starts: Tensor, skipped: Tensor, modes: tuple[PoolingMode, ...]) -> Tensor:
    return encoder.pool(x.float(), starts, skipped, modes).to(x.dtype)


def _unit_length(x: Tensor) -> Tensor:
    return functional.normalize(x.float(), dim=1, eps=MIN_LENGTH)


def _packed_at_every_size(gpu: Gpu, x: Tensor, layer: Linear) -> Tensor:
    """For a fault in the libraries that take large batches."""
    if layer.format == "float":
        return cublas(x, layer.weight, layer.bias, x.dtype)
    return packed_matmul.linear(x, layer, gpu, x.dtype, exact=False)


def _scaled_where_possible(gpu: Gpu, x: Tensor, layer: Linear) -> Tensor:
    if layer.format == "float":
        return cublas(x, layer.weight, layer.bias, x.dtype)
    if not suits_scaled_mm(layer, gpu):
        raise UnsupportedError("it takes only fp8 weights with a scale for each row")
    if not len(x):
        return x.new_empty(0, layer.outputs)
    return scaled_mm(*quantize(x, torch.float8_e4m3fn), layer, x.dtype)


def _widened(dtype: torch.dtype, x: Tensor, layer: Linear) -> Tensor:
    """Multiply in `dtype`, by a few outputs at a time, so the weights need little more memory than they have."""
    out, x = x.new_empty(len(x), layer.outputs, dtype=dtype), x.to(dtype)
    step = 16 * max(1, _WIDENED_AT_ONCE // (16 * layer.inputs))
    for first in range(0, layer.outputs, step):
        outputs = slice(first, first + step)
        weight = layer.weight[outputs] if layer.format == "float" else packing.unpack(layer, outputs).restore()
        bias = None if layer.bias is None else layer.bias[outputs].to(dtype)
        out[:, outputs] = functional.linear(x, weight.to(dtype), bias)
    return out


def _grouped(x: Tensor, layer: Linear, routing: Routing, by_token: bool = False) -> Tensor:
    if layer.format != "float":
        raise UnsupportedError("it takes only 16-bit weights")
    rows = x.index_select(0, routing.tokens) if by_token else x.contiguous()
    if not len(rows):
        return x.new_empty(0, layer.outputs)
    out = functional.grouped_mm(rows, layer.weight.transpose(1, 2), offs=routing.starts[1:].clone())
    return out if layer.bias is None else out + layer.bias.index_select(0, routing.experts)


def _each_expert(x: Tensor, layer: Linear, routing: Routing, by_token: bool = False) -> Tensor:
    rows = x.index_select(0, routing.tokens) if by_token else x
    out = x.new_empty(len(rows), layer.outputs)
    for number, (start, end) in enumerate(pairwise(routing.starts.tolist())):
        if start < end:
            out[start:end] = _widened(x.dtype, rows[start:end], one_expert(layer, number))
    return out
