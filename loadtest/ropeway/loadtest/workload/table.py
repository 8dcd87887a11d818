"""Workloads: the prompt and output length of each request, generated or read from a CSV file."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from ropeway.loadtest.workload.rows import MAX_ROWS, MAX_TOKENS, Row, Workload, WorkloadError

MAX_CHARACTERS = 64_000_000
HEADER_WITHIN_LINES = 100

# Each column's accepted names, in lower case and without separators. The second is that of the Azure traces.
COLUMNS = {"prompt_tokens": ("prompttokens", "contexttokens"), "output_tokens": ("outputtokens", "generatedtokens")}
# Exactly three decimals are left out: 1.000 is one in some countries and a thousand in others.
NUMBER = re.compile(r"\+?\d+([.,](?!\d{3}$)\d*)?([eE]\+?\d+)?")
SUMMARY_LABEL = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)


def read_workload(path: Path, rows: int | None = None, *, timed: bool = False) -> Workload:
    """Read a CSV file of lengths, and keep its first `rows` rows."""
    try:
        # A stray byte does no harm in a title or a note, and in a length it is refused like any other non-digit.
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            found = _parse(file.read(MAX_CHARACTERS + 1))
    except OSError as error:
        raise WorkloadError(f"cannot read {path}: {error.strerror}") from None
    except WorkloadError as error:
        raise WorkloadError(f"{path}: {error}") from None
    if rows is not None and rows > len(found):
        raise WorkloadError(f"{rows} rows were asked for, but {path} has {len(found)}")
    return Workload(path.name, tuple(found[:rows]))


def _parse(text: str) -> list[Row]:
    if len(text) > MAX_CHARACTERS:
        raise WorkloadError(f"longer than the limit of {MAX_CHARACTERS} characters")
    header_line, delimiter = _find_header(text)
    records = _records(text, header_line, delimiter)
    _, header = next(records)
    places = {column: _places(header, column) for column in COLUMNS}
    for column, found in places.items():
        if len(found) != 1:
            raise WorkloadError(f"line {header_line}: {len(found)} columns give {column}; keep one")

    rows: list[Row] = []
    for line, cells in records:
        if len(rows) == MAX_ROWS:
            raise WorkloadError(f"line {line}: past the limit of {MAX_ROWS} rows")
        if any(cells[len(header) :]):
            raise WorkloadError(f"line {line}: more values than the header has columns; is {delimiter!r} in a value?")
        if label := next(filter(SUMMARY_LABEL.fullmatch, cells), None):
            raise WorkloadError(f"line {line}: {label!r} marks a summary of other rows, not a request; delete the row")
        cells += [""] * (len(header) - len(cells))
        rows.append(Row(*(_length(cells[place], column, line) for column, (place,) in places.items())))
    if not rows:
        raise WorkloadError(f"no rows below the header on line {header_line}")
    return rows


def _find_header(text: str) -> tuple[int, str]:
    """Return the first line that names both columns, and the delimiter under which it does."""
    for line, content in enumerate(text.split("\n", HEADER_WITHIN_LINES)[:HEADER_WITHIN_LINES], start=1):
        for delimiter in ",;\t|":
            if all(_places(content.split(delimiter), column) for column in COLUMNS):
                return line, delimiter
    raise WorkloadError(
        f"none of the first {HEADER_WITHIN_LINES} lines names both prompt_tokens and output_tokens; "
        "add that header, and save the file as CSV in UTF-8"
    )


def _places(header: list[str], column: str) -> list[int]:
    names = (re.sub(r"""[\s"'#._-]""", "", name.lower()) for name in header)
    return [place for place, name in enumerate(names) if name in COLUMNS[column]]


def _records(text: str, first_line: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and cells of each record from `first_line` on, leaving out empty ones."""
    lines = (line.rstrip(" ") for line in text.split("\n")[first_line - 1 :])
    # Strict, or a quote left open in a note would swallow the rows below it unnoticed.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise WorkloadError(f"line {line}: {error}; check its quotes") from None


def _length(cell: str, column: str, line: int) -> int:
    number = float(cell.replace(",", ".")) if NUMBER.fullmatch(cell) else 0.0
    if not (number.is_integer() and 1 <= number <= MAX_TOKENS):
        raise WorkloadError(
            f"line {line}: {column} is {cell[:40]!r}, but must be a whole number from 1 to {MAX_TOKENS}, "
            "with no thousands separator"
        )
    return int(number)
