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
    last_seen = batch.positions if batch.last_seen is None else batch.last_seen
    ends = last_seen.tolist()
    heads = queries.shape[1] // cache.keys.shape[3]
    masks = heads // cache.keys.shape[1] if options.sinks is None else heads  # The rows of a token's mask.

    def attend(rows: slice, sequences: int) -> None:
        """The rows are an equal number of tokens from each of the sequences."""
        tokens = (rows.stop - rows.start) // sequences
        keys, ahead = max(ends[rows]) + 1, ends[rows.stop - 1] - positions[rows.stop - 1]
        keys = keys if window is None else min(keys, window + tokens - 1 + ahead)
        tables = batch.block_tables[batch.slots[rows].view(sequences, -1)[:, 0]]
        own_queries = queries[rows].unflatten(0, (sequences, -1))
        own_positions, own_last_seen = (each[rows].view(sequences, -1) for each in (batch.positions, last_seen))
        out[rows] = _attend(own_queries, own_positions, own_last_seen, tables, keys, cache, options)

    (decodes, chunks), starts = batch.counts.tolist(), batch.query_starts.tolist()
    step = max(1, _KEYS_AT_ONCE // (max(positions[: starts[decodes]], default=0) + 1))
    for _, run in groupby(range(decodes), lambda decode: (decode // step, starts[decode + 1] - starts[decode])):
        alike = list(run)
        attend(slice(starts[alike[0]], starts[alike[-1] + 1]), len(alike))
    for start, end in pairwise(starts[decodes : decodes + chunks + 1]):
        step = max(1, _MASK_CELLS // (masks * (positions[end - 1] + 1)))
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
    queries: Tensor,
    positions: Tensor,
    last_seen: Tensor,
    tables: Tensor,
    keys: int,
    cache: KVCache,
    options: AttentionOptions,
) -> Tensor:
    """`queries` is `[sequences, tokens, width]`. Each sequence reads that many `keys`, up to the last that it sees."""
    (sequences, tokens, width), (_, kv_heads, _, head_dim) = queries.shape, cache.keys.shape
    window = options.window
    seen = last_seen[:, -1:] + torch.arange(1 - keys, 1, device=queries.device)
    visible = (seen[:, None] >= 0) & (seen[:, None] <= last_seen[..., None])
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
    pages = [read(cache.keys, cache.key_scales), read(cache.values, cache.value_scales)]
    if options.sinks is not None:  # A sink is one more key and value of zeros, whose score is all in the mask.
        pages = [functional.pad(each, (0, 0, 0, 1)) for each in pages]
        mask = _with_sinks(mask, options.sinks.to(rows.dtype).repeat_interleave(tokens).view(kv_heads, -1, 1))
    with sdpa_kernel(_BACKENDS):
        attended = functional.scaled_dot_product_attention(rows, pages[0], pages[1], attn_mask=mask)
    return (
        attended.reshape(sequences, kv_heads, -1, tokens, head_dim)
        .permute(0, 3, 1, 2, 4)
        .reshape(sequences * tokens, width)
    )


def _with_sinks(visible: Tensor, sinks: Tensor) -> Tensor:
    """Return a mask to add to the scores, whose last column is `sinks`, `[kv_heads, rows, 1]`."""
    mask = sinks.new_zeros(len(visible), *sinks.shape[:2], visible.shape[3] + 1)
    mask[..., :-1].masked_fill_(~visible, -torch.inf)
    mask[..., -1:] = sinks
    return mask
