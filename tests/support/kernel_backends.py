"""The back ends under test, and how close to the reference each must come."""

import os
from dataclasses import replace
from functools import cache

import pytest
import torch

from ropeway.kernels.reference.backend import ReferenceKernels

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this once, as it is imported.


def backend(name, **formats):
    if name == "cpu":
        from ropeway.kernels.cpu.backend import CpuKernels

        return CpuKernels(threads=2, **formats)

    pytest.importorskip("triton")
    from ropeway.kernels.cuda.backend import CudaKernels

    if not HAS_GPU:
        _prepare_interpreter()

    # The interpreter multiplies bfloat16 matrices wrongly; float16 takes the same paths through the kernels.
    device, dtype = ("cuda", torch.bfloat16) if HAS_GPU else ("cpu", torch.float16)
    return CudaKernels(torch.device(device), exact=name != "triton-fast", dtype=dtype, **formats)


@cache
def _prepare_interpreter():
    from triton.runtime import interpreter

    interpreter.InterpreterBuilder.create_dot = _dot_alike_for_every_row
    interpreter.InterpreterBuilder.create_fp_to_fp = _convert_fp8

    # It repeats every integer operation in 64 bits, for an assertion that it drops unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the whole language at each call of a device function, though a patch lasts to the end of the launch.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _dot_alike_for_every_row(builder, a, b, sums, *precision):
    """Tensor cores round every row of a tile alike. The interpreter's float32 BLAS does not, so it works in float64."""
    product = a.data.astype("float64") @ b.data.astype("float64")
    return type(sums)(product.astype(sums.data.dtype) + sums.data, sums.dtype.scalar)


def _convert_fp8(builder, source, target, rounding):
    """A GPU rounds to the nearest, ties to even, as torch does. The interpreter drops carries and does not know NaN."""
    formats = {"fp8e4nv": torch.float8_e4m3fn, "fp16": torch.float16, "fp32": torch.float32}
    converted = torch.tensor(source.data).view(formats[source.dtype.scalar.name]).to(formats[target.scalar.name])
    return type(source)((converted.view(torch.uint8) if converted.itemsize == 1 else converted).numpy(), target.scalar)


def oracle(kernels):
    return ReferenceKernels(kv_dtype=kernels.kv_dtype, int8_weights=kernels.int8_weights)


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
