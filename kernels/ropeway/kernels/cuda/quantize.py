"""Making the 8-bit formats of `eight_bit` on the device, and handing their scales to kernels."""
# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from ropeway.kernels import eight_bit
from ropeway.kernels.interface import KVCache

_WEIGHTS_AT_ONCE = 1 << 24  # 64 MiB in float32, where a whole head would take 2 GiB.
_INT8_LIMIT = tl.constexpr(eight_bit.LIMITS[torch.int8])
_FP8_LIMIT = tl.constexpr(eight_bit.LIMITS[torch.float8_e4m3fn])
_SMALLEST_SCALE = tl.constexpr(eight_bit.SMALLEST_SCALE)
_NO_FRACTION = tl.constexpr(1.5 * 2**23)  # A float32 this large is a whole number, so adding it rounds, ties to even.


def quantize_weight(weight: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    values = torch.empty(weight.shape, dtype=torch.int8, device=device)
    scales = torch.empty(len(weight), dtype=torch.float32, device=device)
    step = max(_WEIGHTS_AT_ONCE // weight.shape[1], 1)
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        values[rows], scales[rows] = eight_bit.quantize(weight[rows].to(device))
    return values, scales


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
