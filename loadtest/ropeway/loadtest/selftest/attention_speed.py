"""Attention alone: decode against the memory's bandwidth, and prefill against torch's own kernels."""

import contextlib
import warnings
from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ropeway.kernels.check.batches import Span, make_batch
from ropeway.kernels.eight_bit import LIMITS, quantize
from ropeway.kernels.interface import BLOCK_TOKENS, AttentionOptions, Kernels, KVCache
from ropeway.loadtest.selftest.attention_layer import Shape
from ropeway.loadtest.selftest.findings import Bench, Figure
from ropeway.loadtest.selftest.kernel_checks import shape_of
from ropeway.loadtest.selftest.rig import eight_bit_caches, kernels_of, median_seconds
from ropeway.worker import host


def time_attention(bench: Bench) -> Iterator[Figure]:
    kernels, scale = kernels_of(bench), bench.scale
    torch.set_num_threads(host.cores())  # On a CPU, the peers get the threads that the kernels have.
    source = torch.ones(scale.copy_bytes, dtype=torch.uint8, device=kernels.device)
    bandwidth = 2 * scale.copy_bytes / median_seconds(bench, partial(torch.empty_like(source).copy_, source))
    yield Figure("memory bandwidth", bandwidth / 1e9, "GB/s, read and written by a copy")

    large = shape_of(scale.large_model)
    shapes = {
        "large model": large,
        "small model": shape_of(scale.small_model),
        "heads of 512": Shape(large.heads, max(1, large.heads // 8), 512),  # At full scale, Gemma 4 31B's.
        "sinks": Shape(2 * large.heads, large.kv_heads, 64),  # And gpt-oss's.
    }
    for name, shape in shapes.items():
        options = AttentionOptions(sinks=torch.zeros(shape.heads, device=kernels.device) if name == "sinks" else None)
        seconds, read = _decode(bench, kernels, shape, options)
        yield Figure(
            f"decode attention, {name}", 100 * read / seconds / bandwidth, "% of bandwidth", {"seconds": seconds}
        )
        yield _shared_decode(bench, kernels, shape, options, name, seconds)
        for cache in eight_bit_caches(bench) if shape is large else ():
            narrow_seconds, read = _decode(bench, kernels_of(bench, kv_dtype=cache), shape, options)
            share = 100 * read / narrow_seconds / bandwidth
            detail: dict[str, object] = {"seconds": narrow_seconds, "speed_up": seconds / narrow_seconds}
            yield Figure(f"decode attention, {name}, {cache} cache", share, "% of bandwidth", detail)

        seconds = _ours(bench, kernels, shape, options, [], [Span(0, 0, scale.context)])
        peers = _sdpa(bench, kernels, shape)
        detail = {"seconds": seconds, "sdpa_seconds": peers}
        yield Figure(f"prefill attention, {name}", min(peers.values()) / seconds, "times the fastest SDPA", detail)


def _decode(bench: Bench, kernels: Kernels, shape: Shape, options: AttentionOptions) -> tuple[float, int]:
    """Seconds, and the bytes that must be read in them."""
    context, decodes = bench.scale.context, bench.scale.decoding_sequences
    seconds = _ours(bench, kernels, shape, options, _decodes(bench), [])
    head_bytes = shape.head_dim * kernels.kv_dtype.itemsize + torch.float32.itemsize * (kernels.kv_dtype in LIMITS)
    return seconds, 2 * decodes * context * shape.kv_heads * head_bytes


def _shared_decode(
    bench: Bench, kernels: Kernels, shape: Shape, options: AttentionOptions, name: str, unshared_seconds: float
) -> Figure:
    """The decodes have all but the last eighth of their contexts in common."""
    context = bench.scale.context
    seconds = _ours(bench, kernels, shape, options, _decodes(bench), [], prefix=context - context // 8)
    detail = {"seconds": seconds}
    return Figure(f"decode attention over a shared prefix, {name}", unshared_seconds / seconds, "times as fast", detail)


def _decodes(bench: Bench) -> list[Span]:
    context = bench.scale.context
    return [Span(slot, context - 1, context) for slot in range(bench.scale.decoding_sequences)]


def _ours(
    bench: Bench,
    kernels: Kernels,
    shape: Shape,
    options: AttentionOptions,
    decodes: list[Span],
    chunks: list[Span],
    prefix: int = 0,
) -> float:
    sequences, each = len(decodes + chunks), bench.scale.context // BLOCK_TOKENS
    tables = torch.randperm(sequences * each).view(sequences, each).to(kernels.device, torch.int32)
    tables[1:, : prefix // BLOCK_TOKENS] = tables[0, : prefix // BLOCK_TOKENS]
    size = (2, sequences * each, shape.kv_heads, BLOCK_TOKENS, shape.head_dim)
    if kernels.kv_dtype in LIMITS:
        noise, scales = quantize(torch.randn(size, device=kernels.device), kernels.kv_dtype)
        cache = KVCache(*kernels.allocate(size, kernels.kv_dtype).copy_(noise), *scales)
    else:
        cache = KVCache(*kernels.allocate(size, kernels.kv_dtype).normal_())
    batch = make_batch(tables, decodes, chunks)
    queries = torch.randn(len(batch.slots), shape.heads * shape.head_dim, dtype=kernels.dtype, device=kernels.device)
    return median_seconds(bench, lambda: kernels.attention(queries, cache, batch, options))


def _sdpa(bench: Bench, kernels: Kernels, shape: Shape) -> dict[str, float]:
    """Every back end that takes the problem, on contiguous keys, with grouped heads and with them repeated."""
    times = {}
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        for kv_heads in (shape.kv_heads, shape.heads):
            sizes = [(1, heads, bench.scale.context, shape.head_dim) for heads in (shape.heads, kv_heads, kv_heads)]
            q, k, v = (torch.randn(size, dtype=kernels.dtype, device=kernels.device) for size in sizes)
            attend = partial(scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=kv_heads < shape.heads)
            with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"), contextlib.suppress(RuntimeError):
                times[f"{backend.name.lower()}, {kv_heads} KV heads"] = median_seconds(bench, attend)
    return times
