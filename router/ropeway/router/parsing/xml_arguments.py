"""Turns a call's arguments into a JSON object, when the model writes each as a key and a bare value, in tags."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import regex

from ropeway.router.text.json_text import read_json
from ropeway.router.text.markup import Elements

PARAMETER_NAME = r"[^<>\n]{1,256}"
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # The template writes earlier calls so.

IsJson = Callable[[str, object], bool]  # It is given text that can be read as JSON, and the value that this gives.


@dataclass(frozen=True)
class Spellings:
    """Tells each parameter's JSON from its strings, which have no quotes. With None, a value is always a string."""

    named: Mapping[str, IsJson | None]
    other: IsJson | None


class XmlArguments:
    def __init__(self, tags: Elements, spellings: Spellings) -> None:
        self._start = regex.compile(f"{tags.key_start}({PARAMETER_NAME}){tags.key_end}")
        self._end = regex.compile(tags.value_end)
        self._spellings = spellings
        self._in_value = False
        self._is_json: IsJson | None = None
        self._has_parameters = False
        self._held = ""
        self._value: list[str] = []  # Only a string is released before it is complete.

    def push(self, text: str, last: bool) -> tuple[str, str | None]:
        self._held += text
        released = ""
        while True:
            if self._in_value:
                released += self._read_value(last)
                if self._in_value:
                    return released, None
            start = self._start.match(self._held, partial=True)
            if start is None:
                return released + ("}" if self._has_parameters else "{}"), self._held
            if start.partial:
                return released, None
            self._held = self._held[start.end() :]
            self._in_value = True
            self._is_json = self._spellings.named.get(start[1], self._spellings.other)
            released += (", " if self._has_parameters else "{") + _quoted(start[1]) + ": "
            released += "" if self._is_json else '"'
            self._has_parameters = True

    def _read_value(self, last: bool) -> str:
        end = self._end.search(self._held, partial=True)
        assert end  # A partial match may be empty.
        text = self._held[: end.start()]
        self._held = self._held[end.start() if end.partial else end.end() :]
        self._in_value = end.partial
        if self._is_json is None:
            return _quoted(text)[1 : -1 if end.partial else None]
        self._value.append(text)
        if end.partial and not last:
            return ""
        value, self._value = "".join(self._value), []
        return _as_json(value, self._is_json)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _as_json(text: str, is_json: IsJson) -> str:
    spelled = PYTHON_CONSTANTS.get(text, text)
    with suppress(ValueError):
        if is_json(spelled, read_json(spelled)):
            return spelled
    return _quoted(text)
