"""The kernel interface on the host processor. Activations are float32; the cache is float16 or int8."""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ropeway.kernels.cpu import attention, linear, rowwise, sampler
from ropeway.kernels.cpu.memory import Arena, Buffers
from ropeway.kernels.cpu.only_kernels import Guard
from ropeway.kernels.cpu.program import Program, ThreadPool
from ropeway.kernels.cpu.tile import TILE_ROWS
from ropeway.kernels.cpu.vector import LANES
from ropeway.kernels.interface import (
    Batch,
    Input,
    Kernels,
    KVCache,
    Linear,
    Norm,
    Output,
    SampleBatch,
    UnsupportedError,
)
from ropeway.kernels.sampling import Sampled, SamplingTable

_MAX_PROGRAMS = 256
_NO_WINDOW = 1 << 40
_INPUT_BYTES_PER_TASK = 192 << 10  # A task's rows stay in the second-level cache while its panels pass over them.
_NO_SCALES = torch.empty(0)  # For the formats that have none, whose kernels never read it.


class CpuKernels(Kernels):
    name = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32
    exact = True

    def __init__(self, threads: int, *, kv_dtype: torch.dtype | None = None, int8_weights: bool = False) -> None:
        if kv_dtype == torch.float8_e4m3fn:
            raise UnsupportedError("--kv-dtype fp8 needs a GPU: on a CPU, use --kv-dtype int8")
        self.kv_dtype, self.int8_weights = kv_dtype or torch.float16, int8_weights
        self._threads = threads
        self._pool = ThreadPool(threads)
        self._weights = Arena()
        self._buffers = Buffers()
        self._recording: Program | None = None
        self._deferred: Program | None = None

    def check_attention(self, heads: int, kv_heads: int, head_dim: int) -> None:
        if head_dim % LANES:
            raise UnsupportedError(f"head_dim is {head_dim}, but the CPU kernels need a multiple of {LANES}")

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return Arena().take(shape, dtype)

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        outputs, inputs = weight.shape
        panels = -(-outputs // LANES)
        start = torch.zeros(panels * LANES)
        if bias is not None:
            start[:outputs] = bias
        if self.int8_weights:
            packed, scales = (
                self._weights.take((panels, -(-inputs // 2), 2 * LANES), torch.int8),
                torch.zeros_like(start),
            )
            linear.pack_pairs(weight, packed, scales)
            return Linear(packed, start, outputs, inputs, scales)
        packed = self._weights.take((panels, inputs, LANES), weight.dtype)
        linear.pack_panels(weight, packed)
        return Linear(packed, start, outputs, inputs)

    def embed(self, ids: Tensor, table: Linear) -> Tensor:
        out, source = self._new(len(ids), table.inputs), (table.weight, _scales(table.scales), table.inputs)
        self._launch(linear.embed, len(ids), *_matrix(out), ids, *source, scratch_floats=LANES)
        return out

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        out = self._new(len(rows), x.shape[1])
        self._by_rows(rowwise.take, *out.shape, *_matrix(out), *_matrix(x), rows)
        return out

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        rows, (panels, depth, _) = x.shape[0], layer.weight.shape
        out, x_scales = self._new(rows, panels * LANES), _NO_SCALES
        if layer.scales is not None:
            pairs, x_scales = self._new(rows, depth), self._new(rows, 1)
            self._by_rows(rowwise.round_rows, *x.shape, *_matrix(pairs), x_scales, *_matrix(x))
            x = pairs
        tiles = -(-rows // TILE_ROWS)
        row_parts = -(-tiles // max(4, _INPUT_BYTES_PER_TASK // (4 * TILE_ROWS * depth)))
        # One tile is bound by memory, which likes long runs. More are bound by arithmetic, which likes an even load.
        column_parts = min(panels, self._threads * (1 if tiles == 1 else 8))
        operands = (
            *_matrix(out),
            *_matrix(x),
            x_scales,
            layer.weight,
            _scales(layer.scales),
            layer.bias,
            rows,
            depth,
            panels,
        )
        self._launch(linear.linear, row_parts * column_parts, *operands, row_parts, column_parts)
        return out[:, : layer.outputs]

    def normalize(self, x: Tensor, norm: Norm, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = self._new(*x.shape)
        update = *_matrix(x if add is None else add), int(add is not None)
        operands = *_matrix(out), *_matrix(x), *update, norm.weight, float(norm.eps)
        if norm.bias is None:
            self._by_rows(rowwise.rms_norm, *x.shape, *operands)
        else:
            self._by_rows(rowwise.layer_norm, *x.shape, *operands, norm.bias)
        return out

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        out = self._new(gate_up.shape[0], gate_up.shape[1] // 2)
        self._by_rows(rowwise.silu_mul, *out.shape, *_matrix(out), *_matrix(gate_up))
        return out

    def gelu(self, x: Tensor) -> Tensor:
        out = self._new(*x.shape)
        self._by_rows(rowwise.gelu, *out.shape, *_matrix(out), *_matrix(x))
        return out

    def rope_and_store(
        self, qkv: Tensor, rotary: Tensor, cache: KVCache, batch: Batch, norms: tuple[Norm, Norm] | None = None
    ) -> Tensor:
        tokens, (_, kv_heads, _, head_dim) = qkv.shape[0], cache.keys.shape
        heads = qkv.shape[1] // head_dim - 2 * kv_heads
        for norm, first, count in zip(norms or (), (0, heads), (heads, kv_heads), strict=False):
            part = _matrix(qkv[:, first * head_dim :])
            self._by_rows(rowwise.norm_heads, tokens, count, head_dim, *part, norm.weight, float(norm.eps))
        shape = tokens, heads, kv_heads, head_dim
        self._by_rows(rowwise.rope_and_store, *shape, *_matrix(qkv), rotary, *_paging(cache, batch))
        return qkv[:, : heads * head_dim]

    def attention(self, queries: Tensor, cache: KVCache, batch: Batch, window: int | None = None) -> Tensor:
        (tokens, width), (_, kv_heads, _, head_dim) = queries.shape, cache.keys.shape
        out = self._new(tokens, width)
        group = width // head_dim // kv_heads
        filling = math.lcm(attention.QUERY_ROWS, group) // group  # The fewest tokens that fill tiles.
        per_task = filling if batch.longest_chunk > 1 or batch.drafts else 1
        shape = tokens, per_task, width // head_dim, kv_heads, head_dim, window or _NO_WINDOW
        self._launch(
            attention.attention,
            kv_heads * -(-tokens // per_task),
            *(*shape, out, *_matrix(queries), *_paging(cache, batch)),
            scratch_floats=attention.scratch_floats(head_dim, batch.block_tables.shape[1]),
        )
        return out

    def sample(self, logits: Tensor, table: SamplingTable, samples: SampleBatch) -> Sampled:
        rows, vocab = logits.shape
        out, scratch = Sampled.allocate(rows, self.device), sampler.scratch_floats(vocab)
        inputs = out.tokens, *_matrix(logits)
        state = table.float_params, table.int_params, table.token_stats, *_matrix(table.bias), table.last_tokens
        slots = samples.slots
        masks = _masks(samples)
        self._launch(sampler.choose, rows, *inputs, samples.positions, slots, *state, *masks, scratch_floats=scratch)
        self._write_logprobs(out, logits, table, slots, out.tokens)
        return out

    def score(self, logits: Tensor, table: SamplingTable, slots: Tensor, tokens: Tensor) -> Sampled:
        out = Sampled.allocate(len(logits), self.device)
        self._write_logprobs(out, logits, table, slots, tokens)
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

    def _write_logprobs(
        self, out: Sampled, logits: Tensor, table: SamplingTable, slots: Tensor, tokens: Tensor
    ) -> None:
        rows, vocab = logits.shape
        results = out.logprobs, out.top_ids, out.top_logprobs
        inputs = *_matrix(tokens), *_matrix(logits), slots, table.int_params
        self._launch(sampler.logprobs, rows, *results, *inputs, scratch_floats=vocab)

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

    def _by_rows(self, kernel: Callable[..., None], rows: int, *arguments: Any) -> None:
        self._launch(kernel, -(-rows // rowwise.ROWS_PER_TASK), rows, *arguments)

    def _launch(self, kernel: Callable[..., None], tasks: int, *arguments: Any, scratch_floats: int = 0) -> None:
        program = self._recording or Program()
        program.launch(kernel, tasks, *arguments, scratch_floats=scratch_floats)
        if self._recording is None:
            self._run(program)


def _matrix(x: Tensor) -> tuple[Tensor, int]:
    return x, x.stride(0)


def _scales(scales: Tensor | None) -> Tensor:
    return _NO_SCALES if scales is None else scales


def _masks(samples: SampleBatch) -> tuple[Tensor, Tensor, int]:
    """A batch without masks passes pointers of the same type, so that one compiled kernel serves both."""
    if samples.mask_numbers is None or samples.masks is None:
        return samples.slots, samples.slots, 0
    return samples.mask_numbers, *_matrix(samples.masks)


def _paging(cache: KVCache, batch: Batch) -> tuple[Tensor | int, ...]:
    scales = _scales(cache.key_scales), _scales(cache.value_scales)
    return cache.keys, cache.values, *scales, batch.positions, batch.slots, *_matrix(batch.block_tables)
