"""How runs differ: in their settings, and in the tokens that they got for the same prompts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ropeway.loadtest.saved.runs import Run

_SHA256 = re.compile("[0-9a-f]{64}")
_DECIDE_PROMPTS = ("seed", "prompts.", "workload.sha256", "recipe.", "requests.")
_LEAVE_PROMPTS = ("recipe.rate", "recipe.burstiness", "recipe.time_scale", "recipe.tenant_mix", "recipe.workload")


@dataclass(frozen=True)
class TokenCheck:
    """One run against the first that had its prompts."""

    run: Run
    baseline: Run
    compared: int
    changed: int

    def __str__(self) -> str:
        if not self.changed:
            return f"{self.run.label}: the same tokens as {self.baseline.label} in all {self.compared:,} outputs"
        differences = differing_settings([self.baseline, self.run])
        if len(differences) > 1:
            differences.pop("server.fingerprint", None)  # It only sums up other settings.
        causes = ", ".join(f"{name} {old} → {new}" for name, (old, new) in differences.items())
        return (
            f"{self.run.label} changed the tokens of {self.changed:,} of {self.compared:,} outputs, "
            f"against {self.baseline.label} ({causes or 'no recorded setting differs'})"
        )


def differing_settings(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Each run's value. A setting that a run did not record is unknown, and so is not a difference in itself."""
    return {
        name: [shown(run.settings[name]) if name in run.settings else "?" for run in runs]
        for name, values in _recorded(runs).items()
        if any(value != values[0] for value in values)
    }


def shared_settings(runs: Sequence[Run]) -> dict[str, str]:
    return {
        name: shown(values[0])
        for name, values in _recorded(runs).items()
        if values[0] not in (None, {}) and values == values[:1] * len(runs)
    }


def shown(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, dict):
        return ", ".join(f"{name}={each}" for name, each in value.items()) or "none"
    if isinstance(value, str) and _SHA256.fullmatch(value):
        return value[:12] + "…"
    return "none" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def check_tokens(runs: Sequence[Run]) -> list[TokenCheck]:
    checks = []
    earlier: list[tuple[Run, dict[tuple[int, int], str]]] = []
    for run in runs:
        digests = _digests(run)
        for baseline, expected in earlier:
            if _prompts(baseline) == _prompts(run) and (both := digests.keys() & expected.keys()):
                checks.append(TokenCheck(run, baseline, len(both), sum(digests[key] != expected[key] for key in both)))
                break
        earlier.append((run, digests))
    return checks


def unchecked_note(runs: Sequence[Run], checks: Sequence[TokenCheck]) -> str | None:
    """Says which runs no check covers, lest silence be read as agreement."""
    checked = {run.label for check in checks for run in (check.run, check.baseline)}
    left = [run.label for run in runs if run.label not in checked and not run.test.simulated]
    if len(runs) == 1 or not left:
        return None
    which = f" for {', '.join(left)}" if checks else ""
    return f"Tokens were not compared{which}: that takes two runs with digests, of one protocol, seed and workload"


def _recorded(runs: Sequence[Run]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for run in runs for name in run.settings)
    return {name: [run.settings[name] for run in runs if name in run.settings] for name in names}


def _prompts(run: Run) -> dict[str, Any]:
    """Equal for runs whose digests can be compared. Each protocol hashes its own view of an output."""
    return {"protocol": run.target.protocol} | {
        name: value
        for name, value in run.settings.items()
        if name.startswith(_DECIDE_PROMPTS) and name not in _LEAVE_PROMPTS
    }


def _digests(run: Run) -> dict[tuple[int, int], str]:
    """By round and row."""
    digests: dict[tuple[int, int], str] = {}
    for number, each in enumerate(() if run.test.simulated else run.target.rounds):
        for request in each.requests:
            if request.failed and run.settings.get("workload.shares_prefixes"):
                break  # A later row may be a turn whose prompt lacks this answer.
            if request.digest:
                digests[number, request.row] = request.digest
    return digests
