"""Finds the tool calls in an answer.

The grammar keeps a model's calls well formed. The parser does not rely on that: markup that leads nowhere comes back
as text. It drops only the start of a call that the end of the output cuts off before its name is known.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import regex

from ropeway.protos import inference_pb2 as api
from ropeway.router.text.markup import LEAD, TOOL_NAME, TOOL_NAME_CHARACTER, ToolFormat


class ArgumentsParser(Protocol):
    def push(self, text: str, last: bool) -> tuple[str, str | None]:
        """Return more of the arguments, as JSON. Once they are complete, also return the text that follows them."""


@dataclass(frozen=True)
class Callees:
    """What a parser must know of a request to read its calls."""

    call_id: Callable[[int], str]  # It is given a call's index.
    arguments_parser: Callable[[str], ArgumentsParser]  # It is given a tool's name.


class CallParser:
    def __init__(self, form: ToolFormat, anchored: bool, callees: Callees) -> None:
        after_name = form.after_name or f"(?=(?s:.))(?!{TOOL_NAME_CHARACTER})"
        head = f"(?P<name>{TOOL_NAME})(?:{after_name})"
        self._opener = regex.compile(f"{LEAD}(?:{form.opener})")
        self._first_head = regex.compile(f"{LEAD}(?:{form.before_name}){head}")
        self._next_head = regex.compile(f"(?:{form.between}){head}" if form.between else "(?!)")
        self._end = regex.compile(form.end)
        self._anchored = anchored
        self._callees = callees
        self._arguments: ArgumentsParser
        self._calls = 0
        self._held = ""
        self._parts: list[str | api.ToolCallDelta] = []
        self._state = self._in_text  # Each state consumes from `_held`, and returns whether to go on with the next.
        self.complete = False  # Whether there is a call, and the last one has all its arguments.

    def push(self, text: str, last: bool = False) -> list[str | api.ToolCallDelta]:
        """Take more of the answer, and return the text and the parts of calls that it releases, in order."""
        self._held += text
        while self._state(last):
            pass
        parts, self._parts = self._parts, []
        return parts

    def _in_text(self, last: bool) -> bool:
        find = self._opener.match if self._anchored else self._opener.search
        opener = find(self._held, partial=not last)
        if opener is None:
            self._state = self._only_text if self._anchored else self._state
            return self._only_text(last)
        self._release(opener.start())
        if not opener.partial:
            self._state = self._in_first_head
        return not opener.partial

    def _only_text(self, last: bool) -> bool:
        self._release(len(self._held))
        return False

    def _in_first_head(self, last: bool) -> bool:
        if head := self._first_head.match(self._held, partial=True):
            return self._open_call(head)
        opener = self._opener.match(self._held)
        assert opener
        self._release(opener.end())
        self._state = self._only_text if self._anchored else self._in_text
        return True

    def _in_arguments(self, last: bool) -> bool:
        arguments, rest = self._arguments.push(self._held, last)
        if arguments:
            self._parts.append(api.ToolCallDelta(index=self._calls - 1, arguments=arguments))
        self._held = rest or ""
        if rest is not None:
            self.complete = True
            self._state = self._after_arguments
        return rest is not None

    def _after_arguments(self, last: bool) -> bool:
        if head := self._next_head.match(self._held, partial=True):
            return self._open_call(head)
        if self._end.fullmatch(self._held, partial=True):
            return False
        if end := self._end.match(self._held):
            self._held = self._held[end.end() :]
        self._state = self._only_text if self._anchored else self._in_text
        return True

    def _open_call(self, head: "regex.Match[str]") -> bool:
        if head.partial:
            return False
        call_id = self._callees.call_id(self._calls)
        self._parts.append(api.ToolCallDelta(index=self._calls, id=call_id, name=head["name"]))
        self._calls += 1
        self.complete = False
        self._held = self._held[head.end() :]
        self._arguments = self._callees.arguments_parser(head["name"])
        self._state = self._in_arguments
        return True

    def _release(self, characters: int) -> None:
        if characters:
            self._parts.append(self._held[:characters])
            self._held = self._held[characters:]
