"""Turns a request's tokens into the parts of its responses.

What has been released depends only on the tokens so far, so any router can pick an answer up from its ids.
"""

import codecs
from collections.abc import Mapping, Sequence
from typing import Protocol

from ropeway.protos import inference_pb2 as api
from ropeway.router.parsing.output import OutputParser, Part, Thought
from ropeway.router.parsing.sets import RepeatFilter
from ropeway.router.text.text_stream import TextStream


class Answer(Protocol):
    text: TextStream  # It knows which stop string has matched, if any.
    reasoning_tokens: int

    def push(self, tokens: Sequence[int], may_stop: bool) -> None: ...

    def end(self, reason: api.FinishReason) -> api.FinishReason:
        """Release what was held back, and return the reason that the caller is given."""

    def write_to(self, response: api.GenerateResponse) -> None:
        """Move all that has been released into a response."""


class PlainAnswer:
    """An answer that is all text."""

    reasoning_tokens = 0

    def __init__(self, pieces: Mapping[int, bytes], stops: Sequence[str]) -> None:
        self.text = TextStream(stops)
        self._pieces = pieces
        self._unsent: list[str] = []

    def push(self, tokens: Sequence[int], may_stop: bool) -> None:
        self._unsent.append(self.text.push(b"".join([self._pieces[token] for token in tokens]), may_stop))

    def end(self, reason: api.FinishReason) -> api.FinishReason:
        self._unsent.append(self.text.flush())
        return reason

    def write_to(self, response: api.GenerateResponse) -> None:
        response.text = "".join(self._unsent)
        self._unsent = []


class ParsedAnswer:
    """An answer that may have reasoning before its text, and calls after it. Stop strings apply to the text alone."""

    def __init__(
        self,
        pieces: Mapping[int, bytes],
        stops: Sequence[str],
        parser: OutputParser,
        separate: bool,
        repeats: RepeatFilter | None,
    ) -> None:
        """Without `separate`, the reasoning is sent as a part of the text."""
        self.text = TextStream(stops)
        self.reasoning_tokens = 0
        self._pieces = pieces
        self._parser = parser
        self._separate = separate
        self._repeats = repeats
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unsent_reasoning: list[str] = []
        self._unsent_text: list[str] = []
        self._unsent_calls: list[api.ToolCallDelta] = []

    def push(self, tokens: Sequence[int], may_stop: bool) -> None:
        for token in tokens:
            if self.text.matched_stop is None:
                self._add(self._parser.push(self._decoder.decode(self._pieces[token])), may_stop)

    def end(self, reason: api.FinishReason) -> api.FinishReason:
        ended_turn = reason == api.FINISH_REASON_EOS
        if self.text.matched_stop is None:
            self._add(self._parser.end(self._decoder.decode(b"", final=True), ended_turn), may_stop=False)
        if self._repeats:
            self._unsent_text.append(self._repeats.push("", last=True))
        self._unsent_text.append(self.text.flush())
        return api.FINISH_REASON_TOOL_CALLS if ended_turn and self._parser.has_called else reason

    def write_to(self, response: api.GenerateResponse) -> None:
        response.reasoning = "".join(self._unsent_reasoning)
        response.text = "".join(self._unsent_text)
        response.tool_calls.extend(self._unsent_calls)
        self._unsent_reasoning, self._unsent_text, self._unsent_calls = [], [], []

    def _add(self, parts: list[Part], may_stop: bool) -> None:
        self.reasoning_tokens = self._parser.reasoning_tokens
        for part in parts:
            if isinstance(part, str):
                kept = self._repeats.push(part, last=False) if self._repeats else part
                self._unsent_text.append(self.text.push(kept.encode(), may_stop))
            elif isinstance(part, Thought):
                (self._unsent_reasoning if self._separate else self._unsent_text).append(part.text)
            else:
                self._add_delta(part)
            if self.text.matched_stop is not None:
                return

    def _add_delta(self, delta: api.ToolCallDelta) -> None:
        if delta.name:
            self._unsent_text.append(self.text.flush())  # The text has ended, so no stop string can follow.
        if self._unsent_calls and self._unsent_calls[-1].index == delta.index:
            self._unsent_calls[-1].arguments += delta.arguments
        else:
            self._unsent_calls.append(delta)
