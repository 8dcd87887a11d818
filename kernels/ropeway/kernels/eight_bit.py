"""What the 8-bit formats mean: each row of values has a float32 scale, which maps its largest to the format's limit.

For weights a row is one output's. For the KV cache it is one token's key or value in one head, so that what is stored
for a token depends on no other.
"""

import torch
from torch import Tensor

LIMITS = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
SMALLEST_SCALE = 1e-30  # A row of zeros must not be divided by zero.


def quantize(x: Tensor, dtype: torch.dtype = torch.int8) -> tuple[Tensor, Tensor]:
    """Values and scales, such that `x` is about `values * scales[..., None]`. A row with NaN gets a scale of NaN."""
    x = x.to(torch.float32, copy=True)
    scales = (torch.linalg.vector_norm(x, torch.inf, dim=-1) / LIMITS[dtype]).clamp_(min=SMALLEST_SCALE)
    x /= scales[..., None]
    return (x if dtype.is_floating_point else x.round_()).to(dtype), scales


def restore(values: Tensor, scales: Tensor | None) -> Tensor:
    """As float32, from any format."""
    return values.float() if scales is None else values.float() * scales[..., None]
