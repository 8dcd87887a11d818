"""Runs a `Decoder` on whole inputs, and keeps nothing of them."""

import torch
from torch import Tensor

from ropeway.kernels.eight_bit import LIMITS
from ropeway.kernels.interface import BLOCK_TOKENS, Batch, Kernels, KVCache, PackedBatch
from ropeway.worker.cache_specs import AttentionSpec, CacheSpec
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.models.layers.decoder_layer import Cache
from ropeway.worker.models.layers.delta_net import DeltaNetCache

_TABLE_ALIGNMENT = 16  # Triton compiles a kernel again for a stride that is no multiple of this.


class UncachedDecoder:
    """Each input is one prefill chunk. A layer reads only what it has just stored, so all share one layer's memory."""

    def __init__(self, decoder: Decoder, padding_id: int | None) -> None:
        self._decoder = decoder
        self._padding_id = padding_id

    def forward(self, packed: PackedBatch, *, last_only: bool = False) -> Tensor:
        """Return the final states of every token, or of each input's last one that is not padding."""
        kernels, config = self._decoder.kernels, self._decoder.config
        tokens, inputs = len(packed.token_ids), len(packed.skipped)
        blocks = tokens // BLOCK_TOKENS + inputs
        by_kind = {type(spec): spec for spec in config.cache_specs}
        memory = {kind: _memory(spec, kernels, blocks, inputs) for kind, spec in by_kind.items()}
        caches = [memory[type(spec)] for spec in config.cache_specs]
        batch = self._batch(packed, blocks)
        if last_only:
            return self._decoder.forward(batch, caches)
        states = torch.empty(tokens, config.hidden_size, dtype=kernels.dtype, device=kernels.device)
        self._decoder.forward(batch, caches, every_row=states)
        return states

    def _batch(self, packed: PackedBatch, blocks: int) -> Batch:
        starts, lengths = packed.starts, packed.starts.diff()
        rows = torch.arange(len(packed.token_ids), dtype=torch.int32, device=starts.device)
        slots = torch.searchsorted(starts[1:], rows, right=True, out_int32=True)
        counts = (lengths + BLOCK_TOKENS - 1) // BLOCK_TOKENS
        columns = _TABLE_ALIGNMENT * -(-packed.longest // (BLOCK_TOKENS * _TABLE_ALIGNMENT))
        tables = (counts.cumsum(0) - counts)[:, None] + torch.arange(columns, device=starts.device)
        last_rows = starts[1:] - 1
        if self._padding_id is not None:
            real_rows = torch.where(packed.token_ids != self._padding_id, rows, 0)
            last_rows = starts[:-1].scatter_reduce(0, slots.long(), real_rows, "amax")
        rotary_rows = None
        if short := self._decoder.config.original_context:
            rotary_rows = (packed.positions + (lengths <= short)[slots] * self._decoder.max_positions).int()
        return Batch(
            packed.token_ids,
            packed.positions,
            slots,
            counts=starts.new_tensor([0, len(lengths)]),
            query_starts=starts,
            sample_rows=last_rows,
            block_tables=tables.clamp(max=blocks - 1).int(),
            decodes=0,
            longest_chunk=packed.longest,
            rotary_rows=rotary_rows,
        )


def _memory(spec: CacheSpec, kernels: Kernels, blocks: int, inputs: int) -> Cache:
    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=kernels.device)

    if isinstance(spec, AttentionSpec):
        shape = 2, blocks, spec.kv_heads, BLOCK_TOKENS
        scales = empty(*shape).unbind() if kernels.kv_dtype in LIMITS else ()
        return KVCache(*empty(*shape, spec.head_dim, dtype=kernels.kv_dtype), *scales)
    return DeltaNetCache(
        inputs=empty(inputs, spec.kept_inputs, spec.channels),
        memories=empty(inputs, spec.heads, spec.key_dim, spec.value_dim),
        draft_qkv=empty(0, spec.channels, dtype=kernels.dtype),
        draft_gates=empty(0, 2 * spec.heads, dtype=kernels.dtype),
        row_numbers=empty(0, dtype=torch.int32),
    )
