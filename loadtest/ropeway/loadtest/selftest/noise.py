"""Inputs for checks of the kernels that round their activations."""

import torch
from torch import Tensor


def unrounded_noise(format: str | None, rows: int, width: int) -> Tensor:
    """Return activations that lose nothing when a kernel rounds them to 8 bits, so its tolerance can stay tight."""
    noise = torch.randn(rows, width).clamp(-3.5, 3.5)
    if format == "fp8":
        noise[:, ::32] = 3.5
        return (noise * 128).to(torch.float8_e4m3fn).float() / 128
    noise[:, ::32] = 127 / 32
    return (noise * 32).round() / 32
