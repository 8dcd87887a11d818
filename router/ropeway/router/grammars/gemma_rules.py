"""The rules for a schema's values as Gemma 4 writes them: as JSON, but with bare keys and with no escapes."""

import re

from ropeway.router.grammars.json_rules import JsonRules
from ropeway.router.grammars.lark import (
    ANY_BYTES,
    ANY_TEXT,
    GrammarError,
    Lark,
    all_of,
    any_of,
    literal,
    pattern,
)
from ropeway.router.grammars.schemas.shapes import Choice
from ropeway.router.grammars.terminals.strings import Strings, Text
from ropeway.router.parsing.gemma_arguments import may_be_bare
from ropeway.router.text.markup import FREE_TEXT_ONLY, GEMMA_QUOTE, SPACE

_NOT_IN_STRINGS = f"{re.escape(GEMMA_QUOTE)}|{FREE_TEXT_ONLY}"
# An unlisted key has no colon, or the lexer could not tell where it ends. Any key may be written as a string instead.
_UNLISTED_KEY = r"[^\s:,{}\[\]<\x00][^\n:,{}\[\]<\x00]{0,255}"


class GemmaRules(JsonRules):
    def __init__(self, lark: Lark) -> None:
        super().__init__(lark, shown=True)
        self._strings = Strings(lark, escaped=False)

    def _scalar(self, value: float | None) -> str:
        """Google's first templates write null as Python does."""
        return any_of([literal("null"), literal("None")]) if value is None else super()._scalar(value)

    def _string(self, allowed: Text | list[str]) -> str:
        body = self._strings.any_in(allowed)
        if isinstance(allowed, Text):
            body = all_of(body, f"~({pattern(f'{ANY_TEXT}(?:{_NOT_IN_STRINGS})')} {ANY_BYTES})")
        elif any(re.search(_NOT_IN_STRINGS, each) for each in allowed):
            raise GrammarError("a name or a constant cannot be written in this model's format for calls")
        return f"{literal(GEMMA_QUOTE)} {body} {literal(GEMMA_QUOTE)}"

    def _entry(self, name: str | Text, value: Choice) -> str:
        if isinstance(name, Text):
            keys = [self._string(name), all_of(self._strings.text(name), pattern(_UNLISTED_KEY))]
        else:
            keys = [self._string([name]), *([literal(name)] if may_be_bare(name) else [])]
        # The lexer never backs up, so the colon is in the key's lexeme, in case another key goes on with one.
        start = self._lark.lexeme(f"{any_of(keys)} {pattern(f':{SPACE}')}")
        return f"{start} {self._name(value)}"
