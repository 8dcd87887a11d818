"""Parses a schema's `pattern` into a tree.

The syntax and the meaning are JavaScript's, as JSON Schema has it. The spellings of Python and Rust are read too where
they do not clash, since Pydantic passes a pattern on as it was written.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

import regex

from ropeway.router.grammars.lark import GrammarError
from ropeway.router.grammars.terminals import characters
from ropeway.router.grammars.terminals.characters import Ranges, complement, of_characters, union

MAX_PATTERN_CHARACTERS = 1 << 16
MAX_GROUP_DEPTH = 50
MAX_COUNT = 1 << 30

_LARGE_CLASS = 128  # Above so many characters, finding their other cases is slow.
_LINE_ENDS = of_characters("\n\r\u2028\u2029")
_CLASSES = {
    "d": ((0x30, 0x39),),
    "w": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "s": union([*_LINE_ENDS, *of_characters(" \t\v\f\xa0\u1680\u202f\u205f\u3000\ufeff"), (0x2000, 0x200A)]),
}
_CONTROLS = {"0": "\0", "a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_HEX = "[0-9a-fA-F]"


class Anchor(Enum):
    START = auto()
    END = auto()


@dataclass(frozen=True)
class Character:
    ranges: Ranges


@dataclass(frozen=True)
class Group:
    options: tuple[tuple["Node", ...], ...]  # Each is a sequence.
    has_assertions: bool  # Whether an anchor or a look-ahead is anywhere within.


@dataclass(frozen=True)
class Repeat:
    item: Character | Group  # It has no assertions.
    least: int
    most: int | None


@dataclass(frozen=True)
class LookAhead:
    group: Group
    negative: bool


Node: TypeAlias = Anchor | Character | Group | Repeat | LookAhead


def parse_pattern(source: str, on_large_class: Callable[[], None] = lambda: None) -> Group:
    """Raise GrammarError if the pattern is malformed, or needs more than a regular language.

    `on_large_class` is called before each class that takes far more work than its few characters suggest.
    """
    if len(source) > MAX_PATTERN_CHARACTERS:
        raise GrammarError(f"has {len(source)} characters; the limit is {MAX_PATTERN_CHARACTERS}")
    return _Parser(source, on_large_class).group(depth=0)


def has_assertions(node: Node) -> bool:
    return isinstance(node, Anchor | LookAhead) or (isinstance(node, Group) and node.has_assertions)


class _Parser:
    def __init__(self, source: str, on_large_class: Callable[[], None]) -> None:
        self._source = source
        self._on_large_class = on_large_class
        self._at = 0
        self._flags = ""

    def group(self, depth: int, flags: str = "") -> Group:
        """Read up to and including the closing parenthesis, or at depth 0 to the end."""
        if depth > MAX_GROUP_DEPTH:
            raise GrammarError(f"has groups more than {MAX_GROUP_DEPTH} deep; write it with fewer")
        outer_flags = self._flags
        self._flags += flags
        options: list[list[Node]] = [[]]
        while not self._take(r"\)" if depth else r"\Z"):
            if self._take(r"\|"):
                options.append([])
            elif added := self._take(r"\(\?([isu]+)\)"):
                self._flags = "".join({*self._flags, *added[1]})
            else:
                options[-1].append(self._quantified(self._atom(depth)))
        self._flags = outer_flags
        return Group(tuple(map(tuple, options)), any(has_assertions(node) for option in options for node in option))

    def _take(self, expression: str) -> re.Match[str] | None:
        match = re.compile(expression, re.DOTALL).match(self._source, self._at)
        if match:
            self._at = match.end()
        return match

    def _malformed(self) -> GrammarError:
        return GrammarError(f"is not a regular expression that can be read, at character {self._at + 1}")

    def _atom(self, depth: int) -> Node:
        if plain := self._take(r"[^\\^$.|?*+()[]"):
            return self._character(of_characters(plain[0]))
        if anchor := self._take(r"(\^|\\A)|\$|\\[zZ]"):
            return Anchor.START if anchor[1] else Anchor.END
        if self._take(r"\."):
            return self._character(() if "s" in self._flags else _LINE_ENDS, negated=True)
        if bracket := self._take(r"\[(\^?)"):
            return self._character(self._bracketed(), negated=bool(bracket[1]))
        if look := self._take(r"\(\?([=!])"):
            return LookAhead(self.group(depth + 1), negative=look[1] == "!")
        if self._take(r"\(\?<[=!]|\\[bB1-9k]|\(\?P="):
            raise GrammarError("has a look-behind, a word boundary or a back-reference; write it without")
        if opening := self._take(r"\((?:\?([isu]*):|\?P?<\w+>|(?!\?))"):
            return self.group(depth + 1, opening[1] or "")
        if self._take(r"\\"):
            return self._character(self._escaped())
        raise self._malformed()

    def _quantified(self, atom: Node) -> Node:
        quantifier = self._take(r"(?:([*+?])|\{(?=,?[0-9])([0-9]{0,20})(,?)([0-9]{0,20})\})\??")
        if quantifier is None:
            return atom
        sign, first, comma, second = quantifier.groups()
        if sign:
            least, most = int(sign == "+"), 1 if sign == "?" else None
        else:
            least = int(first or 0)
            most = (int(second) if second else None) if comma else least
        if max(least, most or 0) > MAX_COUNT or (most is not None and most < least):
            raise self._malformed()
        if isinstance(atom, Character | Group) and not has_assertions(atom):
            return Repeat(atom, least, most)
        if (least, most) != (0, 1):
            raise GrammarError("repeats an anchor or a look-ahead; write that once, as in ^(?!.*word)")
        return Group(((atom,), ()), has_assertions=True)

    def _character(self, ranges: Ranges, negated: bool = False) -> Character:
        if "i" in self._flags:
            if sum(high - low for low, high in ranges) > _LARGE_CLASS:
                self._on_large_class()
            ranges = characters.in_either_case(ranges)
        return Character(characters.within(complement(ranges) if negated else ranges, characters.ALL))

    def _bracketed(self) -> Ranges:
        # A `]` that comes first ends the class in JavaScript, and is one of its members in Python and Rust.
        ranges = list(of_characters("]")) if self._take(r"\](?=[^[\]]{0,256}\])") else []
        while not self._take(r"\]"):
            member = self._member()
            if _is_one(member) and self._take(r"-(?!\]|\\[dDwWsSpP])"):
                last = self._member()
                if not _is_one(last) or last < member:
                    raise self._malformed()
                member = ((member[0][0], last[0][0]),)
            ranges += member
        return union(ranges)

    def _member(self) -> Ranges:
        if posix := self._take(r"\[:[a-z]{1,6}:\]"):
            return characters.within(self._named_class(f"[{posix[0]}]"), ((0, 0x7F),))
        if self._take(r"\\"):
            return self._escaped()
        if plain := self._take("."):
            return of_characters(plain[0])
        raise self._malformed()

    def _escaped(self) -> Ranges:
        """Read what follows a backslash."""
        if letter := self._take("[dwsDWS]"):
            ranges = _CLASSES[letter[0].lower()]
            return complement(ranges) if letter[0].isupper() else ranges
        if name := self._take(r"[pP](?:[A-Z]|\{[\w= ]{1,64}\})"):
            return self._named_class("\\" + name[0])
        if pair := self._take(rf"u([dD][89abAB]{_HEX}{{2}})\\u([dD][c-fC-F]{_HEX}{{2}})"):
            return of_characters(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        if code := self._take(rf"[xu]\{{({_HEX}{{1,6}})\}}|x({_HEX}{{2}})|u({_HEX}{{4}})|U({_HEX}{{8}})"):
            point = int(code[code.lastindex or 0], 16)
            return ((point, point),)
        if octal := self._take("0[0-7]{1,2}"):
            return of_characters(chr(int(octal[0], 8)))
        if control := self._take("c([A-Za-z])"):
            return of_characters(chr(ord(control[1]) % 32))
        if single := self._take("[0abfnrtv]|[^0-9A-Za-z]"):
            return of_characters(_CONTROLS.get(single[0], single[0]))
        raise self._malformed()

    def _named_class(self, expression: str) -> Ranges:
        self._on_large_class()
        try:
            return characters.of_class(expression)
        except regex.error:
            raise self._malformed() from None


def _is_one(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]
