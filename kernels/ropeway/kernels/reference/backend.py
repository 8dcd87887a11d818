"""The kernel interface in plain torch, computing in float32."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from ropeway.kernels.eight_bit import quantize, restore
from ropeway.kernels.expert_stack import stack_experts
from ropeway.kernels.interface import (
    BLOCK_TOKENS,
    MIN_LENGTH,
    Activation,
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
    SampleBatch,
)
from ropeway.kernels.lora import PANEL, Entry, Replacement, Segments, Tile, Update
from ropeway.kernels.reference import encoder, recurrent, sampler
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

    def pack_experts(self, weights: Iterable[Tensor | Weight], count: int) -> Linear:
        return stack_experts(map(self.pack, weights), count, self.allocate)

    def unpack(self, layer: Linear, outputs: slice) -> Weight:
        return Weight(layer.weight[outputs])

    def embed(self, ids: Tensor, table: Linear) -> Tensor:
        return table.weight[ids]

    def take(self, x: Tensor, rows: Tensor, out: Tensor | None = None) -> Tensor:
        return x[rows] if out is None else out.copy_(x[rows])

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

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> Routing:
        chosen = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]
        weights = logits.gather(1, chosen).softmax(1) if renormalize else logits.softmax(1).gather(1, chosen)
        experts, pairs = chosen.flatten().sort(stable=True)
        starts = torch.searchsorted(experts, torch.arange(logits.shape[1] + 1, device=self.device))
        rows = pairs.argsort().view(-1, top_k)
        return Routing(weights, rows.int(), (pairs // top_k).int(), experts.int(), starts.int())

    def expert_linear(self, x: Tensor, layer: Linear, routing: Routing, by_token: bool = False) -> Tensor:
        rows = x[routing.tokens] if by_token else x
        parts = rows.split(routing.starts.diff().tolist())
        return torch.cat([part @ weight.T for part, weight in zip(parts, layer.weight, strict=True)])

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

    def gated(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        return x * ACTIVATIONS[activation](gate)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return ACTIVATIONS[activation](x)

    def rope_and_store(
        self, qkv: Tensor, rotary: Tensor, cache: KVCache, batch: Batch, norms: tuple[Norm, Norm] | None = None
    ) -> Tensor:
        _, kv_heads, _, head_dim = cache.keys.shape
        heads = qkv.unflatten(1, (-1, head_dim))
        queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        if norms is not None:
            queries, keys = self.normalize(queries, norms[0]), self.normalize(keys, norms[1])
        rows = batch.positions if batch.rotary_rows is None else batch.rotary_rows
        queries, keys = encoder.rotate(queries, rotary[rows]), encoder.rotate(keys, rotary[rows])
        blocks = batch.block_tables[batch.slots, batch.positions // BLOCK_TOKENS]
        offsets = batch.positions % BLOCK_TOKENS
        for new, (stored, scales) in zip((keys, values), _halves(cache), strict=True):
            if scales is None:
                stored[blocks, :, offsets] = new.to(stored.dtype)
            else:
                stored[blocks, :, offsets], scales[blocks, :, offsets] = quantize(new, stored.dtype)
        return queries.flatten(1)

    def attention(self, queries: Tensor, cache: KVCache, batch: Batch, window: int | None = None) -> Tensor:
        _, kv_heads, _, head_dim = cache.keys.shape
        out = torch.zeros_like(queries)
        sequences = int(batch.counts.sum())
        for start, end in pairwise(batch.query_starts[: sequences + 1].tolist()):
            positions = batch.positions[start:end, None]
            first = 0 if window is None else max(0, int(positions[0]) + 1 - window)
            seen = torch.arange(first, int(positions[-1]) + 1, device=self.device)
            blocks, offsets = batch.block_tables[batch.slots[start], seen // BLOCK_TOKENS], seen % BLOCK_TOKENS
            keys, values = (
                restore(stored[blocks, :, offsets], None if scales is None else scales[blocks, :, offsets])
                for stored, scales in _halves(cache)
            )
            hidden = seen > positions
            if window is not None:
                hidden |= seen <= positions - window
            grouped = queries[start:end].unflatten(1, (kv_heads, -1, head_dim))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * head_dim**-0.5
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            out[start:end] = torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)
        return out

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


def _halves(cache: KVCache) -> list[tuple[Tensor, Tensor | None]]:
    return [(cache.keys, cache.key_scales), (cache.values, cache.value_scales)]
