"""Self-attention over the paged KV cache, with grouped queries."""

from dataclasses import replace

import torch
from torch import Tensor

from ropeway.kernels.interface import AttentionOptions, Batch, KVCache, Norm, RecurrentState
from ropeway.worker.loading.loader import Loader, Modules
from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.layers.key_balance import balanced_norms, balancing_gains
from ropeway.worker.models.layers.projection import Heads, Layout, Shard, project_output
from ropeway.worker.models.rotary import channel_order


class Attention:
    """A `Mixer`. `input_norm` is the norm that precedes it, whose gain tells how large its inputs are."""

    def __init__(
        self, config: ModelConfig, loader: Loader, shard: Shard, rotary: Tensor, window: int | None, input_norm: Norm
    ) -> None:
        self._shard = shard
        self._rotary = rotary

        names = config.names
        query_width = config.heads * config.head_dim
        kv_width = config.kv_heads * config.head_dim
        self._gate_width = query_width // shard.ranks.size if config.attention_gate else 0
        widths = [query_width * (1 + config.attention_gate), kv_width, kv_width]
        queries, keys = Heads(config.heads, config.head_dim), Heads(config.kv_heads, config.head_dim)
        channels = torch.tensor(channel_order(config.rope, config.head_dim))
        qkv = Layout(
            Modules.of(names.qkv, widths, config.hidden_size, bias=config.qkv_bias),
            sections=(queries, keys, keys, *[queries] * config.attention_gate),
            order=_row_order(config, channels),
        )
        qk_norms = None
        if names.qk_norms:
            norms = (
                loader.norm(name, config.head_dim, config.norm_eps, offset=config.norm_offset)
                for name in names.qk_norms
            )
            query_norm, key_norm = (
                replace(norm, weight=norm.weight[channels.to(norm.weight.device)]) for norm in norms
            )
            qk_norms = query_norm, key_norm
        int8_cache = shard.kernels.kv_dtype == torch.int8
        if int8_cache and qk_norms:
            qk_norms = balanced_norms(config, loader, qkv, input_norm.weight, qk_norms)
        elif int8_cache and config.qkv_bias:
            qkv = replace(qkv, gains=balancing_gains(config, loader, qkv, input_norm.weight))
        self._options = AttentionOptions(qk_norms, window)
        self._qkv = shard.load(loader, qkv)
        out = Modules((names.attention_out,), (config.hidden_size,), query_width, config.attention_out_bias)
        self._out = shard.load(loader, shard.row_parallel(out))

    def __call__(self, x: Tensor, cache: KVCache | RecurrentState, batch: Batch, rows: Tensor | None) -> Tensor:
        assert isinstance(cache, KVCache)
        kernels = self._shard.kernels
        if cache.block_tables is not None:
            batch = replace(batch, block_tables=cache.block_tables)
        if rows is not None:
            batch = replace(batch, attends_for_samples=True)
        qkv, gate = self._qkv(x, batch.lora), None
        if self._gate_width:
            qkv, gate = qkv[:, : -self._gate_width], qkv[:, -self._gate_width :]
        attended = kernels.self_attention(qkv, self._rotary, cache, batch, self._options)
        if gate is not None:
            attended = kernels.gated(attended, gate, "sigmoid")
        return project_output(self._shard, self._out, attended, batch, rows)

    def replay_drafts(self, cache: KVCache | RecurrentState, batch: Batch) -> None:
        """Every draft's keys were stored, and those of a rejected one are overwritten, so there is nothing to add."""


def _row_order(config: ModelConfig, channels: Tensor) -> Tensor | None:
    """Return the stored rows as queries, keys, values and any gates, or None if they are stored so.

    A checkpoint stores each head's gate after its query.
    """
    if not config.attention_gate and torch.equal(channels, torch.arange(config.head_dim)):
        return None
    query_heads = config.heads * (1 + config.attention_gate)
    heads = torch.arange((query_heads + 2 * config.kv_heads) * config.head_dim).view(-1, config.head_dim)
    queries, keys, values = heads.split([query_heads, config.kv_heads, config.kv_heads])
    queries, gates = (queries[::2], queries[1::2]) if config.attention_gate else (queries, queries[:0])
    return torch.cat([queries[:, channels], keys[:, channels], values, gates]).flatten()
