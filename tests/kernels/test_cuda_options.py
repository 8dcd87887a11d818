"""The GPU's kernels for the options that only some families have, with their fallbacks and the kernel check's cases."""

from dataclasses import replace

import pytest
import torch
from kernel_backends import assert_close, backend, oracle

from ropeway.kernels.check.batches import Span, ints, make_batch, poisoned_cache, with_images
from ropeway.kernels.check.case import Bench
from ropeway.kernels.check.tracer import Tracer
from ropeway.kernels.check.verdict import first_fault
from ropeway.kernels.interface import AttentionOptions, Norm, RoutingOptions
from ropeway.loadtest.selftest.attention_layer import Layer, Shape

# The check keeps only the sizes of these tensors.
NORMS = (Norm(torch.ones(32), 1e-6),) * 2
SINKS, BY_EXPERT = torch.ones(6), torch.ones(24)


def calls_of(kernels, method, *arguments):
    tracer = Tracer(Bench(kernels, tokens=20, samples=4, context=36))
    getattr(tracer, method)(*arguments)
    return tracer.calls


def attention_calls(kernels, options, two_tables=False, images=False, drafts=False):
    batch = replace(make_batch(ints([[0]], kernels.device), chunks=[Span(0, 0, 2)]), drafts=drafts)
    batch = replace(batch, rotary_rows=batch.positions) if two_tables else batch
    batch = with_images(batch, []) if images else batch
    qkv = torch.empty(2, (6 + 4 * options.stores) * 32, dtype=kernels.dtype)
    return calls_of(kernels, "self_attention", qkv, None, poisoned_cache(kernels, 1, 2, 32), batch, options)


@pytest.mark.parametrize(
    ("name", "kv_dtype", "options", "features"),
    [
        ("triton-fast", torch.int8, AttentionOptions(sinks=SINKS), {"drafts": True, "images": True}),
        ("triton-fast", None, AttentionOptions(NORMS, window=5, stores=False), {"images": True, "two_tables": True}),
        ("triton", torch.int8, AttentionOptions(NORMS, 9, SINKS, torch.ones(1), stores=False), {"images": True}),
    ],
    ids=["sinks", "another layer's cache", "exact with all"],
)
def test_triton_s_attention_and_sdpa_pass_the_check(name, kv_dtype, options, features):
    kernels = backend(name, kv_dtype=kv_dtype)
    calls = attention_calls(kernels, options, **features)
    [sdpa] = backend("triton-fast").fallbacks("self_attention")

    for function in (kernels.self_attention, sdpa.function):
        assert max(case.error(case.run(function)) for case in calls[0].cases()) < 0.5


@pytest.mark.parametrize("lost", ["sinks", "query_scales", "last_seen"])
def test_the_check_finds_attention_that_ignores_an_option_at_a_gpu_s_tolerance(lost):
    kernels = backend("triton-fast")
    kernels.dtype = kernels.kv_dtype = torch.bfloat16
    calls = attention_calls(kernels, AttentionOptions(sinks=SINKS, query_scales=torch.ones(1)), images=True)
    [sdpa] = kernels.fallbacks("self_attention")

    def ignoring(*arguments):
        return sdpa.function(*(replace(each, **{lost: None}) if hasattr(each, lost) else each for each in arguments))

    assert first_fault(calls, sdpa.function) is None
    assert "is off by" in first_fault(calls, ignoring)


def test_sdpa_sees_an_image_s_end_from_an_earlier_slice(monkeypatch):
    kernels = backend("triton-fast")
    monkeypatch.setattr("ropeway.kernels.cuda.sdpa._MASK_CELLS", 300)
    calls = attention_calls(kernels, AttentionOptions(window=4), images=True)

    assert first_fault(calls, kernels.fallbacks("self_attention")[0].function) is None


@pytest.mark.parametrize("window", [None, 50])
def test_triton_s_exact_rows_keep_their_bits_with_sinks_and_beside_an_image(window):
    """The image spans tiles of rows and two splits."""
    kernels, image, after = backend("triton"), Span(0, 230, 290), Span(0, 290, 293)
    layer, reference = (
        Layer(each, Shape(3, 1, 16), [293], dtype=kernels.dtype, window=window, sinks=True)
        for each in (kernels, oracle(kernels))
    )

    def attend(layer, start, end):
        queries, batch = layer.store(chunks=[Span(0, start, end)])
        return layer.kernels.attention(queries, layer.cache, with_images(batch, [image]), layer.options)

    for each in (layer, reference):
        each.remember([Span(0, 0, 220)])
    whole = attend(layer, 220, 293)

    assert_close(whole, attend(reference, 220, 293), kernels.dtype)
    assert torch.equal(whole[:10], layer.step(chunks=[Span(0, 220, 230)]))
    assert torch.equal(whole[10:70], attend(layer, 230, 290))
    assert torch.equal(whole[70:], layer.step([after]))
    assert torch.equal(whole[-1:], layer.step([Span(0, 292, 293)]))


def columns(kernels, width, dtype=None):
    """Return a slice of a wider matrix."""
    return torch.empty(2, width + 24, dtype=dtype or kernels.dtype)[:, 8 : 8 + width]


ROWWISE = {
    "replace_rows": lambda gpu: ("replace_rows", columns(gpu, 1100), columns(gpu, 1100), None),
    "clamp": lambda gpu: ("clamp", columns(gpu, 40), 0, 1),
    "soft_cap": lambda gpu: ("soft_cap", columns(gpu, 1100, torch.float32), 30),
    "many heads": lambda gpu: ("normalize_heads", columns(gpu, 11 * 72), Norm(torch.ones(72), 1e-6)),
    "one wide head": lambda gpu: ("normalize_heads", columns(gpu, 1100), Norm(torch.ones(1100), 1e-6)),
    "clamped_swiglu": lambda gpu: ("clamped_swiglu", columns(gpu, 1100), columns(gpu, 1100), 7, 1.702),
    "scaled routes": lambda gpu: ("route", columns(gpu, 24), 4, True, RoutingOptions(scales=BY_EXPERT)),
    "sigmoid routes": lambda gpu: ("route", columns(gpu, 24), 4, False, RoutingOptions(BY_EXPERT)),
    "grouped routes": lambda gpu: (
        "route",
        *(columns(gpu, 24, torch.float32), 5, True, RoutingOptions(BY_EXPERT, 4, 2, BY_EXPERT)),
    ),
}


@pytest.mark.parametrize("name", ROWWISE)
def test_a_rowwise_kernel_and_its_fallback_pass_the_check(name):
    kernels = backend("triton-fast")
    method, *arguments = ROWWISE[name](kernels)
    calls = calls_of(kernels, method, *arguments)

    for function in (getattr(kernels, method), *(each.function for each in kernels.fallbacks(method))):
        assert first_fault(calls, function) is None


def test_the_check_finds_a_kernel_that_writes_beside_its_columns():
    kernels = backend("triton-fast")

    def too_wide(x, low, high):
        kernels.clamp(x, low, high)
        x.as_strided((1, x.shape[1] + 1), x.stride())[0, -1] = 1

    assert "gave a wrong result" in first_fault(calls_of(kernels, *ROWWISE["clamp"](kernels)), too_wide)
