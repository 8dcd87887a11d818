"""Takes the reasoning off the start of an output."""

from collections import deque
from enum import Enum, auto

import regex

from ropeway.protos import inference_pb2 as api
from ropeway.router.parsing.reasoned_calls import CallMarkup, ReasonedCalls
from ropeway.router.text.markup import LEAD, ReasoningTags


class _State(Enum):
    UNDECIDED = auto()
    INSIDE = auto()
    AFTER = auto()


class ReasoningParser:
    """Only a tag at the very start opens reasoning, unless the prompt has opened it.

    With `separate`, the tags and the line breaks next to them are dropped. Without, they stay in the reasoning.
    """

    def __init__(self, tags: ReasoningTags, opened: bool, separate: bool, calls: CallMarkup | None = None) -> None:
        self.separate = separate
        self.tokens = 0  # Those that begin before the closing tag, without those of the opening tag.
        self._tags = tags
        self._call_markup = calls
        self._calls: ReasonedCalls | None = None  # Set while the reasoning so far ends in calls.
        call = f"|(?P<call>{LEAD}(?:{calls.start}))" if calls else ""
        self._closing = regex.compile(r"\n?" + regex.escape(tags.closing) + call)
        self._state = _State.INSIDE if opened else _State.UNDECIDED
        self._held = ""
        self._optional = ""  # Markup that is skipped as far as it comes next.
        self._recent_lengths: deque[int] = deque(maxlen=2 * len(tags.closing))  # Of the last tokens counted.

    def push(self, text: str, last: bool = False) -> tuple[str, str]:
        """Take one token's text, or with `last` whatever ends the output. Return the reasoning and the answer in it."""
        if self._state is _State.AFTER:
            return self._skip_optional(text)
        markup = ""
        if self._state is _State.UNDECIDED:
            text, self._held = self._held + text, ""
            lead = self._tags.lead if text.startswith(self._tags.lead) else ""
            opening = lead + self._tags.opening
            if not text.startswith(opening):
                if opening.startswith(text) and not last:
                    self._held = text
                    return "", ""
                self._state = _State.AFTER
                return "", text
            self._state, self._optional = _State.INSIDE, "\n"
            markup, text = self._markup(opening), text.removeprefix(opening)
            if not text:
                return markup, ""
        reasoning, answer = self._inside(text, last)
        return markup + reasoning, answer

    def skip_reasoning(self) -> None:
        """Start after the closing tag, for a prompt that ends with it."""
        self._state = _State.AFTER
        self._optional = self._tags.separator

    def take_calls(self) -> list[api.ToolCallDelta]:
        """Once the model has ended its turn, return the whole calls with which its reasoning ends, if any."""
        if not (self._calls and self._calls.complete):
            return []
        deltas, self._calls = self._calls.deltas, None
        return deltas

    def _inside(self, text: str, last: bool) -> tuple[str, str]:
        if not last:
            self.tokens += 1
            self._recent_lengths.append(len(text))
        reasoning, text = self._skip_optional(text)
        text, self._held = self._held + text, ""
        while True:
            if self._calls:
                if self._calls.push(text) and not last:
                    return reasoning, ""
                draft, text = self._calls.as_text()
                reasoning += draft
                self._calls = None
            closing = self._closing.search(text, partial=not last)
            if closing is None:
                return reasoning + text, ""
            reasoning += text[: closing.start()]
            if closing.partial or not (self._call_markup and closing["call"]):
                break
            self._calls = ReasonedCalls(self._call_markup.parser(), self._tags)
            text = text[closing.start() :]
        if closing.partial:
            self._held = closing[0]
            return reasoning, ""
        self._uncount(len(self._tags.closing) + len(text) - closing.end())
        self._state, self._optional = _State.AFTER, self._tags.separator
        separator, answer = self._skip_optional(text[closing.end() :])
        return reasoning + self._markup(closing[0]) + separator, answer

    def _uncount(self, characters: int) -> None:
        """Take the tokens that lie wholly within the last `characters` off the count."""
        while self._recent_lengths and 0 < self._recent_lengths[-1] <= characters:
            characters -= self._recent_lengths.pop()
            self.tokens -= 1

    def _skip_optional(self, text: str) -> tuple[str, str]:
        skipped = ""
        while self._optional and text:
            if text[0] != self._optional[0]:
                self._optional = ""
                break
            skipped, text, self._optional = skipped + text[0], text[1:], self._optional[1:]
        return self._markup(skipped), text

    def _markup(self, text: str) -> str:
        return "" if self.separate else text
