"""Attention with sinks, scaled queries, another layer's cache, wide heads, and images whose tokens see each other."""

from dataclasses import replace

import pytest
import torch
from kernel_backends import assert_close, backend, oracle

from ropeway.kernels.check.batches import Span, make_batch, with_images
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.loadtest.selftest.attention_layer import Layer, Shape

SHAPE = Shape(4, 2, 32)
DECODES, CHUNKS = [Span(0, 530, 531), Span(1, 20, 24)], [Span(2, 230, 280), Span(3, 0, 21)]
IMAGES = [Span(2, 235, 262), Span(2, 262, 270), Span(3, 0, 21)]  # The first crosses a split, and outgrows a window.


@pytest.fixture(scope="module")
def kernels():
    return backend("cpu")


def filled(kernels, rounded_to, shape=SHAPE, window=None, normed=False, **options):
    spans = DECODES + CHUNKS
    layer = Layer(kernels, shape, [span.end for span in spans], dtype=rounded_to, window=window, normed=normed)
    layer.remember([Span(slot, 0, start) for slot, start, _ in spans if start])
    layer.options = replace(layer.options, **{name: value.to(kernels.device) for name, value in options.items()})
    return layer


def step(layer, decodes=DECODES, chunks=CHUNKS, images=()):
    batch = make_batch(layer.block_tables, decodes, chunks)
    batch = with_images(batch, images) if images else batch
    qkv = layer.rows([*decodes, *chunks])
    return layer.kernels.self_attention(qkv, layer.rotary, layer.cache, batch, layer.options)


OPTIONS = {
    "sinks": {"sinks": torch.tensor([-200.0, 2.0, 6.0, 200.0])},
    "sinks in a window": {"sinks": torch.tensor([3.0, 0.0, -1.0, 5.0]), "window": 24},
    "scaled queries": {"query_scales": 1 + torch.arange(531) // 128 / 4, "normed": True},
    "heads of 512": {"shape": Shape(2, 1, 512), "normed": True},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=list(OPTIONS))
def test_an_option_matches_the_reference_and_leaves_each_token_its_own_bits(kernels, options):
    layer = filled(kernels, kernels.dtype, **options)

    out = step(layer)

    assert_close(out, step(filled(oracle(kernels), kernels.dtype, **options)), kernels.kv_dtype)
    assert torch.equal(out[:1], step(layer, DECODES[:1], []))
    assert torch.equal(out[4:5], step(layer, [Span(1, 23, 24)], []))
    assert torch.equal(out[35:55], step(layer, [], [Span(2, 260, 280)]))


@pytest.mark.parametrize("window", [None, 24])
def test_an_image_s_tokens_see_each_other_with_the_same_bits_in_any_chunk(kernels, window):
    layer = filled(kernels, kernels.dtype, window=window)

    out = step(layer, images=IMAGES)

    assert_close(out, step(filled(oracle(kernels), kernels.dtype, window=window), images=IMAGES), kernels.kv_dtype)
    assert torch.equal(out[10:37], step(layer, [], IMAGES[:1], IMAGES))
    assert torch.equal(out[:10], step(layer)[:10]), "the text before an image is as it would be with none"


@pytest.mark.parametrize("chunks", [CHUNKS, []], ids=["with prefill", "decodes"])
def test_a_layer_that_stores_nothing_attends_as_the_one_whose_cache_it_reads(kernels, chunks):
    layer, decodes = filled(kernels, kernels.dtype, normed=True), DECODES[: 1 + bool(chunks)]
    expected, batch = step(layer, decodes, chunks), make_batch(layer.block_tables, decodes, chunks)
    before = [each.clone() for each in (layer.cache.keys, layer.cache.values)]
    queries = layer.rows(decodes + chunks)[:, : expected.shape[1]].contiguous()

    out = kernels.self_attention(queries, layer.rotary, layer.cache, batch, replace(layer.options, stores=False))

    assert torch.equal(out, expected)
    torch.testing.assert_close([layer.cache.keys, layer.cache.values], before, rtol=0, atol=0, equal_nan=True)


def test_the_reference_gives_a_sink_its_share_and_an_image_all_of_its_keys():
    """Queries of zero give every key a score of zero, so the result is a plain mean of the values."""
    layer = Layer(ReferenceKernels(), Shape(1, 1, 16), [6], dtype=torch.float32, window=3)
    layer.options = replace(layer.options, sinks=torch.tensor([2.0]).log())
    layer.qkv[0][:, :16] = 0
    seen = [slice(0, 1), slice(0, 5), slice(0, 5), slice(1, 5), slice(2, 5), slice(3, 6)]

    out = step(layer, [], [Span(0, 0, 6)], [Span(0, 1, 5)])

    values = [layer.qkv[0][keys, 32:] for keys in seen]
    torch.testing.assert_close(out, torch.stack([each.sum(0) / (len(each) + 2) for each in values]))
