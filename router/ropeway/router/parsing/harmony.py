"""Reads the messages of an output in Harmony, gpt-oss's format, as reasoning, text and a call.

The final channel is text, and so is commentary with no recipient. Analysis is reasoning, and so is a message to a tool
that the request does not allow. Most outputs have no grammar, and the model now and then leaves a marker out of a
header or repeats one, so headers are read loosely. Markup that starts no header stays in its message.
"""

from collections import deque
from collections.abc import Collection
from enum import Enum, auto

import regex

from ropeway.protos import inference_pb2 as api
from ropeway.router.parsing.calls import ArgumentsParser, Callees
from ropeway.router.parsing.output import Part, Thought
from ropeway.router.text.markup import HARMONY, HARMONY_START, HARMONY_TAGS, TOOL_NAME

_START = regex.escape(HARMONY_START)
_END = regex.escape(HARMONY_TAGS.closing)
_CHANNEL = r"<\|channel\|>"
_MESSAGE = r"<\|message\|>"
_RECIPIENT = r"(?: to=[^\s<]{1,160})?"
_AFTER_ROLE = f"{_RECIPIENT} ?(?:{_CHANNEL}|{_MESSAGE})"
_BETWEEN = f"(?:{_END}(?:{_START}){{0,2}}|(?:{_START}){{1,2}}){_AFTER_ROLE}"

# These commit the model to a header: at the start of its output, within text, and within reasoning.
_FIRST_OPENER = regex.compile(f"(?:{_START})?{_AFTER_ROLE}")
_TEXT_OPENER = regex.compile(_BETWEEN)
_REASONING_OPENER = regex.compile(f"{_BETWEEN}|{_CHANNEL}(?:final|commentary)")

_HEADER = regex.compile(rf"(?:{_END})?(?:[^<\n]|{_START}|{_CHANNEL}|<\|constrain\|>){{0,512}}+{_MESSAGE}")
_UNENDED_HEADER = regex.compile(rf"(?s:.*?){_CHANNEL}(?:(?:final|analysis|commentary)\s?)?")
_CHANNEL_NAME = regex.compile(f"{_CHANNEL}(final|analysis|commentary)")
_CALLEE = regex.compile(f"{HARMONY.before_name}({TOOL_NAME})")


class Channel(Enum):
    REASONING = auto()
    TEXT = auto()


class HarmonyParser:
    def __init__(
        self, opened: Channel | None, separate: bool, verbatim: bool, tools: Collection[str], callees: Callees
    ) -> None:
        """`opened` is the message that the prompt ends in, if any. With `verbatim`, text lasts to the output's end.

        Without `separate`, each message of reasoning keeps its header and its end.
        """
        self.reasoning_tokens = 0
        self.has_called = False
        self._separate = separate
        self._verbatim = verbatim
        self._tools = tools
        self._callees = callees
        self._channel = opened
        self._arguments: ArgumentsParser | None = None  # Set within a call.
        self._calls = 0
        self._gaps: dict[Channel, str] = {}  # For each channel that has had content, what must precede any more.
        self._held = ""
        self._parts: list[Part] = []
        self._consumed = 0  # The characters before those that are held.
        self._token_starts: deque[int] = deque()  # Of the tokens that start in the held text.

    def push(self, text: str) -> list[Part]:
        self._token_starts.append(self._consumed + len(self._held))
        return self._parse(text, last=False, ended_turn=False)

    def end(self, text: str, ended_turn: bool) -> list[Part]:
        return self._parse(text, last=True, ended_turn=ended_turn)

    def _parse(self, text: str, last: bool, ended_turn: bool) -> list[Part]:
        self._held += text
        goes_on = True
        while goes_on:
            arguments = self._arguments
            goes_on = self._read_arguments(arguments, last) if arguments else self._read_message(last, ended_turn)
        parts, self._parts = self._parts, []
        return parts

    def _read_message(self, last: bool, ended_turn: bool) -> bool:
        """Release the content up to the next header, and return whether there is more to read."""
        opener = self._opener()
        # The start of a header that the end of the output cuts off is dropped, once it has a whole marker.
        if opener and opener.partial and last and "|>" not in opener[0]:
            opener = None
        if opener is None and self._channel is None:
            self._channel = Channel.TEXT
            return True
        self._release(opener.start() if opener else len(self._held))
        if opener is None or opener.partial:
            return False
        header = _HEADER.match(self._held, partial=True)
        if header is None or (header.partial and ended_turn):
            header = _UNENDED_HEADER.match(self._held)
        if header is None or header.partial:
            return False
        self._consume(len(header[0]), is_reasoning=False)
        self._open(header[0])
        return True

    def _opener(self) -> "regex.Match[str] | None":
        if self._channel is None:
            return _FIRST_OPENER.match(self._held, partial=True)
        if self._channel is Channel.REASONING:
            return _REASONING_OPENER.search(self._held, partial=True)
        return None if self._verbatim else _TEXT_OPENER.search(self._held, partial=True)

    def _open(self, header: str) -> None:
        if self._channel is Channel.REASONING and not self._separate:
            self._parts.append(Thought(HARMONY_TAGS.closing))
        self._gaps = dict.fromkeys(self._gaps, "\n\n" if self._separate else "")
        self.has_called = False
        callee = _CALLEE.search(header)
        if callee and callee[1] in self._tools:
            call_id = self._callees.call_id(self._calls)
            self._parts.append(api.ToolCallDelta(index=self._calls, id=call_id, name=callee[1]))
            self._calls += 1
            self._arguments = self._callees.arguments_parser(callee[1])
            self._channel = Channel.TEXT
            return
        self._channel = _channel_of(header)
        if self._channel is Channel.REASONING and not self._separate:
            self._parts.append(Thought(HARMONY_TAGS.opening))

    def _read_arguments(self, parser: ArgumentsParser, last: bool) -> bool:
        arguments, rest = parser.push(self._held, last)
        if arguments:
            self._parts.append(api.ToolCallDelta(index=self._calls - 1, arguments=arguments))
        self._consume(len(self._held) - len(rest or ""), is_reasoning=False)
        if rest is not None:
            self._arguments = None
            self.has_called = True
        return rest is not None

    def _release(self, characters: int) -> None:
        if not characters:
            return
        assert self._channel
        is_reasoning = self._channel is Channel.REASONING
        content = self._gaps.get(self._channel, "") + self._held[:characters]
        self._gaps[self._channel] = ""
        self._parts.append(Thought(content) if is_reasoning else content)
        self._consume(characters, is_reasoning)

    def _consume(self, characters: int, is_reasoning: bool) -> None:
        self._held = self._held[characters:]
        self._consumed += characters
        while self._token_starts and self._token_starts[0] < self._consumed:
            self._token_starts.popleft()
            self.reasoning_tokens += is_reasoning


def _channel_of(header: str) -> Channel:
    """If a header names several channels, the last counts. One that lacks its end is text only if it is final."""
    names = _CHANNEL_NAME.findall(header)
    name = names[-1] if names else None
    if name == "final":
        return Channel.TEXT
    is_text = name != "analysis" and " to=" not in header and header.endswith("<|message|>")
    return Channel.TEXT if is_text else Channel.REASONING
