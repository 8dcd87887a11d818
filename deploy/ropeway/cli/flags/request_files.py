"""Reads the schemas, tools, grammars and images that flags name. Each reader is the callback of its flag."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from ropeway.cli.flags.connection import quiet_grpc
from ropeway.cli.terminal.screen import one_line

MAX_REQUEST_BYTES = 32 << 20
_MAX_IMAGE_BYTES = 48 << 20
_SHAPING_KEYWORDS = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}


def read_schema(context: click.Context, option: click.Parameter, source: str | None) -> str | None:
    """Return the schema as text, without any wrapper."""
    if source is None:
        return None
    with _explained(source):
        from ropeway.client._schemas import schema_text

        document = _document(source)
        if not isinstance(document, dict):
            raise ValueError('must be a JSON object, such as {"type": "string"}')
        text = schema_text(document)
        schema = json.loads(text)
        # An example of the answer, or a tool's definition, is a valid schema too: one that allows anything.
        if isinstance(schema, dict) and schema and not schema.keys() & _SHAPING_KEYWORDS:
            raise ValueError('has no "type" or "properties", so it is not a JSON Schema that would shape the answer')
        return text


def read_tools(context: click.Context, option: click.Parameter, source: str | None) -> list[Any] | None:
    """The file may hold a list of tools, one tool, or an object with the list as its `tools` or `functions`."""
    if source is None:
        return None
    with _explained(source):
        from ropeway.client import _chat

        document = _document(source)
        if isinstance(document, dict):
            document = document.get("tools", document.get("functions", [document]))
        if not document or not isinstance(document, list):
            raise ValueError("must hold a list of tools, or one tool")
        try:
            _chat.tools(document)
        except ValueError as error:
            raise ValueError(f"is not a list of tools: {error}") from None
        return document


def read_grammar(context: click.Context, option: click.Parameter, source: str | None) -> str | None:
    if source is None:
        return None
    with _explained(source):
        return io.TextIOWrapper(io.BytesIO(_read(source)), "utf-8-sig").read()  # Every kind of line end becomes LF.


def read_images(context: click.Context, option: click.Parameter, sources: tuple[str, ...]) -> list[dict[str, Any]]:
    return [image_part(source) for source in sources]


def image_part(source: str) -> dict[str, Any]:
    """Return a file, or an address for the server to fetch, as a part of a message."""
    if source.startswith(("http://", "https://")):
        return {"type": "image", "image": source}
    with _explained(source):
        return {"type": "image", "image": _read(source, _MAX_IMAGE_BYTES)}


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that refuses a key given twice, of which `json` would silently keep the last."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise RepeatedKey(f"{key[:80]!r} is given twice")
        values[key] = value
    return values


class RepeatedKey(ValueError):
    """A JSON object has one key twice."""


def _is_inline(source: str) -> bool:
    return source.lstrip().startswith(("{", "["))


def _document(source: str) -> Any:
    data = source if _is_inline(source) else _read(source)
    return json.loads(data, object_pairs_hook=unique_keys)


def _read(source: str, limit: int = MAX_REQUEST_BYTES) -> bytes:
    with Path(source).expanduser().open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"is over {limit >> 20} MiB")
    if not data.strip():
        raise ValueError("is empty")
    return data


@contextmanager
def _explained(source: str) -> Iterator[None]:
    """Turn a failure into click's message about the flag. A ValueError's words follow the file's name."""
    quiet_grpc()
    name = "it" if _is_inline(source) else source
    try:
        yield
        return
    except OSError as error:
        problem = f"cannot read {source}: {error.strerror}"
    except UnicodeError:
        problem = f"{name} is not UTF-8; save the file as that"
    except json.JSONDecodeError as error:
        problem = f"{name} is not JSON ({error.msg}: line {error.lineno}, column {error.colno})"
    except RecursionError:
        problem = f"{name} is nested too deeply"
    except RepeatedKey as error:
        problem = f"{name} is ambiguous: {error}"
    except ValueError as error:
        problem = f"{name} {error}"
    raise click.BadParameter(one_line(problem))
