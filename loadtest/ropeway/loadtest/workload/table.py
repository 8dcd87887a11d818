"""The records of a CSV file, however a spreadsheet saved it."""

import csv
import re
from collections.abc import Iterator

from ropeway.loadtest.workload.columns import LENGTHS, Entry, plain
from ropeway.loadtest.workload.rows import WorkloadError

HEADER_WITHIN_LINES = 100
SUMMARY_LABEL = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)


def read_table(text: str) -> tuple[int, list[str], Iterator[Entry]]:
    """Return the header's line and names, and the records below it."""
    header_line, delimiter = _find_header(text)
    records = _records(text, header_line, delimiter)
    _, header = next(records)

    def entries() -> Iterator[Entry]:
        for line, cells in records:
            if any(cells[len(header) :]):
                raise WorkloadError(
                    f"line {line}: more values than the header has columns; is {delimiter!r} in a value?"
                )
            if label := next(filter(SUMMARY_LABEL.fullmatch, cells), None):
                raise WorkloadError(
                    f"line {line}: {label!r} marks a summary of other rows, not a request; delete the row"
                )
            yield line, dict(zip(header, cells + [""] * len(header), strict=False))

    return header_line, header, entries()


def _find_header(text: str) -> tuple[int, str]:
    """Return the first line that names both lengths, and the delimiter under which it does."""
    for line, content in enumerate(text.split("\n", HEADER_WITHIN_LINES)[:HEADER_WITHIN_LINES], start=1):
        for delimiter in ",;\t|":
            names = set(map(plain, content.split(delimiter)))
            if all(names.intersection(spellings) for spellings in LENGTHS.values()):
                return line, delimiter
    raise WorkloadError(
        f"none of the first {HEADER_WITHIN_LINES} lines names both prompt_tokens and output_tokens; "
        "add that header, and save the file as CSV or JSON Lines in UTF-8"
    )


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
