"""Sets of characters, and the regular expressions that match one of them as itself or as JSON may escape it."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cache, lru_cache

import regex

Ranges = tuple[tuple[int, int], ...]  # Of code points, inclusive, in order and apart.

_LAST = 0x10FFFF
ALL: Ranges = ((0, 0xD7FF), (0xE000, _LAST))  # Half of a surrogate pair is no character.
_UNESCAPED: Ranges = ((0x20, 0x21), (0x23, 0x5B), (0x5D, _LAST))
_SOMETIMES_ESCAPED = "\"&'+/<=>\\`"  # The other printable ASCII characters are plain: no encoder escapes them.
_ESCAPED_BY_ENCODERS: Ranges = ((0, 0x1F), *((ord(each), ord(each)) for each in _SOMETIMES_ESCAPED), (0x7F, 0xFFFF))
PLAIN_RUN = f"(?:(?![{re.escape(_SOMETIMES_ESCAPED)}])[ -~])+"
_SHORT_ESCAPES = {'"': '"', "\\": r"\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return tuple(merged)


def complement(ranges: Ranges) -> Ranges:
    starts = [0, *(high + 1 for _, high in ranges)]
    ends = [*(low - 1 for low, _ in ranges), _LAST]
    return tuple((low, high) for low, high in zip(starts, ends, strict=True) if low <= high)


def within(ranges: Ranges, limits: Ranges) -> Ranges:
    overlaps = ((max(low, start), min(high, end)) for start, end in limits for low, high in ranges)
    return tuple((low, high) for low, high in overlaps if low <= high)


def of_characters(characters: str) -> Ranges:
    return union((ord(each), ord(each)) for each in characters)


@lru_cache(256)
def of_class(expression: str) -> Ranges:
    """Return what a class of the regex package matches, such as a Unicode property, or raise regex.error."""
    return tuple((run.start(), run.end() - 1) for run in regex.finditer(f"{expression}+", _every_code_point()))


def in_either_case(ranges: Ranges) -> Ranges:
    cased = _cased()
    points = (point for low, high in ranges for point in cased[bisect_left(cased, low) : bisect_right(cased, high)])
    return union([*ranges, *of_characters("".join(chr(point).swapcase() for point in points))])


def as_itself(ranges: Ranges) -> str:
    items = "".join(_shown(low) if low == high else f"{_shown(low)}-{_shown(high)}" for low, high in ranges)
    return f"[{items}]" if ranges else r"[^\s\S]"


def in_json(ranges: Ranges, escaping_plain: bool = False) -> str:
    """Return a regular expression for the ways to write one of the characters in a JSON string."""
    escapes = [letter for each, letter in _SHORT_ESCAPES.items() if within(ranges, ((ord(each), ord(each)),))]
    if basic := within(ranges, ((0, 0xFFFF),) if escaping_plain else _ESCAPED_BY_ENCODERS):
        escapes.append("u" + _hexadecimal(basic, 4))
    for low, high in within(ranges, ((0x10000, _LAST),)):
        for first, second in _surrogates(low - 0x10000, high - 0x10000):
            escapes.append(rf"u{_hexadecimal((first,), 4)}\\u{_hexadecimal((second,), 4)}")
    unescaped = as_itself(within(ranges, _UNESCAPED))
    return rf"{unescaped}|\\(?:{'|'.join(escapes)})" if escapes else unescaped


def _shown(point: int) -> str:
    return chr(point) if re.fullmatch("[0-9A-Za-z]", chr(point)) else rf"\x{{{point:x}}}"


def _hexadecimal(ranges: Ranges, digits: int) -> str:
    """Return a regular expression for the numbers in the ranges, written with so many digits in either case."""
    size = 16 ** (digits - 1)
    leading: dict[Ranges, str] = {}  # The first digits, by what may follow them.
    for digit in range(ranges[0][0] // size, ranges[-1][1] // size + 1):
        start = digit * size
        if rest := tuple((low - start, high - start) for low, high in within(ranges, ((start, start + size - 1),))):
            leading[rest] = leading.get(rest, "") + (f"{digit:x}{digit:X}" if digit > 9 else str(digit))
    options = [f"[{first}]{_hexadecimal(rest, digits - 1) if digits > 1 else ''}" for rest, first in leading.items()]
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"


def _surrogates(low: int, high: int) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """Split offsets beyond U+FFFF into pairs of ranges, one for each half of a surrogate pair."""
    first, last = 0xD800 + (low >> 10), 0xD800 + (high >> 10)
    start, end = 0xDC00 + low % 1024, 0xDC00 + high % 1024
    if first == last or (start, end) == (0xDC00, 0xDFFF):
        return [((first, last), (start, end))]
    between = [((first + 1, last - 1), (0xDC00, 0xDFFF))] if last - first > 1 else []
    return [((first, first), (start, 0xDFFF)), *between, ((last, last), (0xDC00, end))]


@cache
def _every_code_point() -> str:
    return "".join(map(chr, range(_LAST + 1)))


@cache
def _cased() -> list[int]:
    others = ((point, chr(point).swapcase()) for point in range(0x20000))
    return [point for point, other in others if len(other) == 1 and other != chr(point)]
