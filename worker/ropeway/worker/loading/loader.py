"""Reads a module's tensors by name, and hands them to a back end."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from ropeway.kernels.interface import Kernels, Linear, Norm
from ropeway.kernels.weight import Weight, as_weight, stack
from ropeway.worker.loading.float_formats import fp8_experts, mxfp4_experts
from ropeway.worker.loading.formats import read_quantized
from ropeway.worker.loading.part import WHOLE_MATRIX, Part
from ropeway.worker.loading.quantization import Quantization
from ropeway.worker.loading.weights import Weights

_log = logging.getLogger(__name__)

Matrix = Tensor | Weight  # In floats, which `--quantize` applies to, or in a format that it keeps.


@dataclass(frozen=True)
class Modules:
    """Linear modules with one input. Their matrices are stacked, so that one product serves them all."""

    names: tuple[str, ...]
    widths: tuple[int, ...]  # The outputs of each.
    inputs: int
    bias: bool = False

    @classmethod
    def of(cls, names: tuple[str, ...], widths: Sequence[int], inputs: int, *, bias: bool = False) -> Self:
        """A single name for several widths means that the checkpoint stores them stacked already."""
        return cls(names, tuple(widths) if len(names) > 1 else (sum(widths),), inputs, bias)


@dataclass(frozen=True)
class Loader:
    """Names are relative to `prefix`. Those of modules are given without `.weight` or `.bias`."""

    weights: Weights
    kernels: Kernels
    quantization: Quantization | None = None
    prefix: str = ""
    transposed: bool = False  # Whether matrices of floats are stored as [inputs, outputs].

    def within(self, prefix: str, *, transposed: bool = False) -> Self:
        return replace(self, prefix=self.prefix + prefix, transposed=transposed)

    def has(self, name: str) -> bool:
        return any(self.has_tensor(f"{name}.{part}") for part in ("weight", "qweight", "weight_packed"))

    def has_tensor(self, name: str) -> bool:
        return self.prefix + name in self.weights

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.weights.read(self.prefix + name, *shape)

    def floats(self, name: str, *shape: int) -> Tensor:
        """Return a small tensor as float32, on the device."""
        return self.tensor(name, *shape).to(self.kernels.device, torch.float32, copy=True)

    def matrix(self, name: str, outputs: int, inputs: int, part: Part = WHOLE_MATRIX) -> Matrix:
        """Return a part of an `[outputs, inputs]` matrix, however it is stored."""
        if self.quantization:
            quantized = read_quantized(self.weights, self.prefix + name, outputs, inputs, self.quantization, part)
            if quantized is not None:
                return quantized
        if self.transposed:
            return part.of(self.tensor(f"{name}.weight", inputs, outputs).T).contiguous()
        return part.of(self.tensor(f"{name}.weight", outputs, inputs))

    def stacked(self, modules: Modules, part: Part = WHOLE_MATRIX) -> Matrix:
        names, widths = modules.names, modules.widths
        matrices = [self.matrix(names[at], widths[at], modules.inputs, run) for at, run in part.runs(widths)]
        return self._joined(matrices, names) if len(matrices) > 1 else matrices[0]

    def has_experts(self, name: str) -> bool:
        """Return whether one tensor holds this matrix of every expert."""
        return self.has_tensor(name) or self.has_tensor(f"{name}_blocks")

    def experts(self, name: str, count: int, outputs: int, inputs: int) -> Iterator[Callable[[Part], Matrix]]:
        """For each expert of such a tensor, yield a function that reads a part of its `[outputs, inputs]` matrix."""
        if self.has_tensor(f"{name}_blocks"):
            return mxfp4_experts(self.weights, self.prefix + name, count, outputs, inputs)
        if self.quantization and self.has_tensor(f"{name}_scale_inv") and not self.transposed:
            return fp8_experts(self.weights, self.prefix + name, count, outputs, inputs, self.quantization)
        if self.transposed:
            matrices = self.tensor(name, count, inputs, outputs).transpose(1, 2)
        else:
            matrices = self.tensor(name, count, outputs, inputs)
        return (partial(Part.of, matrix=matrix) for matrix in matrices)

    def biases(self, modules: Modules) -> Tensor | None:
        if not modules.bias:
            return None
        stored = zip(modules.names, modules.widths, strict=True)
        return torch.cat([self.tensor(f"{name}.bias", width) for name, width in stored])

    def table(self, matrix: Matrix) -> Linear:
        """Pack a head or an embedding. With any `--quantize` it is int8, as fewer bits would cost the most here."""
        format = "int8" if self.kernels.quantize else None
        return self.kernels.pack(as_weight(as_floats(matrix), format, self.kernels.device))

    def norm(self, name: str, width: int, eps: float, *, bias: bool = False, offset: float = 0) -> Norm:
        """`offset` is added to the stored gains."""
        weight = self.floats(f"{name}.weight", width)
        return Norm(weight + offset if offset else weight, eps, self.floats(f"{name}.bias", width) if bias else None)

    def _joined(self, matrices: Sequence[Matrix], names: tuple[str, ...]) -> Matrix:
        quantized = [each for each in matrices if isinstance(each, Weight)]
        if len(quantized) == len(matrices) and all(each.stacks_with(quantized[0]) for each in quantized):
            return stack(quantized)
        if quantized:
            _log.warning("%s%s differ in format, so they are kept as floats", self.prefix, ", ".join(names))
        return torch.cat([as_floats(each) for each in matrices])


def as_floats(matrix: Matrix) -> Tensor:
    return matrix.restore() if isinstance(matrix, Weight) else matrix
