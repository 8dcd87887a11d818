"""A comparison as tables for a terminal."""

from collections.abc import Iterator, Mapping, Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table

from ropeway.loadtest.report import shown
from ropeway.loadtest.saved.differences import check_tokens, differing_settings, unchecked_note
from ropeway.loadtest.saved.headline import LATENCY, cells, throughput_cells
from ropeway.loadtest.saved.runs import Results, Run


def to_tables(results: Results, width: int) -> Group:
    return Group(*_parts(results, width))


def _parts(results: Results, width: int) -> Iterator[RenderableType]:
    runs = results.runs
    sections = {
        "": throughput_cells(runs),
        "ms, p50 / p90 / p99": cells(LATENCY, [run.summary for run in runs]),
        "Settings that differ": differing_settings(runs),
    }
    for corner, columns in sections.items():
        room = width - max(len(corner), *(len(run.label) for run in runs)) - 2
        yield from (_table(corner, runs, part) for part in _fitting(columns, room))
    for run in runs:
        for each in run.summary.failures:
            yield shown(f"{run.label}: {each.count} failed with {each.kind}: {each.example}", "red")
        for warning in run.target.warnings:
            yield shown(f"{run.label}: {warning}", "yellow")
    checks = check_tokens(runs)
    for check in checks:
        yield shown(str(check), "bold red" if check.changed else "")
    if note := unchecked_note(runs, checks):
        yield shown(note)
    for conclusion in results.conclusions:
        yield shown(conclusion, "bold")


def _fitting(columns: Mapping[str, list[str]], room: int) -> list[dict[str, list[str]]]:
    """Columns that do not fit go to another table, because a figure folded over two lines is misread."""
    parts: list[dict[str, list[str]]] = []
    used = 0
    for heading, column in columns.items():
        needed = max(map(len, [heading, *column])) + 2
        if not parts or used + needed > room:
            parts.append({})
            used = 0
        parts[-1][heading] = column
        used += needed
    return parts


def _table(corner: str, runs: Sequence[Run], columns: Mapping[str, Sequence[str]]) -> Table:
    headings = (Column(shown(heading), justify="right", overflow="fold") for heading in columns)
    table = Table(
        Column(corner, overflow="fold"), *headings, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True
    )
    for index, run in enumerate(runs):
        table.add_row(shown(run.label), *(shown(column[index]) for column in columns.values()))
    return table
