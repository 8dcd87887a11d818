"""Gated DeltaNet's convolution and recurrence, a token at a time."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from ropeway.kernels.interface import DELTA_NORM_EPS, Batch, Decay, RecurrentState


def convolve(x: Tensor, weight: Tensor, state: RecurrentState, batch: Batch) -> Tensor:
    out, kept = torch.zeros_like(x), len(weight) - 1
    for row, position, inputs in _tokens(batch, state.inputs):
        out[row] = x[row] * weight[kept]
        for back in range(1, min(kept, position) + 1):
            out[row] += inputs[(position - back) % kept] * weight[kept - back]
        inputs[position % kept] = x[row]
    return functional.silu(out)


def delta_rule(qkv: Tensor, gates: Tensor, decay: Decay, state: RecurrentState, batch: Batch) -> Tensor:
    _, heads, key_dim, value_dim = state.memories.shape
    keys_width = (qkv.shape[1] - heads * value_dim) // 2
    *pair, values = qkv.split([keys_width, keys_width, heads * value_dim], dim=1)
    pair = [each.unflatten(1, (-1, key_dim)).repeat_interleave(heads * key_dim // keys_width, 1) for each in pair]
    queries, keys = (each * torch.rsqrt(each.square().sum(-1, keepdim=True) + DELTA_NORM_EPS) for each in pair)
    values = values.unflatten(1, (heads, value_dim))
    betas = gates[:, :heads].sigmoid()
    factors = torch.exp(-decay.rate * functional.softplus(gates[:, heads:] + decay.bias))
    out = torch.zeros_like(values)
    for row, position, memory in _tokens(batch, state.memories):
        if position == 0:
            memory.zero_()
        memory *= factors[row, :, None, None]
        update = (values[row] - torch.einsum("hkv,hk->hv", memory, keys[row])) * betas[row, :, None]
        memory += keys[row, :, :, None] * update[:, None]
        out[row] = torch.einsum("hkv,hk->hv", memory, queries[row]) * key_dim**-0.5
    return out.flatten(1)


def _tokens(batch: Batch, states: Tensor) -> Iterator[tuple[int, int, Tensor]]:
    """Yield the row, the position and the state of each token that is not padding. Drafts get a copy of the state."""
    decodes, chunks = batch.counts.tolist()
    for sequence, (start, end) in enumerate(pairwise(batch.query_starts[: decodes + chunks + 1].tolist())):
        for row in range(start, end):
            if row == start:
                state = states[int(batch.slots[row])]
            elif batch.drafts and sequence < decodes:
                state = state.clone()
            yield row, int(batch.positions[row]), state
