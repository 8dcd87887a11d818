"""Where the CPU back end's tensors live."""

import contextlib
import ctypes
import math
import mmap
import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ropeway.kernels.cpu.tile import CACHE_LINE

_SLAB_BYTES = 256 << 20


def _map(size: int) -> NDArray[np.uint8]:
    """Pages that cost nothing until touched. Huge ones spare a stream of weights a TLB miss every 4 kB."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has them, and not every build.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype=np.uint8)


def borrowed(x: Tensor) -> Tensor:
    """Return a tensor on the same memory that does not keep it from being lent again. It must not be empty."""
    elements = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    memory = (ctypes.c_char * (elements * x.element_size())).from_address(x.data_ptr())
    return torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, x.stride())


class Arena:
    """Tensors laid end to end, so that weights lie in the order that an iteration reads them."""

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.empty(0, dtype=np.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            self._free = _map(max(size, _SLAB_BYTES))
        taken, self._free = self._free[:size], self._free[size + -size % CACHE_LINE :]
        return torch.from_numpy(taken).view(dtype).view(shape)


class Buffers:
    """Activations of recorded programs. A buffer is lent again once its tensor dies, and is never freed.

    That is safe because programs run one at a time, each in the order in which it was recorded.
    """

    def __init__(self) -> None:
        self._arena = Arena()
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def take(self, rows: int, width: int) -> Tensor:
        capacity = 1 << (rows * width).bit_length()
        free = self._free[capacity]
        buffer = free.pop() if free else self._arena.take((capacity,), torch.float32)
        owner = buffer.numpy()[: rows * width].reshape(rows, width)  # Lives as long as any view of the tensor.
        weakref.finalize(owner, free.append, buffer)
        return torch.from_numpy(owner)
