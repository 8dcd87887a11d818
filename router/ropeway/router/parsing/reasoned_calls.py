"""Follows calls that a model writes within its reasoning. They are delivered if its turn ends with them."""

from collections.abc import Callable
from dataclasses import dataclass

import regex

from ropeway.protos import inference_pb2 as api
from ropeway.router.parsing.calls import CallParser
from ropeway.router.text.markup import ReasoningTags


@dataclass(frozen=True)
class CallMarkup:
    start: str  # A regular expression for what commits the model to a call.
    parser: Callable[[], CallParser]  # It makes one for text that starts so.


class ReasonedCalls:
    """Holds back one run of calls, until it shows whether they were only a draft."""

    def __init__(self, parser: CallParser, tags: ReasoningTags) -> None:
        self.deltas: list[api.ToolCallDelta] = []
        self._parser = parser
        self._ending = regex.compile(tags.end_after_calls)
        self._written: list[str] = []
        self._following = ""

    @property
    def complete(self) -> bool:
        return self._parser.complete

    def push(self, text: str) -> bool:
        """Take more of the output, and return whether the turn may still end with these calls."""
        self._written.append(text)
        for part in self._parser.push(text):
            if isinstance(part, str):
                self._following += part
            else:
                self.deltas.append(part)
        return bool(self._ending.fullmatch(self._following, partial=True))

    def as_text(self) -> tuple[str, str]:
        """Return the text of the calls, and that which follows them."""
        written = "".join(self._written)
        calls = written[: len(written) - len(self._following)].rstrip("\n")
        return calls, written[len(calls) :]
