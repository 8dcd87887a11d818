"""Every back end against the reference, through the interface alone."""

import random
from itertools import pairwise

import pytest
import torch
from kernel_backends import assert_close, oracle, plain, randn, strided

from ropeway.kernels.check.batches import Span, ints
from ropeway.kernels.interface import BLOCK_TOKENS, Norm
from ropeway.loadtest.selftest.attention_layer import Layer, Shape

FORMATS = [torch.float32, torch.float16, torch.bfloat16]
SHAPES = [Shape(2, 2, 64), Shape(9, 3, 64), Shape(8, 2, 128), Shape(7, 1, 128), Shape(3, 1, 80), Shape(4, 1, 96)]


def random_weight(outputs, inputs, dtype=torch.bfloat16):
    return (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)


def random_norm(kernels, width, biased=False):
    bias = torch.randn(width).to(kernels.device) if biased else None
    return Norm((0.5 + torch.rand(width)).to(kernels.device), 0.01, bias)


def on_host(norm):
    return Norm(plain(norm.weight), norm.eps, None if norm.bias is None else plain(norm.bias))


def twin_layers(kernels, shape, spans, **options):
    lengths = [span.end for span in sorted(spans)]
    return [Layer(each, shape, lengths, dtype=kernels.dtype, **options) for each in (kernels, oracle(kernels))]


def assert_attends_like_the_reference(kernels, shape, decodes=(), chunks=(), **options):
    kernels.check_attention(*shape)
    layer, reference = twin_layers(kernels, shape, [*decodes, *chunks], **options)
    assert_close(layer.run(decodes, chunks), reference.run(decodes, chunks), kernels.kv_dtype)


def ragged_spans(seed):
    """Three decodes and three chunks, some from the start of their sequence, in shuffled slots."""
    rng = random.Random(seed)
    slots = rng.sample(range(6), 6)
    starts = [rng.choice([0, rng.randrange(40), rng.randrange(150)]) for _ in slots]
    sizes = [1, 1, 1, *rng.sample([1, rng.randint(2, 16), rng.randint(17, 70)], 3)]
    spans = [Span(slot, start, start + size) for slot, start, size in zip(slots, starts, sizes, strict=True)]
    return spans[:3], spans[3:]


@pytest.mark.parametrize("weight_format", FORMATS, ids=str)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "biased"),
    [(1, 64, 256, False), (2, 1, 1, True), (7, 37, 131, True), (33, 200, 576, False), (150, 97, 72, True)],
)
def test_linear_matches_the_reference(any_mode, weight_format, rows, outputs, inputs, biased):
    reference, x = oracle(any_mode), randn(any_mode, rows, inputs)
    weight = random_weight(outputs, inputs, weight_format)
    bias = torch.randn(outputs).to(weight_format) if biased else None
    layer = any_mode.pack(weight, bias)

    expected = reference.linear(plain(x), reference.pack(weight, bias))

    assert (layer.outputs, layer.inputs) == (outputs, inputs)
    assert_close(any_mode.linear(x, layer), expected, any_mode.dtype)
    assert_close(any_mode.linear(strided(x), layer), expected, any_mode.dtype)


def test_a_row_of_a_linear_layer_is_the_same_in_any_batch(kernels):
    layer, x = kernels.pack(random_weight(75, 320), torch.randn(75)), randn(kernels, 300, 320)

    together = kernels.linear(x, layer).clone()

    for start, end in pairwise([0, 1, 3, 6, 11, 28, 93, 300]):
        assert torch.equal(kernels.linear(x[start:end], layer), together[start:end])


@pytest.mark.parametrize("weight_format", FORMATS, ids=str)
@pytest.mark.parametrize("width", [37, 2100])
def test_embed_reads_rows_of_a_packed_matrix(kernels, weight_format, width):
    weight, ids = torch.randn(101, width).to(weight_format), [100, 0, 17, 17, 64]

    rows = kernels.embed(ints(ids, kernels.device), kernels.pack(weight))

    assert torch.equal(rows.cpu(), weight[ids].to(kernels.dtype))


def test_take_copies_rows(kernels):
    x, rows = strided(randn(kernels, 9, 37)), [8, 0, 3, 3]
    expected = x[rows]

    taken = kernels.take(x, ints(rows, kernels.device))
    x.zero_()

    assert torch.equal(taken, expected)


def test_take_fills_the_memory_that_it_is_given_and_no_more(kernels):
    x, rows = strided(randn(kernels, 9, 37)), [8, 0, 3, 3]
    memory = kernels.allocate((5, 50), kernels.dtype).zero_()
    expected = memory.clone()
    expected[1:, 3:40] = x[rows]

    taken = kernels.take(x, ints(rows, kernels.device), memory[1:, 3:40])

    assert torch.equal(memory, expected)
    assert torch.equal(taken, x[rows])


