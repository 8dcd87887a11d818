"""The back ends under test, and how close to the reference each must come."""

import os

import interpreter
import pytest
import torch
from packages import package

from ropeway.kernels.reference.backend import ReferenceKernels

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this once, as it is imported.


@pytest.fixture(autouse=True)
def _same_program_orders():
    interpreter.reseed()


def backend(name, **formats):
    if name == "cpu":
        package("numba")
        from ropeway.kernels.cpu.backend import CpuKernels

        return CpuKernels(threads=2, **formats)

    package("triton")
    if not HAS_GPU:
        interpreter.prepare()
    from ropeway.kernels.cuda.backend import CudaKernels

    # The interpreter multiplies bfloat16 matrices wrongly; float16 takes the same paths through the kernels.
    device, dtype = ("cuda", torch.bfloat16) if HAS_GPU else ("cpu", torch.float16)
    return CudaKernels(torch.device(device), exact=name != "triton-fast", dtype=dtype, **formats)


def oracle(kernels):
    return ReferenceKernels(kv_dtype=kernels.kv_dtype, quantize=kernels.quantize)


def randn(kernels, *shape):
    return torch.randn(shape).to(kernels.device, kernels.dtype)


def strided(x):
    """The same matrix, with an odd number of NaNs between its rows."""
    wide = x.new_full((len(x), x.shape[1] + 3), torch.nan)
    wide[:, : x.shape[1]] = x
    return wide[:, : x.shape[1]]


def plain(x):
    """A copy that the reference can work on."""
    return x.to("cpu", torch.float32, copy=True)


def assert_close(actual, expected, rounded_to):
    """Values of about unit size may differ by two roundings, or by the order of a long float32 sum."""
    tolerance = max(2 * torch.finfo(rounded_to).eps, 1e-5)
    torch.testing.assert_close(plain(actual), expected, atol=tolerance, rtol=tolerance)
