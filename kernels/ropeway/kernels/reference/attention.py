"""Attention over the paged cache, one sequence at a time."""

from itertools import pairwise

import torch
from torch import Tensor

from ropeway.kernels.eight_bit import quantize, restore
from ropeway.kernels.interface import BLOCK_TOKENS, AttentionOptions, Batch, KVCache


def store(keys: Tensor, values: Tensor, cache: KVCache, batch: Batch) -> None:
    blocks = batch.block_tables[batch.slots, batch.positions // BLOCK_TOKENS]
    offsets = batch.positions % BLOCK_TOKENS
    for new, (stored, scales) in zip((keys, values), _halves(cache), strict=True):
        if scales is None:
            stored[blocks, :, offsets] = new.to(stored.dtype)
        else:
            stored[blocks, :, offsets], scales[blocks, :, offsets] = quantize(new, stored.dtype)


def attend(queries: Tensor, cache: KVCache, batch: Batch, options: AttentionOptions) -> Tensor:
    _, kv_heads, _, head_dim = cache.keys.shape
    window, out = options.window, torch.zeros_like(queries)
    last_seen = batch.positions if batch.last_seen is None else batch.last_seen
    sequences = int(batch.counts.sum())
    for start, end in pairwise(batch.query_starts[: sequences + 1].tolist()):
        positions = batch.positions[start:end, None]
        first = 0 if window is None else max(0, int(positions[0]) + 1 - window)
        seen = torch.arange(first, int(positions[-1]) + 1, device=queries.device)
        blocks, offsets = batch.block_tables[batch.slots[start], seen // BLOCK_TOKENS], seen % BLOCK_TOKENS
        keys, values = (
            restore(stored[blocks, :, offsets], None if scales is None else scales[blocks, :, offsets])
            for stored, scales in _halves(cache)
        )
        hidden = seen > last_seen[start:end, None]
        if window is not None:
            hidden |= seen <= positions - window
        grouped = queries[start:end].unflatten(1, (kv_heads, -1, head_dim))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * head_dim**-0.5
        weights = _softmax(scores.masked_fill(hidden, -torch.inf), options.sinks)
        out[start:end] = torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)
    return out


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """`scores` is `[kv_heads, group, queries, keys]`."""
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.view(len(scores), -1, 1, 1).expand(*scores.shape[:3], 1)
    return torch.cat([scores, column], dim=-1).softmax(-1)[..., :-1]


def _halves(cache: KVCache) -> list[tuple[Tensor, Tensor | None]]:
    return [(cache.keys, cache.key_scales), (cache.values, cache.value_scales)]
