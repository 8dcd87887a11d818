"""Copies between host and device that do not make the host wait. On a CPU they are plain copies."""

import weakref
from typing import Any

import torch
from torch import Tensor

from ropeway.kernels.interface import Kernels, UnsupportedError


def pinned(shape: tuple[int, ...], dtype: torch.dtype, kernels: Kernels) -> Tensor:
    """Host memory that lasts. It is registered with CUDA, since torch would round its size up to a power of two."""
    if kernels.device.type == "cpu":
        return kernels.allocate(shape, dtype)
    memory = torch.empty(shape, dtype=dtype)
    if kernels.device.type == "cuda":
        runtime: Any = torch.cuda.cudart()
        if error := int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
            raise UnsupportedError(
                f"CUDA cannot pin {memory.nbytes / 2**30:.1f} GiB of host memory (error {error}): "
                "lower --kv-host-gib or --swap-tokens"
            )
        weakref.finalize(memory, runtime.cudaHostUnregister, memory.data_ptr()).atexit = False
    return memory


def staging(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory for one copy. torch does not reuse a pinned buffer until the copies that involve it are done."""
    return torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    host = torch.as_tensor(values, dtype=dtype)
    return staging(host.shape, dtype, device).copy_(host).to(device, non_blocking=True)


def upload_into(target: Tensor, values: Any) -> None:
    """Overwrite a contiguous tensor on the device, with no temporary copy there."""
    host = staging(target.shape, target.dtype, target.device).copy_(torch.as_tensor(values))
    target.copy_(host, non_blocking=True)


def upload_together(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Upload several tensors in one copy. Wider types must come first, so that each part is aligned."""
    joined = torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors])
    parts = upload(joined, torch.uint8, device).split([tensor.nbytes for tensor in tensors])
    return [part.view(tensor.dtype).view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def download(tensor: Tensor) -> Tensor:
    """The copy is whole once the device has passed this point in its stream."""
    return staging(tensor.shape, tensor.dtype, tensor.device).copy_(tensor, non_blocking=True)
