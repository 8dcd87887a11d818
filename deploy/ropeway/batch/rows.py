"""The rows of a batch: a JSON object on each line, in ropeway's format or in OpenAI's."""

import hashlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, get_type_hints

import click

from ropeway.batch.columns import NOT_OF_THE_ANSWER, Columns, converted
from ropeway.batch.openai_rows import KEYS, OpenAIRow, body_defaults, is_openai_row, openai_row
from ropeway.batch.pooling_rows import PoolingRow, PoolingRows, is_pooling_row
from ropeway.cli.flags.request import FORM_FLAGS, is_structured, options_from
from ropeway.cli.flags.request_files import unique_keys
from ropeway.cli.terminal.screen import one_line
from ropeway.client import Options, _chat
from ropeway.client._schemas import schema_text

MAX_ROWS = 1_000_000
MAX_ROW_BYTES = 64 << 20  # As large as an HTTP body with images.
_HEAD_BYTES = 1 << 16  # How much of a file is read to say why it is not JSON Lines.
# What other APIs call their options. To ignore one of these would change the answer.
_OTHER_NAMES = {
    "max_new_tokens max_completion_tokens max_output_tokens max_length": "write it as max_tokens.",
    "min_new_tokens": "write it as min_tokens.",
    "stop_sequences stop_strings": "write it as stop.",
    "temp do_sample": "write it as temperature.",
    "logprobs": "write it as top_logprobs.",
    "chat_template_kwargs": "write it in template_arguments.",
    "system system_prompt": "put it in messages, or give --system.",
    "lora": "write an adapter's name as adapter.",
    "n best_of": "write one row for each answer.",
    "functions": "write it as tools.",
    "response_format guided_json": "write it as json_schema, or as json_object: true.",
    "structured_outputs guided_regex guided_choice guided_grammar": "write json_schema, regex, choices or grammar.",
    "options sampling_params generation_config extra_body": "write each option in the row itself.",
    "custom_id": "write it as id, or put the request in body and its route in url, as OpenAI's format does.",
    "row_digest": "this is a file of results.",
}
_ADVICE = {name: advice for names, advice in _OTHER_NAMES.items() for name in names.split()}
_FIELDS: dict[str, Any] = {
    "id": str | int,
    "prompt": str | list[int],
    "messages": list[Any],
    **{name: kind for name, kind in get_type_hints(Options).items() if name not in NOT_OF_THE_ANSWER},
    "json_schema": Any,
    "tools": list[Any],
}


@dataclass(frozen=True)
class Row:
    line: int
    id: str | int | None
    prompt: str | list[int] | None
    messages: list[dict[str, Any]] | None
    options: dict[str, Any]
    digest: str  # Of all that the result depends on, the flags included, but for --model, which results record.

    @property
    def names_model(self) -> bool:
        return bool(self.options.get("model"))


