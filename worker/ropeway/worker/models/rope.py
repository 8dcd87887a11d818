"""Rotary position embeddings, and the ways of scaling them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from ropeway.kernels.interface import UnsupportedError
from ropeway.worker.models import values

_REQUIRED = {"default": (), "linear": ("factor",), "llama3": ("factor", "low_freq_factor", "high_freq_factor")}


@dataclass(frozen=True)
class Rope:
    kind: str
    theta: float
    original_positions: int
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 1.0

    @classmethod
    def from_config(cls, config: Mapping[str, Any], positions: int) -> Self:
        """Older checkpoints have `rope_theta` beside `rope_scaling`; newer ones put both in `rope_parameters`."""
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        given = values.table(config, key)
        kind = str(given.get("rope_type", given.get("type", "default")))
        if kind not in _REQUIRED:
            raise UnsupportedError(f"config.json: {key} has the type {kind!r}; supported: {', '.join(_REQUIRED)}")
        if given.get("partial_rotary_factor", 1) != 1:
            raise UnsupportedError(f"config.json: {key} has a partial_rotary_factor, which is not supported")
        theta = values.number({**values.table(config, "rope_parameters"), **config, **given}, "rope_theta", 10_000)
        original_positions = values.size(given, "original_max_position_embeddings", positions)
        return cls(kind, theta, original_positions, **{name: values.number(given, name) for name in _REQUIRED[kind]})

    def table(self, positions: int, head_dim: int) -> Tensor:
        """[positions, head_dim]: cosines, then sines. Angles are rounded to float32, as they were in training."""
        frequencies = 1 / (self.theta ** (torch.arange(0, head_dim, 2).float() / head_dim).double()).float()
        if self.kind == "llama3":
            # Waves that turned many times within the original context keep their pace. The slowest are stretched fully.
            turns = self.original_positions / (2 * math.pi / frequencies)
            kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
            frequencies = (1 - kept) * frequencies / self.factor + kept * frequencies
        else:
            frequencies = frequencies / self.factor
        angles = torch.outer(torch.arange(positions).float(), frequencies).double()
        return torch.cat([angles.cos().float(), angles.sin().float()], dim=1)
