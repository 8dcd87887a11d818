"""The figures that head a comparison, as text, for both the terminal and the page."""

from collections.abc import Callable, Sequence

from ropeway.loadtest.saved.runs import Run
from ropeway.loadtest.saved.schema import Figures, Percentiles

Column = Callable[[Figures], str | None]


def number(value: float) -> str:
    """About three significant digits, with no exponent."""
    size = abs(value)
    return f"{value:,.{0 if size >= 99.95 or not size else 1 if size >= 9.995 else 2 if size >= 0.1 else 3}f}"


def _milliseconds(spread: Percentiles) -> str | None:
    values = (spread.p50, spread.p90, spread.p99)
    if spread.p50 is None:
        return None
    return " / ".join("-" if value is None else number(value * 1000) for value in values)


THROUGHPUT: dict[str, Column] = {
    "Output tokens/s": lambda f: None if f.embedded else number(f.output_tokens_per_second),
    "Input tokens/s": lambda f: number(f.prompt_tokens_per_second) if f.embedded else None,
    "Requests/s": lambda f: number(f.requests_per_second),
    "Within limits": lambda f: f"{f.goodput.share:.1%}" if f.goodput else None,
    "Done / failed": lambda f: f"{f.completed_requests:,} / {f.failed_requests:,}",
    "Prompt cached": lambda f: (
        f"{f.cached_tokens / f.prompt_tokens:.1%}" if f.cached_tokens and f.prompt_tokens else None
    ),
    "Mean batch": lambda f: number(f.server.mean_batch_size) if f.server and f.server.mean_batch_size else None,
    "Peak KV use": lambda f: f"{f.server.peak_kv_usage:.0%}" if f.server else None,
    "Preempted": lambda f: f"{f.server.preemptions:,}" if f.server else None,
    "Drafted / accepted": lambda f: (
        f"{f.server.drafted_tokens:,} / {f.server.accepted_tokens:,}" if f.server and f.server.drafted_tokens else None
    ),
}
LATENCY: dict[str, Column] = {
    "First token": lambda f: _milliseconds(f.first_token_seconds),
    "Inter-token": lambda f: _milliseconds(f.inter_token_seconds),
    "Queue": lambda f: _milliseconds(f.queue_seconds),
    "Total": lambda f: _milliseconds(f.total_seconds),
}


def cells(columns: dict[str, Column], figures: Sequence[Figures]) -> dict[str, list[str]]:
    """For each heading, a cell for each of `figures`. A column that none of them has is left out."""
    values = {heading: [column(each) for each in figures] for heading, column in columns.items()}
    return {heading: [cell or "-" for cell in column] for heading, column in values.items() if any(column)}


def throughput_cells(runs: Sequence[Run]) -> dict[str, list[str]]:
    table = cells(THROUGHPUT, [run.summary for run in runs])
    ratios = [_ratio(run.summary, runs[0].summary) for run in runs]
    if set(ratios[1:]) <= {"-"}:
        return table
    first, *rest = table.items()
    return dict([first, ("÷ first", ratios), *rest])


def _ratio(this: Figures, first: Figures) -> str:
    if this.failed_requests or first.failed_requests or this.embedded != first.embedded or not first.tokens_per_second:
        return "-"  # The two did different work.
    return f"{this.tokens_per_second / first.tokens_per_second:.2f}"
