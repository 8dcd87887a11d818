"""The kernel interface in plain torch, computing in float32."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ropeway.kernels.expert_stack import one_expert, stack_experts
from ropeway.kernels.interface import (
    MIN_LENGTH,
    NO_ROW,
    PLAIN_ATTENTION,
    PLAIN_ROUTING,
    Activation,
    AttentionOptions,
    Batch,
    Decay,
    Input,
    Kernels,
    KVCache,
    Linear,
    LoraRows,
    Norm,
    Output,
    PackedBatch,
    PoolingMode,
    RecurrentState,
    Routing,
    RoutingOptions,
    SampleBatch,
)
from ropeway.kernels.lora import PANEL, Entry, Replacement, Segments, Tile, Update
from ropeway.kernels.reference import attention, encoder, experts, recurrent, sampler
from ropeway.kernels.sampling import Sampled, SamplingTable
from ropeway.kernels.weight import Weight, as_weight

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "gelu_erf": functional.gelu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
}


class ReferenceKernels(Kernels):
    name = "reference"
    dtype = lora_dtype = torch.float32
    exact = False

    def __init__(
        self, device: str | torch.device = "cpu", kv_dtype: torch.dtype = torch.float32, quantize: str | None = None
    ) -> None:
        self.device = torch.device(device)
        self.kv_dtype, self.quantize = kv_dtype, quantize

    def check_attention(self, heads: int, kv_heads: int, head_dim: int) -> None:
        pass

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def pack(self, weight: Tensor | Weight, bias: Tensor | None = None) -> Linear:
        bias = None if bias is None else bias.to(self.device, self.dtype)
        matrix = as_weight(weight, self.quantize, self.device).restore()
        return Linear(matrix.to(self.device), bias, *matrix.shape)

    def pack_experts(self, weights: Iterable[Tensor | Weight], count: int, biases: Tensor | None = None) -> Linear:
        return stack_experts(self.pack, weights, biases, count, self.allocate)

    def unpack(self, layer: Linear, outputs: slice) -> Weight:
        return Weight(layer.weight[outputs])

    def embed(self, ids: Tensor, table: Linear) -> Tensor:
        return table.weight[ids]

    def take(self, x: Tensor, rows: Tensor, out: Tensor | None = None) -> Tensor:
        return x[rows] if out is None else out.copy_(x[rows])

    def replace_rows(self, x: Tensor, source: Tensor, rows: Tensor) -> None:
        x.copy_(torch.where(rows[:, None] == NO_ROW, x, source[rows]))

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return functional.linear(x, layer.weight, layer.bias)

    def logits(self, x: Tensor, head: Linear) -> Tensor:
        return self.linear(x, head)

    def add_lora(self, out: Tensor, x: Tensor, segments: Segments, rows: LoraRows) -> None:
        for own_rows, adapter in _tiles(rows):
            for segment in range(segments.first, segments.first + segments.total):
                first, a, b = _update(adapter, segment, x.shape[1])
                out[own_rows, first : first + len(b)] += x[own_rows] @ a.T @ b.T

    def adapt_embeddings(self, out: Tensor, ids: Tensor, segment: int, rows: LoraRows) -> None:
        for own_rows, adapter in _tiles(rows):
            numbers, values = _replacement(adapter, segment, out.shape[1])
            first, a, b = _update(adapter, segment + 1, out.shape[1])
            for row, token in zip(own_rows.tolist(), ids[own_rows].tolist(), strict=True):
                if token in numbers:
                    out[row] = values[numbers == token][0]
                if first <= token < first + len(b):
                    out[row] += b[token - first] @ a

    def replace_logits(self, out: Tensor, x: Tensor, segment: int, rows: LoraRows) -> None:
        for own_rows, adapter in _tiles(rows):
            numbers, values = _replacement(adapter, segment, x.shape[1])
            out[own_rows[:, None], numbers] = x[own_rows] @ values.T

    def route(self, logits: Tensor, top_k: int, renormalize: bool, options: RoutingOptions = PLAIN_ROUTING) -> Routing:
        return experts.route(logits, top_k, renormalize, options)

    def expert_linear(self, x: Tensor, layer: Linear, routing: Routing, by_token: bool = False) -> Tensor:
        rows = x[routing.tokens] if by_token else x
        parts = rows.split(routing.starts.diff().tolist())
        return torch.cat([self.linear(part, one_expert(layer, number)) for number, part in enumerate(parts)])

    def combine(self, x: Tensor, routing: Routing, shared: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
        out = (x[routing.rows] * routing.weights[..., None]).sum(1)
        return out if shared is None else out + shared * (1 if gate is None else gate.sigmoid())

    def normalize(self, x: Tensor, norm: Norm, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        if add is not None:
            x += add
        if norm.bias is not None:
            normed = functional.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.eps)
        else:
            normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
        return normed if out is None else out.copy_(normed)

    def normalize_heads(self, x: Tensor, norm: Norm) -> None:
        heads = x.unflatten(1, (-1, len(norm.weight)))
        self.normalize(heads, norm, out=heads)

    def gated(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        return x * ACTIVATIONS[activation](gate)

    def clamped_swiglu(self, x: Tensor, gate: Tensor, limit: float, alpha: float) -> Tensor:
        gate = gate.clamp(max=limit)
        return (x.clamp(-limit, limit) + 1) * gate * torch.sigmoid(alpha * gate)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return ACTIVATIONS[activation](x)

    def rope_and_store(
        self, qkv: Tensor, rotary: Tensor, cache: KVCache, batch: Batch, options: AttentionOptions = PLAIN_ATTENTION
    ) -> Tensor:
        _, kv_heads, _, head_dim = cache.keys.shape
        heads = qkv.unflatten(1, (-1, head_dim))
        kv_heads *= options.stores
        queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        if options.norms is not None:
            queries, keys = self.normalize(queries, options.norms[0]), self.normalize(keys, options.norms[1])
        rows = batch.positions if batch.rotary_rows is None else batch.rotary_rows
        queries, keys = encoder.rotate(queries, rotary[rows]), encoder.rotate(keys, rotary[rows])
        if options.query_scales is not None:
            queries *= options.query_scales[batch.positions, None, None]
        if options.stores:
            attention.store(keys, values, cache, batch)
        return queries.flatten(1)

    def attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, options: AttentionOptions = PLAIN_ATTENTION
    ) -> Tensor:
        return attention.attend(queries, cache, batch, options)

    def encoder_attention(
        self, qkv: Tensor, heads: int, batch: PackedBatch, rotary: Tensor | None = None, reach: int | None = None
    ) -> Tensor:
        return encoder.attention(qkv, heads, batch, rotary, reach)

    def pool(self, x: Tensor, starts: Tensor, skipped: Tensor, modes: tuple[PoolingMode, ...]) -> Tensor:
        return encoder.pool(x, starts, skipped, modes)

    def unit_length(self, x: Tensor) -> Tensor:
        return functional.normalize(x, dim=1, eps=MIN_LENGTH)

    def convolve(self, x: Tensor, weight: Tensor, state: RecurrentState, batch: Batch) -> Tensor:
        return recurrent.convolve(x, weight, state, batch)

    def delta_rule(self, qkv: Tensor, gates: Tensor, decay: Decay, state: RecurrentState, batch: Batch) -> Tensor:
        return recurrent.delta_rule(qkv, gates, decay, state, batch)

    def sample(self, logits: Tensor, table: SamplingTable, samples: SampleBatch) -> Sampled:
        return sampler.sample(logits, table, samples)

    def score(self, logits: Tensor, table: SamplingTable, slots: Tensor, tokens: Tensor) -> Sampled:
        return sampler.score(logits, table, slots, tokens)

    def compile(self, step: Callable[[Input], Output]) -> Callable[[Input], Output]:
        return step


def _tiles(rows: LoraRows) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the rows of each tile that is used, and the pool from the start of its adapter."""
    for tile in rows.tiles[rows.tiles[:, Tile.COUNT] > 0]:
        yield tile[Tile.ROWS :][: tile[Tile.COUNT]], rows.pool[int(tile[Tile.ADAPTER]) * PANEL :]


def _entry(adapter: Tensor, segment: int) -> list[int]:
    return adapter.view(torch.int32).view(-1, len(Entry))[segment].tolist()


def _update(adapter: Tensor, segment: int, inputs: int) -> Update:
    offset, rank, first, outputs = _entry(adapter, segment)
    a = _from_panels(adapter[offset * PANEL :], rank, inputs)
    return Update(first, a, _from_panels(adapter[offset * PANEL + a.numel() :], outputs, rank))


def _replacement(adapter: Tensor, segment: int, inputs: int) -> Replacement:
    offset, _, _, count = _entry(adapter, segment)
    memory = adapter[offset * PANEL :]
    return Replacement(memory.view(torch.int32)[:count], _from_panels(memory[count + -count % PANEL :], count, inputs))


def _from_panels(memory: Tensor, outputs: int, inputs: int) -> Tensor:
    count = -(-outputs // PANEL)
    panels = memory[: count * inputs * PANEL].view(count, inputs, PANEL)
    return panels.transpose(1, 2).flatten(0, 1)[:outputs]
