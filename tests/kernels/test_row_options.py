"""The operations on rows that only some families need, and routing that is not a plain softmax."""

import pytest
import torch
from kernel_backends import assert_close, backend, plain, randn, strided

from ropeway.kernels.check.batches import ints
from ropeway.kernels.interface import NO_ROW, Norm, RoutingOptions
from ropeway.kernels.reference.backend import ReferenceKernels

REFERENCE = ReferenceKernels()


@pytest.fixture(scope="module")
def kernels():
    return backend("cpu")


@pytest.mark.parametrize(("heads", "width"), [(3, 72), (1, 1100)])
def test_heads_are_normalised_in_place_and_the_columns_beside_them_are_left(kernels, heads, width):
    x, weight = randn(kernels, 5, 8 + heads * width + 8), torch.rand(width) + 0.5
    expected, alone = plain(x), x[3:4].clone()

    for each in (x, alone):
        kernels.normalize_heads(each[:, 8:-8], Norm(weight.to(kernels.device), 0.1))

    REFERENCE.normalize_heads(expected[:, 8:-8], Norm(weight, 0.1))
    assert_close(x, expected, kernels.dtype)
    assert torch.equal(x[3:4], alone)


def test_swiglu_clamps_its_gate_from_above_and_its_input_from_both_sides(kernels):
    x, gate = (2 * randn(kernels, 5, 2200)).chunk(2, dim=1)

    out = kernels.clamped_swiglu(x, gate, 1.5, 1.702)

    assert_close(out, REFERENCE.clamped_swiglu(plain(x), plain(gate), 1.5, 1.702), kernels.dtype)
    assert torch.equal(out[3:4], kernels.clamped_swiglu(x[3:4], gate[3:4], 1.5, 1.702))


def test_a_soft_cap_bounds_infinite_logits_and_keeps_nan(kernels):
    logits = torch.randn(3, 1100) * torch.tensor([[0.01], [10], [300]])
    logits[0, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    capped = strided(logits.to(kernels.device))

    kernels.soft_cap(capped, 30.0)

    torch.testing.assert_close(capped.cpu(), 30 * torch.tanh(logits / 30), atol=1e-5, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize("bounds", [(-0.5, 1.25), (-torch.inf, 0)])
def test_a_clamp_changes_only_its_own_columns_and_keeps_nan(kernels, bounds):
    x = randn(kernels, 3, 1100)
    x[0, 9] = torch.nan
    expected = torch.cat([x[:, :8], x[:, 8:].clamp(*bounds)], dim=1)

    kernels.clamp(x[:, 8:], *bounds)

    torch.testing.assert_close(x, expected, atol=0, rtol=0, equal_nan=True)


def test_only_the_named_rows_are_replaced(kernels):
    x, source = strided(randn(kernels, 4, 1100)), strided(randn(kernels, 6, 1100))
    expected = torch.stack([x[0], source[5], source[0], x[3]])

    kernels.replace_rows(x, source, ints([NO_ROW, 5, 0, NO_ROW], kernels.device))

    assert torch.equal(x, expected)


@pytest.mark.parametrize(
    ("sigmoid", "groups", "top_groups", "renormalize"),
    [(False, 1, 1, True), (True, 1, 1, True), (True, 4, 2, True), (True, 6, 3, False)],
)
def test_biases_groups_and_scales_route_like_the_reference(kernels, sigmoid, groups, top_groups, renormalize):
    logits, bias, scales = torch.randn(19, 24), torch.randn(24) / 4 - 0.5, torch.rand(24) + 0.5
    logits[0], logits[1] = 0, -200  # With these, only the bias chooses. The second's sigmoids are all zero.

    def route(each, rows=slice(None)):
        options = RoutingOptions(bias.to(each.device) if sigmoid else None, groups, top_groups, scales.to(each.device))
        return each.route(strided(logits[rows].to(each.device)), 5, renormalize, options)

    actual, expected = route(kernels), route(REFERENCE)

    torch.testing.assert_close(vars(actual), vars(expected), check_device=False)
    assert torch.equal(actual.weights[7:8], route(kernels, slice(7, 8)).weights)


def test_among_equal_groups_the_first_are_kept_and_nan_still_gets_distinct_experts(kernels):
    logits = torch.tensor([[0.0] * 12, [torch.nan] * 12], device=kernels.device)
    options = RoutingOptions(torch.zeros(12, device=kernels.device), groups=4, top_groups=2)

    routing = kernels.route(logits, 5, True, options)

    equal, unknown = routing.experts[routing.rows].tolist()
    assert equal == [0, 1, 2, 3, 4]
    assert len(set(unknown)) == 5
