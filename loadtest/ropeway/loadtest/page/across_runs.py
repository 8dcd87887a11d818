"""Charts that hold every run: throughput against latency, and distributions."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from ropeway.loadtest.page.chart import Axis, Chart, Dot, Line, Point
from ropeway.loadtest.saved.headline import number
from ropeway.loadtest.saved.runs import Run
from ropeway.loadtest.saved.schema import Figures, Request

COLOURS = 8
# Closer together in the tail, which is what latency limits are about.
_PERCENTILES = [*range(99), 99, 99.5, 99.9, 100]
_LOAD = (
    "load.",
    "seed",
    "repeats",
    "limits.",
    "timeout",
    "workload.",
    "recipe.rate",
    "recipe.rows",
    "recipe.time_scale",
)

_LATENCIES: dict[str, Callable[[Figures], float | None]] = {
    "First token p50": lambda figures: figures.first_token_seconds.p50,
    "First token p99": lambda figures: figures.first_token_seconds.p99,
    "Inter-token p50": lambda figures: figures.inter_token_seconds.p50,
    "Inter-token p99": lambda figures: figures.inter_token_seconds.p99,
}


def style_of(index: int) -> str:
    """Past the last colour, they repeat with dashed lines and hollow dots."""
    return f"c{index % COLOURS}" + (" again" if index // COLOURS % 2 else "")


def curves(runs: Sequence[Run]) -> Iterator[Chart]:
    rate = "Tokens/s" if any(run.summary.embedded for run in runs) else "Output tokens/s"
    for title, latency in _LATENCIES.items():
        dots, families = [], defaultdict(list)
        for index, run in sorted(enumerate(runs), key=lambda each: _load(each[1])):
            if (seconds := latency(run.summary)) is not None:
                point = (run.summary.tokens_per_second, seconds * 1000)
                dots.append(
                    Dot(f"{run.label}: {number(point[0])} tokens/s, {number(point[1])} ms", style_of(index), point)
                )
                families[run.sweep or _all_but_load(run)].append((run, point))
        if len(dots) > 1:  # One dot says no more than the table of results.
            lines = [
                Line(members[0][0].sweep or members[0][0].target.name, "joining", [point for _, point in members])
                for members in families.values()
                if len(members) > 1
            ]
            across, up = zip(*(dot.point for dot in dots), strict=True)
            yield Chart(f"{title}, ms", rate, Axis.linear(0, max(across)), Axis.fitting(up), lines, dots)


def distributions(runs: Sequence[Run]) -> Iterator[Chart]:
    shapes: dict[tuple[str, str], Callable[[Run], list[Point]]] = {
        ("First token", "ms"): _cumulative(
            lambda r: None if r.first_token is None else r.first_token - r.planned, 1000
        ),
        ("Inter-token", "ms"): _gaps,
        ("Queue", "ms"): _cumulative(lambda r: r.queue_seconds, 1000),
        ("Total", "ms"): _cumulative(lambda r: r.ended - r.planned if r.outcome == "completed" else None, 1000),
        ("Prompt length", "Tokens"): _cumulative(lambda r: r.prompt_tokens),
        ("Output length", "Tokens"): _cumulative(lambda r: r.output_tokens),
    }
    for (title, unit), shape in shapes.items():
        lines = [Line(run.label, style_of(index), points) for index, run in enumerate(runs) if (points := shape(run))]
        if lines:
            values = [value for line in lines for value, _ in line.points]
            yield Chart(f"{title}, percentile", unit, Axis.fitting(values), Axis.linear(0, 100), lines)


def _load(run: Run) -> float:
    load = run.settings.get("load.clients") or run.settings.get("load.offered_rate")
    return load if isinstance(load, int | float) else 0


def _all_but_load(run: Run) -> str:
    """Equal for runs of one server on one kind of work, which therefore lie on one curve."""
    rest = {name: value for name, value in run.settings.items() if not name.startswith(_LOAD)}
    return repr((run.target.name, run.settings.get("load.kind"), sorted(rest.items())))


def _cumulative(value_of: Callable[[Request], float | None], scale: float = 1) -> Callable[[Run], list[Point]]:
    def shape(run: Run) -> list[Point]:
        values = [value * scale for request in run.served if (value := value_of(request)) is not None]
        if not values:
            return []
        return list(zip(np.percentile(values, _PERCENTILES, method="inverted_cdf").tolist(), _PERCENTILES, strict=True))

    return shape


def _gaps(run: Run) -> list[Point]:
    histogram = run.summary.inter_token_histogram
    if not histogram or not (total := sum(histogram.counts)):
        return []
    below = accumulate(histogram.counts, initial=0)
    return [(edge * 1000, 100 * count / total) for edge, count in zip(histogram.edges, below, strict=True)]
