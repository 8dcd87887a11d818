"""What a parser makes of an output, and the parser of one whose reasoning and calls are marked by tags."""

from dataclasses import dataclass
from typing import Protocol

from ropeway.protos import inference_pb2 as api
from ropeway.router.parsing.calls import CallParser
from ropeway.router.parsing.reasoning import ReasoningParser


@dataclass(frozen=True, slots=True)
class Thought:
    """Some of the reasoning."""

    text: str


Part = Thought | str | api.ToolCallDelta


class OutputParser(Protocol):
    has_called: bool  # After `end`: whether there is a call, and the last one has all its arguments.

    @property
    def reasoning_tokens(self) -> int: ...

    def push(self, text: str) -> list[Part]:
        """Take one token's text, and return the parts that it releases, in order."""

    def end(self, text: str, ended_turn: bool) -> list[Part]:
        """Take whatever ends the output, and return the parts that were held back."""


class TaggedParser:
    def __init__(self, reasoning: ReasoningParser | None, calls: CallParser | None) -> None:
        self.reasoning_tokens = 0
        self.has_called = False
        self._reasoning = reasoning
        self._calls = calls

    def push(self, text: str) -> list[Part]:
        return self._parse(text, last=False)

    def end(self, text: str, ended_turn: bool) -> list[Part]:
        reasoned_calls = self._reasoning.take_calls() if self._reasoning and ended_turn else []
        parts = self._parse(text, last=True)
        self.has_called = bool(reasoned_calls or (self._calls and self._calls.complete))
        return [*parts, *reasoned_calls]

    def _parse(self, text: str, last: bool) -> list[Part]:
        parts: list[Part] = []
        if self._reasoning:
            reasoning, text = self._reasoning.push(text, last)
            self.reasoning_tokens = self._reasoning.tokens
            if reasoning:
                parts.append(Thought(reasoning))
        parts += self._calls.push(text, last) if self._calls else [text]
        return parts
