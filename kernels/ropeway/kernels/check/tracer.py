"""Finds the distinct calls that a model makes of its back end, so that no family has to list its kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from functools import partial

import torch
from torch import Tensor

from ropeway.kernels.check import adapters, encoders, mixers, products, rowwise, sampling
from ropeway.kernels.check.case import Bench, Call, Case, Strides
from ropeway.kernels.interface import (
    PLAIN_ATTENTION,
    PLAIN_ROUTING,
    Activation,
    AttentionOptions,
    Batch,
    Decay,
    KVCache,
    Linear,
    LoraRows,
    Norm,
    PackedBatch,
    PoolingMode,
    RecurrentState,
    Routing,
    RoutingOptions,
)
from ropeway.kernels.lora import Segments

# The methods of `Kernels` that a forward pass and its head call, and then the others that launch kernels.
# They are checked in this order, so each comes after any that it is made of.
_TRACED = (
    *("embed", "take", "scale", "add", "normalize", "gated", "activate", "linear", "activated_linear", "logits"),
    *("replace_rows", "clamp", "soft_cap", "normalize_heads", "clamped_swiglu"),
    *("add_lora", "adapt_embeddings", "replace_logits", "pad"),
    *("route", "expert_linear", "combine", "self_attention", "convolve", "delta_rule"),
    *("encoder_attention", "pool", "unit_length"),
)
METHODS = (*_TRACED, "sample", "score", "quantized")


class Tracer:
    """Has the methods of `Kernels`, but launches nothing. Each notes its call, and returns an unwritten result."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._calls: dict[object, Call] = {}

    @property
    def calls(self) -> list[Call]:
        return list(self._calls.values())

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Stand in for the back end's methods, since a model's layers hold the back end itself."""
        attributes = vars(self._bench.kernels)
        before = dict(attributes)
        attributes.update({method: getattr(self, method) for method in (*_TRACED, "collective")})
        try:
            yield
        finally:
            attributes.clear()
            attributes.update(before)

    def embed(self, ids: Tensor, table: Linear) -> Tensor:
        self._note("embed", _weights(table), products.embed, table)
        return self._result(len(ids), table.inputs)

    def take(self, x: Tensor, rows: Tensor, out: Tensor | None = None) -> Tensor:
        self._note("take", _width(x), rowwise.take, Strides.of(x), _strides(out))
        return x.new_empty(len(rows), x.shape[1]) if out is None else out

    def scale(self, x: Tensor, factor: float) -> Tensor:
        self._note("scale", _width(x), rowwise.scale, Strides.of(x), factor)
        return self._result(*x.shape)

    def add(self, x: Tensor, other: Tensor) -> Tensor:
        self._note("add", _width(x), rowwise.add, Strides.of(x), Strides.of(other))
        return self._result(*x.shape)

    def replace_rows(self, x: Tensor, source: Tensor, rows: Tensor) -> None:
        self._note("replace_rows", _width(x), rowwise.replace_rows, Strides.of(x), Strides.of(source))

    def clamp(self, x: Tensor, low: float, high: float) -> None:
        self._note("clamp", _width(x), rowwise.clamp, Strides.of(x))

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        self._note("soft_cap", _width(logits), rowwise.soft_cap, Strides.of(logits), cap)

    def normalize_heads(self, x: Tensor, norm: Norm) -> None:
        shape = f"heads of {len(norm.weight)}, {_width(x)}"
        self._note("normalize_heads", shape, rowwise.normalize_heads, Strides.of(x), norm)

    def normalize(self, x: Tensor, norm: Norm, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        self._note("normalize", _width(x), rowwise.normalize, Strides.of(x), norm, _strides(add))
        return self._result(*x.shape)

    def gated(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        self._note("gated", f"{activation}, {_width(x)}", rowwise.gated, Strides.of(x), Strides.of(gate), activation)
        return self._result(*x.shape)

    def clamped_swiglu(self, x: Tensor, gate: Tensor, limit: float, alpha: float) -> Tensor:
        self._note("clamped_swiglu", _width(x), rowwise.clamped_swiglu, Strides.of(x), Strides.of(gate), limit, alpha)
        return self._result(*x.shape)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        self._note("activate", f"{activation}, {_width(x)}", rowwise.activate, Strides.of(x), activation)
        return self._result(*x.shape)

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        self._note("linear", _weights(layer), products.linear, Strides.of(x), layer, self._bench.tokens)
        return self._result(len(x), layer.outputs)

    def activated_linear(self, x: Tensor, layer: Linear, activation: Activation) -> Tensor:
        shape = f"{activation}, {_weights(layer)}"
        self._note("activated_linear", shape, products.activated_linear, Strides.of(x), layer, activation)
        return self.activate(self.linear(x, layer), activation)

    def logits(self, x: Tensor, head: Linear) -> Tensor:
        self._note("logits", _weights(head), products.linear, Strides.of(x), head, self._bench.samples)
        return x.new_empty(len(x), head.outputs, dtype=torch.float32)

    def add_lora(self, out: Tensor, x: Tensor, segments: Segments, rows: LoraRows) -> None:
        shape = f"{x.shape[1]} inputs, {out.shape[1]} outputs"
        self._note("add_lora", shape, adapters.add_lora, Strides.of(out), Strides.of(x), segments._replace(first=0))

    def adapt_embeddings(self, out: Tensor, ids: Tensor, segment: int, rows: LoraRows) -> None:
        self._note("adapt_embeddings", _width(out), adapters.adapt_embeddings, Strides.of(out))

    def replace_logits(self, out: Tensor, x: Tensor, segment: int, rows: LoraRows) -> None:
        shape = f"{x.shape[1]} inputs, {out.shape[1]} outputs"
        self._note("replace_logits", shape, adapters.replace_logits, Strides.of(out), Strides.of(x))

    def pad(self, x: Tensor, columns: int) -> Tensor:
        self._note("pad", _width(x), adapters.pad, Strides.of(x), columns)
        return x.new_empty(len(x), x.stride(0) + columns)[:, : x.shape[1] + columns]

    def route(self, logits: Tensor, top_k: int, renormalize: bool, options: RoutingOptions = PLAIN_ROUTING) -> Routing:
        tokens, experts = logits.shape
        shape = f"{top_k} of {experts} experts"
        self._note("route", shape, rowwise.route, Strides.of(logits), top_k, renormalize, options)
        pairs = logits.new_empty(tokens * top_k, dtype=torch.int32)
        return Routing(self._result(tokens, top_k), pairs.view(tokens, top_k), pairs, pairs, pairs)

    def expert_linear(self, x: Tensor, layer: Linear, routing: Routing, by_token: bool = False) -> Tensor:
        top_k = routing.rows.shape[1]
        self._note("expert_linear", _weights(layer), products.expert_linear, Strides.of(x), layer, top_k, by_token)
        return self._result(len(routing.tokens), layer.outputs)

    def combine(self, x: Tensor, routing: Routing, shared: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
        tokens, top_k = routing.rows.shape
        self._note("combine", _width(x), rowwise.combine, Strides.of(x), top_k, _strides(shared), _strides(gate))
        return self._result(tokens, x.shape[1])

    def self_attention(
        self, qkv: Tensor, rotary: Tensor, cache: KVCache, batch: Batch, options: AttentionOptions = PLAIN_ATTENTION
    ) -> Tensor:
        _, kv_heads, _, head_dim = cache.keys.shape
        heads = qkv.shape[1] // head_dim - 2 * kv_heads * options.stores
        shape = f"{heads} query heads and {kv_heads} KV heads of {head_dim}, {str(cache.keys.dtype)[6:]} cache"
        like = KVCache(cache.keys, cache.values)  # Whose block table it has makes no other kernel.
        two_tables = batch.rotary_rows is not None
        arguments = Strides.of(qkv), like, options, two_tables, batch.drafts, batch.last_seen is not None
        self._note("self_attention", shape, mixers.self_attention, *arguments)
        return self._result(len(qkv), heads * head_dim)

    def encoder_attention(
        self, qkv: Tensor, heads: int, batch: PackedBatch, rotary: Tensor | None = None, reach: int | None = None
    ) -> Tensor:
        width = qkv.shape[1] // 3
        shape = f"{heads} heads of {width // heads}" + ("" if reach is None else f", a reach of {reach}")
        self._note("encoder_attention", shape, encoders.attention, Strides.of(qkv), heads, rotary is not None, reach)
        return self._result(len(qkv), width)

    def pool(self, x: Tensor, starts: Tensor, skipped: Tensor, modes: tuple[PoolingMode, ...]) -> Tensor:
        self._note("pool", f"{', '.join(modes)}, {_width(x)}", encoders.pool, Strides.of(x), modes)
        return self._result(len(skipped), len(modes) * x.shape[1])

    def unit_length(self, x: Tensor) -> Tensor:
        self._note("unit_length", _width(x), rowwise.unit_length, Strides.of(x))
        return x.new_empty(x.shape, dtype=torch.float32)

    def convolve(self, x: Tensor, weight: Tensor, state: RecurrentState, batch: Batch) -> Tensor:
        self._note("convolve", _width(x), mixers.convolve, Strides.of(x), len(weight), state, batch.drafts)
        return self._result(*x.shape)

    def delta_rule(self, qkv: Tensor, gates: Tensor, decay: Decay, state: RecurrentState, batch: Batch) -> Tensor:
        _, heads, key_dim, value_dim = state.memories.shape
        shape = f"{heads} heads of {key_dim} by {value_dim}"
        self._note("delta_rule", shape, mixers.delta_rule, Strides.of(qkv), Strides.of(gates), state, batch.drafts)
        return self._result(len(qkv), heads * value_dim)

    def collective(self, operation: Callable[[Tensor, Tensor], None], x: Tensor, width: int | None = None) -> Tensor:
        return x if width is None else x.new_empty(len(x), width)

    def note_sampling(self, logits: Tensor, table_width: int) -> None:
        for method, cases in (("sample", sampling.sample), ("score", sampling.score)):
            self._note(method, f"a vocabulary of {logits.shape[1]}", cases, Strides.of(logits), table_width)

    def note_quantizing(self, inputs: int) -> None:
        """A CPU has a kernel for `--quantize int4`, which ran while the model was loaded."""
        if self._bench.kernels.quantize == "int4" and not self._bench.on_gpu:
            self._note("quantized", f"int4, {inputs} inputs", products.quantized, inputs)

    def _note(self, method: str, shape: str, cases: Callable[..., Iterator[Case]], *arguments: object) -> None:
        call = Call(method, shape, partial(cases, self._bench, *arguments))
        self._calls.setdefault((method, _signature(arguments)), call)

    def _result(self, rows: int, width: int) -> Tensor:
        return torch.empty(rows, width, dtype=self._bench.kernels.dtype, device=self._bench.device)


def _signature(value: object) -> object:
    """Return all of a value that can choose a kernel or its build, which leaves out what its tensors hold."""
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.stride(), int(value.storage_offset()) % 16
    if is_dataclass(value):
        value = tuple(vars(value).values())
    return tuple(map(_signature, value)) if isinstance(value, tuple) else value


def _strides(x: Tensor | None) -> Strides | None:
    return None if x is None else Strides.of(x)


def _width(x: Tensor) -> str:
    return f"rows of {x.shape[1]}"


def _weights(layer: Linear) -> str:
    groups = f" in groups of {layer.group}" if layer.format in ("int4", "fp4", "uint8") else ""
    return f"{layer.format} weights{groups}, {layer.inputs} inputs, {layer.outputs} outputs"
