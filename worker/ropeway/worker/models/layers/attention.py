"""Self-attention over the paged KV cache, with grouped queries."""

from dataclasses import replace

import torch
from torch import Tensor

from ropeway.kernels.interface import AttentionOptions, Batch, KVCache, Norm, RecurrentState
from ropeway.worker.loading.loader import Loader, Modules
from ropeway.worker.models.architecture import LayerShape, ModelConfig
from ropeway.worker.models.layers.key_balance import balanced_norms, balancing_gains, norm_divisors
from ropeway.worker.models.layers.projection import Heads, Layout, Shard, project_output
from ropeway.worker.models.layers.spanning_norms import SpanningNorms
from ropeway.worker.models.rotary import channel_order
from ropeway.worker.models.rotary_tables import RotaryTables


class Attention:
    """A `Mixer`."""

    def __init__(
        self,
        config: ModelConfig,
        shape: LayerShape,
        loader: Loader,
        shard: Shard,
        tables: RotaryTables,
        input_norm: Norm | None,
        key_source: "Attention | None" = None,
    ) -> None:
        """`config` is the layer's own. `input_norm` precedes the layer, and its gain tells how large the inputs are.

        With a `key_source` the layer has only queries, and attends over the cache that the source has filled.
        """
        self._shard = shard
        self._rotary = tables.rotary(config)
        self._always_causal = shape.always_causal
        device = shard.kernels.device
        query_width = config.heads * config.head_dim
        self._gate_width = query_width // shard.ranks.size if config.attention_gate else 0
        qkv = _layout(config, shape)

        norms = _qk_norms(config, loader, has_keys=key_source is None)
        self._key_divisors: Tensor | None = None  # A layer that reads these keys must multiply its queries alike.
        input_gain = input_norm.weight if input_norm else torch.ones(config.hidden_size, device=device)
        int8_cache = shard.kernels.kv_dtype == torch.int8
        if key_source:
            self._key_divisors = key_source._key_divisors
        elif int8_cache and norms:
            self._key_divisors = norm_divisors(config, loader, qkv, input_gain, norms[1])
        elif int8_cache and config.qkv_bias:
            qkv = replace(qkv, gains=balancing_gains(config, loader, qkv, input_gain))
        if norms and self._key_divisors is not None:
            norms = balanced_norms(*norms, self._key_divisors)
        self._spanning_norms = SpanningNorms(norms, qkv, shard) if norms and config.norms_span_heads else None

        self._value_norm = None
        self._value_width = max(1, config.kv_heads // shard.ranks.size) * config.head_dim
        if config.value_norm and not key_source:
            self._value_norm = Norm(torch.ones(config.head_dim, device=device), config.norm_eps)
        sinks = None
        if config.names.sinks:
            sinks = loader.floats(config.names.sinks, config.heads)[shard.ranks.share(config.heads)].clone()
        self._options = AttentionOptions(
            norms=None if config.norms_span_heads else norms,
            window=config.window,
            sinks=sinks,
            query_scales=tables.query_scales,
            stores=key_source is None,
        )
        self._qkv = shard.load(loader, qkv)
        out = Modules((config.names.attention_out,), (config.hidden_size,), query_width, config.attention_out_bias)
        self._out = shard.load(loader, shard.row_parallel(out))

    def __call__(self, x: Tensor, cache: KVCache | RecurrentState, batch: Batch, rows: Tensor | None) -> Tensor:
        """If the batch already `attends_for_samples`, then `x` has only those rows, and the layer stores no keys."""
        assert isinstance(cache, KVCache)
        only_samples = batch.attends_for_samples
        kernels = self._shard.kernels
        if cache.block_tables is not None:
            batch = replace(batch, block_tables=cache.block_tables)
        if rows is not None:
            batch = replace(batch, attends_for_samples=True)
        if self._always_causal and batch.last_seen is not None:
            batch = replace(batch, last_seen=None)
        qkv, gate = self._qkv(x, batch.lora), None
        if self._gate_width:
            qkv, gate = qkv[:, : -self._gate_width], qkv[:, -self._gate_width :]
        if self._spanning_norms:
            qkv = self._spanning_norms(qkv)
        if self._value_norm:
            kernels.normalize_heads(qkv[:, -self._value_width :], self._value_norm)
        if only_samples:  # Each query goes back to its own row, and the other rows' results are dropped.
            assert batch.sample_numbers is not None
            qkv = kernels.take(qkv, batch.sample_numbers)
        attended = kernels.self_attention(qkv, self._rotary, cache, batch, self._options)
        if only_samples:
            attended = kernels.take(attended, batch.sample_rows)
        if gate is not None:
            attended = kernels.gated(attended, gate, "sigmoid")
        return project_output(self._shard, self._out, attended, batch, rows)

    def replay_drafts(self, cache: KVCache | RecurrentState, batch: Batch) -> None:
        """Every draft's keys were stored, and those of a rejected one are overwritten, so there is nothing to add."""


def _layout(config: ModelConfig, shape: LayerShape) -> Layout:
    """Return the layout of the one matrix that gives the queries, any keys and values, and any gates."""
    names = config.names.qkv
    queries, keys = Heads(config.heads, config.head_dim), Heads(config.kv_heads, config.head_dim)
    query_width, kv_width = config.heads * config.head_dim, config.kv_heads * config.head_dim
    if shape.key_source is not None:
        return Layout(Modules(names[:1], (query_width,), config.hidden_size, config.qkv_bias), (queries,))
    stored = (*names[:2], *names[1:2]) if shape.keys_are_values else names
    widths = [query_width * (1 + config.attention_gate), kv_width, kv_width]
    return Layout(
        Modules.of(stored, widths, config.hidden_size, bias=config.qkv_bias),
        sections=(queries, keys, keys, *[queries] * config.attention_gate),
        order=_row_order(config),
    )


def _qk_norms(config: ModelConfig, loader: Loader, has_keys: bool) -> tuple[Norm, Norm] | None:
    """Return any norms of queries and of keys. A layer without keys has that of its queries twice."""
    if not config.names.qk_norms:
        return None

    def norm(name: str, heads: int) -> Norm:
        width = config.head_dim * (heads if config.norms_span_heads else 1)
        stored = loader.norm(name, width, config.norm_eps, offset=config.norm_offset)
        channels = torch.tensor(channel_order(config.rope, config.head_dim)).to(stored.weight.device)
        return replace(stored, weight=stored.weight.view(-1, config.head_dim)[:, channels].flatten())

    query_name, key_name = config.names.qk_norms
    query_norm = norm(query_name, config.heads)
    return query_norm, norm(key_name, config.kv_heads) if has_keys else query_norm


def _row_order(config: ModelConfig) -> Tensor | None:
    """Return the stored rows as queries, keys, values and any gates, or None if they are stored so.

    A checkpoint stores each head's gate after its query.
    """
    channels = torch.tensor(channel_order(config.rope, config.head_dim))
    if not config.attention_gate and torch.equal(channels, torch.arange(config.head_dim)):
        return None
    query_heads = config.heads * (1 + config.attention_gate)
    heads = torch.arange((query_heads + 2 * config.kv_heads) * config.head_dim).view(-1, config.head_dim)
    queries, keys, values = heads.split([query_heads, config.kv_heads, config.kv_heads])
    queries, gates = (queries[::2], queries[1::2]) if config.attention_gate else (queries, queries[:0])
    return torch.cat([queries[:, channels], keys[:, channels], values, gates]).flatten()
