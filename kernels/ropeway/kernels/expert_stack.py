"""Packs a layer's experts into one `Linear`."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from ropeway.kernels.errors import UnsupportedError
from ropeway.kernels.interface import Linear

_STACKED = ("weight", "scales", "order", "input_scales")


def stack_experts(
    experts: Iterable[Linear], count: int, allocate: Callable[[tuple[int, ...], torch.dtype], Tensor]
) -> Linear:
    """Copy each as it comes, so that only one is ever held twice."""
    stacks: dict[str, Tensor] = {}
    first = None
    for number, expert in enumerate(experts):
        parts = {name: part for name in _STACKED if (part := getattr(expert, name)) is not None}
        if first is None:
            stacks = {name: allocate((count, *part.shape), part.dtype) for name, part in parts.items()}
            first = replace(expert, **stacks)  # type: ignore[arg-type]
        stored = expert.format, expert.group, expert.weight.dtype, parts.keys()
        if stored != (first.format, first.group, first.weight.dtype, stacks.keys()):
            raise UnsupportedError(f"a layer's experts must have one format, but expert {number} differs from expert 0")
        for name, part in parts.items():
            stacks[name][number] = part
    assert first is not None
    return first
