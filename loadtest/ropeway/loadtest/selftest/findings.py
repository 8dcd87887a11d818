"""What a step of the self-test is given, and what it reports."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ropeway.loadtest.selftest.scales import Scale


@dataclass(frozen=True)
class Bench:
    device: str  # "cpu" or "cuda:N"
    scale: Scale
    scratch: Path
    profile: Path


@dataclass(frozen=True)
class Check:
    """Decides the exit status."""

    name: str
    error: float
    tolerance: float = 0

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # NaN fails.


@dataclass(frozen=True)
class Figure:
    """A speed. Missing a target fails nothing."""

    name: str
    value: float
    unit: str
    detail: dict[str, Any] = field(default_factory=dict)


Finding = Check | Figure
