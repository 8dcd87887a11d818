"""An encoder's attention and the pooling of its results, one input at a time."""

from itertools import pairwise

import torch
from torch import Tensor

from ropeway.kernels.interface import PackedBatch, PoolingMode


def attention(qkv: Tensor, heads: int, batch: PackedBatch, rotary: Tensor | None, reach: int | None) -> Tensor:
    queries, keys, values = qkv.unflatten(1, (3, heads, -1)).unbind(1)
    if rotary is not None:
        queries, keys = rotate(queries, rotary[batch.positions]), rotate(keys, rotary[batch.positions])
    out = queries.new_zeros(queries.shape)
    for start, end in pairwise(batch.starts.tolist()):
        scores = torch.einsum("qhd,khd->hqk", queries[start:end], keys[start:end]) * queries.shape[2] ** -0.5
        if reach is not None:
            places = torch.arange(end - start, device=qkv.device)
            scores = scores.masked_fill((places - places[:, None]).abs() > reach, -torch.inf)
        out[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values[start:end])
    return torch.flatten(out, 1)


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """Apply RoPE to `[tokens, heads, head_dim]`. `angles` has each token's row of the rotary table."""
    cos, sin = angles[:, None].chunk(2, dim=-1)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def pool(x: Tensor, starts: Tensor, skipped: Tensor, modes: tuple[PoolingMode, ...]) -> Tensor:
    out = x.new_zeros(len(skipped), len(modes) * x.shape[1])
    for row, (start, end), skip in zip(out, pairwise(starts.tolist()), skipped.tolist(), strict=True):
        if start + skip < end:
            row.copy_(torch.cat([_reduce(x[start + skip : end], skip, mode) for mode in modes]))
    return out


def _reduce(rows: Tensor, skipped: int, mode: PoolingMode) -> Tensor:
    match mode:
        case "first":
            return rows[0]
        case "last":
            return rows[-1]
        case "max":
            return rows.amax(0)
        case "mean":
            return rows.mean(0)
        case "mean_sqrt_length":
            return rows.sum(0).mul_(len(rows) ** -0.5)
        case "weighted_mean":
            weights = torch.arange(len(rows), device=rows.device, dtype=rows.dtype) + skipped + 1
            return weights @ rows / weights.sum()
