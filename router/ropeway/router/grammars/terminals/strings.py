"""The terminals for strings: fixed ones, and those that patterns and lengths describe."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ropeway.router.grammars.lark import (
    ANY_BYTES,
    EMPTY,
    GrammarError,
    Lark,
    all_of,
    any_of,
    literal,
    pattern,
    repeated,
)
from ropeway.router.grammars.terminals import characters
from ropeway.router.grammars.terminals.patterns import Anchor, Character, Group, LookAhead, Node, Repeat, has_assertions

_RUNS = re.compile(f"({characters.PLAIN_RUN})|(.)", re.DOTALL)
_TRIE_LEVELS, _TRIE_LEAF = 4, 16

_LIMITS = LLParserLimits(precompute_large_lexemes=False)
_TOO_COMPLEX = "is too complex; write a simpler one"

QUOTE = literal('"')
_NOTHING = pattern(characters.as_itself(()))


@dataclass(frozen=True, eq=False)
class Pattern:
    """A parsed pattern. It is compared by identity, since hashing its tree would take as long as parsing it."""

    tree: Group


@dataclass(frozen=True)
class Text:
    """The strings of some lengths that match all of `patterns`, none of `unless`, and are not among `except_for`."""

    least: int = 0
    most: int | None = None
    patterns: tuple[Pattern, ...] = ()
    unless: tuple[Pattern, ...] = ()
    except_for: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Rest:
    """What may lie between a place in a pattern and the string's end. A `^` makes that depend on where the place is."""

    at_start: str
    later: str


