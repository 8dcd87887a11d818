"""The kernel interface on the host processor. Activations are float32; the cache is float16 or int8."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ropeway.kernels import four_bit
from ropeway.kernels.cpu import (
    activations,
    attention,
    encoder_attention,
    experts,
    int16,
    linear,
    logprobs,
    lora,
    packing,
    pooling,
    quantize,
    recurrent,
    rowwise,
    sampler,
)
from ropeway.kernels.cpu.arm import INT8_RUN
from ropeway.kernels.cpu.attention_plan import ALL_ROWS, plan_attention, plan_words
from ropeway.kernels.cpu.attention_tile import MAX_HEAD_DIM
from ropeway.kernels.cpu.launcher import Launcher, or_empty, strided
from ropeway.kernels.cpu.memory import Arena, borrowed
from ropeway.kernels.cpu.products import Products
from ropeway.kernels.cpu.sampler_blocks import parts_of, work_floats
from ropeway.kernels.cpu.tasks import stretches
from ropeway.kernels.cpu.vector import LANES
from ropeway.kernels.expert_stack import stack_experts
from ropeway.kernels.interface import (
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
    UnsupportedError,
)
from ropeway.kernels.lora import MAX_RANK, PANEL, Segments
from ropeway.kernels.sampling import Sampled, SamplingTable
from ropeway.kernels.weight import Weight, as_weight

_NO_WINDOW = 1 << 40
_QUANTIZED_AT_ONCE = 1 << 20  # Weights, of which a float32 copy is made.
_NO_DRAFTS = torch.zeros(1, dtype=torch.int32)


class CpuKernels(Kernels):
    name = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32
    lora_dtype = torch.float16
    exact = True

    def __init__(self, threads: int, *, kv_dtype: torch.dtype | None = None, quantize: str | None = None) -> None:
        if kv_dtype == torch.float8_e4m3fn:
            raise UnsupportedError("--kv-dtype fp8 needs a GPU: on a CPU, use --kv-dtype int8")
        self.kv_dtype, self.quantize = kv_dtype or torch.float16, quantize
        self.cache_layout = f"keys in runs of {INT8_RUN}" if kv_dtype == torch.int8 else ""
        self._weights = Arena()
        self._launcher = Launcher(threads)
        self._products = Products(self._launcher)

    def check_attention(self, heads: int, kv_heads: int, head_dim: int) -> None:
        if head_dim % LANES or head_dim > MAX_HEAD_DIM:
            needed = f"a multiple of {LANES}, up to {MAX_HEAD_DIM}"
            raise UnsupportedError(f"head_dim is {head_dim}, but the CPU kernels need {needed}")

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return Arena().take(shape, dtype)

    def quantized(self, matrix: Tensor, sample: Tensor | None = None) -> Weight:
        if self.quantize != "int4":
            return as_weight(matrix, self.quantize, self.device)
        (outputs, inputs), values = matrix.shape, torch.empty(matrix.shape, dtype=torch.uint8)
        scales, zeros = torch.empty(2, outputs, -(-inputs // four_bit.GROUP))
        input_scales = four_bit.input_scales(matrix if sample is None else sample)
        step = max(1, _QUANTIZED_AT_ONCE // inputs)
        for *results, rows in zip(*(each.split(step) for each in (values, scales, zeros, matrix)), strict=True):
            operands = *results, rows.float().contiguous(), input_scales, inputs
            self._launcher.launch(quantize.quantize_int4, len(rows), *operands, scratch_floats=quantize.SCRATCH_FLOATS)
        return Weight(values, scales, zeros, four_bit.GROUP, input_scales=input_scales)

    def pack(self, weight: Tensor | Weight, bias: Tensor | None = None) -> Linear:
        return packing.pack(self._as_weight(weight), bias, self._weights.take)

    def pack_for_many_rows(self, matrix: Tensor, bias: Tensor | None = None) -> Linear:
        if len(matrix) < int16.FEWEST_OUTPUTS:
            return self.pack(Weight(matrix), bias)
        rounded = self._products.round_blocks(matrix.float().contiguous(), LANES)
        return packing.pack_int16(*rounded, matrix.shape, bias, self._weights.take)

    def pack_experts(self, weights: Iterable[Tensor | Weight], count: int, biases: Tensor | None = None) -> Linear:
        pack = partial(packing.pack, allocate=lambda shape, dtype: torch.empty(shape, dtype=dtype))
        return stack_experts(pack, map(self._as_weight, weights), biases, count, self._weights.take)

    def unpack(self, layer: Linear, outputs: slice) -> Weight:
        return packing.unpack(layer, outputs)

    def embed(self, ids: Tensor, table: Linear) -> Tensor:
        out, source = self._launcher.new(len(ids), table.inputs), (table.weight, or_empty(table.scales), table.inputs)
        tasks = len(ids) * stretches(table.inputs)
        self._launcher.launch(linear.embed, tasks, *strided(out), ids, *source, scratch_floats=LANES)
        return out

    def take(self, x: Tensor, rows: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = self._launcher.new(len(rows), x.shape[1]).view(x.dtype)
        self._launcher.by_stretches(rowwise.take, *out.shape, *strided(out), *strided(x), rows)
        return out

    def replace_rows(self, x: Tensor, source: Tensor, rows: Tensor) -> None:
        self._launcher.by_stretches(rowwise.replace_rows, *x.shape, *strided(x), *strided(source), rows)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        out = self._launcher.new(*x.shape)
        self._launcher.by_stretches(rowwise.scale_rows, *out.shape, out, *strided(x), float(factor))
        return out

    def add(self, x: Tensor, other: Tensor) -> Tensor:
        out = self._launcher.new(*x.shape)
        self._launcher.by_stretches(rowwise.add_rows, *out.shape, out, *strided(x), *strided(other))
        return out

    def clamp(self, x: Tensor, low: float, high: float) -> None:
        self._launcher.by_stretches(activations.clamp, *x.shape, *strided(x), float(low), float(high))

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        self._launcher.by_stretches(activations.soft_cap, *logits.shape, *strided(logits), float(cap))

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return self._products.dense(x, layer)

    def activated_linear(self, x: Tensor, layer: Linear, activation: Activation) -> Tensor:
        return self._products.dense(x, layer, activations.NUMBERS[activation])

    def logits(self, x: Tensor, head: Linear) -> Tensor:
        return self.linear(x, head)

    def add_lora(self, out: Tensor, x: Tensor, segments: Segments, rows: LoraRows) -> None:
        inputs, count = x.shape[1], len(rows.tiles) * segments.total
        shrunk, scratch = self._launcher.new(count, lora.SHRUNK_FLOATS), lora.scratch_floats(inputs, segments.widest)
        # Only the kernel knows which tiles and segments are in use, so each is shared among all the threads.
        operands = (
            *strided(out),
            *strided(x),
            inputs,
            *_adapters(rows),
            segments.first,
            segments.total,
            self._launcher.threads,
        )
        for expands in (0, 1):
            self._launcher.launch(
                lora.add_lora, count * self._launcher.threads, *operands, shrunk, expands, scratch_floats=scratch
            )

    def adapt_embeddings(self, out: Tensor, ids: Tensor, segment: int, rows: LoraRows) -> None:
        operands = *strided(out), out.shape[1], ids, *_adapters(rows), segment, self._launcher.threads
        self._launcher.launch(
            lora.adapt_embeddings, len(rows.tiles) * self._launcher.threads, *operands, scratch_floats=PANEL + MAX_RANK
        )

    def replace_logits(self, out: Tensor, x: Tensor, segment: int, rows: LoraRows) -> None:
        operands = *strided(out), *strided(x), x.shape[1], *_adapters(rows), segment, self._launcher.threads
        scratch = lora.scratch_floats(x.shape[1], lora.REPLACED_AT_ONCE)
        self._launcher.launch(
            lora.replace_logits, len(rows.tiles) * self._launcher.threads, *operands, scratch_floats=scratch
        )

    def pad(self, x: Tensor, columns: int) -> Tensor:
        out = self._launcher.new(len(x), x.shape[1] + columns)
        self._launcher.by_stretches(rowwise.pad, *out.shape, out, *strided(x), x.shape[1])
        return out

    def route(self, logits: Tensor, top_k: int, renormalize: bool, options: RoutingOptions = PLAIN_ROUTING) -> Routing:
        tokens, count = logits.shape
        chosen, rows, row_tokens, row_experts = (self._launcher.new(tokens, top_k).view(torch.int32) for _ in range(4))
        weights, starts = self._launcher.new(tokens, top_k), self._launcher.new(1, count + 1).view(torch.int32)[0]
        choice = chosen, weights, *strided(logits), count, top_k, int(renormalize)
        if options.sigmoid_bias is None:
            self._launcher.launch(experts.choose, tokens, *choice, scratch_floats=2 * count)
        else:
            rule = options.sigmoid_bias, options.groups, options.top_groups
            self._launcher.launch(
                experts.choose_by_sigmoid, tokens, *choice, *rule, scratch_floats=2 * (count + options.groups)
            )
        if options.scales is not None:
            self._launcher.launch(experts.scale_weights, 1, weights, chosen, tokens * top_k, options.scales)
        self._launcher.launch(
            experts.sort, 1, rows, row_tokens, row_experts, starts, chosen, tokens * top_k, count, top_k
        )
        return Routing(weights, rows, row_tokens.view(-1), row_experts.view(-1), starts)

    def expert_linear(self, x: Tensor, layer: Linear, routing: Routing, by_token: bool = False) -> Tensor:
        if by_token:  # A tile's rows must be evenly spaced.
            x = self.take(x, routing.tokens)
        return self._products.by_expert(x, layer, routing)

    def combine(self, x: Tensor, routing: Routing, shared: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
        (tokens, top_k), width = routing.rows.shape, x.shape[1]
        out = self._launcher.new(tokens, width)
        routed = *strided(x), routing.rows, routing.weights, top_k
        tasks = tokens * stretches(width)
        self._launcher.launch(experts.combine, tasks, out, width, *routed, *_optional(shared, x), *_optional(gate, x))
        return out

    def normalize(self, x: Tensor, norm: Norm, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = self._launcher.new(*x.shape)
        operands = *strided(out), *strided(x), *_optional(add, x), norm.weight, float(norm.eps)
        if norm.bias is None:
            self._launcher.launch(rowwise.rms_norm, *x.shape, *operands)
        else:
            self._launcher.launch(rowwise.layer_norm, *x.shape, *operands, norm.bias)
        return out

    def normalize_heads(self, x: Tensor, norm: Norm) -> None:
        heads = x.shape[1] // len(norm.weight)
        self._launcher.launch(
            rowwise.norm_heads, len(x), heads, len(norm.weight), *strided(x), norm.weight, float(norm.eps)
        )

    def gated(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        out = self._launcher.new(*x.shape)
        operands = out, *strided(x), *strided(gate), activations.NUMBERS[activation]
        self._launcher.by_stretches(activations.gated, *out.shape, *operands)
        return out

    def clamped_swiglu(self, x: Tensor, gate: Tensor, limit: float, alpha: float) -> Tensor:
        out = self._launcher.new(*x.shape)
        operands = out, *strided(x), *strided(gate), float(limit), float(alpha)
        self._launcher.by_stretches(activations.clamped_swiglu, *out.shape, *operands)
        return out

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        out = self._launcher.new(*x.shape)
        self._launcher.by_stretches(activations.activate, *out.shape, out, *strided(x), activations.NUMBERS[activation])
        return out

    def rope_and_store(
        self, qkv: Tensor, rotary: Tensor, cache: KVCache, batch: Batch, options: AttentionOptions = PLAIN_ATTENTION
    ) -> Tensor:
        tokens, (_, kv_heads, _, head_dim) = qkv.shape[0], cache.keys.shape
        kv_heads *= options.stores
        heads = qkv.shape[1] // head_dim - 2 * kv_heads
        queries, keys = qkv[:, : heads * head_dim], qkv[:, heads * head_dim : (heads + kv_heads) * head_dim]
        for part, norm in zip((queries, keys), options.norms or (), strict=False):
            self.normalize_heads(part, norm)
        rows = batch.positions if batch.rotary_rows is None else batch.rotary_rows
        operands = heads, kv_heads, head_dim, *strided(qkv), rotary, rows, *_cache(cache), batch.positions
        self._launcher.launch(rowwise.rope_and_store, tokens, *operands, *_block_tables(batch))
        if options.query_scales is not None:
            scaled = *strided(queries), options.query_scales, batch.positions
            self._launcher.by_stretches(rowwise.scale_by_position, *queries.shape, *scaled)
        return queries

    def attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, options: AttentionOptions = PLAIN_ATTENTION
    ) -> Tensor:
        (tokens, width), (_, kv_heads, _, head_dim) = queries.shape, cache.keys.shape
        group, window, threads = width // head_dim // kv_heads, options.window or _NO_WINDOW, self._launcher.threads
        sizes = attention.Sizes.of(batch, kv_heads, group, head_dim, window, threads)
        out = self._launcher.new(tokens, width)
        partials = self._launcher.new(sizes.partials, group * sizes.state_floats)
        plan = self._launcher.new(1, plan_words(tokens, sizes.runs, sizes.tasks)).view(torch.int32)
        last_seen = batch.positions if batch.last_seen is None else batch.last_seen
        self._launcher.launch(
            plan_attention,
            1,
            *(plan, tokens, sizes.runs, sizes.tasks, threads, sizes.job_tokens, sizes.partials, kv_heads, group),
            *(batch.sample_rows, len(batch.sample_rows) if batch.attends_for_samples else ALL_ROWS),
            *(batch.counts, batch.query_starts, batch.positions, last_seen, *_block_tables(batch), window),
            scratch_floats=2 * tokens,
        )
        results = partials, kv_heads, group, head_dim, or_empty(options.sinks), int(options.sinks is not None), out
        self._launcher.launch(
            attention.attend,
            sizes.tasks,
            *(plan, tokens, sizes.runs, sizes.tasks // threads, *results),
            *(*strided(queries), *_cache(cache), *_block_tables(batch)),
            scratch_floats=sizes.scratch_floats,
        )
        merging = threads, plan, tokens, *results
        self._launcher.launch(attention.merge_partials, threads, *merging, scratch_floats=sizes.state_floats)
        return out

    def encoder_attention(
        self, qkv: Tensor, heads: int, batch: PackedBatch, rotary: Tensor | None = None, reach: int | None = None
    ) -> Tensor:
        tokens, head_dim = len(qkv), qkv.shape[1] // (3 * heads)
        reach, stride = batch.longest if reach is None else reach, head_dim + -head_dim % LANES
        gathered, out = self._launcher.new(2 * heads * tokens, stride), self._launcher.new(tokens, heads * head_dim)
        operands = tokens, heads, head_dim, stride, gathered, *strided(qkv)
        self._launcher.launch(
            encoder_attention.gather_heads, tokens, *operands, *_optional(rotary, qkv), batch.positions
        )
        self._launcher.launch(
            encoder_attention.attend_packed,
            heads * stretches(tokens, encoder_attention.TASK_ROWS),
            *(*operands, out, batch.starts, len(batch.skipped), reach),
            scratch_floats=encoder_attention.scratch_floats(head_dim, stride, batch.longest),
        )
        return out

    def pool(self, x: Tensor, starts: Tensor, skipped: Tensor, modes: tuple[PoolingMode, ...]) -> Tensor:
        width = x.shape[1]
        out = self._launcher.new(len(skipped), len(modes) * width)
        tasks = len(skipped) * stretches(width, pooling.COLUMNS)
        for place, mode in enumerate(modes):
            part = strided(out[:, place * width :])
            self._launcher.launch(
                pooling.pool, tasks, width, *part, *strided(x), starts, skipped, pooling.NUMBERS[mode]
            )
        return out

    def unit_length(self, x: Tensor) -> Tensor:
        out = self._launcher.new(*x.shape)
        self._launcher.launch(pooling.unit_length, *x.shape, out, *strided(x))
        return out

    def convolve(self, x: Tensor, weight: Tensor, state: RecurrentState, batch: Batch) -> Tensor:
        out, (taps, channels) = self._launcher.new(*x.shape), weight.shape
        sequences = batch.decodes + batch.chunks
        # Not every sequence has as many rows, so each is shared among all the threads.
        parts = max(stretches(channels, recurrent.MOST_CHANNELS_PER_TASK), self._parts(1, channels))
        operands = out, *strided(x), weight, *strided(state.inputs), channels, taps, parts
        self._launcher.launch(recurrent.convolve, sequences * parts, *operands, *_sequences(batch))
        return out

    def delta_rule(self, qkv: Tensor, gates: Tensor, decay: Decay, state: RecurrentState, batch: Batch) -> Tensor:
        _, heads, key_dim, value_dim = state.memories.shape
        out = self._launcher.new(qkv.shape[0], heads * value_dim)
        parts = self._parts(heads, value_dim)
        self._launcher.launch(
            recurrent.delta_rule,
            (batch.decodes + batch.chunks) * heads * parts,
            *(out, *strided(qkv), *strided(gates), decay.rate, decay.bias, *strided(state.memories)),
            *((qkv.shape[1] - heads * value_dim) // (2 * key_dim), heads, key_dim, value_dim, parts),
            *_sequences(batch),
            scratch_floats=(1 + key_dim) * value_dim,
        )
        return out

    def sample(self, logits: Tensor, table: SamplingTable, samples: SampleBatch) -> Sampled:
        rows, vocab = logits.shape
        out, scratch = Sampled.allocate(rows, self.device), sampler.scratch_floats(vocab)
        inputs = out.tokens, *strided(logits)
        state = table.float_params, table.int_params, table.token_stats, *strided(table.bias), table.last_tokens
        slots = samples.slots
        masks = _masks(samples)
        operands = *inputs, samples.positions, slots, *state, *masks
        self._in_stages(sampler.choose, sampler.STAGES, logits, *operands, scratch=scratch)
        self._write_logprobs(out, logits, table, slots, out.tokens)
        return out

    def score(self, logits: Tensor, table: SamplingTable, slots: Tensor, tokens: Tensor) -> Sampled:
        out = Sampled.allocate(len(logits), self.device)
        self._write_logprobs(out, logits, table, slots, tokens)
        return out

    def collective(self, operation: Callable[[Tensor, Tensor], None], x: Tensor, width: int | None = None) -> Tensor:
        out = x if width is None else self._launcher.new(len(x), width)
        if len(x):
            self._launcher.call(partial(operation, borrowed(out), borrowed(x)))
        return out

    def compile(self, step: Callable[[Input], Output]) -> Callable[[Input], Output]:
        return self._launcher.compile(step)

    def _as_weight(self, matrix: Tensor | Weight) -> Weight:
        return matrix if isinstance(matrix, Weight) else self.quantized(matrix)

    def _write_logprobs(
        self, out: Sampled, logits: Tensor, table: SamplingTable, slots: Tensor, tokens: Tensor
    ) -> None:
        results = out.logprobs, out.top_ids, out.top_logprobs
        inputs = *strided(tokens), *strided(logits), slots, table.int_params
        self._in_stages(logprobs.logprobs, logprobs.STAGES, logits, *results, *inputs)

    def _in_stages(
        self, kernel: Callable[..., None], stages: dict[int, bool], logits: Tensor, *arguments: Any, scratch: int = 0
    ) -> None:
        """Launch a kernel over rows of logits: whole, or stage by stage if threads must share a row."""
        rows, vocab = logits.shape
        parts = parts_of(rows, vocab, self._launcher.threads)
        if parts == 1:
            scratch += work_floats(1, vocab)
            self._launcher.launch(kernel, rows, sum(stages), 1, logits, 0, *arguments, scratch_floats=scratch)
            return
        work = self._launcher.new(rows, work_floats(parts, vocab))
        for stage, is_shared in stages.items():
            tasks = rows * parts if is_shared else rows
            self._launcher.launch(kernel, tasks, stage, parts, *strided(work), *arguments, scratch_floats=scratch)

    def _parts(self, items: int, width: int) -> int:
        """Return how many tasks share the columns of each item, so that every thread has a task."""
        return min(-(-self._launcher.threads // max(1, items)), -(-width // LANES))


def _adapters(rows: LoraRows) -> tuple[Tensor, Tensor, Tensor]:
    return rows.pool, rows.pool.view(torch.int32), rows.tiles


def _optional(x: Tensor | None, stand_in: Tensor) -> tuple[Tensor, int, int]:
    """Return a matrix, and whether there is one."""
    return *strided(stand_in if x is None else x), int(x is not None)


def _masks(samples: SampleBatch) -> tuple[Tensor, Tensor, int]:
    """A batch without masks passes pointers of the same type, so that one compiled kernel serves both."""
    if samples.mask_numbers is None or samples.masks is None:
        return samples.slots, samples.slots, 0
    return samples.mask_numbers, *strided(samples.masks)


def _drafted(batch: Batch) -> Tensor:
    """Its first entry is the number of decodes that may have drafts."""
    return batch.counts if batch.drafts else _NO_DRAFTS


def _sequences(batch: Batch) -> tuple[Tensor, ...]:
    return batch.query_starts, batch.positions, batch.slots, _drafted(batch)


def _cache(cache: KVCache) -> tuple[Tensor, ...]:
    return cache.keys, cache.values, or_empty(cache.key_scales), or_empty(cache.value_scales)


def _block_tables(batch: Batch) -> tuple[Tensor, Tensor, int]:
    return batch.slots, *strided(batch.block_tables)