class Rows:
    """The checked rows of a file.

    They come from a private copy, so that a pipe can be read twice and an edit cannot reach a run that is under way.
    """

    def __init__(self, path: Path, copy: IO[bytes], flags: Mapping[str, Any]) -> None:
        self._path = path
        self._copy = copy
        self._defaults = options_from(flags)
        self._wrapping = {"raw": flags["raw"], "system": flags["system"]}
        self._flags = flags
        self.digests: dict[int, str] = {}
        self.naming_lines: set[int] = set()  # Those of the rows that name their model.
        self.is_openai = False  # The first row decides.
        with path.open("rb") as source:
            try:
                self._read(source)
            except click.ClickException:
                if not self.digests:
                    self._refuse_another_kind(source)
                raise
        if not self.digests:
            raise click.ClickException(f"{path} has no rows")

    def _read(self, source: IO[bytes]) -> None:
        lines_by_id: dict[bytes, int] = {}  # The ids are hashed, since they may be long.
        for number, line in enumerate(iter(lambda: source.readline(MAX_ROW_BYTES + 1), b""), 1):
            self._copy.write(line)
            if row := self._row(number, line):
                self.digests[number] = row.digest
                if row.names_model:
                    self.naming_lines.add(number)
            if isinstance(row, OpenAIRow):
                first = lines_by_id.setdefault(hashlib.sha256(str(row.custom_id).encode()).digest(), number)
                if first != number:
                    raise self._fault(number, f"its custom_id is also that of line {first}")
            if len(self.digests) > MAX_ROWS:
                raise click.ClickException(f"{self._path} has over {MAX_ROWS:,} rows; split it")

    def _refuse_another_kind(self, source: IO[bytes]) -> None:
        self._copy.seek(0)
        head = self._copy.read(_HEAD_BYTES)
        head += source.read(_HEAD_BYTES - len(head))
        if kind := _other_kind(head):
            raise click.ClickException(one_line(f"{self._path} is not JSON Lines but {kind}")) from None

    def without(self, done: set[int]) -> Iterator[Row | PoolingRow | OpenAIRow]:
        self._copy.seek(0)
        for number, line in enumerate(self._copy, 1):
            if number not in done and (row := self._row(number, line)):
                yield row

    def _options(self, own: dict[str, Any]) -> dict[str, Any]:
        """Merge a row's options into the flags'. Its form of answer replaces theirs, even one of another kind."""
        replaced = FORM_FLAGS if is_structured(own) else ()
        return {name: value for name, value in self._defaults.items() if name not in replaced} | own

    @cached_property
    def columns(self) -> Columns:
        if self.is_openai:
            parameters = (_FIELDS.keys() | _ADVICE.keys()) - {"id"}
            return Columns(KEYS, dict.fromkeys(parameters, "put it in body."))
        return Columns(_FIELDS, _ADVICE)

    @cached_property
    def _pooling_rows(self) -> PoolingRows:
        return PoolingRows(self.columns, self._flags)

    @cached_property
    def _body_defaults(self) -> dict[str, Any]:
        return body_defaults(self._flags)

    def _row(self, number: int, line: bytes) -> Row | PoolingRow | OpenAIRow | None:
        try:
            if len(line) > MAX_ROW_BYTES:
                raise ValueError(f"it is over {MAX_ROW_BYTES >> 20} MiB")
            text = line.decode("utf-8-sig").strip()
            if not text:
                return None
            row = json.loads(text, object_pairs_hook=unique_keys)
            if not self.digests:
                self.is_openai = is_openai_row(row)
            if is_openai_row(row) != self.is_openai:
                verb = "is not" if self.is_openai else "is"
                raise ValueError(f"it {verb} in OpenAI's format, unlike the rows before it; a file has one format")
            if self.is_openai:
                return openai_row(number, row, self.columns, self._body_defaults)
            return self._own_row(number, row)
        except UnicodeDecodeError:
            problem = "it is not UTF-8; save the file as that"
        except UnicodeEncodeError:
            problem = "it holds text that is not valid Unicode"
        except json.JSONDecodeError as error:
            problem = f"it is not JSON ({error.msg}: column {error.colno}); write one whole object on each line"
            if b"}\r{" in line:
                problem = "its rows end with CR alone; save the file with LF or CRLF"
        except (ValueError, RecursionError) as error:
            problem = str(error)
        raise self._fault(number, problem)

    def _own_row(self, number: int, row: Any) -> Row | PoolingRow:
        if not isinstance(row, dict):
            raise ValueError('it must be one object, such as {"prompt": "Hello"}')
        if is_pooling_row(row):
            return self._pooling_rows.row(number, row)
        values = _checked(self.columns.known_of(row))
        name, prompt, messages = (values.pop(key, None) for key in ("id", "prompt", "messages"))
        options = self._options(values)
        shaping = {key: value for key, value in options.items() if key not in NOT_OF_THE_ANSWER}
        if "tools" in shaping:  # As text, because the order of a schema's keys changes the answer.
            shaping["tools"] = json.dumps(shaping["tools"], ensure_ascii=False)
        whole = json.dumps([name, prompt, messages, shaping, self._wrapping], sort_keys=True, ensure_ascii=False)
        return Row(number, name, prompt, messages, options, hashlib.sha256(whole.encode()).hexdigest()[:32])

    def _fault(self, number: int, problem: str) -> click.ClickException:
        return click.ClickException(one_line(f"{self._path}, line {number}: {problem}"))


@contextmanager
def read_rows(path: Path, flags: Mapping[str, Any]) -> Iterator[Rows]:
    """Check every row before any runs."""
    with tempfile.TemporaryFile() as copy:
        try:
            rows = Rows(path, copy, flags)
        except OSError as error:
            raise click.ClickException(f"cannot read {path}: {error.strerror}") from None
        yield rows


def _other_kind(head: bytes) -> str | None:
    """Return what a file is and what to do about it, or None if it looks like JSON Lines with a faulty first row."""
    as_lines = 'write one JSON object on each line, in UTF-8, such as {"prompt": "Hello"}'
    if b"\0" in head:
        return f"binary, as a spreadsheet, a compressed file or UTF-16 is; {as_lines}"
    lines = [line.strip() for line in head.decode("utf-8-sig", "replace").splitlines() if line.strip()]
    if not lines:
        return None
    if lines[0].startswith("["):
        return "a JSON array; put each of its objects on a line, as `jq -c '.[]'` does"
    if lines[0] == "{":
        return "indented JSON; put each object on one line, as `jq -c .` does"
    if any(line.startswith("{") for line in lines[:10]):
        return None
    return f"CSV or other text; {as_lines}"


def _checked(row: dict[str, Any]) -> dict[str, Any]:
    values = converted(row, _FIELDS)
    if not values.keys() & {"prompt", "messages"}:
        raise ValueError("it must have either prompt or messages, or else input to embed or documents to rerank")
    if "prompt" in values and "messages" in values:
        raise ValueError("it must have either prompt or messages")
    if not (values.get("prompt") or values.get("messages")):
        raise ValueError(f"{'prompt' if 'prompt' in values else 'messages'} is empty")
    _chat.messages(values.get("messages", []))
    _chat.tools(values.get("tools", []))
    if "json_schema" in values:
        try:
            values["json_schema"] = schema_text(values["json_schema"])
        except ValueError as error:
            raise ValueError(f"json_schema {error}") from None
    return values
