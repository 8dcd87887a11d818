"""The table by which queries and keys are rotated."""

import math

import torch
from torch import Tensor

from ropeway.worker.models.rope import Rope

_SLICE_POSITIONS = 1024


def rotary_table(rope: Rope | None, positions: int, head_dim: int) -> Tensor:
    """[positions, head_dim]: cosines, then sines. Angles are rounded to float32, as they were in training.

    With no rope every angle is zero, and such a rotation changes no bit. The table is computed in slices of one size,
    so its length changes none of its values, and the work in float64 takes little memory.
    """
    frequencies, amplitudes = torch.zeros(head_dim // 2), torch.ones(head_dim // 2)
    if rope:
        width = rope.width(head_dim)
        frequencies[: width // 2], amplitudes[: width // 2] = _frequencies(rope, width), rope.amplitude
    table = torch.empty(positions, head_dim, dtype=torch.float32)
    for start in range(0, positions, _SLICE_POSITIONS):
        angles = torch.outer(torch.arange(start, start + _SLICE_POSITIONS).float(), frequencies).double()
        rows = table[start : start + _SLICE_POSITIONS]
        rows.copy_(torch.cat([angles.cos(), angles.sin()], dim=1)[: len(rows)])
    return table.mul_(amplitudes.repeat(2))


def query_scales(growth: float, rope: Rope, positions: int) -> Tensor:
    """Return each position's factor for its queries, which grows by a step with each length of the original context."""
    lengths = torch.arange(positions) // rope.original_positions
    return (1 + growth * lengths.double().log1p()).float()


def channel_order(rope: Rope | None, head_dim: int) -> list[int]:
    """The kernels pair a head's two halves. Return the order of channels that makes a partial rotation's pairs such.

    Queries and keys get the same order, so no score changes.
    """
    width = rope.width(head_dim) if rope else head_dim
    middle = (width + head_dim) // 2
    return [*range(width // 2), *range(width, middle), *range(width // 2, width), *range(middle, head_dim)]


def _frequencies(rope: Rope, head_dim: int) -> Tensor:
    powers: Tensor = (rope.theta ** (torch.arange(0, head_dim, 2).float() / head_dim).double()).float()
    frequencies: Tensor = 1 / powers
    if rope.kind == "llama3":
        turns = rope.original_positions / (2 * math.pi / frequencies)
        kept = ((turns - rope.low_turns) / (rope.high_turns - rope.low_turns)).clamp(0, 1)
    elif rope.kind == "yarn":
        kept = 1 - _yarn_ramp(rope, head_dim)
    elif rope.kind == "longrope":
        return (torch.tensor(rope.pair_factors) * powers).reciprocal()
    else:
        if rope.kind == "proportional":
            frequencies[int(rope.share * head_dim // 2) :] = 0
        return frequencies / rope.factor
    return (1 - kept) * frequencies / rope.factor + kept * frequencies


def _yarn_ramp(rope: Rope, head_dim: int) -> Tensor:
    """How much of the scaling each pair takes. It rises with the pair's number, where llama3's follows its turns."""
    first, last = (
        head_dim / 2 * math.log(rope.original_positions / (2 * math.pi * turns), rope.theta)
        for turns in (rope.high_turns, rope.low_turns)
    )
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return ((torch.arange(head_dim // 2) - first) / (last - first or 1e-3)).clamp(0, 1)