def test_an_iteration_may_sample_no_rows(any_mode):
    none = any_mode.take(randn(any_mode, 3, 48), ints([], any_mode.device))

    normed = any_mode.normalize(none, random_norm(any_mode, 48))

    assert any_mode.linear(normed, any_mode.pack(random_weight(21, 48))).shape == (0, 21)


@pytest.mark.parametrize("width", [1, 37, 576, 4096])
@pytest.mark.parametrize("layout", [torch.clone, strided])
@pytest.mark.parametrize("biased", [False, True], ids=["RMSNorm", "LayerNorm"])
def test_a_norm_matches_the_reference(kernels, width, layout, biased):
    x, norm = (
        layout(randn(kernels, 5, width) + torch.arange(5, device=kernels.device)[:, None]),
        random_norm(kernels, width, biased),
    )
    before = plain(x)

    assert_close(kernels.normalize(x, norm), oracle(kernels).normalize(before, on_host(norm)), kernels.dtype)
    assert torch.equal(plain(x), before)


@pytest.mark.parametrize("width", [37, 576])
@pytest.mark.parametrize(("x_layout", "add_layout"), [(torch.clone, strided), (strided, torch.clone)])
@pytest.mark.parametrize("biased", [False, True], ids=["RMSNorm", "LayerNorm"])
def test_a_norm_adds_to_the_residual_in_place(kernels, width, x_layout, add_layout, biased):
    x, add = x_layout(randn(kernels, 5, width)), add_layout(randn(kernels, 5, width))
    residual, norm = plain(x), random_norm(kernels, width, biased)

    expected = oracle(kernels).normalize(residual, on_host(norm), plain(add))

    assert_close(kernels.normalize(x, norm, add), expected, kernels.dtype)
    assert_close(x, residual, kernels.dtype)


@pytest.mark.parametrize("width", [1, 37, 1536, 2500])
@pytest.mark.parametrize(("layout", "activation"), [(torch.clone, "silu"), (strided, "gelu"), (strided, "sigmoid")])
def test_a_gate_matches_the_reference(kernels, width, layout, activation):
    gate, up = layout(randn(kernels, 4, 2 * width)).chunk(2, dim=1)
    gate[:, 0] = torch.tensor([-200.0, 200.0, 0.0, -20.0])

    expected = oracle(kernels).gated(plain(up), plain(gate), activation)

    assert_close(kernels.gated(up, gate, activation), expected, kernels.dtype)


def test_scale_rounds_one_float32_product(kernels):
    x = strided(randn(kernels, 5, 37))

    expected = (x.float() * torch.tensor(3 / 0.263, dtype=torch.float32)).to(kernels.dtype)

    assert torch.equal(kernels.scale(x, 3 / 0.263), expected)


@pytest.mark.parametrize("width", [5, 1100])
def test_gelu_matches_the_reference(kernels, width):
    x = strided(randn(kernels, 4, width) * 2)
    x[:, 0] = torch.tensor([-6e4, 6e4, 0.0, -20.0])

    assert_close(kernels.activate(x, "gelu"), oracle(kernels).activate(plain(x), "gelu"), kernels.dtype)


@pytest.mark.parametrize("biased", [False, True])
def test_norm_and_activation_of_a_row_are_the_same_in_any_batch(kernels, biased):
    x, add, norm = randn(kernels, 21, 150), randn(kernels, 21, 150), random_norm(kernels, 150, biased)

    def run(rows):
        normed = kernels.normalize(x[rows].clone(), norm, add[rows].clone())
        return (kernels.activate(normed, "gelu") if biased else kernels.gated(*normed.chunk(2, dim=1), "silu")).clone()

    assert torch.equal(torch.cat([run(slice(*ends)) for ends in pairwise([0, 1, 4, 21])]), run(slice(None)))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("normed", [False, True])
def test_rope_rotates_queries_like_the_reference(kernels, shape, normed):
    decodes, chunks = [Span(1, 900, 901)], [Span(0, 11, 20)]
    layer, reference = twin_layers(kernels, shape, decodes + chunks, normed=normed)

    assert_close(layer.store(decodes, chunks)[0], reference.store(decodes, chunks)[0], kernels.dtype)


def test_storing_writes_its_own_positions_and_no_others(kernels):
    decodes, chunks = [Span(1, 31, 32)], [Span(0, 11, 35)]
    layer, reference = twin_layers(kernels, Shape(6, 3, 80), decodes + chunks)

    layer.store(decodes, chunks)
    reference.store(decodes, chunks)

    for part in ("keys", "values"):
        written, expected = (getattr(each.cache, part).isfinite().sum((2, 3)).cpu() for each in (layer, reference))
        assert torch.equal(written, expected)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_attention_matches_the_reference_on_a_ragged_batch(any_mode, shape):
    assert_attends_like_the_reference(any_mode, shape, *ragged_spans(seed=sum(shape)))


