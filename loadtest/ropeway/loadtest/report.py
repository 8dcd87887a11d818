"""A run's document as tables for a terminal."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from ropeway.loadtest.document import Document

MAX_TENANTS_SHOWN = 20
LATENCIES = {
    "First token": "first_token_seconds",
    "Inter-token": "inter_token_seconds",
    "Queue": "queue_seconds",
    "Total": "total_seconds",
}


def to_table(document: Document) -> Group:
    targets = document["targets"]
    notes = []
    for target in targets:
        for each in target["summary"]["failures"]:
            notes.append(
                shown(f"{target['name']}: {each['count']} failed with {each['kind']}: {each['example']}", "red")
            )
        notes += [shown(f"{target['name']}: {warning}", "yellow") for warning in target["warnings"]]
    return Group(_heading(document), _overview(document), *_tenants(targets), *notes)


def _heading(document: Document) -> Text:
    settings = document["settings"]
    load, rate = settings["load"], settings["load"]["offered_rate"]
    offered = f"clients: {load['clients']}" if load["clients"] else "open loop" + (f": {rate:.3g}/s" if rate else "")
    mark = "SIMULATED. " if document["simulated"] else ""
    return shown(f"{mark}Rows: {settings['workload']['rows']}, {offered}, seed: {settings['seed']}")


def _overview(document: Document) -> Table:
    targets = document["targets"]
    table = Table("", *(_column(target["name"]) for target in targets), box=box.SIMPLE_HEAD)

    def row(label: str, cell: Callable[[Any], str], needs: str | None = None) -> None:
        """A row that `needs` a figure is left out if no target has it."""
        summaries = [target["summary"] for target in targets]
        if needs is None or any(summary[needs] for summary in summaries):
            table.add_row(label, *(cell(each) if needs is None or each[needs] else "-" for each in summaries))

    inputs = document["settings"].get("requests", {}).get("embed_inputs")

    def rate(figures: Mapping[str, float]) -> str:
        return f"{figures['requests_per_second'] * inputs if inputs else figures['output_tokens_per_second']:.1f}"

    row(f"{'Inputs' if inputs else 'Output tokens'}/s, median", rate)
    rates = (", ".join(map(rate, target["rounds"])) for target in targets)
    table.add_row("  each round", *rates)
    if len(targets) > 1:
        table.add_row("  first target ÷ this", *(_number(t["first_target_speedup"], ".2f") for t in targets))
    row("Prompt tokens/s, median", lambda s: f"{s['prompt_tokens_per_second']:.1f}")
    row("  cached", lambda s: f"{s['cached_tokens'] / s['prompt_tokens']:.1%}", "cached_tokens")
    row("Requests/s, median", lambda s: f"{s['requests_per_second']:.2f}")
    row("  within the limits", lambda s: "{requests_per_second:.2f} ({share:.1%})".format(**s["goodput"]), "goodput")
    row("Requests completed / failed", lambda s: f"{s['completed_requests']} / {s['failed_requests']}")
    row("  cancelled as planned", lambda s: f"{s['cancelled_requests']}", "cancelled_requests")
    row("Mean batch size", lambda s: _number(s["server"]["mean_batch_size"], ".1f"), "server")
    row("Peak KV use / preemptions", lambda s: "{peak_kv_usage:.1%} / {preemptions}".format(**s["server"]), "server")
    if any((target["summary"]["server"] or {}).get("drafted_tokens") for target in targets):
        row(
            "Tokens drafted / accepted",
            lambda s: "{drafted_tokens} / {accepted_tokens}".format(**s["server"]),
            "server",
        )
    table.add_row()
    table.add_row("", *["p50 / p90 / p99"] * len(targets), style="bold")
    lag = {} if document["simulated"] else {"Load tester's lag": "lag_seconds"}
    for label, key in (LATENCIES | lag).items():
        table.add_row(f"{label}, ms", *(_spread(target["summary"][key], 1000) for target in targets))
    row("Prompt length", lambda s: _spread(s["prompt_lengths"]))
    row("Output length", lambda s: _spread(s["output_lengths"]))
    return table


def _tenants(targets: list[dict[str, Any]]) -> Iterator[Table]:
    headings = ("Done / failed", "Tokens/s", "First token p99, ms", "Inter-token p99, ms")
    for target in targets:
        if not (tenants := list(target["tenants"].items())):
            continue
        more = f"and {len(tenants) - MAX_TENANTS_SHOWN} more in the JSON" if tenants[MAX_TENANTS_SHOWN:] else None
        columns = (Column("Tenant", overflow="fold"), *map(_column, headings))
        table = Table(*columns, box=box.SIMPLE_HEAD, title=shown(target["name"]), caption=more)
        for name, figures in tenants[:MAX_TENANTS_SHOWN]:
            table.add_row(
                shown(name),
                f"{figures['completed_requests']} / {figures['failed_requests']}",
                f"{figures['output_tokens_per_second'] or figures['prompt_tokens_per_second']:.1f}",
                *(_scaled(figures[key]["p99"], 1000) for key in ("first_token_seconds", "inter_token_seconds")),
            )
        yield table


def _column(heading: str) -> Column:
    return Column(shown(heading), justify="right", overflow="fold")


def _spread(percentiles: Mapping[str, float | None], scale: float = 1) -> str:
    return " / ".join(_scaled(value, scale) for value in percentiles.values())


def _scaled(value: float | None, scale: float) -> str:
    return "-" if value is None else _number(value * scale, ".1f" if scale > 1 and value * scale < 100 else ".0f")


def _number(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def shown(text: str, style: str = "") -> Text:
    """Names and errors are shown, and never obeyed as markup or as a terminal's escape sequence."""
    return Text("".join(c if c.isprintable() else " " for c in text), style)
