"""Attention as a model calls it: from whole QKV rows, and on batches that are padded for a graph."""

from dataclasses import replace

import pytest
import torch
from kernel_backends import assert_close, backend, oracle, plain

from ropeway.kernels.check.batches import Span, ints, make_batch
from ropeway.loadtest.selftest.attention_layer import Layer, Shape


def layer_before(kernels, shape, spans, dtype, **options):
    """A layer whose cache holds all that precedes the spans. Its last slot is free, for padding."""
    layer = Layer(kernels, shape, [*(span.end for span in sorted(spans)), 1], dtype=dtype, **options)
    layer.remember([Span(slot, 0, start) for slot, start, _ in spans if start])
    return layer


def attend(layer, decodes, chunks=(), padded_to=None):
    """The rows of the real tokens. `padded_to` gives the most tokens, decodes and chunks that the batch may hold."""
    device = layer.kernels.device
    batch = make_batch(layer.block_tables, decodes, chunks)
    qkv = torch.cat([layer.qkv[slot][start:end] for slot, start, end in [*decodes, *chunks]])
    tokens = len(qkv)
    if padded_to:
        most_tokens, most_decodes, most_chunks = padded_to
        spare = most_tokens - tokens
        starts = batch.query_starts.tolist()
        qkv = torch.cat([qkv, qkv.new_full((spare, qkv.shape[1]), torch.nan)])
        batch = replace(
            batch,
            token_ids=ints([0] * most_tokens, device),
            positions=ints([*batch.positions.tolist(), *[0] * spare], device),
            slots=ints([*batch.slots.tolist(), *[len(layer.qkv) - 1] * spare], device),
            query_starts=ints([*starts, *[tokens] * (most_decodes + most_chunks + 1 - len(starts))], device),
            decodes=most_decodes,
            longest_chunk=most_tokens if most_chunks else 0,
            padded=True,
        )
    qkv = qkv.to(device, layer.kernels.dtype)
    return layer.kernels.self_attention(qkv, layer.rotary, layer.cache, batch, layer.options)[:tokens]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (Shape(8, 2, 128), {}),
        (Shape(3, 1, 80), {"normed": True, "window": 150}),
        (Shape(4, 2, 256), {"normed": True}),
        (Shape(40, 2, 32), {}),
    ],
    ids=str,
)
def test_decodes_in_one_launch_attend_and_store_like_the_reference(shape, options):
    kernels = backend("triton-fast")
    decodes = [Span(0, 128, 129), Span(2, 0, 1), Span(1, 399, 400)]
    layers = [layer_before(each, shape, decodes, kernels.dtype, **options) for each in (kernels, oracle(kernels))]

    assert_close(*(attend(layer, decodes) for layer in layers), kernels.dtype)
    for part in ("keys", "values"):
        stored, expected = (plain(getattr(layer.cache, part)).nan_to_num(99) for layer in layers)
        assert_close(stored, expected, kernels.dtype)


@pytest.mark.parametrize("kv_dtype", [None, torch.int8], ids=str)
def test_decodes_in_one_launch_give_the_bits_of_separate_launches(kv_dtype):
    kernels = backend("triton-fast", kv_dtype=kv_dtype)
    decodes = [Span(0, 2200, 2201), Span(1, 15, 16)]
    fused, separate = (layer_before(kernels, Shape(4, 2, 64), decodes, kernels.dtype) for _ in range(2))

    assert torch.equal(attend(fused, decodes), separate.step(decodes))
    for stored, expected in zip(vars(fused.cache).values(), vars(separate.cache).values(), strict=True):
        assert stored is None or torch.equal(plain(stored).nan_to_num(999), plain(expected).nan_to_num(999))


@pytest.mark.parametrize(
    ("decodes", "chunks", "padded_to"),
    [
        ([Span(0, 140, 141), Span(1, 3, 4)], [], (4, 4, 0)),
        ([], [Span(0, 5, 14)], (16, 4, 4)),
        ([Span(2, 140, 141)], [Span(0, 5, 45), Span(1, 0, 1)], (48, 4, 4)),
        ([Span(2, 9, 10), Span(1, 0, 1)], [Span(0, 5, 19)], (16, 3, 1)),
        ([Span(0, 125, 131), Span(1, 3, 4)], [], (8, 8, 0)),
        ([Span(2, 140, 143), Span(1, 0, 2)], [Span(0, 5, 45), Span(3, 0, 1)], (48, 8, 4)),
    ],
    ids=["decodes", "prefill", "mixed", "full", "drafts", "drafts and prefill"],
)
def test_padding_changes_no_bit_of_a_real_row(any_mode, decodes, chunks, padded_to):
    shape, spans = Shape(4, 1, 64), decodes + chunks
    padded, unpadded = (layer_before(any_mode, shape, spans, any_mode.dtype) for _ in range(2))
    reference = layer_before(oracle(any_mode), shape, spans, any_mode.dtype)

    rows = attend(padded, decodes, chunks, padded_to).clone()

    assert torch.equal(rows, attend(unpadded, decodes, chunks))
    assert_close(rows, attend(reference, decodes, chunks, padded_to), any_mode.kv_dtype)
