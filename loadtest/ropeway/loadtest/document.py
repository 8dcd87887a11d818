"""A run's settings and results as the versioned JSON document that docs/reference/formats.md describes."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from importlib.metadata import version
from typing import Any

from ropeway.loadtest.records import Record, Round
from ropeway.loadtest.settings import Requests, Settings
from ropeway.loadtest.statistics import Figures, by_tenant, summarize

FORMAT, FORMAT_VERSION = "ropeway.loadtest", 1
LAG_WARNING_SECONDS = 0.05
CPU_WARNING_SHARE = 0.8
CPU_WARNING_AFTER_SECONDS = 1  # A shorter run is mostly its opening burst.

Document = dict[str, Any]

_RECORD_KEYS = [each.name for each in fields(Record) if each.name not in ("gaps", "detail")]


@dataclass(frozen=True)
class Measurement:
    name: str
    protocol: str
    address: str
    server: dict[str, str]
    rounds: list[Round]


def document_of(
    measurements: Sequence[Measurement], settings: Settings, started_at: datetime, *, simulated: bool = False
) -> Document:
    limits = settings.limits
    summaries = [summarize(measurement.rounds, limits) for measurement in measurements]
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "ropeway_version": version("ropeway"),
        "started_at": started_at.isoformat(timespec="seconds"),
        "simulated": simulated,
        "settings": _settings(settings),
        "targets": [
            {
                "name": measurement.name,
                "protocol": measurement.protocol,
                "address": measurement.address,
                "server": measurement.server,
                "first_target_speedup": _speedup(summaries[0], summary) if index else None,
                "warnings": _warnings(summary),
                "summary": asdict(summary),
                "tenants": {name: asdict(each) for name, each in by_tenant(measurement.rounds, limits).items()},
                "rounds": [asdict(summarize([each], limits)) | _details(each) for each in measurement.rounds],
            }
            for index, (measurement, summary) in enumerate(zip(measurements, summaries, strict=True))
        ],
    }


def to_json(document: Document) -> str:
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def _settings(settings: Settings) -> dict[str, Any]:
    workload, recipe = settings.workload, settings.recipe
    last_arrival = max(row.arrival or 0.0 for row in workload.rows)
    return {
        "load": {
            "kind": "open_loop" if workload.open_loop else "closed_loop",
            "clients": None if workload.open_loop else settings.clients,
            "offered_rate": (len(workload.rows) - 1) / last_arrival if last_arrival else None,
        },
        "workload": {
            "file": workload.file,
            "rows": len(workload.rows),
            "prompt_tokens": sum(row.prompt_tokens for row in workload.rows),
            "output_tokens": sum(row.output_tokens for row in workload.rows),
            "sha256": hashlib.sha256(workload.to_csv().encode()).hexdigest(),
            "shares_prefixes": workload.shares_prefixes,
        },
        "recipe": asdict(recipe) | {"workload": workload.file},
        "prompts": {
            "kind": "random" if workload.rows[0].text is None else "text",
            "min_token_id": settings.token_ids[0],
            "max_token_id": settings.token_ids[-1],
        },
        "requests": _requests(settings.requests),
        "limits": asdict(settings.limits),
        "seed": settings.seed,
        "repeats": settings.repeats,
        "timeout_seconds": settings.timeout_seconds,
    }


def _requests(requests: Requests) -> dict[str, Any]:
    """Only what is set is recorded, so that a plain run has the settings of any other plain run."""
    schema = requests.json_schema and hashlib.sha256(requests.json_schema.encode()).hexdigest()
    values = {"embed_inputs": requests.embed_inputs, "json_schema_sha256": schema, "adapters": list(requests.adapters)}
    return {name: value for name, value in values.items() if value}


def _details(measured: Round) -> dict[str, Any]:
    def stored(value: Any) -> Any:
        return round(value, 6) if isinstance(value, float) else value

    records = sorted(measured.records, key=lambda record: record.row)
    return {
        "requests": [{key: stored(getattr(record, key)) for key in _RECORD_KEYS} for record in records],
        "timeline": [asdict(each) | {"workers": list(map(asdict, each.workers))} for each in measured.timeline],
    }


def _speedup(first: Figures, other: Figures) -> float | None:
    if first.failed_requests or other.failed_requests:
        return None  # The two did different work.
    if not other.output_tokens:  # They embedded.
        return first.requests_per_second / other.requests_per_second
    return first.output_tokens_per_second / other.output_tokens_per_second


def _warnings(summary: Figures) -> list[str]:
    signs = []
    if (lag := summary.lag_seconds.p99 or 0.0) > LAG_WARNING_SECONDS:
        signs.append(f"it sent requests {lag * 1000:.0f} ms late at p99, which the latencies include")
    if summary.tester_cpu_share > CPU_WARNING_SHARE and summary.seconds >= CPU_WARNING_AFTER_SECONDS:
        signs.append(f"it used {summary.tester_cpu_share:.0%} of a core")
    return [f"the load tester is a bottleneck: {sign}; give it a core of its own, or less load" for sign in signs]
