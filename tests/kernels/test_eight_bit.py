"""The 8-bit KV cache and int8 weights of every back end, against the reference in the same format."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from kernel_backends import HAS_GPU, assert_close, backend, oracle, plain, randn, strided

from ropeway.kernels.check.batches import Span, ints
from ropeway.kernels.eight_bit import quantize, restore
from ropeway.kernels.interface import UnsupportedError
from ropeway.loadtest.selftest.attention_layer import Layer, Shape

CACHES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
EXACT_CACHES = ["cpu int8", "triton int8", "triton fp8"]
DECODES, CHUNKS = [Span(3, 300, 301), Span(0, 0, 1)], [Span(1, 140, 159), Span(2, 0, 3)]


@pytest.fixture
def cached(request):
    name, cache = request.param.split()
    if cache == "fp8" and HAS_GPU and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    return backend(name, kv_dtype=CACHES[cache])


@pytest.fixture(params=["cpu", "triton", "triton-fast"])
def quantizing(request):
    return backend(request.param, quantize="int8")


def rounding(kernels):
    """Both sides round to 8 bits alike. What is left is 16 bits wide: a GPU's activations, or a CPU's integers."""
    return kernels.dtype if kernels.dtype.itemsize == 2 else torch.float16


def twin_layers(kernels, shape, spans, **options):
    lengths = [span.end for span in sorted(spans)]
    return [Layer(each, shape, lengths, dtype=kernels.dtype, **options) for each in (kernels, oracle(kernels))]


def uneven_weight(outputs, inputs):
    """No two outputs have the same scale, and the first is all zeros."""
    return (torch.randn(outputs, inputs) * torch.linspace(0, 1.5, outputs)[:, None] / inputs**0.5).bfloat16()


@pytest.mark.parametrize("cached", EXACT_CACHES, indirect=True)
def test_storing_writes_the_scales_of_its_own_positions_and_no_others(cached):
    decodes, chunks = [Span(1, 31, 32)], [Span(0, 11, 19)]
    layer, reference = twin_layers(cached, Shape(12, 3, 80), decodes + chunks, normed=True)
    for each in (layer, reference):
        each.qkv[0][12] = 0

    assert_close(layer.store(decodes, chunks)[0], reference.store(decodes, chunks)[0], cached.dtype)
    for part in ("key_scales", "value_scales"):
        actual, expected = (getattr(each.cache, part).cpu() for each in (layer, reference))
        torch.testing.assert_close(actual, expected, atol=0, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize("cached", ["triton int8", "triton fp8"], indirect=True)
def test_the_gpu_stores_the_same_bytes_as_the_reference(cached):
    chunks = [Span(0, 0, 16)]
    layers = twin_layers(cached, Shape(1, 1, 96), chunks)
    for layer in layers:
        layer.qkv[0][3, -96:] = torch.arange(96) - 47.5  # Ties, once the next value has made the scale 1.
        layer.qkv[0][3, -1] = 127 if cached.kv_dtype == torch.int8 else 448
        layer.store(chunks=chunks)

    assert torch.equal(*(layer.cache.values.view(torch.uint8).cpu() for layer in layers))


@pytest.mark.parametrize(
    ("cached", "shape", "window"),
    [
        *((name, Shape(4, 2, 128), None) for name in ("cpu int8", "triton int8", "triton-fast fp8")),
        *((name, Shape(7, 1, 80), 45) for name in ("cpu int8", "triton fp8", "triton-fast int8")),
    ],
    indirect=["cached"],
    ids=str,
)
def test_attention_matches_the_reference(cached, shape, window):
    layers = twin_layers(cached, shape, DECODES + CHUNKS, window=window)
    for layer in layers:  # Positions behind the window stay unwritten.
        layer.remember([Span(slot, at + 1 - window if window else 0, at) for slot, at, _ in DECODES + CHUNKS if at])

    assert_close(*(layer.step(DECODES, CHUNKS) for layer in layers), rounding(cached))


@pytest.mark.parametrize("cached", EXACT_CACHES, indirect=True)
@pytest.mark.parametrize("size", [2**-10, 2**13])
def test_values_far_from_unit_size_keep_their_precision(cached, size):
    decodes = [Span(0, 200, 201)]
    layers = twin_layers(cached, Shape(2, 1, 64), decodes)
    for layer in layers:
        layer.qkv[0][:, -64:] *= size

    assert_close(*(plain(layer.run(decodes)) / size for layer in layers), rounding(cached))


@pytest.mark.parametrize("cached", EXACT_CACHES, indirect=True)
def test_one_nan_in_a_value_reaches_its_own_sequence_and_no_other(cached):
    decodes = [Span(0, 20, 21), Span(1, 9, 10)]
    layer = Layer(cached, Shape(2, 1, 64), [21, 10], dtype=cached.dtype)
    layer.qkv[1][9, -5] = torch.nan

    assert layer.run(decodes).isnan().any(1).tolist() == [False, True]


@pytest.mark.parametrize("cached", EXACT_CACHES, indirect=True)
def test_a_position_is_the_same_whether_decoded_or_prefilled_in_any_chunks(cached):
    layer = Layer(cached, Shape(3, 1, 64), [262, 1], dtype=cached.dtype, window=100, normed=True)
    whole = layer.run(chunks=[Span(0, 250, 262)])

    for start, end in pairwise([250, 255, 262]):
        assert torch.equal(layer.step([Span(1, 0, 1)], [Span(0, start, end)])[1:], whole[start - 250 : end - 250])
    for at in (250, 261):
        assert torch.equal(layer.step([Span(0, at, at + 1)])[0], whole[at - 250])


def test_fp8_is_refused_by_name_on_a_gpu_without_it(monkeypatch):
    older = replace(backend("triton").gpu, capability=(8, 6))
    monkeypatch.setattr(type(older), "of", lambda device: older)

    assert backend("triton", kv_dtype=torch.int8).kv_dtype == torch.int8
    with pytest.raises(UnsupportedError, match=r"--kv-dtype fp8 needs compute capability 8\.9, but this GPU has 8\.6"):
        backend("triton", kv_dtype=torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "biased"),
    [(0, 21, 48, False), (2, 2, 1, True), (7, 37, 3100, True), (33, 200, 576, False), (1030, 20, 72, True)],
)
def test_linear_matches_the_reference(quantizing, rows, outputs, inputs, biased):
    reference, x = oracle(quantizing), strided(randn(quantizing, rows, inputs))
    weight, bias = uneven_weight(outputs, inputs), torch.randn(outputs).bfloat16() if biased else None
    layer = quantizing.pack(weight, bias)

    assert (layer.weight.dtype, layer.outputs, layer.inputs) == (torch.int8, outputs, inputs)
    expected = reference.linear(plain(x), reference.pack(weight, bias))
    assert_close(quantizing.linear(x, layer), expected, rounding(quantizing))


@pytest.mark.parametrize("quantizing", ["cpu", "triton"], indirect=True)
def test_a_row_of_a_linear_layer_is_the_same_in_any_batch(quantizing):
    layer, x = quantizing.pack(uneven_weight(60, 2100), torch.randn(60)), randn(quantizing, 100, 2100)

    together = quantizing.linear(x, layer).clone()

    for start, end in pairwise([0, 1, 4, 27, 100]):
        assert torch.equal(quantizing.linear(x[start:end], layer), together[start:end])


def test_exact_int8_sums_are_never_split_and_fast_ones_are():
    kernels = backend("triton", quantize="int8")
    from ropeway.kernels.cuda.packed_matmul import _choose_tiling

    layer = kernels.pack(uneven_weight(64, 4096))

    assert [_choose_tiling(1, layer, kernels.gpu, exact)[1] for exact in (True, False)] == [1, 8]


def test_every_tiling_of_the_int8_linear_layer_is_right(monkeypatch):
    kernels = backend("triton", quantize="int8")
    from ropeway.kernels.cuda import packed_matmul

    x, weight = randn(kernels, 260, 136), uneven_weight(70, 136)

    for tiling in packed_matmul.TILINGS:
        monkeypatch.setattr(packed_matmul, "_choose_tiling", lambda *_, tiling=tiling: (tiling, 1))
        some = x[: tiling.rows + 4]
        expected = plain(some) @ restore(*quantize(weight)).T
        assert_close(kernels.linear(some, kernels.pack(weight)), expected, kernels.dtype)


@pytest.mark.parametrize("quantizing", ["cpu", "triton"], indirect=True)
@pytest.mark.parametrize("width", [37, 2100])
def test_embed_restores_rows_of_a_quantized_matrix(quantizing, width):
    weight, ids = uneven_weight(101, width), [100, 0, 17, 17, 64]

    rows = quantizing.embed(ints(ids, quantizing.device), quantizing.pack(weight))

    torch.testing.assert_close(rows.cpu(), restore(*quantize(weight))[ids].to(quantizing.dtype))


def test_a_large_matrix_is_quantized_a_few_rows_at_a_time(monkeypatch):
    kernels, weight, seen = backend("triton", quantize="int8"), uneven_weight(101, 37), []
    monkeypatch.setattr("ropeway.kernels.weight._SLICE_WEIGHTS", {kernels.device.type: 40 * 37})
    monkeypatch.setattr("ropeway.kernels.eight_bit.quantize", lambda x: seen.append(len(x)) or quantize(x))

    layer = kernels.pack(weight)

    assert seen == [40, 40, 21]
    assert torch.equal(restore(layer.weight, layer.scales), restore(*quantize(weight.to(kernels.device))))
