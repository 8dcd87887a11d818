"""Reads the messages of an output in Harmony, gpt-oss's format, as reasoning, text and a call.

The final channel is text, and so is commentary with no recipient. Analysis is reasoning, and so is a message to a tool
that the request does not allow. Most outputs have no grammar, so headers are read loosely, and markup that leads to
none stays in its message.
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
_HEADER = (
    r"(?: to=[^\s<]{1,160})? ?<\|channel\|>(?P<channel>\w{0,32}+)"
    r"(?:[^<\n]|<\|constrain\|>|<\|channel\|>){0,256}<\|message\|>"
)
_FIRST_HEADER = regex.compile(f"(?:{_START})?{_HEADER}")
_NEXT_HEADER = regex.compile(f"(?:{_END}(?:{_START})?|{_START}){_HEADER}")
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
        return self._parse(text, last=False)

    def end(self, text: str, ended_turn: bool) -> list[Part]:
        return self._parse(text, last=True)

    def _parse(self, text: str, last: bool) -> list[Part]:
        self._held += text
        while self._read_arguments(self._arguments, last) if self._arguments else self._read_message(last):
            pass
        parts, self._parts = self._parts, []
        return parts

    def _read_message(self, last: bool) -> bool:
        """Release the content up to the next header, and return whether there is more to read."""
        if self._channel is None:
            header = _FIRST_HEADER.match(self._held, partial=True)
        elif self._channel is Channel.TEXT and self._verbatim:
            header = None
        else:
            header = _NEXT_HEADER.search(self._held, partial=True)
        # The start of a header that the end of the output cuts off is dropped, once it has a whole marker.
        if header and header.partial and last and "|>" not in header[0]:
            header = None
        if header is None and self._channel is None:
            self._channel = Channel.TEXT
            return True
        self._release(header.start() if header else len(self._held))
        if header is None or header.partial:
            return False
        self._consume(len(header[0]), is_reasoning=False)
        self._open(header)
        return True

    def _open(self, header: "regex.Match[str]") -> None:
        if self._channel is Channel.REASONING and not self._separate:
            self._parts.append(Thought(HARMONY_TAGS.closing))
        self._gaps = dict.fromkeys(self._gaps, "\n\n" if self._separate else "")
        self.has_called = False
        callee = _CALLEE.search(header[0])
        if callee and callee[1] in self._tools:
            call_id = self._callees.call_id(self._calls)
            self._parts.append(api.ToolCallDelta(index=self._calls, id=call_id, name=callee[1]))
            self._calls += 1
            self._arguments = self._callees.arguments_parser(callee[1])
            self._channel = Channel.TEXT
        elif header["channel"] == "analysis" or " to=" in header[0]:
            self._channel = Channel.REASONING
            if not self._separate:
                self._parts.append(Thought(HARMONY_TAGS.opening))
        else:
            self._channel = Channel.TEXT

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
