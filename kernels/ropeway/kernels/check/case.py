"""What a case of the kernel check is, the inputs that it is made from, and how its result is measured."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ropeway.kernels import fp4
from ropeway.kernels.interface import Kernels
from ropeway.kernels.reference.backend import ReferenceKernels

Function = Callable[..., Any]  # An implementation of one method of `Kernels`.
_ALIGNMENT = 16  # Triton compiles a kernel anew for a pointer or a stride that is no multiple of this.
# One value's error may be this many times the tolerance of the root mean square. Rounding errors add up to about a
# quarter of that tolerance, so this is dozens of standard deviations.
_PEAK_FACTOR = 8
_NARROW = 16  # So few values may all be near zero by chance.
_CPU_ROWS = (*range(1, 9), 19)  # Each height of a tile has its own code. The last takes several tiles.


class Case(NamedTuple):
    size: str  # Such as "batch size 14".
    run: Callable[[Function], Sequence[Tensor]]  # Launches the kernel, and returns all that it has written.
    error: Callable[[Sequence[Tensor]], Tensor]  # Of what `run` returned, as a multiple of the tolerance.


class Call(NamedTuple):
    """One distinct way in which a model calls a method of `Kernels`."""

    method: str
    shape: str  # For messages.
    cases: Callable[[], Iterator[Case]]


class Strides(NamedTuple):
    """How a matrix of any number of rows lies in memory."""

    width: int
    stride: int
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, x: Tensor) -> Self:
        return cls(x.shape[1], x.stride(0), int(x.storage_offset()) % _ALIGNMENT, x.dtype)

    def copy_of(self, x: Tensor) -> Tensor:
        memory = x.new_zeros(self.offset + len(x) * self.stride, dtype=self.dtype)
        return memory[self.offset :].view(len(x), self.stride)[:, : self.width].copy_(x)


class Bench:
    """The back end under test, its oracle, and the largest batch and context that it will be given."""

    def __init__(self, kernels: Kernels, tokens: int, samples: int, context: int) -> None:
        self.kernels, self.device = kernels, kernels.device
        self.reference = ReferenceKernels(kernels.device, kernels.kv_dtype)
        self.tokens, self.samples, self.context = tokens, samples, context
        self.on_gpu = kernels.name == "cuda"
        # Two steps of the 16-bit format that the back end rounds to. On a CPU that is the cache's, and the finest.
        self.tolerance = 2 * torch.finfo(kernels.dtype if kernels.dtype.itemsize == 2 else torch.float16).eps
        self._generator = torch.Generator(kernels.device)
        self._draws = 0

    def row_counts(self, limit: int) -> list[int]:
        """Return a batch size for each kernel or code path that batches of up to `limit` rows can take.

        A GPU chooses by the next power of two. A size a little below it leaves the last tile part full.
        """
        powers = (1 << power for power in range((limit - 1).bit_length() + 1))
        counts = [size - size // 8 for size in powers] if self.on_gpu else _CPU_ROWS
        return sorted({min(count, limit) for count in counts})

    def noise(self, *shape: int) -> Tensor:
        """Return normal values in float32 that lose nothing in the back end's format."""
        self._draws += 1
        self._generator.manual_seed(self._draws)
        values = torch.empty(shape, dtype=self.kernels.dtype, device=self.device)
        return values.normal_(generator=self._generator).float()

    def rotary(self, positions: int, head_dim: int) -> Tensor:
        """Return a rotary table of random angles."""
        angles = 3 * self.noise(positions, head_dim // 2)
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def error(self, actual: Tensor, expected: Tensor, tolerance: float | None = None, unit: bool = False) -> Tensor:
        """Return how far apart two matrices are, as a multiple of the tolerance. NaN in `actual` gives NaN.

        A value is rounded in proportion to its own size, and the terms of its sum in proportion to its row's.
        `unit` says that rows are about 1 in size, which one as narrow as a classifier's is too short to show.
        """
        is_narrow = unit and expected.shape[-1] < _NARROW
        spread = 1.0 if is_narrow else expected.square().mean(-1, keepdim=True).sqrt()
        errors = (actual.float() - expected).abs_() / (expected.abs() + spread).clamp_(min=1e-30)
        return torch.maximum(errors.square().mean().sqrt(), errors.max() / _PEAK_FACTOR) / (tolerance or self.tolerance)


def difference(actual: Tensor, expected: Tensor) -> Tensor:
    """Return the error of whole numbers, which must be equal."""
    return torch.where((actual == expected).all(), 0.0, torch.inf)


def worst(*errors: Tensor) -> Tensor:
    return torch.stack(errors).max()


def on_grid(noise: Tensor, format: str | None) -> Tensor:
    """Return values near the noise that lose nothing when a kernel rounds them to 8 bits, so tolerances stay tight."""
    noise = noise.clamp(-3.5, 3.5)
    if format == "fp8":
        noise[..., ::32] = 3.5
        return (noise * 128).to(torch.float8_e4m3fn).float() / 128
    noise[..., :: fp4.NV_GROUP if format == "fp4" else 32] = 127 / 32
    return (noise * 32).round() / 32
