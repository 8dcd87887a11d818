"""Drops the repeats from a JSON value's sets, as it arrives. No grammar can remember what a model has written."""

import json
from dataclasses import dataclass, field
from decimal import Decimal

from ropeway.router.parsing.calls import ArgumentsParser

_NO_VALUE = object()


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
    start: int  # Where its current member starts in the output, with the comma before it.
    key: str | int = 0
    scalar: list[str] = field(default_factory=list)  # The text of the current key or value.
    inner: object = None  # The identity of the current value, if that is a container.
    members: dict[str | int, object] = field(default_factory=dict)  # The identities of those that were kept.
    seen: set[object] = field(default_factory=set)

    @property
    def is_set(self) -> bool:
        return self.is_array and self.sets is not None and self.sets.is_set

    @property
    def current(self) -> Sets | None:
        if self.sets is None:
            return None
        return self.sets.members.get(self.key, self.sets.other_items if self.is_array else self.sets.other_entries)

    def take_identity(self) -> object:
        """Return what is equal for equal keys or values, however they are spelled, or _NO_VALUE if there is none."""
        identity = self.inner or _identity("".join(self.scalar))
        self.scalar.clear()
        self.inner = None
        return identity


class RepeatFilter:
    """Passes JSON on as it was written, except that an item of a set is held back until it is known to be new.

    A container's identity is made from its members', so the time is linear however deeply sets are nested.
    """

    def __init__(self, sets: Sets) -> None:
        self._output: list[str] = []  # One character each.
        self._released = 0
        self._open = [_Container(Sets(other_items=sets), True, 0)]
        self._open_sets: list[_Container] = []
        self._identities: dict[object, object] = {}  # Equal containers share one, which is quick to compare.
        self._in_string = False
        self._escaped = False

    def push(self, text: str, last: bool) -> str:
        for character in text:
            self._take(character)
            self._output.append(character)
        start = self._released
        self._released = self._open_sets[0].start if self._open_sets and not last else len(self._output)
        return "".join(self._output[start : self._released])

    def _take(self, character: str) -> None:
        container = self._open[-1]
        if self._in_string:
            container.scalar.append(character)
            self._in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        elif character == ":":
            container.key = str(container.take_identity())
        elif character in "[{":
            self._open.append(_Container(container.current, character == "[", len(self._output) + 1))
            if self._open[-1].is_set:
                self._open_sets.append(self._open[-1])
        elif character in ",]}" and len(self._open) > 1:
            self._end_member(container)
            if character != ",":
                self._close()
        else:
            container.scalar.append(character)
            self._in_string = character == '"'

    def _end_member(self, container: _Container) -> None:
        identity = container.take_identity()
        if container.is_set and identity in container.seen:
            text = "".join(self._output[container.start :])
            self._output[container.start :] = text[len(text.rstrip()) :]
        elif identity is not _NO_VALUE:
            container.seen.add(identity)
            container.members[container.key] = identity
            if isinstance(container.key, int):
                container.key += 1
        container.start = len(self._output)

    def _close(self) -> None:
        container = self._open.pop()
        if container.is_set:
            self._open_sets.pop()
        contents = container.is_array, frozenset(container.members.items())
        self._open[-1].inner = self._identities.setdefault(contents, object())


class FilteredArguments:
    """A call's arguments, without the repeats in their sets."""

    def __init__(self, arguments: ArgumentsParser, sets: Sets) -> None:
        self._arguments = arguments
        self._filter = RepeatFilter(sets)

    def push(self, text: str, last: bool) -> tuple[str, str | None]:
        arguments, rest = self._arguments.push(text, last)
        return self._filter.push(arguments, last), rest


def _identity(scalar: str) -> object:
    try:
        value = json.loads(scalar, parse_int=Decimal)
    except ValueError:
        return _NO_VALUE
    return (bool, value) if isinstance(value, bool) else value
