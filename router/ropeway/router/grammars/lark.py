"""Writes grammars in llguidance's form of Lark.

Its lexer takes the longest match and never backs up. So free text and the markup that ends it are always one terminal.
"""

import json
import re
from collections.abc import Iterable

from llguidance import LLMatcher, regex_to_lark

MAX_GRAMMAR_BYTES = 8 << 20  # Well within a frame of the link.
MAX_SYMBOLS = 60_000  # llguidance numbers them with 16 bits.
ANY_TEXT = "(?s:.*)"
EMPTY = '""'
# A negated terminal should end in this. The lexer then sees at once that text which has matched it is ruled out. After
# ANY_TEXT it would first search every way to go on, up to the greatest length that is allowed.
ANY_BYTES = r"~/[^\s\S]/"
# Forcing would allow only the tokenizer's own spelling of fixed text, and workers have no tokenizer.
_OPTIONS = '%llguidance {"no_forcing": true}'


class GrammarError(Exception):
    """A grammar cannot be enforced. The message names the keyword or the rule at fault."""


class Lark:
    """Collects definitions. Each method returns the name to use for what it has defined."""

    def __init__(self) -> None:
        self.bytes = 0
        self._symbols = 0
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}  # By definition, so that equal ones are compiled once.
        self._reserved = 0
        self._included: list[dict[str, str]] = []

    def rule(self, definition: str) -> str:
        return self._named("r", definition)

    def terminal(self, definition: str) -> str:
        return self._named("T", definition)

    def lexeme(self, definition: str) -> str:
        """Return a rule that is one terminal. Each use of a terminal takes a symbol, but those of a rule share one."""
        return self.rule(self.terminal(definition))

    def reserve(self) -> str:
        """Return the name of a rule that `define` will define later, so that rules can refer to each other."""
        self._reserved += 1
        return f"f{self._reserved}"

    def define(self, name: str, definition: str) -> None:
        line = f"{name}: {definition}"
        self.bytes += len(line.encode())
        if self.bytes > MAX_GRAMMAR_BYTES:
            raise GrammarError(f"the grammar would be over the limit of {MAX_GRAMMAR_BYTES} bytes")
        if not name.startswith("T"):
            self._symbols += 1 + 2 * definition.count("{")  # A repetition adds two.
        if self._symbols > MAX_SYMBOLS:
            raise GrammarError(f"the grammar would be over the limit of {MAX_SYMBOLS} rules")
        self._lines.append(line)

    def include(self, grammar: str) -> str:
        """Add a whole grammar, whose names stay apart from ours."""
        name = f"included_{len(self._included)}"
        self._included.append({"name": name, "lark_grammar": grammar})
        return self.rule("@" + name)

    def source(self, start: str) -> str:
        """Return the grammar as workers take it."""
        text = "\n".join([_OPTIONS, f"start: {start}", *self._lines])
        return json.dumps({"grammars": [{"lark_grammar": text}, *self._included]}, ensure_ascii=False)

    def _named(self, prefix: str, definition: str) -> str:
        key = prefix, definition
        if key not in self._names:
            self._names[key] = f"{prefix}{len(self._names)}"
            self.define(self._names[key], definition)
        return self._names[key]


def check(source: str) -> None:
    """Raise GrammarError unless llguidance takes a grammar. Call it on one of the GrammarThreads."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(source)
    if failed:
        # The message quotes a grammar that the caller never saw.
        raise GrammarError(" ".join(re.sub(r"(?m)^ *(\d+ \|.*|\^+ *)$", "", messages[0]).split())[:400])


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def pattern(expression: str) -> str:
    return f"/{regex_to_lark(expression, '')}/"


def any_of(options: Iterable[str]) -> str:
    return "(" + " | ".join(options) + ")"


def all_of(*terminals: str) -> str:
    return "(" + " & ".join(terminals) + ")"


def repeated(item: str, least: int, most: int | None) -> str:
    return EMPTY if most == 0 else f"({item}){{{least},{'' if most is None else most}}}"


def text_without(*expressions: str) -> str:
    """Any text that matches none of the regular expressions."""
    return all_of(pattern(ANY_TEXT), *(f"~{pattern(each)}" for each in expressions))


def containing(expression: str) -> str:
    return f"{ANY_TEXT}(?:{expression}){ANY_TEXT}"
