"""Drops the repeats from a JSON value's sets, as it arrives. No grammar can remember what a model has written."""

import json
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from ropeway.router.parsing.calls import ArgumentsParser


@dataclass(eq=False)
class Sets:
    """Says whether the array at one place in a value is a set, and leads to the places within."""

    is_set: bool = False
    members: dict[str | int, "Sets"] = field(default_factory=dict)  # By name or index.
    other_items: "Sets | None" = None
    other_entries: "Sets | None" = None


@dataclass
class _Container:
    """An array or an object that has been opened."""

    sets: Sets | None
    is_array: bool
    output: list[str]  # Where its text goes. A set has its own, which holds an item and the comma before it.
    key: str | int = 0
    seen: set[object] | None = None  # Set for a set.

    @property
    def current(self) -> Sets | None:
        if self.sets is None:
            return None
        return self.sets.members.get(self.key, self.sets.other_items if self.is_array else self.sets.other_entries)


class RepeatFilter:
    """Passes JSON on as it was written, except that an item of a set is held back until it is known to be new."""

    def __init__(self, sets: Sets) -> None:
        self._released: list[str] = []
        self._open = [_Container(Sets(other_items=sets), True, self._released)]
        self._string: list[str] = []  # The latest, which is a key if a colon follows.
        self._in_string = False
        self._escaped = False

    def push(self, text: str, last: bool) -> str:
        for character in text:
            self._take(character)
        released = "".join(self._released)
        self._released.clear()
        if last:
            released += "".join(part for each in self._open if each.seen is not None for part in each.output)
        return released

    def _take(self, character: str) -> None:
        container = self._open[-1]
        if self._in_string:
            self._string.append(character)
            self._in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        elif character == '"':
            self._string = [character]
            self._in_string = True
        elif character == ":":
            container.key = str(_identity("".join(self._string)))
        elif character in "[{":
            sets = container.current
            is_set = character == "[" and sets is not None and sets.is_set
            output = [] if is_set else container.output
            self._open.append(_Container(sets, character == "[", output, seen=set() if is_set else None))
        elif character in ",]}" and len(self._open) > 1:
            self._end_member(container)
            if character != ",":
                self._open.pop()
                container = self._open[-1]
        container.output.append(character)

    def _end_member(self, container: _Container) -> None:
        if isinstance(container.key, int):
            container.key += 1
        if container.seen is None:
            return
        text = "".join(container.output)
        container.output.clear()
        identity = _identity(text.removeprefix(","))
        self._open[-2].output.append(text[len(text.rstrip()) :] if identity in container.seen else text)
        container.seen.add(identity)


class FilteredArguments:
    """A call's arguments, without the repeats in their sets."""

    def __init__(self, arguments: ArgumentsParser, sets: Sets) -> None:
        self._arguments = arguments
        self._filter = RepeatFilter(sets)

    def push(self, text: str, last: bool) -> tuple[str, str | None]:
        arguments, rest = self._arguments.push(text, last)
        return self._filter.push(arguments, last), rest


def _identity(text: str) -> object:
    """Return what is equal for equal JSON values, however they are spelled."""
    try:
        return _frozen(json.loads(text, parse_int=Decimal))
    except (ValueError, RecursionError):
        return text


def _frozen(value: Any) -> object:
    if isinstance(value, dict):
        return frozenset((name, _frozen(each)) for name, each in value.items())
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    return (bool, value) if isinstance(value, bool) else value
