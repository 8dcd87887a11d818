"""What is particular to the CPU's 8-bit kernels: int16 activations, int32 sums, and any number of threads."""

from itertools import pairwise

import pytest
import torch
from packages import package

package("numba")

from ropeway.kernels.check.batches import Span, ints
from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.eight_bit import quantize, restore
from ropeway.kernels.interface import UnsupportedError
from ropeway.loadtest.selftest.attention_layer import Layer, Shape


def int8(threads=2):
    return CpuKernels(threads, kv_dtype=torch.int8, quantize="int8")


def linear(x, weight, bias=None, threads=2):
    kernels = int8(threads)
    return kernels.linear(x, kernels.pack(weight, bias))


@pytest.mark.parametrize("depth", [512, 513, 518, 28672])
def test_sums_do_not_overflow_when_every_product_is_the_largest(depth):
    signs = torch.tensor([[1.0], [-1.0]])

    out = linear(signs.expand(2, depth).contiguous(), signs.expand(2, depth))

    torch.testing.assert_close(out, signs @ signs.T * depth, rtol=1e-5, atol=0)


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_an_outlier_costs_the_rest_of_its_row_at_most_half_a_step_each(size):
    x, weight = torch.randn(7, 601) * size, torch.eye(601)
    x[range(6), [0, 15, 511, 512, 599, 600]] = torch.tensor([3000.0, -3000.0] * 3) * size
    half_step = x.abs().amax(1, keepdim=True) / 32767 / 2

    assert ((linear(x, weight) - x).abs() <= 1.02 * half_step).all()  # The 2% is for float32's own roundings.


@pytest.mark.parametrize("poison", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_reaches_its_whole_row_and_no_other(poison):
    x, weight = torch.randn(5, 131), torch.randn(20, 131)
    healthy = linear(x, weight)
    x[1, 3] = x[3, 130] = poison

    out = linear(x, weight)

    assert not out[[1, 3]].isfinite().any()
    assert torch.equal(out[::2], healthy[::2])


def test_a_row_of_zeros_gives_the_bias():
    bias = torch.randn(20)

    assert torch.equal(linear(torch.zeros(1, 700), torch.randn(20, 700), bias)[0], bias)


def test_a_matrix_packed_in_several_pieces_keeps_every_row():
    kernels, weight = int8(), torch.randn(1001, 577).bfloat16()

    rows = kernels.embed(ints(range(1001), kernels.device), kernels.pack(weight))

    assert torch.equal(rows, restore(*quantize(weight)))


@pytest.mark.parametrize("threads", [1, 5])
def test_a_row_of_a_linear_layer_is_the_same_in_any_batch_on_any_threads(threads):
    x, weight, bias = torch.randn(200, 1101), torch.randn(75, 1101), torch.randn(75)

    parts = [linear(x[a:b], weight, bias, threads) for a, b in pairwise([0, 1, 3, 6, 10, 15, 21, 200])]

    assert torch.equal(torch.cat(parts), linear(x, weight, bias))


@pytest.mark.parametrize(("threads", "window"), [(1, None), (5, 21)])
def test_attention_is_the_same_in_any_chunks_on_any_threads(threads, window):
    whole, pieces = (Layer(int8(n), Shape(7, 1, 80), [70], dtype=torch.float32, window=window) for n in (2, threads))

    parts = [pieces.step(chunks=[Span(0, start, end)]) for start, end in pairwise([0, 1, 18, 47, 48, 49, 70])]

    assert torch.equal(torch.cat(parts), whole.run(chunks=[Span(0, 0, 70)]))


def test_an_fp8_cache_is_refused_with_what_to_use_instead():
    with pytest.raises(UnsupportedError, match=r"--kv-dtype fp8.*CPU.*int8"):
        CpuKernels(1, kv_dtype=torch.float8_e4m3fn)
