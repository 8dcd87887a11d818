"""The CPU's products of many rows, which round both operands to int16."""

import pytest
import torch
from kernel_backends import strided
from packages import package

package("numba")

from ropeway.kernels.cpu.backend import CpuKernels

KERNELS = CpuKernels(2)


@pytest.mark.parametrize("inputs", [7, 512, 601])
def test_the_error_is_less_than_that_of_operands_in_float16(inputs):
    """Rows of very different sizes, a huge input and a bias are all there."""
    x, weight, bias = torch.randn(19, inputs), torch.randn(260, inputs), torch.randn(260)
    x *= torch.logspace(-3, 3, 19)[:, None]
    x[:, 3] *= 30
    exact = torch.addmm(bias.double(), x.double(), weight.double().T)

    def error(out):
        return ((out - exact) / x.norm(dim=1, keepdim=True)).square().mean().sqrt()

    layer = KERNELS.pack_for_many_rows(weight, bias)

    assert layer.format == "int16"
    assert error(KERNELS.linear(strided(x), layer)) < error(
        torch.addmm(bias, x.half().float(), weight.half().float().T)
    )
    torch.testing.assert_close(KERNELS.unpack(layer, slice(16, 260)).restore(), weight[16:], atol=3e-4, rtol=0)


@pytest.mark.parametrize("size", [1e-30, 1e-12, 1.0, 1e15])
def test_no_sum_overflows_where_a_row_points_along_its_weights(size):
    """Equal values all round the same way, each by up to half of one of its 2,893 levels."""
    weight = torch.cat([torch.ones(1, 512), torch.eye(512)[:1], torch.randn(254, 512)])
    x = torch.cat([weight, -weight]) * size

    out = KERNELS.linear(x, KERNELS.pack_for_many_rows(weight))

    torch.testing.assert_close(out, x @ weight.T, atol=max(0.03 * size, 1e-20), rtol=1 / 2893)


def test_a_row_has_its_own_bits_in_any_batch_on_any_threads_and_nan_stays_in_its_row():
    x, weight, one_thread = torch.randn(300, 1100), torch.randn(260, 1100), CpuKernels(1)
    x[5, 700], x[6], x[8, 0] = torch.nan, 0, torch.inf
    layer = KERNELS.pack_for_many_rows(weight)

    out = KERNELS.activated_linear(x, layer, "gelu")

    assert out.isfinite().any(dim=1).logical_not().nonzero().flatten().tolist() == [5, 8]
    assert not out[6].any()
    for rows in (slice(7, 8), slice(9, 300), slice(0, 0)):
        assert torch.equal(out[rows], one_thread.activate(one_thread.linear(x[rows], layer), "gelu"))
