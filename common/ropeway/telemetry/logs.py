"""One line for each record: text for a person at a terminal, JSON for anything else.

A record's own fields go in `extra={"fields": {...}}`. Those of `add_log_fields` go on every record of a task.
"""

import json
import logging
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from datetime import UTC, datetime
from typing import Any

from ropeway.telemetry.settings import TelemetrySettings

_log = logging.getLogger("ropeway.startup")
_task_fields: ContextVar[Mapping[str, str]] = ContextVar("log fields")


def add_log_fields(**fields: str) -> None:
    """Put these fields on all that the current task logs from now on, and all that the tasks it starts log."""
    _task_fields.set({**_task_fields.get({}), **fields})


def log_context(**fields: str) -> Context:
    """Return the context for a new task whose records all have these fields."""
    context = copy_context()
    context.run(add_log_fields, **fields)
    return context


def _fields_of(record: logging.LogRecord) -> dict[str, Any]:
    return {**_task_fields.get({}), **getattr(record, "fields", {})}


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields_of(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # As JSON values, so that a caller's text can neither drive the terminal nor pass for another field.
        fields = "".join(f" {name}={json.dumps(value)}" for name, value in _fields_of(record).items())
        clear = "\r\x1b[K" if watched() else ""  # A line of progress may be there, of this process or another.
        return f"{clear}{self.formatTime(record, '%H:%M:%S')} {record.levelname:<7} {record.message}{fields}"


def watched() -> bool:
    """Whether standard error is a terminal that can redraw a line, and holds no JSON log."""
    json_log = any(isinstance(handler.formatter, _Json) for handler in logging.getLogger().handlers)
    return bool(sys.stderr) and sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and not json_log


def log_to_stderr(settings: TelemetrySettings) -> None:
    """Libraries are heard from their warnings up. Only `error` hides progress, without which a start looks hung."""
    handler, form, level = logging.StreamHandler(), settings.log_format, settings.log_level
    handler.setFormatter(_Text() if form == "text" or (form == "auto" and sys.stderr.isatty()) else _Json())
    logging.basicConfig(handlers=[handler], level=logging.ERROR if level == "error" else logging.WARNING)
    logging.captureWarnings(True)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Read at its import. Or it prints every failed TLS handshake.
    logging.getLogger("ropeway").setLevel(level.upper())
    logging.getLogger("ropeway.progress").setLevel(logging.ERROR if level == "error" else logging.INFO)
    logging.getLogger("ropeway.usage").setLevel(logging.NOTSET if settings.usage_log else logging.WARNING)


@contextmanager
def phase(name: str, **fields: str) -> Iterator[None]:
    """Logs how long a part of the start took."""
    began = time.monotonic()
    yield
    _log.info(name, extra={"fields": {**fields, "seconds": round(time.monotonic() - began, 2)}})