class Strings:
    """Writes strings without their quotes: with JSON's escapes if `escaped`, or else as they are.

    Only free text may escape a plain character, such as a letter. A model does so only when the grammar has ruled out
    what it wanted, and then spells the rest in escapes too, which takes several times the tokens.
    """

    def __init__(self, lark: Lark, escaped: bool) -> None:
        self._lark = lark
        self._escaped = escaped
        self._characters: dict[characters.Ranges, str] = {}
        self._fixed: dict[str, str] = {}
        self._patterns: dict[Pattern, str] = {}

    def any_in(self, allowed: Text | Sequence[str]) -> str:
        return self.text(allowed) if isinstance(allowed, Text) else self.one_of(allowed)

    def one_of(self, texts: Sequence[str], levels: int = _TRIE_LEVELS) -> str:
        """Many texts share their starts, or the lexer would have to follow each of them through every token."""
        if len(texts) <= _TRIE_LEAF or not levels:
            return self._fixed_text(texts[0]) if len(texts) == 1 else any_of(map(self._fixed_text, texts))
        start = os.path.commonprefix(texts)  # noqa: RUF071
        at = len(start)
        endings = defaultdict(list)
        for text in texts:
            endings[text[at : at + 1]].append(text[at + 1 :])
        branches = (f"{self._fixed_text(first)} {self.one_of(rest, levels - 1)}" for first, rest in endings.items())
        return self._lark.terminal(f"{self._fixed_text(start)} {any_of(branches)}")

    def text(self, text: Text) -> str:
        wanted = [self._pattern(each) for each in text.patterns]
        unwanted = [self._pattern(each) for each in text.unless]
        if text.except_for:
            unwanted.append(self.one_of(text.except_for))
        if self._escaped and not (wanted or unwanted):
            return repeated(self._free_character, text.least, text.most)
        if text.least or text.most is not None or not wanted:
            wanted.append(repeated(self._character(characters.ALL), text.least, text.most))
        return all_of(*wanted, "~" + any_of(unwanted)) if unwanted else all_of(*wanted)

    @cached_property
    def _free_character(self) -> str:
        return self._lark.terminal(pattern(characters.in_json(characters.ALL, escaping_plain=True)))

    def _fixed_text(self, text: str) -> str:
        if text not in self._fixed:
            runs = _RUNS.findall(text) if self._escaped else []
            parts = [literal(run) if run else self._one_character(other) for run, other in runs]
            self._fixed[text] = self._lark.terminal(" ".join(parts) or literal(text))
        return self._fixed[text]

    def _one_character(self, character: str) -> str:
        return self._character(((ord(character), ord(character)),))

    def _character(self, ranges: characters.Ranges) -> str:
        if ranges not in self._characters:
            expression = characters.in_json(ranges) if self._escaped else characters.as_itself(ranges)
            self._characters[ranges] = self._lark.terminal(pattern(expression))
        return self._characters[ranges]

    @cached_property
    def _anything(self) -> str:
        return self._lark.terminal(self._character(characters.ALL) + "*")

    @cached_property
    def _any_bytes(self) -> str:
        return self._lark.terminal(ANY_BYTES)

    def _pattern(self, given: Pattern) -> str:
        """A pattern may match anywhere in a string."""
        if given not in self._patterns:
            rest = self._before(given.tree, _Rest(self._anything, self._anything))
            if rest.at_start == rest.later:
                definition = self._then(self._anything, rest.later)
            else:
                definition = self._either(
                    [rest.at_start, self._then(self._character(characters.ALL) + "+", rest.later)]
                )
            self._patterns[given] = self._lark.terminal(definition)
        return self._patterns[given]

    def _before(self, node: Node, rest: _Rest) -> _Rest:
        """Put a node before the rest. A look-ahead is then an intersection with it, which the lexer can compute."""
        if node is Anchor.START:
            return _Rest(rest.at_start, _NOTHING)
        if node is Anchor.END:
            return _Rest(self._ended(rest.at_start), self._ended(rest.later))
        if isinstance(node, LookAhead):
            ahead = self._before(node.group, _Rest(self._any_bytes, self._any_bytes))
            sign = "~" if node.negative else ""
            return _Rest(self._both(rest.at_start, sign + ahead.at_start), self._both(rest.later, sign + ahead.later))
        if isinstance(node, Group) and node.has_assertions:
            options = [self._sequence_before(option, rest) for option in node.options]
            return _Rest(self._either(each.at_start for each in options), self._either(each.later for each in options))
        plain = self._plain(node)
        if rest.at_start == rest.later:
            whole = self._then(plain, rest.later)
            return _Rest(whole, whole)
        nothing_read = self._then(all_of(plain, EMPTY), rest.at_start)
        something_read = self._then(all_of(plain, "~" + EMPTY), rest.later)
        return _Rest(self._either([nothing_read, something_read]), self._then(plain, rest.later))

    def _sequence_before(self, nodes: tuple[Node, ...], rest: _Rest) -> _Rest:
        end = len(nodes)
        for at in reversed(range(-1, end)):
            if at < 0 or has_assertions(nodes[at]):
                if at + 1 < end:
                    rest = self._before(Group((nodes[at + 1 : end],), has_assertions=False), rest)
                if at >= 0:
                    rest = self._before(nodes[at], rest)
                end = at
        return rest

    def _plain(self, node: Node) -> str:
        if isinstance(node, Character):
            return self._character(node.ranges)
        if isinstance(node, Repeat):
            return repeated(self._plain(node.item), node.least, node.most)
        assert isinstance(node, Group)
        return self._lark.terminal(" | ".join(" ".join(map(self._plain, option)) or EMPTY for option in node.options))

    def _then(self, first: str, rest: str) -> str:
        return _NOTHING if rest == _NOTHING else self._lark.terminal(f"{first} {rest}")

    def _both(self, rest: str, condition: str) -> str:
        return _NOTHING if rest == _NOTHING else self._lark.terminal(all_of(rest, condition))

    def _ended(self, rest: str) -> str:
        return EMPTY if rest in (self._anything, self._any_bytes) else self._both(rest, EMPTY)

    def _either(self, options: Iterable[str]) -> str:
        possible = [each for each in options if each != _NOTHING]
        return self._lark.terminal(any_of(possible)) if possible else _NOTHING


class TextMatcher:
    """Tests strings against a Text with the lexer that will enforce it, which never backtracks."""

    def __init__(self, text: Text, lark: Lark) -> None:
        """Write the text into an empty grammar. Raise GrammarError if it is too much for the lexer."""
        start = lark.terminal(f"{QUOTE} {Strings(lark, escaped=True).text(text)} {QUOTE}")
        self._matcher = LLMatcher(_byte_tokenizer(), lark.source(start), log_level=0, limits=_LIMITS)
        self._matcher.compute_bitmask()
        self.is_empty = self._matcher.get_error().startswith("NoExtension")
        if self._matcher.is_error() and not self.is_empty:
            raise GrammarError(_TOO_COMPLEX)

    def matches(self, value: str) -> bool:
        if self.is_empty:
            return False
        spelled = list(json.dumps(value, ensure_ascii=False).encode())
        matcher = self._matcher.deep_copy()
        matcher.compute_bitmask()  # Only a mask renews the lexer's fuel.
        taken = matcher.try_consume_tokens(spelled)
        if matcher.is_error():
            raise GrammarError(_TOO_COMPLEX)
        return taken == len(spelled)


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])
