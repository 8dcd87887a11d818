"""A trace's timestamps as seconds. The column is read as a whole, because one cell can settle how to read the rest."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from dateutil import parser

from ropeway.loadtest.workload.columns import shown
from ropeway.loadtest.workload.rows import WorkloadError

MAX_DAYS = 31
# By a column's plain name. A spreadsheet's serial dates are days.
UNIT_SECONDS = {"timestamps": 1.0, "timestampseconds": 1.0, "timestampms": 0.001, "timestampdays": 86_400.0}

_NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?([eE][+-]?\d+)?")
_GROUPED_OR_DECIMAL = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_YEAR_LAST = re.compile(r"(?<![\d/.:-])(\d{1,2})([/.-])(\d{1,2})\2\d{2,4}")
_NO_DATE = datetime(1, 1, 1)

Cell = tuple[int, Any]  # Its line and its value.


def arrivals(cells: Sequence[Cell], unit_seconds: float | None) -> list[float]:
    """Seconds after the earliest. `unit_seconds` is what a plain number stands for, if that is known."""
    numeric = not isinstance(first := cells[0][1], str) or _NUMBER.fullmatch(first)
    seconds = _from_numbers(cells, unit_seconds) if numeric else _from_dates(cells)
    earliest, latest = min(seconds), max(seconds)
    if latest - earliest > MAX_DAYS * 86_400:
        apart = f"is more than the limit of {MAX_DAYS} days after that of line {cells[seconds.index(earliest)][0]}"
        raise _refusal(cells[seconds.index(latest)], f"which {apart}")
    return [round(each - earliest, 6) for each in seconds]


def _from_numbers(cells: Sequence[Cell], unit_seconds: float | None) -> list[float]:
    texts = [value for _, value in cells if isinstance(value, str)]
    decimal_marks = {mark for text in texts if not _GROUPED_OR_DECIMAL.fullmatch(text) for mark in ".," if mark in text}
    numbers = []
    for cell in cells:
        value = cell[1]
        if isinstance(value, str) and _NUMBER.fullmatch(value):
            if (match := _GROUPED_OR_DECIMAL.fullmatch(value)) and match[1] not in decimal_marks:
                raise _refusal(cell, f"in which {match[1]!r} may mark decimals or thousands; add a decimal, or drop it")
            value = float(value.replace(",", "."))
        if type(value) not in (int, float) or not abs(value) < 2**63:
            raise _refusal(cell, "but must be a date and time, or a number, like every other in the column")
        numbers.append(value)
    if unit_seconds is None:
        raise _refusal(cells[0], "which has no unit; name the column timestamp_seconds, timestamp_ms or timestamp_days")
    return [number * unit_seconds for number in numbers]


def _from_dates(cells: Sequence[Cell]) -> list[float]:
    pairs = {(int(match[1]), int(match[3])) for _, value in cells if (match := _YEAR_LAST.search(str(value)))}
    day_first, month_first = (any(pair[place] > 12 for pair in pairs) for place in (0, 1))
    seconds = _offsets(cells, day_first)
    if len(pairs) > 1 and day_first == month_first:
        # Unless every row is on one day, the order of day and month changes the gaps.
        for cell, one, other in zip(cells, seconds, _offsets(cells, not day_first), strict=True):
            if day_first or not math.isclose(one, other):
                raise _refusal(cell, "and the column leaves open whether day or month comes first; write YYYY-MM-DD")
    if all(each % 60 == 0 for each in seconds) and not re.search(r":\d\d:\d\d", cells[0][1]):
        raise _refusal(cells[0], "which has no seconds; format the column as YYYY-MM-DD hh:mm:ss.000 and save it again")
    return seconds


def _offsets(cells: Sequence[Cell], day_first: bool) -> list[float]:
    moments = [_moment(cell, day_first) for cell in cells]
    for cell, moment in zip(cells, moments, strict=True):
        if (moment.tzinfo is None) != (moments[0].tzinfo is None):
            raise _refusal(cell, "but either every timestamp or none must have a time zone")
    return [(moment - moments[0]).total_seconds() for moment in moments]


def _moment(cell: Cell, day_first: bool) -> datetime:
    if isinstance(text := cell[1], str) and not _NUMBER.fullmatch(text):
        with suppress(ValueError):
            return datetime.fromisoformat(text)  # A hundred times faster, and the usual case.
        with suppress(ValueError, ArithmeticError):
            # Given dayfirst, the parser would also swap the day and month of a date that begins with its year.
            day_first = day_first and bool(_YEAR_LAST.search(text))
            moment = parser.parse(text, default=_NO_DATE, dayfirst=day_first, tzinfos=lambda name, offset: offset)
            if moment.year != _NO_DATE.year:  # As when a spreadsheet shows only minutes and seconds.
                return moment
    raise _refusal(cell, "but must be a whole date and time, such as 2024-03-09 14:05:59.250")


def _refusal(cell: Cell, reason: str) -> WorkloadError:
    return WorkloadError(f"line {cell[0]}: timestamp is {shown(cell[1])}, {reason}")
