"""Weights with a scale for each group, in every back end, against the same weights as floats."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from kernel_backends import assert_close, backend, plain, randn, strided

from ropeway.kernels import four_bit
from ropeway.kernels.weight import Weight, as_weight
from ropeway.loadtest.selftest.noise import random_weight, unrounded_noise

CPU = torch.device("cpu")
FP4 = ("nvfp4", "mxfp4")
OF_CHECKPOINTS = (*FP4, "uint8")


@pytest.fixture(params=["cpu", "triton", "triton-fast", "triton-without-fp8"])
def kernels(request):
    kernels = backend(request.param)
    if request.param == "triton-without-fp8":
        kernels.gpu = replace(kernels.gpu, capability=(8, 0))
    return kernels


def weight_of(format, outputs, inputs):
    """Every group has a scale of its own. `format` is a name, or the size of int4's groups."""
    if format in OF_CHECKPOINTS:
        return random_weight(format, outputs, inputs)
    group = 128 if format == "fp8" else format
    scales = (0.5 + torch.rand(outputs, -(-inputs // group))) * inputs**-0.5
    if format == "fp8":
        return Weight((torch.randn(outputs, inputs) * 64).to(torch.float8_e4m3fn), scales / 64, group=group)
    zeros = torch.randint(16, scales.shape).float()
    return Weight(torch.randint(16, (outputs, inputs), dtype=torch.uint8), scales.half().float() / 8, zeros, group)


def rounding(kernels):
    return torch.float32 if kernels.name == "cpu" else kernels.dtype


@pytest.mark.parametrize("format", [32, 64, 128, "fp8"])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(0, 21, 48), (1, 70, 1100), (19, 37, 200)])
def test_linear_matches_the_weights_as_floats(kernels, format, rows, outputs, inputs):
    weight, bias = weight_of(format, outputs, inputs), torch.randn(outputs).bfloat16()
    x = unrounded_noise(weight.format, rows, inputs)

    out = kernels.linear(strided(x.to(kernels.device, kernels.dtype)), kernels.pack(weight, bias))

    assert_close(out, x @ weight.restore().T + bias, rounding(kernels))


@pytest.mark.parametrize("format", OF_CHECKPOINTS)
@pytest.mark.parametrize("kernels", ["cpu", "triton-fast"], indirect=True)
def test_fp4_and_uint8_match_the_weights_as_floats(kernels, format):
    for rows, outputs, inputs in (1, 70, 1100), (19, 37, 200):
        test_linear_matches_the_weights_as_floats(kernels, format, rows, outputs, inputs)


@pytest.mark.parametrize("group", [32, 64])
@pytest.mark.parametrize("kernels", ["cpu", "triton"], indirect=True)
def test_uint8_takes_smaller_groups_and_an_order(kernels, group):
    weight, x = replace(weight_of(group, 20, 200), unsigned_format="uint8"), unrounded_noise(None, 3, 200)
    values = torch.randint(256, (20, 200), dtype=torch.uint8)
    weight = replace(weight.times(1 / 16), values=values, zeros=weight.zeros * 17, order=torch.randperm(200).int())

    out = kernels.linear(x.to(kernels.device, kernels.dtype), kernels.pack(weight))

    assert_close(out, x @ weight.restore().T, rounding(kernels))


@pytest.mark.parametrize(("group", "scales"), [(16, range(127)), (32, range(120, 134))])
@pytest.mark.parametrize("kernels", ["cpu", "triton"], indirect=True)
def test_every_fp4_code_and_scale_is_read_as_itself(kernels, group, scales):
    """Each output has one code throughout, so the largest also give the largest sums."""
    codes, scales = torch.cartesian_prod(torch.arange(16), torch.tensor(scales)).byte()[:, :, None].unbind(1)
    row_scales = torch.full(codes.shape, 2.0**-3)
    weight = Weight(codes.repeat(1, group), scales, group=group, unsigned_format="fp4", row_scales=row_scales)
    x = torch.full((1, group), 127 / 128)

    out = kernels.logits(x.to(kernels.device, kernels.dtype), kernels.pack(weight))

    assert torch.equal(plain(out), x @ weight.restore().T)


@pytest.mark.parametrize(("format", "bits"), [("mxfp4", 4.25), ("nvfp4", 4.5), ("uint8", 9)])
@pytest.mark.parametrize("kernels", ["cpu", "triton"], indirect=True)
def test_packed_weights_take_no_more_memory_than_in_their_checkpoint(kernels, format, bits):
    layer = kernels.pack(weight_of(format, 32, 4096))

    held = sum(each.nbytes for each in (layer.weight, layer.scales) if each is not None)

    assert 8 * held / (32 * 4096) == pytest.approx(bits, abs=0.01)


@pytest.mark.parametrize(
    "format", [torch.bfloat16, torch.float16, torch.float32, "int8", 32, 64, 128, "fp8", *OF_CHECKPOINTS], ids=str
)
@pytest.mark.parametrize("kernels", ["cpu", "triton"], indirect=True)
def test_unpacking_gives_the_rows_that_were_packed(kernels, format):
    if isinstance(format, torch.dtype):
        weight = Weight(torch.randn(53, 201).bfloat16().half().to(format))
    else:
        weight = as_weight(torch.randn(53, 201), "int8", CPU) if format == "int8" else weight_of(format, 53, 201)
    if weight.format == "int4":
        weight = replace(weight, order=torch.randperm(201).int(), input_scales=torch.rand(201))
    layer = kernels.pack(weight)

    for rows in (slice(0, 16), slice(32, 256)):
        assert torch.equal(kernels.unpack(layer, rows).restore().cpu(), weight.restore()[rows])


@pytest.mark.parametrize("format", ["int8", "int4", 128, "fp8", "fp8 by row", *OF_CHECKPOINTS])
def test_a_large_batch_goes_to_a_library_and_not_to_the_triton_product(monkeypatch, format):
    kernels, bias = backend("triton-fast"), torch.randn(80).bfloat16()
    monkeypatch.setattr("ropeway.kernels.cuda.packed_matmul.linear", None)
    if format in (128, "fp8", *OF_CHECKPOINTS):
        weight = weight_of(format, 80, 208)
    else:
        weight = as_weight(torch.randn(80, 208) / 15, format.removesuffix(" by row"), CPU)
    rows = 129 if format == "fp8 by row" and kernels.gpu.has_fp8 else 1025
    x = unrounded_noise(weight.format, rows, 208)

    out = kernels.linear(x.to(kernels.device, kernels.dtype), kernels.pack(weight, bias))

    assert_close(out, x @ weight.restore().T + bias, kernels.dtype)


@pytest.mark.parametrize("format", [None, "int8"])
def test_logits_keep_differences_that_16_bits_would_lose(kernels, format):
    """GPT-2's logits lie near -110, where float16 has steps of 1/16."""
    x, matrix = torch.ones(2, 128), torch.full((40, 128), -127 / 128)
    x[:, 0], matrix[:, 0] = 1 / 256, torch.arange(40) / 128

    logits = kernels.logits(x.to(kernels.device, kernels.dtype), kernels.pack(as_weight(matrix, format, CPU)))

    assert logits.dtype == torch.float32
    assert (logits.diff(dim=1) > 0).all()


def test_inputs_are_ordered_and_scaled(kernels):
    unmapped, order, factors = weight_of(32, 20, 100), torch.randperm(100).int(), torch.randint(-2, 3, [100]).exp2()
    x = unrounded_noise("int4", 3, 100)
    layer = kernels.pack(replace(unmapped, order=order, input_scales=factors))

    out = kernels.linear((x / factors)[:, order.argsort()].to(kernels.device, kernels.dtype), layer)

    assert_close(out, x @ unmapped.restore().T, rounding(kernels))


def test_the_largest_sums_of_int4_do_not_overflow(kernels):
    weight = Weight(torch.full((16, 128), 15, dtype=torch.uint8), torch.full((16, 1), 2**-11), torch.zeros(16, 1), 128)
    x = torch.tensor([[1.0], [-1.0]]).expand(2, 128).contiguous()

    assert_close(
        kernels.linear(x.to(kernels.device, kernels.dtype), kernels.pack(weight)),
        x[:, :16] * 15 / 16,
        rounding(kernels),
    )


def test_every_fp8_value_is_read_as_itself(kernels):
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    values = values[values.float().isfinite()][:, None]
    layer = kernels.pack(Weight(values, torch.ones(len(values), 1), group=128))

    out = kernels.linear(torch.full((1, 1), 1.75, dtype=kernels.dtype, device=kernels.device), layer)

    assert torch.equal(plain(out), 1.75 * values.float().T)


@pytest.mark.parametrize(("format", "limit"), [(128, 0.01), ("fp8", 0.04), ("nvfp4", 0.01), ("uint8", 0.001)])
@pytest.mark.parametrize("kernels", ["cpu", "triton"], indirect=True)
def test_any_row_is_close_and_the_same_in_any_batch(kernels, format, limit):
    weight, x = weight_of(format, 60, 300), randn(kernels, 70, 300)
    x[5, 7] = torch.nan
    layer = kernels.pack(weight)

    together = plain(kernels.linear(x, layer))

    expected = plain(x) @ weight.restore().T
    assert torch.equal(together.isnan(), expected.isnan())
    assert (together - expected).nan_to_num().norm() < limit * expected.nan_to_num().norm()
    for start, end in pairwise([0, 1, 4, 27, 70]):
        assert torch.equal(plain(kernels.linear(x[start:end], layer)).nan_to_num(), together[start:end].nan_to_num())


@pytest.mark.parametrize("format", [64, "fp8"])
def test_every_triton_tiling_is_right(monkeypatch, format):
    kernels, weight = backend("triton"), weight_of(format, 70, 136)
    from ropeway.kernels.cuda import packed_matmul

    for tiling in packed_matmul.GROUP_TILINGS:
        monkeypatch.setattr(packed_matmul, "_choose_tiling", lambda *_, tiling=tiling: (tiling, 1))
        x = unrounded_noise(weight.format, tiling.rows + 4, 136)
        out = kernels.linear(x.to(kernels.device, kernels.dtype), kernels.pack(weight))
        assert_close(out, x @ weight.restore().T, kernels.dtype)


def test_the_search_beats_levels_that_span_each_group():
    matrix = torch.randn(300, 2 * four_bit.GROUP) * torch.rand(300, 1)
    groups = matrix.view(-1, four_bit.GROUP)
    step = (groups.amax(1, keepdim=True) - groups.amin(1, keepdim=True)) / 15

    error = (as_weight(matrix, "int4", CPU).restore() - matrix).square().sum()

    assert error < 0.95 * ((groups / step).round() * step - groups).square().sum()


def test_a_column_of_small_weights_gets_small_errors():
    matrix = torch.randn(300, 128)
    matrix[:, 5] /= 10

    errors = (as_weight(matrix, "int4", CPU).restore() - matrix).norm(dim=0)

    assert errors[5] < errors.median() / 5


@pytest.mark.parametrize("value", [0.0, 0.3, -0.3, 1e-20])
def test_a_group_of_equal_weights_keeps_its_value(value):
    matrix = torch.full((2, 200), value)

    torch.testing.assert_close(as_weight(matrix, "int4", CPU).restore(), matrix, rtol=0.01, atol=1e-29)


@pytest.mark.parametrize("format", ["int4", "fp8"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_spoils_its_own_output_alone(format, value):
    matrix = torch.randn(3, 200)
    matrix[1, 150] = value

    assert as_weight(matrix, format, CPU).restore().isfinite().all(1).tolist() == [True, False, True]


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_slices_change_no_quantised_weight(format, monkeypatch):
    matrix = torch.randn(700, 500)
    sliced = as_weight(matrix, format, CPU).restore()
    monkeypatch.setattr("ropeway.kernels.weight._SLICE_WEIGHTS", {})

    assert torch.equal(sliced, as_weight(matrix, format, CPU).restore())


def test_the_cpu_kernel_finds_the_same_levels_as_torch():
    kernels, matrix = backend("cpu", quantize="int4"), (torch.randn(900, 1200) * torch.randn(900, 1).exp()).bfloat16()
    matrix[:4] = torch.tensor([0, 0.3, -0.3, 1e-20])[:, None]
    matrix[4:6, 70] = torch.tensor([torch.nan, torch.inf])

    ours, theirs = kernels.quantized(matrix), as_weight(matrix, "int4", CPU)

    torch.testing.assert_close(ours.restore(), theirs.restore(), rtol=0, atol=0, equal_nan=True)
