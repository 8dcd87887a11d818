"""Routing, the grouped product and the sum of experts, in every back end and weight format."""

from dataclasses import replace

import pytest
import torch
from kernel_backends import assert_close, backend, plain, randn, strided

from ropeway.kernels.errors import UnsupportedError
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.kernels.weight import as_weight
from ropeway.loadtest.selftest.noise import random_weight, unrounded_noise

CPU = torch.device("cpu")


@pytest.fixture(params=["cpu", "triton"])
def kernels(request):
    return backend(request.param)


def mixture(kernels, layer, x, logits, top_k=2):
    x, logits = (each.to(kernels.device, kernels.dtype) for each in (x, logits))
    routing = kernels.route(logits, top_k, renormalize=True)
    return plain(kernels.combine(kernels.expert_linear(x, layer, routing, by_token=True), routing))


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("tokens", [0, 1, 16, 53])
def test_routing_matches_the_reference_and_breaks_ties_by_number(kernels, tokens, renormalize):
    logits = strided(randn(kernels, tokens, 11).round())

    actual, expected = kernels.route(logits, 3, renormalize), ReferenceKernels().route(plain(logits), 3, renormalize)

    for name in ("rows", "tokens", "experts", "starts"):
        assert torch.equal(getattr(actual, name).cpu(), getattr(expected, name)), name
    assert_close(actual.weights, expected.weights, torch.float32)


def test_counts_are_carried_from_one_round_of_blocks_to_the_next(monkeypatch):
    kernels = backend("triton")
    monkeypatch.setattr("ropeway.kernels.cuda.experts._COUNTS_AT_ONCE", 2)
    logits = randn(kernels, 90, 5)

    assert torch.equal(kernels.route(logits, 2, True).rows.cpu(), ReferenceKernels().route(plain(logits), 2, True).rows)


@pytest.mark.parametrize("format", [None, "int4", "fp8"])
def test_gathered_rows_give_the_bits_of_copied_ones(kernels, format):
    layer = kernels.pack_experts([as_weight(torch.randn(20, 96), format, CPU) for _ in range(3)], 3)
    x, routing = strided(randn(kernels, 19, 96)), kernels.route(randn(kernels, 19, 3), 2, renormalize=True)

    gathered = kernels.expert_linear(x, layer, routing, by_token=True)

    assert torch.equal(gathered, kernels.expert_linear(kernels.take(x, routing.tokens), layer, routing))


def test_equal_scores_and_nan_go_to_distinct_experts(kernels):
    logits = torch.tensor([[0.0], [torch.nan], [-torch.inf]]).repeat(1, 5).to(kernels.device, kernels.dtype)

    routing = kernels.route(logits, 2, renormalize=True)

    assert routing.experts[routing.rows].tolist() == [[0, 1]] * 3
    assert routing.weights[0].tolist() == [0.5, 0.5]


@pytest.mark.parametrize("format", [None, "int8", "int4", "fp8"])
def test_an_expert_with_every_token_and_one_with_none_give_the_same_bits_in_any_batch(kernels, format):
    """The unused expert is NaN, so the result shows that it is not read."""
    matrices = [(torch.randn(70, 150) / 12).bfloat16() for _ in range(5)]
    matrices[1].fill_(torch.nan)
    weights = [replace(as_weight(matrix, format, CPU), input_scales=None) for matrix in matrices]
    x, logits = unrounded_noise(format, 37, 150), torch.randn(37, 5).bfloat16()
    logits[:, 1], logits[:, 3] = -9, 3.5
    biases = torch.randn(5, 70).bfloat16()
    layer, reference = kernels.pack_experts(iter(weights), 5, biases), ReferenceKernels()

    together = mixture(kernels, layer, x, logits)

    expected = mixture(reference, reference.pack_experts(weights, 5, biases), x, logits)
    assert_close(together, expected, kernels.dtype if kernels.name == "cuda" else torch.float16)
    for rows in (slice(0, 1), slice(30, 37)):
        assert torch.equal(mixture(kernels, layer, x[rows], logits[rows]), together[rows])


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "uint8"])
def test_each_expert_has_its_own_scales_and_bias(kernels, format):
    weights, biases = [random_weight(format, 20, 160) for _ in range(3)], torch.randn(3, 20).bfloat16()
    x, logits, reference = unrounded_noise("fp4", 5, 160), torch.randn(5, 3).bfloat16(), ReferenceKernels()

    actual = mixture(kernels, kernels.pack_experts(weights, 3, biases), x, logits)

    expected = mixture(reference, reference.pack_experts(weights, 3, biases), x, logits)
    assert_close(actual, expected, kernels.dtype if kernels.name == "cuda" else torch.float32)


@pytest.mark.parametrize(("number", "format"), [(0, None), (1, "mxfp4")])
def test_each_fallback_adds_the_experts_biases(number, format):
    kernels, biases = backend("triton-fast"), torch.randn(3, 32)
    layer = kernels.pack_experts([random_weight(format, 32, 96) if format else torch.randn(32, 96) / 10] * 3, 3, biases)
    x, routing = randn(kernels, 5, 96), kernels.route(randn(kernels, 5, 3), 2, renormalize=True)

    out = kernels.fallbacks("expert_linear")[number].function(x, layer, routing, True)

    assert_close(out, plain(kernels.expert_linear(x, layer, routing, True)), kernels.dtype)


def test_each_expert_has_its_own_order_and_scales_of_inputs(kernels):
    weights = [
        replace(as_weight(torch.randn(20, 96) / 10, "int4", CPU), order=order, input_scales=torch.full([96], 2.0**-n))
        for n, order in enumerate(torch.rand(3, 96).argsort().int())
    ]
    weights[0] = replace(weights[0], order=None, input_scales=None)
    x, logits, reference = torch.randn(5, 96).sign(), torch.randn(5, 3).bfloat16(), ReferenceKernels()

    actual = mixture(kernels, kernels.pack_experts(weights, 3), x, logits)

    expected = mixture(reference, reference.pack_experts(weights, 3), x, logits)
    assert_close(actual, expected, kernels.dtype if kernels.name == "cuda" else torch.float32)


@pytest.mark.parametrize("gated", [False, True])
def test_a_shared_expert_is_added(kernels, gated):
    logits, rows, shared = randn(kernels, 3, 5), strided(randn(kernels, 6, 1100)), strided(randn(kernels, 3, 1100))
    gate, routing = logits[:, 4:] if gated else None, kernels.route(logits[:, :4], 2, renormalize=False)

    reference = ReferenceKernels()
    same_routing = reference.route(plain(logits[:, :4]), 2, renormalize=False)
    expected = reference.combine(plain(rows), same_routing, plain(shared), plain(gate) if gated else None)

    assert_close(kernels.combine(rows, routing, shared, gate), expected, kernels.dtype)


def test_experts_of_different_formats_are_refused(kernels):
    matrix = torch.randn(16, 128)

    with pytest.raises(UnsupportedError, match="expert 1 differs from expert 0"):
        kernels.pack_experts([matrix, as_weight(matrix, "int4", CPU)], 2)
