"""The self-test's results, as lines for a person and as JSON."""

import json
import math
from dataclasses import asdict
from typing import Any

from ropeway.loadtest.selftest.findings import Check, Figure, Finding
from ropeway.loadtest.selftest.scales import FULL, TARGETS
from ropeway.loadtest.selftest.suite import Ended


class Report:
    def __init__(self, environment: dict[str, Any], steps: list[str]) -> None:
        self._environment, self._planned = environment, steps
        self._checks: list[dict[str, Any]] = []
        self._figures: list[dict[str, Any]] = []
        self._steps: list[dict[str, Any]] = []

    @property
    def passed(self) -> bool:
        finished = [step["name"] for step in self._steps if step["failure"] is None]
        return finished == self._planned and all(check["passed"] for check in self._checks)

    def add(self, step: str, finding: Finding | Ended) -> str:
        """Record it, and return its line."""
        if isinstance(finding, Check):
            error = float(finding.error) if math.isfinite(finding.error) else None
            self._checks.append({"step": step, **asdict(finding), "error": error, "passed": finding.passed})
            verdict = "ok" if finding.passed else "WRONG"
            return f"{verdict:7} {finding.name}: off by {finding.error:.3g}, of {finding.tolerance:.3g} allowed"
        if isinstance(finding, Figure):
            return self._add_figure(step, finding)
        self._steps.append({"name": step, **asdict(finding)})
        return (
            f"FAILED  {step}: {finding.failure}" if finding.failure else f"{'':7} {step} took {finding.seconds:.1f} s"
        )

    def _add_figure(self, step: str, figure: Figure) -> str:
        entry = {"step": step, **asdict(figure), "target": None, "met": None}
        self._figures.append(entry)
        line = f"{figure.name}: {figure.value:,.2f} {figure.unit}"
        if self._environment["scale"] != FULL.name or figure.name not in TARGETS:
            return f"{'':7} {line}"
        side, bound = TARGETS[figure.name]
        entry.update(target={side: bound}, met=figure.value >= bound if side == "at_least" else figure.value <= bound)
        return f"{'met' if entry['met'] else 'missed':7} {line} (on an H100, {side.replace('_', ' ')} {bound:,g})"

    def to_json(self) -> str:
        head = {"format": "ropeway.selftest", "format_version": 1, "passed": self.passed, **self._environment}
        return (
            json.dumps(head | {"steps": self._steps, "checks": self._checks, "figures": self._figures}, indent=2) + "\n"
        )
