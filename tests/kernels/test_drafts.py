"""Attention for decodes with drafts, which are one sequence of several rows."""

from dataclasses import replace

import pytest
import torch
from kernel_backends import assert_close, backend, oracle

from ropeway.kernels.check.batches import Span, make_batch
from ropeway.kernels.interface import MAX_DECODE_ROWS
from ropeway.loadtest.selftest.attention_layer import Layer, Shape

# The first crosses a stripe of keys, so its later rows reach a split that its first does not.
DECODES, CHUNKS = [Span(0, 253, 259), Span(2, 17, 18), Span(1, 0, 3)], [Span(3, 30, 65), Span(4, 0, 2)]


def small_backend(name, kv_dtype=None):
    """A GPU with one multiprocessor launches few programs, which the interpreter runs quickly."""
    kernels = backend(name, kv_dtype=kv_dtype)
    if name != "cpu":
        kernels.gpu = replace(kernels.gpu, multiprocessors=1)
    return kernels


def layer_before(kernels, shape, spans, dtype, window=None):
    """What lies behind the window is never written, and holds NaN."""
    layer = Layer(kernels, shape, [span.end for span in sorted(spans)], dtype=dtype, window=window)
    layer.remember([Span(slot, max(0, start + 1 - window) if window else 0, start) for slot, start, _ in spans])
    return layer


@pytest.mark.parametrize(
    ("shape", "window", "kv_dtype", "decodes", "chunks"),
    [
        (Shape(8, 2, 32), None, None, DECODES, CHUNKS),
        (Shape(3, 1, 80), 4, None, DECODES, []),
        (Shape(7, 1, 32), 150, torch.int8, [Span(0, 254, 257), Span(1, 0, 2)], []),
        (Shape(71, 1, 16), None, None, [Span(0, 31, 33)], [Span(1, 4, 6)]),
        (Shape(3, 1, 16), 20, None, [Span(1, 5, 6), Span(0, 9, 9 + MAX_DECODE_ROWS)], []),
    ],
    ids=["plain", "a window shorter than the drafts", "int8", "a group larger than a tile", "the most drafts"],
)
@pytest.mark.parametrize("name", ["cpu", "triton", "triton-fast"])
def test_drafts_match_the_reference_and_when_exact_one_token_at_a_time(name, shape, window, kv_dtype, decodes, chunks):
    kernels = small_backend(name, kv_dtype)
    layer, single, reference = (
        layer_before(each, shape, decodes + chunks, kernels.dtype, window)
        for each in (kernels, kernels, oracle(kernels))
    )

    out = layer.step(decodes, chunks)

    assert_close(out, reference.step(decodes, chunks), torch.float16 if name == "cpu" else kernels.dtype)
    if kernels.exact:
        rows = [single.step([Span(slot, at, at + 1)]) for slot, start, end in decodes for at in range(start, end)]
        assert torch.equal(out, torch.cat([*rows, *(single.step(chunks=[chunk]) for chunk in chunks)]))


def test_a_batch_that_allows_drafts_but_has_none_gives_the_same_bits(any_mode):
    decodes = [Span(0, 300, 301), Span(2, 17, 18), Span(1, 0, 1)]
    layer = layer_before(any_mode, Shape(4, 1, 32), decodes, any_mode.dtype)
    queries, batch = layer.store(decodes)

    allowed = any_mode.attention(queries, layer.cache, replace(batch, drafts=True)).clone()

    assert torch.equal(allowed, any_mode.attention(queries, layer.cache, batch))


def test_a_gpu_finds_its_decode_among_more_than_it_scans_at_once(monkeypatch):
    kernels = small_backend("triton-fast")
    from ropeway.kernels.cuda import draft_tiles

    monkeypatch.setattr(draft_tiles, "_DECODES_AT_ONCE", type(draft_tiles._DECODES_AT_ONCE)(2))
    decodes = [Span(slot, 3, 3 + rows) for slot, rows in enumerate([5, 1, 2, 9, 4])]
    layers = [layer_before(each, Shape(4, 1, 16), decodes, kernels.dtype) for each in (kernels, oracle(kernels))]

    assert_close(*(layer.step(decodes) for layer in layers), kernels.dtype)


@pytest.mark.parametrize("window", [None, 4])
def test_sdpa_takes_drafts_beside_chunks(window):
    kernels, decodes = backend("triton-fast"), [*DECODES, Span(5, 40, 43)]
    layer, reference = (
        layer_before(each, Shape(4, 2, 32), decodes + CHUNKS, kernels.dtype, window)
        for each in (kernels, oracle(kernels))
    )
    qkv = torch.cat([layer.qkv[slot][start:end] for slot, start, end in decodes + CHUNKS]).to(kernels.device)
    sdpa = kernels.fallbacks("self_attention")[0].function

    out = sdpa(qkv, layer.rotary, layer.cache, make_batch(layer.block_tables, decodes, CHUNKS), layer.options)

    assert_close(out, reference.step(decodes, CHUNKS), kernels.dtype)
