"""A run's results, as versioned JSON to keep and as a table to read."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from importlib.metadata import version

from rich import box
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from ropeway.loadtest.comparison import Measurement, Settings
from ropeway.loadtest.statistics import Figures, Percentiles, summarize

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TargetResult:
    """One entry of the stored JSON's `targets`."""

    name: str
    protocol: str
    address: str
    server: dict[str, str]
    first_target_speedup: float | None
    summary: Figures
    rounds: list[Figures]


def results_of(measurements: Sequence[Measurement]) -> list[TargetResult]:
    results: list[TargetResult] = []
    for measurement in measurements:
        summary = summarize(measurement.rounds)
        results.append(
            TargetResult(
                **asdict(measurement.target),
                server=measurement.server,
                first_target_speedup=_speedup(results[0].summary, summary) if results else None,
                summary=summary,
                rounds=[summarize([each]) for each in measurement.rounds],
            )
        )
    return results


def to_json(results: Sequence[TargetResult], settings: Settings, started_at: datetime) -> str:
    workload = settings.workload
    document = {
        "format": "ropeway.loadtest",
        "format_version": FORMAT_VERSION,
        "ropeway_version": version("ropeway"),
        "started_at": started_at.isoformat(timespec="seconds"),
        "settings": {
            "load": {"kind": "closed_loop", "clients": settings.clients},
            "workload": {
                "file": workload.file,
                "rows": len(workload.rows),
                "prompt_tokens": sum(row.prompt_tokens for row in workload.rows),
                "output_tokens": sum(row.output_tokens for row in workload.rows),
                "sha256": hashlib.sha256(workload.to_csv().encode()).hexdigest(),
            },
            "prompts": {
                "kind": "random",
                "min_token_id": settings.token_ids[0],
                "max_token_id": settings.token_ids[-1],
            },
            "seed": settings.seed,
            "repeats": settings.repeats,
            "timeout_seconds": settings.timeout_seconds,
        },
        "targets": [asdict(result) for result in results],
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def to_table(results: Sequence[TargetResult], settings: Settings) -> Group:
    """Names and errors are wrapped in Text, because rich reads markup in a plain string."""
    columns = (Column(Text(result.name), justify="right", overflow="fold") for result in results)
    table = Table("", *columns, box=box.SIMPLE_HEAD)

    def row(label: str, cell: Callable[[TargetResult], str]) -> None:
        table.add_row(label, *map(cell, results))

    row("Output tokens/s, median", lambda r: f"{r.summary.output_tokens_per_second:.1f}")
    row("  each round", lambda r: ", ".join(f"{each.output_tokens_per_second:.1f}" for each in r.rounds))
    if len(results) > 1:
        row("  first target ÷ this", lambda r: f"{r.first_target_speedup:.2f}" if r.first_target_speedup else "-")
    row("Requests/s, median", lambda r: f"{r.summary.requests_per_second:.2f}")
    row("First token p50 / p99, ms", lambda r: _milliseconds(r.summary.first_token_seconds))
    row("Inter-token p50 / p99, ms", lambda r: _milliseconds(r.summary.inter_token_seconds))
    row("Requests completed / failed", lambda r: f"{r.summary.completed_requests} / {r.summary.failed_requests}")

    heading = Text(f"Rows: {len(settings.workload.rows)}, clients: {settings.clients}, seed: {settings.seed}")
    failures = (
        Text(f"{result.name}: {failure.count} failed with {failure.kind}: {failure.example}", style="red")
        for result in results
        for failure in result.summary.failures
    )
    return Group(heading, table, *failures)


def _speedup(first: Figures, other: Figures) -> float | None:
    if first.failed_requests or other.failed_requests:
        return None  # The two did different work.
    return first.output_tokens_per_second / other.output_tokens_per_second


def _milliseconds(latency: Percentiles) -> str:
    return " / ".join("-" if seconds is None else f"{seconds * 1000:.1f}" for seconds in (latency.p50, latency.p99))
