"""Attention through torch's `scaled_dot_product_attention`, which is the fallback of the Triton kernels.

SDPA takes contiguous keys, so each call copies its sequences out of the cache. The host must know their lengths, so it
waits for the device, and no graph can hold this.
"""

from itertools import groupby, pairwise

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ropeway.kernels.eight_bit import restore
from ropeway.kernels.interface import BLOCK_TOKENS, PLAIN_ATTENTION, AttentionOptions, Batch, KVCache, PackedBatch
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.kernels.reference.encoder import rotate

# These bound the memory of a call, which the warm-up's short contexts cannot measure. One sequence may pass the first.
_KEYS_AT_ONCE = 1 << 15
_MASK_CELLS = 1 << 25
_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN would build a plan for every new length.


def self_attention(
    qkv: Tensor, rotary: Tensor, cache: KVCache, batch: Batch, options: AttentionOptions = PLAIN_ATTENTION
) -> Tensor:
    queries = ReferenceKernels(qkv.device).rope_and_store(qkv.float(), rotary, cache, batch, options).to(qkv.dtype)
    out, positions, window = torch.empty_like(queries), batch.positions.tolist(), options.window
    group = queries.shape[1] // (cache.keys.shape[1] * cache.keys.shape[3])

    def attend(rows: slice, sequences: int) -> None:
        """The rows are an equal number of tokens from each of the sequences."""
        tokens = (rows.stop - rows.start) // sequences
        keys = max(positions[rows]) + 1
        keys = keys if window is None else min(keys, window + tokens - 1)
        tables = batch.block_tables[batch.slots[rows].view(sequences, -1)[:, 0]]
        own_queries = queries[rows].unflatten(0, (sequences, -1))
        out[rows] = _attend(own_queries, batch.positions[rows].view(sequences, -1), tables, keys, cache, window)

    (decodes, chunks), starts = batch.counts.tolist(), batch.query_starts.tolist()
    step = max(1, _KEYS_AT_ONCE // (max(positions[: starts[decodes]], default=0) + 1))
    for _, run in groupby(range(decodes), lambda decode: (decode // step, starts[decode + 1] - starts[decode])):
        alike = list(run)
        attend(slice(starts[alike[0]], starts[alike[-1] + 1]), len(alike))
    for start, end in pairwise(starts[decodes : decodes + chunks + 1]):
        step = max(1, _MASK_CELLS // (group * (positions[end - 1] + 1)))
        for first in range(start, end, step):
            attend(slice(first, min(first + step, end)), 1)
    return out


def encoder_attention(
    qkv: Tensor, heads: int, batch: PackedBatch, rotary: Tensor | None = None, reach: int | None = None
) -> Tensor:
    queries, keys, values = qkv.unflatten(1, (3, heads, -1)).unbind(1)
    if rotary is not None:
        queries, keys = (rotate(each, rotary[batch.positions]).to(qkv.dtype) for each in (queries, keys))
    out, near = queries.new_zeros(queries.shape), None
    for start, end in pairwise(batch.starts.unique_consecutive().tolist()):
        if reach is not None:
            near = qkv.new_ones(end - start, end - start, dtype=torch.bool).triu_(-reach).tril_(reach)
        q, k, v = (each[None, start:end].transpose(1, 2) for each in (queries, keys, values))
        with sdpa_kernel(_BACKENDS):
            out[start:end] = functional.scaled_dot_product_attention(q, k, v, attn_mask=near)[0].transpose(0, 1)
    return torch.flatten(out, 1)


def _attend(
    queries: Tensor, positions: Tensor, tables: Tensor, keys: int, cache: KVCache, window: int | None
) -> Tensor:
    """`queries` is `[sequences, tokens, width]`. Each sequence reads that many `keys`, which end at its last token."""
    (sequences, tokens, width), (_, kv_heads, _, head_dim) = queries.shape, cache.keys.shape
    seen = positions[:, -1:] + torch.arange(1 - keys, 1, device=queries.device)
    visible = (seen[:, None] >= 0) & (seen[:, None] <= positions[..., None])
    first_seen = torch.zeros_like(positions[:, :1])
    if window is not None:
        visible &= seen[:, None] > positions[..., None] - window
        first_seen = (positions[:, :1] + 1 - window).clamp(min=0)
    seen = seen.maximum(first_seen)  # Earlier positions may hold NaN, which a weight of zero would not cancel.
    blocks, offsets = tables.gather(1, seen // BLOCK_TOKENS), seen % BLOCK_TOKENS

    def read(stored: Tensor, scales: Tensor | None) -> Tensor:
        copied = stored[blocks, :, offsets]
        widened = copied if scales is None else restore(copied, scales[blocks, :, offsets]).to(queries.dtype)
        return widened.transpose(1, 2)

    # The heads that share a KV head become more rows, since SDPA's fast kernels take no groups together with a mask.
    rows = queries.view(sequences, tokens, kv_heads, -1, head_dim).permute(0, 2, 3, 1, 4).flatten(2, 3)
    mask = visible.repeat(1, rows.shape[2] // tokens, 1)[:, None]
    pages = read(cache.keys, cache.key_scales), read(cache.values, cache.value_scales)
    with sdpa_kernel(_BACKENDS):
        attended = functional.scaled_dot_product_attention(rows, *pages, attn_mask=mask)
    return (
        attended.reshape(sequences, kv_heads, -1, tokens, head_dim)
        .permute(0, 3, 1, 2, 4)
        .reshape(sequences * tokens, width)
    )
