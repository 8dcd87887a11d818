"""Turns a request's tokens into the parts of its responses.

What has been released depends only on the tokens so far, so any router can pick an answer up from its ids.
"""

import codecs
from collections.abc import Mapping, Sequence
from typing import Protocol

from ropeway.protos import inference_pb2 as api
from ropeway.router.parsing.calls import CallParser
from ropeway.router.parsing.reasoning import ReasoningParser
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
        reasoning: ReasoningParser | None,
        calls: CallParser | None,
        repeats: RepeatFilter | None,
    ) -> None:
        self.text = TextStream(stops)
        self.reasoning_tokens = 0
        self._pieces = pieces
        self._reasoning = reasoning
        self._calls = calls
        self._repeats = repeats
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unsent_reasoning: list[str] = []
        self._unsent_text: list[str] = []
        self._unsent_calls: list[api.ToolCallDelta] = []

    def push(self, tokens: Sequence[int], may_stop: bool) -> None:
        for token in tokens:
            self._parse(self._decoder.decode(self._pieces[token]), may_stop, last=False)

    def end(self, reason: api.FinishReason) -> api.FinishReason:
        ended_turn = reason == api.FINISH_REASON_EOS
        reasoned_calls = self._reasoning.take_calls() if self._reasoning and ended_turn else []
        self._parse(self._decoder.decode(b"", final=True), may_stop=False, last=True)
        for delta in reasoned_calls:
            self._add_delta(delta)
        if self._repeats:
            self._unsent_text.append(self._repeats.push("", last=True))
        self._unsent_text.append(self.text.flush())
        called = ended_turn and (reasoned_calls or (self._calls and self._calls.complete))
        return api.FINISH_REASON_TOOL_CALLS if called else reason

    def write_to(self, response: api.GenerateResponse) -> None:
        response.reasoning = "".join(self._unsent_reasoning)
        response.text = "".join(self._unsent_text)
        response.tool_calls.extend(self._unsent_calls)
        self._unsent_reasoning, self._unsent_text, self._unsent_calls = [], [], []

    def _parse(self, text: str, may_stop: bool, last: bool) -> None:
        if self.text.matched_stop is not None:
            return
        if self._reasoning:
            reasoning, text = self._reasoning.push(text, last)
            (self._unsent_reasoning if self._reasoning.separate else self._unsent_text).append(reasoning)
            self.reasoning_tokens = self._reasoning.tokens
        for part in self._calls.push(text, last) if self._calls else [text]:
            if isinstance(part, str):
                kept = self._repeats.push(part, last=False) if self._repeats else part
                self._unsent_text.append(self.text.push(kept.encode(), may_stop))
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
