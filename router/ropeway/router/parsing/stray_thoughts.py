"""Takes reasoning out of the text of a model that may begin to reason again anywhere, as Gemma 4 does."""

import regex

from ropeway.router.parsing.output import OutputParser, Part, Thought
from ropeway.router.text.markup import ReasoningTags


class StrayThoughts:
    """Reads what another parser takes for text. A closing tag that closes nothing is dropped."""

    has_called = False

    def __init__(self, tags: ReasoningTags, parser: OutputParser) -> None:
        opening, closing = tags.markers
        label = regex.escape(tags.opening.removeprefix(opening))
        self._tag = regex.compile(f"(?P<opening>{regex.escape(opening)})|{regex.escape(closing)}")
        self._label = regex.compile(f"(?:{label})?\n")
        self._parser = parser
        self._held = ""
        self._inside = False
        self._label_is_next = False
        self._tokens = 0

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens + self._tokens

    def push(self, text: str) -> list[Part]:
        parts = self._split(self._parser.push(text), last=False)
        self._tokens += self._inside and not self._label_is_next
        return parts

    def end(self, text: str, ended_turn: bool) -> list[Part]:
        return self._split(self._parser.end(text, ended_turn), last=True)

    def _split(self, given: list[Part], last: bool) -> list[Part]:
        parts: list[Part] = [part for part in given if not isinstance(part, str)]
        self._held += "".join(part for part in given if isinstance(part, str))
        while self._skip_label():
            tag = self._tag.search(self._held, partial=not last)
            if content := self._held[: tag.start() if tag else None]:
                parts.append(Thought(content) if self._inside else content)
            self._held = self._held[len(content) :]
            if tag is None or tag.partial:
                break
            self._held = self._held.removeprefix(tag[0])
            self._inside = self._label_is_next = bool(tag["opening"])
        return parts

    def _skip_label(self) -> bool:
        """Drop the channel's name and the line break after an opening tag. Return False until those are known."""
        if self._label_is_next:
            label = self._label.match(self._held, partial=True)
            if label and label.partial:
                return False
            self._held = self._held[label.end() if label else 0 :]
            self._label_is_next = False
        return True
