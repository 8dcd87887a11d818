"""What MXFP4 and NVFP4 mean: a weight is a 4-bit float (e2m1), and each group of a row's has a scale of one byte.

The size of the group tells them apart. MXFP4's scale is a power of two (e8m0), and NVFP4's is an fp8 number (e4m3).
"""

import torch
from torch import Tensor

NV_GROUP, MX_GROUP = 16, 32
MX_BIAS = 127  # The byte of the scale 1.
_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
NUMBERS = (*_SIZES, *(-size for size in _SIZES))  # By their four bits.


def numbers(codes: Tensor) -> Tensor:
    """Return the float32 value of each code. A table would have to be uploaded, which a CUDA graph cannot hold."""
    wide = codes.short()
    bits = wide >> 3 << 15 | (wide & 7) << 9
    return bits.view(torch.float16).float() * 2**14  # float16's exponent has a bias that is 14 larger.


def group_scales(octets: Tensor, group: int) -> Tensor:
    """Return the float32 value of each scale. MXFP4's smallest, 2**-127, is read as 0."""
    if group == NV_GROUP:
        return octets.view(torch.float8_e4m3fn).float()
    return (octets.int() << 23).view(torch.float32)
