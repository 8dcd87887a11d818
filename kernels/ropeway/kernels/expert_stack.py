"""Packs a layer's experts into one `Linear`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from ropeway.kernels.errors import UnsupportedError
from ropeway.kernels.interface import Linear

_STACKED = ("weight", "scales", "bias")
Matrix = TypeVar("Matrix")


def stack_experts(
    pack: Callable[[Matrix, Tensor | None], Linear],
    weights: Iterable[Matrix],
    biases: Tensor | None,
    count: int,
    allocate: Callable[[tuple[int, ...], torch.dtype], Tensor],
) -> Linear:
    """Pack and copy each as it comes, so that only one is ever held twice."""
    stacks: dict[str, Tensor] = {}
    input_maps = {}
    first = None
    for number, weight in enumerate(weights):
        expert = pack(weight, None if biases is None else biases[number])
        parts = {name: part for name in _STACKED if (part := getattr(expert, name)) is not None}
        if first is None:
            stacks = {name: allocate((count, *part.shape), part.dtype) for name, part in parts.items()}
            first = replace(expert, **stacks)  # type: ignore[arg-type]
        if (expert.format, expert.group, expert.weight.dtype) != (first.format, first.group, first.weight.dtype):
            raise UnsupportedError(f"a layer's experts must have one format, but expert {number} differs from expert 0")
        for name, part in parts.items():
            stacks[name][number] = part
        if expert.order is not None and expert.input_scales is not None:
            input_maps[number] = expert.order, expert.input_scales
    assert first is not None
    if not input_maps:
        return first
    device = first.weight.device  # An expert that has no map takes its inputs as they are.
    orders = torch.arange(first.inputs, dtype=torch.int32, device=device).repeat(count, 1)
    input_scales = torch.ones(count, first.inputs, device=device)
    for number, (order, scales) in input_maps.items():
        orders[number], input_scales[number] = order, scales
    return replace(first, order=orders, input_scales=input_scales)


def one_expert(layer: Linear, number: int) -> Linear:
    """Return a view of one expert of a stack, as `Kernels.pack` would have laid it out alone."""
    stacks = {name: getattr(layer, name) for name in (*_STACKED, "order", "input_scales")}
    return replace(layer, **{name: stack[number] for name, stack in stacks.items() if stack is not None})
