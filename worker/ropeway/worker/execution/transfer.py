"""Copies between host and device that do not make the host wait. On a CPU they are plain copies."""

from typing import Any

import torch
from torch import Tensor


def staging(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory for one copy. torch does not reuse a pinned buffer until the copies that involve it are done."""
    return torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    host = torch.as_tensor(values, dtype=dtype)
    return staging(host.shape, dtype, device).copy_(host).to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """The copy is whole once the device has passed this point in its stream."""
    return staging(tensor.shape, tensor.dtype, tensor.device).copy_(tensor, non_blocking=True)
