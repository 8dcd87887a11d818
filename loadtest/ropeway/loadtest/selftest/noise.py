"""Inputs and weights for checks of the kernels that take quantised weights."""

import torch
from torch import Tensor

from ropeway.kernels import fp4
from ropeway.kernels.check.case import on_grid
from ropeway.kernels.weight import Weight

_UINT8_GROUP = 32  # The smallest, of which a GPU's step has several.


def unrounded_noise(format: str | None, rows: int, width: int) -> Tensor:
    """Return activations that lose nothing when a kernel rounds them to 8 bits, so its tolerance can stay tight."""
    return on_grid(torch.randn(rows, width), format)


def random_weight(format: str, outputs: int, inputs: int, device: torch.device | str = "cpu") -> Weight:
    """Return a matrix in nvfp4, mxfp4 or uint8, which only checkpoints have. Every group has a scale of its own."""

    def octets(low: int, high: int, group: int = 1) -> Tensor:
        return torch.randint(low, high, (outputs, -(-inputs // group)), dtype=torch.uint8, device=device)

    if format == "uint8":
        scales = (octets(64, 192, _UINT8_GROUP) * inputs**-0.5 / 2**14).half().float()
        zeros = octets(100, 156, _UINT8_GROUP).float()
        return Weight(octets(0, 256), scales, zeros, _UINT8_GROUP, unsigned_format="uint8")
    if format == "nvfp4":
        group, scales, size = fp4.NV_GROUP, octets(100, 127, fp4.NV_GROUP), 2.0**-10
    else:
        group, scales, size = fp4.MX_GROUP, octets(118, 122, fp4.MX_GROUP), 2.0**4
    row_scales = (0.5 + torch.rand(outputs, 1, device=device)) * size * inputs**-0.5
    return Weight(octets(0, 16), scales, group=group, unsigned_format="fp4", row_scales=row_scales)
