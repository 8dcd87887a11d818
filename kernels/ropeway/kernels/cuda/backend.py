"""The kernel interface on an NVIDIA GPU."""

from collections.abc import Callable, Iterable, Sequence

import torch
import triton
from torch import Tensor

from ropeway.kernels.cuda import (
    chunked_delta,
    decode,
    encoder_attention,
    experts,
    fallbacks,
    in_place,
    linear,
    lora,
    matmul,
    packed_matmul,
    packing,
    pooling,
    prefill,
    recurrent,
    rope,
    rowwise,
    sampler,
)
from ropeway.kernels.cuda.attention_tiles import Tiles, choose_tiles
from ropeway.kernels.cuda.gpu import Gpu
from ropeway.kernels.cuda.graphs import Graphs
from ropeway.kernels.cuda.prefix_groups import GroupFinder
from ropeway.kernels.expert_stack import stack_experts
from ropeway.kernels.interface import (
    PLAIN_ATTENTION,
    PLAIN_ROUTING,
    Activation,
    AttentionOptions,
    Batch,
    Decay,
    Fallback,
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
from ropeway.kernels.lora import Segments
from ropeway.kernels.sampling import Sampled, SamplingTable
from ropeway.kernels.weight import Weight, as_weight

HEAD_DIMS = range(16, 513, 16)


class CudaKernels(Kernels):
    """Triton launches on the calling thread's current device, which must be `device`.

    With TRITON_INTERPRET=1 the device may be the CPU, in float32 or float16.
    """

    name = "cuda"

    def __init__(
        self,
        device: torch.device,
        *,
        exact: bool = False,
        graphs: bool = False,
        dtype: torch.dtype = torch.bfloat16,
        kv_dtype: torch.dtype | None = None,
        quantize: str | None = None,
    ) -> None:
        if dtype == torch.bfloat16 and triton.knobs.runtime.interpret:
            raise UnsupportedError("Triton's interpreter multiplies bfloat16 matrices wrongly; use float16 or float32")
        if dtype.itemsize != 2 and device.type == "cuda":
            raise UnsupportedError(f"the GPU kernels compute in bfloat16 or float16, not {dtype}")
        self.device = device
        self.exact = exact
        self._graphs = graphs
        self.dtype, self.kv_dtype, self.quantize = dtype, kv_dtype or dtype, quantize
        self.lora_dtype = dtype
        self.gpu = Gpu.of(device)
        self._counters = decode.Counters(device)
        self._finder = GroupFinder()
        if kv_dtype == torch.float8_e4m3fn and not self.gpu.has_fp8:
            major, minor = self.gpu.capability
            raise UnsupportedError(
                f"--kv-dtype fp8 needs compute capability 8.9, but this GPU has {major}.{minor}; use --kv-dtype int8"
            )

    def check_attention(self, heads: int, kv_heads: int, head_dim: int) -> None:
        if head_dim not in HEAD_DIMS:
            raise UnsupportedError(f"head_dim is {head_dim}, but the GPU kernels take a multiple of 16 up to 512")
        if heads % kv_heads:
            raise UnsupportedError(f"{heads} query heads cannot share {kv_heads} KV heads in equal groups")

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def pack(self, weight: Tensor | Weight, bias: Tensor | None = None) -> Linear:
        bias = None if bias is None else self._upload(bias)
        weight = as_weight(weight, self.quantize, self.device)
        if weight.format == "float":
            return Linear(self._upload(weight.values), bias, *weight.values.shape)
        return packing.pack_quantized(weight, bias, self.device)

    def pack_experts(self, weights: Iterable[Tensor | Weight], count: int, biases: Tensor | None = None) -> Linear:
        return stack_experts(self.pack, weights, biases, count, self.allocate)

    def unpack(self, layer: Linear, outputs: slice) -> Weight:
        return packing.unpack(layer, outputs)

    def fallbacks(self, method: str) -> Sequence[Fallback]:
        return () if self.exact else fallbacks.by_method(self.gpu, self.dtype).get(method, ())

    def embed(self, ids: Tensor, table: Linear) -> Tensor:
        return rowwise.gather(table.weight, ids, self.dtype, table.scales)

    def take(self, x: Tensor, rows: Tensor, out: Tensor | None = None) -> Tensor:
        return rowwise.gather(x, rows, x.dtype, out=out)

    def replace_rows(self, x: Tensor, source: Tensor, rows: Tensor) -> None:
        in_place.replace_rows(x, source, rows)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        in_place.soft_cap(logits, cap)

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return self._product(x, layer, self.dtype)

    def logits(self, x: Tensor, head: Linear) -> Tensor:
        return self._product(x, head, torch.float32)

    def add_lora(self, out: Tensor, x: Tensor, segments: Segments, rows: LoraRows) -> None:
        lora.add_lora(out, x, segments, rows, exact=self.exact)

    def adapt_embeddings(self, out: Tensor, ids: Tensor, segment: int, rows: LoraRows) -> None:
        lora.adapt_embeddings(out, ids, segment, rows)

    def replace_logits(self, out: Tensor, x: Tensor, segment: int, rows: LoraRows) -> None:
        lora.replace_logits(out, x, segment, rows)

    def route(self, logits: Tensor, top_k: int, renormalize: bool, options: RoutingOptions = PLAIN_ROUTING) -> Routing:
        return experts.route(logits, top_k, renormalize, options)

    def expert_linear(self, x: Tensor, layer: Linear, routing: Routing, by_token: bool = False) -> Tensor:
        return packed_matmul.expert_linear(x, layer, routing, by_token, self.gpu)

    def combine(self, x: Tensor, routing: Routing, shared: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
        return experts.combine(x, routing, shared, gate)

    def normalize(self, x: Tensor, norm: Norm, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        return rowwise.normalize(x, norm, add, out)

    def normalize_heads(self, x: Tensor, norm: Norm) -> None:
        in_place.normalize_heads(x, norm)

    def gated(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        return rowwise.gated(x, gate, activation)

    def clamped_swiglu(self, x: Tensor, gate: Tensor, limit: float, alpha: float) -> Tensor:
        return rowwise.clamped_swiglu(x, gate, limit, alpha)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return rowwise.activate(x, activation)

    def rope_and_store(
        self, qkv: Tensor, rotary: Tensor, cache: KVCache, batch: Batch, options: AttentionOptions = PLAIN_ATTENTION
    ) -> Tensor:
        return rope.rope_and_store(qkv, rotary, cache, batch, options)

    def attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, options: AttentionOptions = PLAIN_ATTENTION
    ) -> Tensor:
        out = queries.new_empty(queries.shape)
        tiles = self._tiles(cache)
        if batch.decodes:
            decode.attend_decodes(out, queries, cache, batch, options, tiles, self.gpu, self._counters, self._finder)
        if batch.longest_chunk:
            prefill.attend_chunks(out, queries, cache, batch, options, tiles)
        return out

    def self_attention(
        self, qkv: Tensor, rotary: Tensor, cache: KVCache, batch: Batch, options: AttentionOptions = PLAIN_ATTENTION
    ) -> Tensor:
        """A batch of decodes takes one launch.

        An exact one cannot, as its norms must sum in prefill's order. Nor can drafts, which read each other's keys.
        That launch also has no code to scale the queries.
        """
        if self.exact or batch.longest_chunk or batch.drafts or options.query_scales is not None:
            return super().self_attention(qkv, rotary, cache, batch, options)
        _, kv_heads, _, head_dim = cache.keys.shape
        out = qkv.new_empty(len(qkv), qkv.shape[1] - 2 * kv_heads * head_dim * options.stores)
        tiles = self._tiles(cache)
        decode.attend_decodes(out, qkv, cache, batch, options, tiles, self.gpu, self._counters, self._finder, rotary)
        return out

    def encoder_attention(
        self, qkv: Tensor, heads: int, batch: PackedBatch, rotary: Tensor | None = None, reach: int | None = None
    ) -> Tensor:
        return encoder_attention.attend_packed(qkv, heads, batch, rotary, reach)

    def pool(self, x: Tensor, starts: Tensor, skipped: Tensor, modes: tuple[PoolingMode, ...]) -> Tensor:
        return pooling.pool(x, starts, skipped, modes)

    def unit_length(self, x: Tensor) -> Tensor:
        return pooling.unit_length(x)

    def convolve(self, x: Tensor, weight: Tensor, state: RecurrentState, batch: Batch) -> Tensor:
        return recurrent.convolve(x, weight, state, batch)

    def delta_rule(self, qkv: Tensor, gates: Tensor, decay: Decay, state: RecurrentState, batch: Batch) -> Tensor:
        if self.exact:
            return recurrent.delta_rule(qkv, gates, decay, state, batch)
        out = recurrent.delta_rule(qkv, gates, decay, state, batch, decodes_only=True)
        if batch.longest_chunk:
            chunked_delta.prefill(out, qkv, gates, decay, state, batch, self.gpu)
        return out

    def sample(self, logits: Tensor, table: SamplingTable, samples: SampleBatch) -> Sampled:
        return sampler.sample(logits, table, samples)

    def score(self, logits: Tensor, table: SamplingTable, slots: Tensor, tokens: Tensor) -> Sampled:
        return sampler.score(logits, table, slots, tokens)

    def compile(self, step: Callable[[Input], Output]) -> Callable[[Input], Output]:
        step = self._finder.remembering(step)
        return Graphs(step) if self._graphs else step

    def _product(self, x: Tensor, layer: Linear, dtype: torch.dtype) -> Tensor:
        if not self.exact:
            return linear.linear(x, layer, self.gpu, dtype)
        if layer.format == "float":
            return matmul.linear(x, layer, self.gpu, dtype)
        return packed_matmul.linear(x, layer, self.gpu, dtype, exact=True)

    def _tiles(self, cache: KVCache) -> Tiles:
        return choose_tiles(self.gpu, cache.keys.shape[-1], exact=self.exact, eight_bit=cache.key_scales is not None)

    def _upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device).to(self.dtype).contiguous()