@pytest.mark.parametrize("shape", [Shape(4, 2, 256), Shape(2, 1, 144), Shape(48, 2, 32), Shape(71, 1, 16)], ids=str)
def test_attention_takes_wide_heads_and_large_groups(any_mode, shape):
    decodes, chunks = [Span(0, 300, 301), Span(2, 0, 1)], [Span(1, 140, 147)]

    assert_attends_like_the_reference(any_mode, shape, decodes, chunks, normed=True)


@pytest.mark.parametrize("window", [1, 16, 45, 1000])
def test_attention_keeps_to_a_window(any_mode, window):
    assert_attends_like_the_reference(any_mode, Shape(3, 1, 64), *ragged_spans(seed=window), window=window)


def test_attention_follows_normed_queries_and_keys(kernels):
    assert_attends_like_the_reference(kernels, Shape(4, 2, 96), *ragged_spans(seed=1), normed=True)


@pytest.mark.parametrize("window", [None, 700])
def test_attention_matches_the_reference_on_long_contexts(any_mode, window):
    decodes, chunks = [Span(0, 4500, 4501), Span(2, 255, 256), Span(3, 256, 257)], [Span(1, 1000, 1040)]

    assert_attends_like_the_reference(any_mode, Shape(4, 1, 64), decodes, chunks, window=window)


def test_attention_takes_strided_rows(any_mode):
    decodes, chunks = [Span(1, 20, 21), Span(2, 3, 4)], [Span(0, 5, 24)]
    layer, reference = twin_layers(any_mode, Shape(4, 2, 64), decodes + chunks)

    assert_close(layer.run(decodes, chunks, strided), reference.run(decodes, chunks), any_mode.kv_dtype)


def test_positions_behind_the_window_may_hold_nan(any_mode):
    decodes, chunks, window = [Span(0, 300, 301)], [Span(1, 290, 330)], 150
    layers = twin_layers(any_mode, Shape(4, 1, 64), decodes + chunks, window=window)
    for layer in layers:
        layer.remember([Span(slot, start + 1 - window, start) for slot, start, _ in decodes + chunks])

    assert_close(*(layer.step(decodes, chunks) for layer in layers), any_mode.kv_dtype)


def test_a_sequence_full_of_nan_does_not_harm_its_neighbours(any_mode):
    decodes, chunks = [Span(0, 20, 21), Span(1, 9, 10)], [Span(2, 0, 5), Span(3, 4, 11)]
    layer, reference = twin_layers(any_mode, Shape(4, 2, 64), decodes + chunks)
    layer.qkv[1][:] = layer.qkv[2][:] = torch.nan
    healthy = [0, *range(7, 14)]

    assert_close(layer.run(decodes, chunks)[healthy], reference.run(decodes, chunks)[healthy], any_mode.kv_dtype)


def test_blocks_past_two_to_the_31_elements_are_addressed_rightly(any_mode):
    shape, decodes, chunks = Shape(4, 2, 64), [Span(0, 37, 38)], [Span(1, 10, 30)]
    first_block = 2**31 // (shape.kv_heads * BLOCK_TOKENS * shape.head_dim)
    layer = Layer(any_mode, shape, [38, 30], dtype=any_mode.dtype, first_block=first_block)
    reference = Layer(oracle(any_mode), shape, [38, 30], dtype=any_mode.dtype)

    assert_close(layer.run(decodes, chunks), reference.run(decodes, chunks), any_mode.kv_dtype)
    assert layer.cache.keys[first_block:].isfinite().sum() == reference.cache.keys.isfinite().sum()


@pytest.mark.parametrize(
    ("shape", "window", "start"),
    [
        (Shape(4, 1, 128), None, 0),
        (Shape(3, 1, 64), None, 490),
        (Shape(7, 1, 80), 300, 530),
        (Shape(1, 1, 64), None, 4330),
        (Shape(2, 1, 256), None, 250),
        (Shape(20, 1, 16), None, 250),
    ],
    ids=str,
)
def test_a_position_is_the_same_whether_decoded_or_prefilled_in_any_chunks(kernels, shape, window, start):
    end = start + 40
    layer = Layer(kernels, shape, [end, 9, 9], dtype=kernels.dtype, window=window, normed=True)
    whole = layer.run(chunks=[Span(0, start, end)])

    for first, last in pairwise([0, 1, 18, 40]):
        among_others = layer.step([Span(1, 0, 1)], [Span(2, 0, 9), Span(0, start + first, start + last)])
        assert torch.equal(among_others[10:], whole[first:last])
    for row in (0, 21, 22, 39):
        decode = Span(0, start + row, start + row + 1)
        assert torch.equal(layer.step([decode])[0], whole[row])
    assert torch.equal(layer.step([Span(1, 0, 1), decode], [Span(2, 0, 9)])[1], whole[39])
