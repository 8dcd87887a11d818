"""Each kernel against `reference`, at the sizes of the two models. The reference always runs on the CPU."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor

from ropeway.kernels.check.batches import Span, ints
from ropeway.kernels.interface import BLOCK_TOKENS, Activation, Kernels, Norm, SampleBatch
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.kernels.sampling import NO_MASK, Sampled, SamplingTable, mask_words
from ropeway.loadtest.selftest.attention_layer import Layer, Shape
from ropeway.loadtest.selftest.findings import Bench, Check
from ropeway.loadtest.selftest.rig import eight_bit_caches, kernels_of, requests_of
from ropeway.worker.execution.sampler import load_sampling_settings

STYLES: tuple[dict[str, Any], ...] = (
    {},
    {"temperature": 1.0},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.2, "top_k": 50, "top_p": 0.95},
    {"temperature": 1.0, "min_p": 0.05},
    {"temperature": 0.8, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {7: 4.0}},
)


def shape_of(config: dict[str, Any]) -> Shape:
    heads = config["num_attention_heads"]
    return Shape(heads, config["num_key_value_heads"], config["hidden_size"] // heads)


def check_rowwise(bench: Bench) -> Iterator[Check]:
    kernels, reference, config = kernels_of(bench), ReferenceKernels(), bench.scale.large_model
    hidden, dtype, device = config["hidden_size"], kernels.dtype, kernels.device
    x, add, gate_up = (_noise(kernels, 77, width) for width in (hidden, hidden, 2 * config["intermediate_size"]))
    gain, rows, table = 1 + torch.randn(hidden) / 10, torch.randint(77, [33], dtype=torch.int32), _plain(x).bfloat16()

    yield _close("embed", kernels.embed(rows.to(device), kernels.pack(table)), table[rows].float(), dtype)
    yield _close("take", kernels.take(x, rows.to(device)), _plain(x)[rows], dtype)
    gate, up = gate_up.chunk(2, dim=1)
    for activation in get_args(Activation):
        expected = reference.gated(_plain(up), _plain(gate), activation)
        yield _close(f"{activation}_mul", kernels.gated(up, gate, activation), expected, dtype)
        expected = reference.activate(_plain(gate), activation)
        yield _close(activation, kernels.activate(gate, activation), expected, dtype)
    residual = _plain(x)
    expected = reference.normalize(residual, Norm(gain, 1e-5), _plain(add))
    yield _close("rms_norm", kernels.normalize(x, Norm(gain.to(device), 1e-5), add), expected, dtype)
    yield _close("rms_norm's residual", x, residual, dtype)
    bias = torch.randn(hidden)
    expected = reference.normalize(_plain(x + 1), Norm(gain, 1e-5, bias))
    yield _close("layer_norm", kernels.normalize(x + 1, Norm(gain.to(device), 1e-5, bias.to(device))), expected, dtype)


def check_linear(bench: Bench, quantize: str | None = None) -> Iterator[Check]:
    hidden, reference = bench.scale.large_model["hidden_size"], ReferenceKernels(quantize=quantize)
    weight, bias = (
        (torch.randn(hidden * 3 // 2, hidden) * hidden**-0.5).bfloat16(),
        torch.randn(hidden * 3 // 2).bfloat16(),
    )
    for kernels, mode in modes(bench, quantize=quantize):
        x, layer = _noise(kernels, 1500, hidden), kernels.pack(weight, bias)
        expected, whole = reference.linear(_plain(x), reference.pack(weight, bias)), kernels.linear(x, layer)
        parts = [kernels.linear(x[:rows], layer) for rows in (1, 17, 130, 300)]
        rounded_to = sixteen_bits(kernels) if quantize else kernels.dtype
        yield _close(f"linear, {mode}", torch.cat([whole, *parts]), _prefixes(expected, parts), rounded_to)
        if kernels.exact:
            yield equal("linear is the same in any batch", torch.cat([whole, *parts]), _prefixes(whole, parts))


def check_attention(bench: Bench, kv_dtype: str = "auto") -> Iterator[Check]:
    """Rope and the KV write too. Layers fill their pool with NaN, and shuffle their blocks."""
    context = bench.scale.context + 300  # Long enough for splits to wrap around.
    decodes = [Span(0, context - 1, context), Span(1, 0, 1), Span(2, 130, 131)]
    chunks = [Span(3, 0, 300), Span(4, 250, 251), Span(5, context - 200, context)]
    lengths = [span.end for span in decodes + chunks]
    with_drafts = [Span(3, 250, 259), Span(2, 130, 131), Span(5, context - 200, context - 197)]
    again = [*range(253, 262), 2, *range(-200, -197), 303]  # Their rows in the first batch, and then that of slot 4.
    large = shape_of(bench.scale.large_model)
    cases: dict[str, tuple[Shape, dict[str, Any]]] = {
        "large model": (large, {}),
        "heads of 512 with norms": (Shape(8, 1, 512), {"normed": True}),
        "small model": (shape_of(bench.scale.small_model), {}),
        "7 heads of 96 with a window and norms": (Shape(7, 1, 96), {"window": 200, "normed": True}),
        "8 heads of 256 with norms": (Shape(8, 2, 256), {"normed": True}),
        "20 query heads for a KV head": (Shape(20, 1, 128), {}),
        "heads of 64 with sinks": (Shape(16, 2, 64), {"sinks": True}),
    }
    for case, (shape, options) in list(cases.items())[: None if kv_dtype == "auto" else 2]:
        expected = None
        for kernels, mode in modes(bench, kv_dtype=kv_dtype):
            if expected is None:
                reference = ReferenceKernels(kv_dtype=kernels.kv_dtype)
                expected = Layer(reference, shape, lengths, dtype=kernels.dtype, **options).run(decodes, chunks)
            layer = Layer(kernels, shape, lengths, dtype=kernels.dtype, **options)
            actual = layer.run(decodes, chunks)
            yield close_by_row(f"attention, {case}, {mode}", actual, expected, sixteen_bits(kernels))
            alone = Layer(kernels, shape, lengths, dtype=kernels.dtype, **options).run_decodes(decodes)
            yield close_by_row(f"decodes alone, {case}, {mode}", alone, expected[: len(alone)], sixteen_bits(kernels))
            drafted = layer.step(with_drafts, [Span(4, 250, 251)])
            yield close_by_row(f"drafts, {case}, {mode}", drafted, expected[again], sixteen_bits(kernels))
            if kernels.exact:
                yield equal(f"drafts equal prefill, {case}", drafted, actual[again])
                decoded = [layer.step([Span(5, at, at + 1)]) for at in range(context - 200, context)]
                yield equal(f"decode equals prefill, {case}", torch.cat(decoded), actual[-200:])


def check_eight_bit(bench: Bench) -> Iterator[Check]:
    """Against the reference in the same format, so the tolerances are those of 16 bits."""
    for cache in eight_bit_caches(bench):
        yield from (replace(check, name=f"{check.name}, {cache} cache") for check in check_attention(bench, cache))
    yield from (replace(check, name=f"{check.name}, int8 weights") for check in check_linear(bench, "int8"))

    kernels, reference = kernels_of(bench, quantize="int8"), ReferenceKernels(quantize="int8")
    table, ids = torch.randn(77, bench.scale.large_model["hidden_size"]), torch.randint(77, [33], dtype=torch.int32)
    rows = kernels.embed(ids.to(kernels.device), kernels.pack(table))
    yield _close("embed, int8 weights", rows, reference.embed(ids, reference.pack(table)), kernels.dtype)


def check_far_blocks(bench: Bench) -> Iterator[Check]:
    kernels, shape = kernels_of(bench), shape_of(bench.scale.large_model)
    spans, first_block = (
        ([Span(0, 99, 100)], [Span(1, 20, 70)]),
        2**31 // (shape.kv_heads * BLOCK_TOKENS * shape.head_dim),
    )
    expected = Layer(ReferenceKernels(kv_dtype=kernels.kv_dtype), shape, [100, 70], dtype=kernels.dtype).run(*spans)
    actual = Layer(kernels, shape, [100, 70], dtype=kernels.dtype, first_block=first_block).run(*spans)
    yield close_by_row("attention past 2^31 elements", actual, expected, kernels.kv_dtype)


def check_sampler(bench: Bench) -> Iterator[Check]:
    kernels, config = kernels_of(bench), bench.scale.large_model
    requests = requests_of(config, [(50, 9)] * 24, *({**style, "top_logprobs": 20} for style in STYLES))
    logits = torch.randn(len(requests), config["vocab_size"]) * 4
    masks = torch.randint(-(2**31), 2**31, (len(requests), mask_words(config["vocab_size"])), dtype=torch.int32)
    mask_numbers = [NO_MASK if row % 5 == 0 else len(requests) - row for row in range(len(requests))]

    def sample(kernels: Kernels, masked: bool, added_tokens: int = 0) -> Sampled:
        device = kernels.device
        table = SamplingTable.allocate(len(requests), config["vocab_size"] + added_tokens, device)
        load_sampling_settings(table, list(enumerate(requests)))
        batch = SampleBatch(ints(range(len(requests)), device), ints([49] * len(requests), device))
        if masked:
            batch = replace(batch, mask_numbers=ints(mask_numbers, device), masks=masks.to(device))
        given = logits.to(device, copy=True)
        return kernels.sample(kernels.pad(given, added_tokens) if added_tokens else given, table, batch)

    actual, expected = sample(kernels, masked=False), sample(ReferenceKernels(), masked=False)
    yield equal("sampled tokens", actual.tokens, expected.tokens)
    yield equal("likeliest tokens", actual.top_ids, expected.top_ids)
    yield _close("log-probabilities", actual.top_logprobs, expected.top_logprobs, torch.float32)
    masked = sample(kernels, masked=True)
    yield equal("sampled tokens under masks", masked.tokens, sample(ReferenceKernels(), masked=True).tokens)
    yield equal("masks change no log-probability", masked.top_logprobs, actual.top_logprobs)
    wider = sample(kernels, masked=False, added_tokens=8192)  # A GPU then has more slices to add up.
    yield equal("room for adapters' tokens changes no log-probability", wider.top_logprobs, actual.top_logprobs)


def sixteen_bits(kernels: Kernels) -> torch.dtype:
    """A GPU's activations. A CPU's are wider, but its cache and what it multiplies int8 weights by are not."""
    return kernels.dtype if kernels.dtype.itemsize == 2 else torch.float16


def modes(bench: Bench, **settings: Any) -> list[tuple[Kernels, str]]:
    fast = kernels_of(bench, **settings)
    return [(fast, "exact")] if fast.exact else [(fast, "fast"), (kernels_of(bench, exact=True, **settings), "exact")]


def _noise(kernels: Kernels, *shape: int) -> Tensor:
    return torch.randn(shape).to(kernels.device, kernels.dtype)


def _plain(x: Tensor) -> Tensor:
    return x.to("cpu", torch.float32, copy=True)


def _prefixes(whole: Tensor, parts: list[Tensor]) -> Tensor:
    return torch.cat([whole, *(whole[: len(part)] for part in parts)])


def _close(name: str, actual: Tensor, expected: Tensor, rounded_to: torch.dtype) -> Check:
    """Values of about unit size may differ by two roundings, or by the order of a long float32 sum."""
    error = ((_plain(actual) - expected).abs() / (1 + expected.abs())).max()
    return Check(name, float(error), max(2 * torch.finfo(rounded_to).eps, 1e-5))


def close_by_row(name: str, actual: Tensor, expected: Tensor, rounded_to: torch.dtype) -> Check:
    """Relative to each row's own size. An average over thousands of keys is small, and so is the loss of a block."""
    error = ((_plain(actual) - expected).norm(dim=1) / expected.norm(dim=1)).max()
    return Check(name, float(error), 2 * torch.finfo(rounded_to).eps)


def equal(name: str, actual: Tensor, expected: Tensor) -> Check:
    """The error is how many elements differ."""
    return Check(name, int((actual.cpu() != expected.cpu()).sum()))
