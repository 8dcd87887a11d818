"""Describes a simulated model on its device: its limits, and how long an iteration takes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ropeway.loadtest.simulator.devices import Device
from ropeway.worker.scheduling.cost import Work
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Plan

BLOCK_TOKENS = 16  # It repeats the kernels' constant, because importing that would import torch.


@dataclass(frozen=True)
class Machine:
    name: str
    limits: Limits
    positions: int
    seconds: Callable[[Plan], float]  # Gives the time that an iteration takes.
    details: Mapping[str, Any]  # They say where the cost comes from, and are saved with the run.
    # A fitted cost is known only up to this many sequences, and this many `keys_per_token`.
    largest_batch: float = math.inf
    longest_context: float = math.inf
    warnings: tuple[str, ...] = ()
    device: Device | None = None  # A fitted cost has none, and so no tiers.

    @property
    def context_tokens(self) -> int:
        return min(self.positions, self.limits.max_sequence_tokens)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def keys_per_token(work: Work) -> float:
    """Estimate how many keys the average token attends to."""
    return (work.context_tokens + work.prefill_pairs) / max(1, work.sequences + work.prefill_tokens)
