"""All-reduces of a few rows through torch's symmetric memory, in which each GPU reads the others' buffers itself.

A decode makes two all-reduces for each layer, and at that size most of NCCL's time is its fixed cost.
"""

from itertools import combinations
from typing import Any

import torch
from torch import Tensor

_WORLD_SIZES = (2, 4, 8)  # Those that torch's kernels are built for.
_ALIGNMENT = 16
# In one shot every rank reads every buffer whole. In two, each adds up a part, which moves fewer bytes.
ONE_SHOT_BYTES = 256 << 10
MAX_BYTES = 4 << 20


def is_available(gpus: range) -> bool:
    """The kernels signal with atomics on each other's memory, which needs NVLink between every two of the GPUs."""
    if len(gpus) not in _WORLD_SIZES:
        return False
    internals: Any = torch._C
    try:
        links = internals._distributed_c10d._detect_dma_connectivity(internals._autograd.DeviceType.CUDA, "nvlink")
    except RuntimeError:  # It asks NVML, which a container may lack.
        return False
    return all(links.matrix[first][second] for first, second in combinations(gpus, 2))


def shared_buffer(group: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Every rank must call this."""
    from torch.distributed import _symmetric_memory

    buffer = _symmetric_memory.empty(MAX_BYTES // dtype.itemsize, dtype=dtype, device=device)
    _symmetric_memory.rendezvous(buffer, group)
    return buffer


class SymmetricAllReduce:
    """Every rank adds in the same order, so all get the same bits."""

    def __init__(self, buffer: Tensor, group_name: str) -> None:
        self._buffer = buffer
        self._group_name = group_name

    def __call__(self, x: Tensor) -> bool:
        """Add up the ranks' contiguous matrices in place, and return True, unless they do not suit the buffer."""
        if x.dtype != self._buffer.dtype or x.nbytes > MAX_BYTES or x.nbytes % _ALIGNMENT:
            return False
        flat, shared = x.view(-1), self._buffer[: x.numel()]
        if x.nbytes <= ONE_SHOT_BYTES:
            torch.ops.symm_mem.one_shot_all_reduce_copy_out(shared, flat, "sum", self._group_name, flat)
        else:
            torch.ops.symm_mem.two_shot_all_reduce_out(shared.copy_(flat), "sum", self._group_name, flat)
        return True
