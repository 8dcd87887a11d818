"""Making the 8-bit formats of `eight_bit` on the device, and handing their scales to kernels."""
# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from ropeway.kernels import eight_bit
from ropeway.kernels.interface import KVCache

_INT8_LIMIT = tl.constexpr(eight_bit.LIMITS[torch.int8])
_FP8_LIMIT = tl.constexpr(eight_bit.LIMITS[torch.float8_e4m3fn])
_SMALLEST_SCALE = tl.constexpr(eight_bit.SMALLEST_SCALE)
_NO_FRACTION = tl.constexpr(1.5 * 2**23)  # A float32 this large is a whole number, so adding it rounds, ties to even.


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row as fp8, and its scale."""
    rows, width = x.shape
    out, scales = x.new_empty(rows, width, dtype=torch.float8_e4m3fn), x.new_empty(rows, dtype=torch.float32)
    half = triton.next_power_of_2(max(width, 32)) // 2
    warps = min(max(half // 512, 1), 16)
    _quantize_rows[(rows,)](out, scales, x, x.stride(0), width, half, num_warps=warps, enable_fp_fusion=False)
    return out, scales


def scales_of(cache: KVCache) -> tuple[Tensor, Tensor, int] | None:
    """The key scales, the value scales, and their stride between blocks."""
    if cache.key_scales is None or cache.value_scales is None:
        return None
    return cache.key_scales, cache.value_scales, cache.key_scales.stride(0)


@triton.jit
def quantize_halves(low: tl.tensor, high: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """Both halves of each float32 row in FORMAT, and a column of scales."""
    LIMIT: tl.constexpr = _INT8_LIMIT if tl.int8 == FORMAT else _FP8_LIMIT
    sizes = tl.where((low == low) & (high == high), tl.maximum(tl.abs(low), tl.abs(high)), float("inf"))
    largest = tl.max(sizes, 1, keep_dims=True)
    scale = tl.maximum(tl.div_rn(largest, LIMIT), _SMALLEST_SCALE)
    low, high = tl.div_rn(low, scale), tl.div_rn(high, scale)
    if tl.int8 == FORMAT:
        low, high = (low + _NO_FRACTION) - _NO_FRACTION, (high + _NO_FRACTION) - _NO_FRACTION
    # A maximum skips NaN and an integer cannot hold it, so the scale has to carry it.
    return low.to(FORMAT), high.to(FORMAT), tl.where(largest < float("inf"), scale, float("nan"))


@triton.jit
def _quantize_rows(
    out: tl.tensor, scales: tl.tensor, x: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, HALF: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, HALF)[None, :]
    low = tl.load(x + row * stride + columns, columns < WIDTH, 0.0).to(tl.float32)
    high = tl.load(x + row * stride + HALF + columns, columns < WIDTH - HALF, 0.0).to(tl.float32)
    low, high, scale = quantize_halves(low, high, tl.float8e4nv)
    tl.store(out + row * WIDTH + columns, low, columns < WIDTH)
    tl.store(out + row * WIDTH + HALF + columns, high, columns < WIDTH - HALF)
    tl.store(scales + row + tl.zeros((1, 1), tl.int32), scale)
