"""A workload from a file: CSV, or JSON Lines."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from ropeway.loadtest.workload import columns, times
from ropeway.loadtest.workload.columns import Entry
from ropeway.loadtest.workload.rows import MAX_ROWS, Row, Workload, WorkloadError, tenant_name
from ropeway.loadtest.workload.table import read_table

MAX_CHARACTERS = 64_000_000
CHARACTERS_PER_TOKEN = 4  # About right for English. A server's own count replaces the estimate in results.
TEXT_OUTPUT_TOKENS = 72


def read_workload(path: Path, rows: int | None = None, *, timed: bool = False) -> Workload:
    """Keep a trace's first `rows` rows. Its timestamps are read only if `timed`, and then they order the rows."""
    try:
        # A stray byte does no harm in a title or a note, and is refused by its line in any value that is used.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            found = _parse(file.read(MAX_CHARACTERS + 1), path.suffix.lower(), timed)
    except OSError as error:
        raise WorkloadError(f"cannot read {path}: {error.strerror}") from None
    except WorkloadError as error:
        raise WorkloadError(f"{path}: {error}") from None
    if rows is not None and rows > len(found):
        raise WorkloadError(f"{rows} rows were asked for, but {path} has {len(found)}")
    return Workload(path.name, tuple(found[:rows]))


def _parse(text: str, suffix: str, timed: bool) -> list[Row]:
    if len(text) > MAX_CHARACTERS:
        raise WorkloadError(f"longer than the limit of {MAX_CHARACTERS} characters")
    wanted = columns.LENGTHS | columns.OTHERS | (columns.TIMES if timed else {})
    find = lru_cache(maxsize=16)(lambda names: columns.find_columns(names, wanted))
    if suffix in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith('{"'):
        entries, nothing = _json_lines(text), "no rows"
    else:
        header_line, header, entries = read_table(text)
        nothing = f"no rows below the header on line {header_line}"
        with _at(header_line):
            find(tuple(header))

    conversations: list[list[Row]] = []
    stamps: list[times.Cell] = []
    units, count = set(), 0
    for line, record in entries:
        with _at(line):
            names = find(tuple(record))
            conversations.append(_rows({column: record[name] for column, name in names.items()}))
            if (count := count + len(conversations[-1])) > MAX_ROWS:
                raise WorkloadError(f"past the limit of {MAX_ROWS} rows")
            if (conversations[0][0].text is None) != (conversations[-1][0].text is None):
                raise WorkloadError("the file has both text and lengths; keep one kind of row")
            if timed:
                units.add(_unit(names))
                stamps.append((line, record[names["timestamp"]]))
                if len(units) > 1:
                    raise WorkloadError("the unit of its timestamp differs from that of the rows above")
    if not conversations:
        raise WorkloadError(nothing)
    if timed:
        for turns, arrival in zip(conversations, times.arrivals(stamps, units.pop()), strict=True):
            turns[0] = replace(turns[0], arrival=arrival)
        conversations.sort(key=lambda turns: turns[0].arrival or 0.0)
    return [row for turns in conversations for row in turns]


def _rows(values: dict[str, Any]) -> list[Row]:
    tenant = None if values.get("tenant") in (None, "") else tenant_name(str(values["tenant"]))
    text_column = "turns" if "turns" in values else "prompt"
    if text_column in values and "prompt_tokens" not in values:
        return [
            Row(1 + len(text) // CHARACTERS_PER_TOKEN, TEXT_OUTPUT_TOKENS, tenant=tenant, turn=turn, text=text)
            for turn, text in enumerate(columns.turns(values[text_column], text_column))
        ]
    if not values.keys() >= columns.LENGTHS.keys():
        raise WorkloadError("a row needs input_length and output_length, or turns, or a prompt")
    prompt, output = (columns.length(values[column], column) for column in columns.LENGTHS)
    return [Row(prompt, output, tenant=tenant, prefix=columns.prefix(values.get("hash_ids"), prompt))]


def _unit(names: dict[str, str]) -> float | None:
    if "timestamp" not in names:
        raise WorkloadError("no timestamp, which --replay needs; use --rate to draw arrival times")
    mooncake = columns.plain(names.get("prompt_tokens", "")) == "inputlength"
    return times.UNIT_SECONDS.get(columns.plain(names["timestamp"]), 0.001 if mooncake else None)


def _json_lines(text: str) -> Iterator[Entry]:
    for line, content in enumerate(text.split("\n"), start=1):
        if not content.strip():
            continue
        advice = "each line must be one JSON object, in UTF-8"
        try:
            record = json.loads(content)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
            raise WorkloadError(f"line {line}: {reason}; {advice}") from None
        if not isinstance(record, dict):
            raise WorkloadError(f"line {line}: {advice}")
        yield line, record


@contextmanager
def _at(line: int) -> Iterator[None]:
    try:
        yield
    except WorkloadError as error:
        raise WorkloadError(f"line {line}: {error}") from None
