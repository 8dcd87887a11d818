"""Inputs for checks of the kernels that round their activations."""

import torch
from torch import Tensor

from ropeway.kernels.check.case import on_grid


def unrounded_noise(format: str | None, rows: int, width: int) -> Tensor:
    """Return activations that lose nothing when a kernel rounds them to 8 bits, so its tolerance can stay tight."""
    return on_grid(torch.randn(rows, width), format)
