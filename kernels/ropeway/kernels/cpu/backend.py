"""The kernel interface on the host processor. Activations are float32; the cache is float16 or int8."""

from collections import OrderedDict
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
from ropeway.kernels.cpu.memory import Arena, Buffers, borrowed
from ropeway.kernels.cpu.only_kernels import Guard
from ropeway.kernels.cpu.program import Program, ThreadPool
from ropeway.kernels.cpu.sampler_blocks import parts_of, work_floats
from ropeway.kernels.cpu.tasks import STRETCH, stretches
from ropeway.kernels.cpu.tile import TILE_ROWS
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

_MAX_PROGRAMS = 256
_NO_WINDOW = 1 << 40
_INPUT_BYTES_PER_TASK = 192 << 10  # A task's rows stay in the second-level cache while its panels pass over them.
_QUANTIZED_AT_ONCE = 1 << 20  # Weights, of which a float32 copy is made.
_NO_SCALES = torch.empty(0)  # For the formats that have none, whose kernels never read it.
_NO_EXPERTS = torch.empty(0, dtype=torch.int32)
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
        self._threads = threads
        self._pool = ThreadPool(threads)
        self._weights = Arena()
        self._buffers = Buffers()
        self._recording: Program | None = None
        self._deferred: Program | None = None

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
            self._launch(quantize.quantize_int4, len(rows), *operands, scratch_floats=quantize.SCRATCH_FLOATS)
        return Weight(values, scales, zeros, four_bit.GROUP, input_scales=input_scales)

    def pack(self, weight: Tensor | Weight, bias: Tensor | None = None) -> Linear:
        return packing.pack(self._as_weight(weight), bias, self._weights.take)

    def pack_experts(self, weights: Iterable[Tensor | Weight], count: int, biases: Tensor | None = None) -> Linear:
        pack = partial(packing.pack, allocate=lambda shape, dtype: torch.empty(shape, dtype=dtype))
        return stack_experts(pack, map(self._as_weight, weights), biases, count, self._weights.take)

    def unpack(self, layer: Linear, outputs: slice) -> Weight:
        return packing.unpack(layer, outputs)

    def embed(self, ids: Tensor, table: Linear) -> Tensor:
        out, source = self._new(len(ids), table.inputs), (table.weight, _scales(table.scales), table.inputs)
        tasks = len(ids) * stretches(table.inputs)
        self._launch(linear.embed, tasks, *_matrix(out), ids, *source, scratch_floats=LANES)
        return out

    def take(self, x: Tensor, rows: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = self._new(len(rows), x.shape[1]).view(x.dtype)
        self._by_stretches(rowwise.take, *out.shape, *_matrix(out), *_matrix(x), rows)
        return out

    def replace_rows(self, x: Tensor, source: Tensor, rows: Tensor) -> None:
        self._by_stretches(rowwise.replace_rows, *x.shape, *_matrix(x), *_matrix(source), rows)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        out = self._new(*x.shape)
        self._by_stretches(rowwise.scale_rows, *out.shape, out, *_matrix(x), float(factor))
        return out

    def add(self, x: Tensor, other: Tensor) -> Tensor:
        out = self._new(*x.shape)
        self._by_stretches(rowwise.add_rows, *out.shape, out, *_matrix(x), *_matrix(other))
        return out

    def clamp(self, x: Tensor, low: float, high: float) -> None:
        self._by_stretches(activations.clamp, *x.shape, *_matrix(x), float(low), float(high))

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        self._by_stretches(activations.soft_cap, *logits.shape, *_matrix(logits), float(cap))

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return self._dense(linear.linear, x, layer, _NO_EXPERTS, 0)

    def activated_linear(self, x: Tensor, layer: Linear, activation: Activation) -> Tensor:
        return self._dense(linear.activated_linear, x, layer, activations.NUMBERS[activation])

    def logits(self, x: Tensor, head: Linear) -> Tensor:
        return self.linear(x, head)

    def add_lora(self, out: Tensor, x: Tensor, segments: Segments, rows: LoraRows) -> None:
        inputs, count = x.shape[1], len(rows.tiles) * segments.total
        shrunk, scratch = self._new(count, lora.SHRUNK_FLOATS), lora.scratch_floats(inputs, segments.widest)
        # Only the kernel knows which tiles and segments are in use, so each is shared among all the threads.
        operands = *_matrix(out), *_matrix(x), inputs, *_adapters(rows), segments.first, segments.total, self._threads
        for expands in (0, 1):
            self._launch(lora.add_lora, count * self._threads, *operands, shrunk, expands, scratch_floats=scratch)

    def adapt_embeddings(self, out: Tensor, ids: Tensor, segment: int, rows: LoraRows) -> None:
        operands = *_matrix(out), out.shape[1], ids, *_adapters(rows), segment, self._threads
        self._launch(lora.adapt_embeddings, len(rows.tiles) * self._threads, *operands, scratch_floats=PANEL + MAX_RANK)

    def replace_logits(self, out: Tensor, x: Tensor, segment: int, rows: LoraRows) -> None:
        operands = *_matrix(out), *_matrix(x), x.shape[1], *_adapters(rows), segment, self._threads
        scratch = lora.scratch_floats(x.shape[1], lora.REPLACED_AT_ONCE)
        self._launch(lora.replace_logits, len(rows.tiles) * self._threads, *operands, scratch_floats=scratch)

    def pad(self, x: Tensor, columns: int) -> Tensor:
        out = self._new(len(x), x.shape[1] + columns)
        self._by_stretches(rowwise.pad, *out.shape, out, *_matrix(x), x.shape[1])
        return out

    def route(self, logits: Tensor, top_k: int, renormalize: bool, options: RoutingOptions = PLAIN_ROUTING) -> Routing:
        tokens, count = logits.shape
        chosen, rows, row_tokens, row_experts = (self._new(tokens, top_k).view(torch.int32) for _ in range(4))
        weights, starts = self._new(tokens, top_k), self._new(1, count + 1).view(torch.int32)[0]
        choice = chosen, weights, *_matrix(logits), count, top_k, int(renormalize)
        if options.sigmoid_bias is None:
            self._launch(experts.choose, tokens, *choice, scratch_floats=2 * count)
        else:
            rule = options.sigmoid_bias, options.groups, options.top_groups
            self._launch(experts.choose_by_sigmoid, tokens, *choice, *rule, scratch_floats=2 * (count + options.groups))
        if options.scales is not None:
            self._launch(experts.scale_weights, 1, weights, chosen, tokens * top_k, options.scales)
        self._launch(experts.sort, 1, rows, row_tokens, row_experts, starts, chosen, tokens * top_k, count, top_k)
        return Routing(weights, rows, row_tokens.view(-1), row_experts.view(-1), starts)

    def expert_linear(self, x: Tensor, layer: Linear, routing: Routing, by_token: bool = False) -> Tensor:
        if by_token:  # A tile's rows must be evenly spaced.
            x = self.take(x, routing.tokens)
        x, x_scales = self._tile_inputs(x, layer, routing.experts)
        most_used = min(x.shape[0], layer.weight.shape[0])
        column_parts = -(-4 * self._threads // max(1, routing.rows.shape[1]))
        by_expert = routing.starts, len(routing.starts) - 1
        return self._multiply(linear.linear, x, x_scales, layer, most_used, column_parts, *by_expert)

    def combine(self, x: Tensor, routing: Routing, shared: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
        (tokens, top_k), width = routing.rows.shape, x.shape[1]
        out = self._new(tokens, width)
        routed = *_matrix(x), routing.rows, routing.weights, top_k
        tasks = tokens * stretches(width)
        self._launch(experts.combine, tasks, out, width, *routed, *_optional(shared, x), *_optional(gate, x))
        return out

    def normalize(self, x: Tensor, norm: Norm, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = self._new(*x.shape)
        operands = *_matrix(out), *_matrix(x), *_optional(add, x), norm.weight, float(norm.eps)
        if norm.bias is None:
            self._launch(rowwise.rms_norm, *x.shape, *operands)
        else:
            self._launch(rowwise.layer_norm, *x.shape, *operands, norm.bias)
        return out

    def normalize_heads(self, x: Tensor, norm: Norm) -> None:
        heads = x.shape[1] // len(norm.weight)
        self._launch(rowwise.norm_heads, len(x), heads, len(norm.weight), *_matrix(x), norm.weight, float(norm.eps))

    def gated(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        out = self._new(*x.shape)
        operands = out, *_matrix(x), *_matrix(gate), activations.NUMBERS[activation]
        self._by_stretches(activations.gated, *out.shape, *operands)
        return out

    def clamped_swiglu(self, x: Tensor, gate: Tensor, limit: float, alpha: float) -> Tensor:
        out = self._new(*x.shape)
        operands = out, *_matrix(x), *_matrix(gate), float(limit), float(alpha)
        self._by_stretches(activations.clamped_swiglu, *out.shape, *operands)
        return out

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        out = self._new(*x.shape)
        self._by_stretches(activations.activate, *out.shape, out, *_matrix(x), activations.NUMBERS[activation])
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
        operands = heads, kv_heads, head_dim, *_matrix(qkv), rotary, rows, *_cache(cache), batch.positions
        self._launch(rowwise.rope_and_store, tokens, *operands, *_block_tables(batch))
        if options.query_scales is not None:
            scaled = *_matrix(queries), options.query_scales, batch.positions
            self._by_stretches(rowwise.scale_by_position, *queries.shape, *scaled)
        return queries

    def attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, options: AttentionOptions = PLAIN_ATTENTION
    ) -> Tensor:
        (tokens, width), (_, kv_heads, _, head_dim) = queries.shape, cache.keys.shape
        group, window, threads = width // head_dim // kv_heads, options.window or _NO_WINDOW, self._threads
        sizes = attention.Sizes.of(batch, kv_heads, group, head_dim, window, threads)
        out, partials = self._new(tokens, width), self._new(sizes.partials, group * sizes.state_floats)
        plan = self._new(1, plan_words(tokens, sizes.runs, sizes.tasks)).view(torch.int32)
        last_seen = batch.positions if batch.last_seen is None else batch.last_seen
        self._launch(
            plan_attention,
            1,
            *(plan, tokens, sizes.runs, sizes.tasks, threads, sizes.job_tokens, sizes.partials, kv_heads, group),
            *(batch.sample_rows, len(batch.sample_rows) if batch.attends_for_samples else ALL_ROWS),
            *(batch.counts, batch.query_starts, batch.positions, last_seen, *_block_tables(batch), window),
            scratch_floats=2 * tokens,
        )
        results = partials, kv_heads, group, head_dim, _scales(options.sinks), int(options.sinks is not None), out
        self._launch(
            attention.attend,
            sizes.tasks,
            *(plan, tokens, sizes.runs, sizes.tasks // threads, *results),
            *(*_matrix(queries), *_cache(cache), *_block_tables(batch)),
            scratch_floats=sizes.scratch_floats,
        )
        merging = threads, plan, tokens, *results
        self._launch(attention.merge_partials, threads, *merging, scratch_floats=sizes.state_floats)
        return out

    def encoder_attention(
        self, qkv: Tensor, heads: int, batch: PackedBatch, rotary: Tensor | None = None, reach: int | None = None
    ) -> Tensor:
        tokens, head_dim = len(qkv), qkv.shape[1] // (3 * heads)
        reach, stride = batch.longest if reach is None else reach, head_dim + -head_dim % LANES
        gathered, out = self._new(2 * heads * tokens, stride), self._new(tokens, heads * head_dim)
        operands = tokens, heads, head_dim, stride, gathered, *_matrix(qkv)
        self._launch(encoder_attention.gather_heads, tokens, *operands, *_optional(rotary, qkv), batch.positions)
        self._launch(
            encoder_attention.attend_packed,
            heads * stretches(tokens, encoder_attention.TASK_ROWS),
            *(*operands, out, batch.starts, len(batch.skipped), reach),
            scratch_floats=encoder_attention.scratch_floats(head_dim, stride, batch.longest),
        )
        return out

    def pool(self, x: Tensor, starts: Tensor, skipped: Tensor, modes: tuple[PoolingMode, ...]) -> Tensor:
        width = x.shape[1]
        out, tasks = self._new(len(skipped), len(modes) * width), len(skipped) * stretches(width, pooling.COLUMNS)
        for place, mode in enumerate(modes):
            part = _matrix(out[:, place * width :])
            self._launch(pooling.pool, tasks, width, *part, *_matrix(x), starts, skipped, pooling.NUMBERS[mode])
        return out

    def unit_length(self, x: Tensor) -> Tensor:
        out = self._new(*x.shape)
        self._launch(pooling.unit_length, *x.shape, out, *_matrix(x))
        return out

    def convolve(self, x: Tensor, weight: Tensor, state: RecurrentState, batch: Batch) -> Tensor:
        out, (taps, channels) = self._new(*x.shape), weight.shape
        sequences = batch.decodes + batch.chunks
        # Not every sequence has as many rows, so each is shared among all the threads.
        parts = max(stretches(channels, recurrent.MOST_CHANNELS_PER_TASK), self._parts(1, channels))
        operands = out, *_matrix(x), weight, *_matrix(state.inputs), channels, taps, parts
        self._launch(recurrent.convolve, sequences * parts, *operands, *_sequences(batch))
        return out

    def delta_rule(self, qkv: Tensor, gates: Tensor, decay: Decay, state: RecurrentState, batch: Batch) -> Tensor:
        _, heads, key_dim, value_dim = state.memories.shape
        out = self._new(qkv.shape[0], heads * value_dim)
        parts = self._parts(heads, value_dim)
        self._launch(
            recurrent.delta_rule,
            (batch.decodes + batch.chunks) * heads * parts,
            *(out, *_matrix(qkv), *_matrix(gates), decay.rate, decay.bias, *_matrix(state.memories)),
            *((qkv.shape[1] - heads * value_dim) // (2 * key_dim), heads, key_dim, value_dim, parts),
            *_sequences(batch),
            scratch_floats=(1 + key_dim) * value_dim,
        )
        return out

    def sample(self, logits: Tensor, table: SamplingTable, samples: SampleBatch) -> Sampled:
        rows, vocab = logits.shape
        out, scratch = Sampled.allocate(rows, self.device), sampler.scratch_floats(vocab)
        inputs = out.tokens, *_matrix(logits)
        state = table.float_params, table.int_params, table.token_stats, *_matrix(table.bias), table.last_tokens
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
        out = x if width is None else self._new(len(x), width)
        if not len(x):
            return out
        program = self._recording or Program()
        program.call(partial(operation, borrowed(out), borrowed(x)))
        if self._recording is None:
            self._run(program)
        return out

    def compile(self, step: Callable[[Input], Output]) -> Callable[[Input], Output]:
        """Record the step's launches once for each layout, and replay them in native code.

        A step that returns nothing runs together with the next one, which saves waking the threads a second time.
        """
        programs: OrderedDict[object, tuple[Program, Output]] = OrderedDict()
        guard = Guard()

        def replay(batch: Input) -> Output:
            layout = batch.layout()
            if layout not in programs:
                with guard.watching(batch):
                    programs[layout] = self._record(step, batch)
                if len(programs) > _MAX_PROGRAMS:
                    programs.popitem(last=False)
            programs.move_to_end(layout)
            program, result = programs[layout]
            self._run(program, defer=result is None)
            return result

        return replay

    def _as_weight(self, matrix: Tensor | Weight) -> Weight:
        return matrix if isinstance(matrix, Weight) else self.quantized(matrix)

    def _dense(self, kernel: Callable[..., None], x: Tensor, layer: Linear, *last: Any) -> Tensor:
        x, x_scales = self._tile_inputs(x, layer, _NO_EXPERTS)
        tiles = -(-x.shape[0] // TILE_ROWS)
        row_parts = -(-tiles // max(4, _INPUT_BYTES_PER_TASK // (4 * TILE_ROWS * x.shape[1])))
        # A narrow layer has too few panels for the threads, and then its rows are cut finer.
        row_parts = max(row_parts, min(tiles, -(-4 * self._threads // len(layer.weight))))
        # One tile is bound by memory, which likes long runs. More are bound by arithmetic, which likes an even load.
        return self._multiply(kernel, x, x_scales, layer, row_parts, self._threads * (1 if tiles == 1 else 8), *last)

    def _tile_inputs(self, x: Tensor, layer: Linear, row_experts: Tensor) -> tuple[Tensor, Tensor]:
        """Return the activations as the layer's tile takes them, and for int8 the scale of each row."""
        (rows, width), depth = x.shape, layer.weight.shape[-2]
        if layer.order is not None:
            ordered, orders = (
                self._new(rows, width),
                (layer.order, layer.input_scales, row_experts, row_experts.shape[0]),
            )
            self._by_stretches(rowwise.map_inputs, rows, width, ordered, *_matrix(x), *orders)
            x = ordered
        if layer.format == "int8":
            pairs, scales = self._new(rows, depth), self._new(rows, 1)
            self._launch(rowwise.round_rows, rows, width, *_matrix(pairs), scales, *_matrix(x))
            return pairs, scales
        if layer.format == "int4":
            groups = self._new(rows, depth * (2 + layer.group // 4))
            length = STRETCH + -STRETCH % layer.group
            operands = width, *_matrix(groups), *_matrix(x), layer.group, length
            self._launch(rowwise.round_groups, rows * stretches(width, length), *operands)
            return groups, _NO_SCALES
        if layer.format == "fp8" and width % layer.group:
            padded = self._new(rows, depth * layer.group)
            self._by_stretches(rowwise.pad, *padded.shape, padded, *_matrix(x), width)
            return padded, _NO_SCALES
        return x, _NO_SCALES

    def _multiply(
        self,
        kernel: Callable[..., None],
        x: Tensor,
        x_scales: Tensor,
        layer: Linear,
        row_parts: int,
        column_parts: int,
        *last: Any,
    ) -> Tensor:
        """Launch a kernel of `linear`. `last` is the arguments in which they differ."""
        rows, (panels, depth, step) = x.shape[0], layer.weight.shape[-3:]
        out, column_parts = self._new(rows, panels * LANES), min(panels, column_parts)
        weights = layer.weight, _scales(layer.scales), layer.bias, panels, depth, step
        parts = column_parts, rows, row_parts, *last
        self._launch(kernel, row_parts * column_parts, *_matrix(out), *_matrix(x), x_scales, *weights, *parts)
        return out[:, : layer.outputs]

    def _write_logprobs(
        self, out: Sampled, logits: Tensor, table: SamplingTable, slots: Tensor, tokens: Tensor
    ) -> None:
        results = out.logprobs, out.top_ids, out.top_logprobs
        inputs = *_matrix(tokens), *_matrix(logits), slots, table.int_params
        self._in_stages(logprobs.logprobs, logprobs.STAGES, logits, *results, *inputs)

    def _run(self, program: Program, defer: bool = False) -> None:
        if self._deferred is not None:
            program = self._deferred.followed_by(program)
        self._deferred = program if defer else None
        if not defer:
            self._pool.run(program)

    def _record(self, step: Callable[[Input], Output], batch: Input) -> tuple[Program, Output]:
        program = self._recording = Program()
        try:
            return program, step(batch)
        finally:
            self._recording = None

    def _new(self, rows: int, width: int) -> Tensor:
        return torch.empty(rows, width) if self._recording is None else self._buffers.take(rows, width)

    def _by_stretches(self, kernel: Callable[..., None], rows: int, width: int, *arguments: Any) -> None:
        self._launch(kernel, rows * stretches(width), width, *arguments)

    def _in_stages(
        self, kernel: Callable[..., None], stages: dict[int, bool], logits: Tensor, *arguments: Any, scratch: int = 0
    ) -> None:
        """Launch a kernel over rows of logits: whole, or stage by stage if threads must share a row."""
        rows, vocab = logits.shape
        parts = parts_of(rows, vocab, self._threads)
        if parts == 1:
            scratch += work_floats(1, vocab)
            self._launch(kernel, rows, sum(stages), 1, logits, 0, *arguments, scratch_floats=scratch)
            return
        work = self._new(rows, work_floats(parts, vocab))
        for stage, is_shared in stages.items():
            tasks = rows * parts if is_shared else rows
            self._launch(kernel, tasks, stage, parts, *_matrix(work), *arguments, scratch_floats=scratch)

    def _parts(self, items: int, width: int) -> int:
        """Return how many tasks share the columns of each item, so that every thread has a task."""
        return min(-(-self._threads // max(1, items)), -(-width // LANES))

    def _launch(self, kernel: Callable[..., None], tasks: int, *arguments: Any, scratch_floats: int = 0) -> None:
        program = self._recording or Program()
        program.launch(kernel, tasks, *arguments, scratch_floats=scratch_floats)
        if self._recording is None:
            self._run(program)


def _matrix(x: Tensor) -> tuple[Tensor, int]:
    return x, x.stride(0)


def _adapters(rows: LoraRows) -> tuple[Tensor, Tensor, Tensor]:
    return rows.pool, rows.pool.view(torch.int32), rows.tiles


def _optional(x: Tensor | None, stand_in: Tensor) -> tuple[Tensor, int, int]:
    """Return a matrix, and whether there is one."""
    return *_matrix(stand_in if x is None else x), int(x is not None)


def _scales(scales: Tensor | None) -> Tensor:
    return _NO_SCALES if scales is None else scales


def _masks(samples: SampleBatch) -> tuple[Tensor, Tensor, int]:
    """A batch without masks passes pointers of the same type, so that one compiled kernel serves both."""
    if samples.mask_numbers is None or samples.masks is None:
        return samples.slots, samples.slots, 0
    return samples.mask_numbers, *_matrix(samples.masks)


def _drafted(batch: Batch) -> Tensor:
    """Its first entry is the number of decodes that may have drafts."""
    return batch.counts if batch.drafts else _NO_DRAFTS


def _sequences(batch: Batch) -> tuple[Tensor, ...]:
    return batch.query_starts, batch.positions, batch.slots, _drafted(batch)


def _cache(cache: KVCache) -> tuple[Tensor, ...]:
    return cache.keys, cache.values, _scales(cache.key_scales), _scales(cache.value_scales)


def _block_tables(batch: Batch) -> tuple[Tensor, Tensor, int]:
    return batch.slots, *_matrix(batch.block_tables)
