"""The terminals for numbers. llguidance's own have no exponents within a range, so a model could not write 1e-5."""

import json
import re
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from math import ceil, floor, gcd, inf, lcm

from ropeway.router.grammars.lark import GrammarError, Lark, all_of, any_of, check, pattern

# The lexer may search every remainder of a multiple, and its fuel does not limit that. Each takes about 500 bytes.
MAX_REMAINDERS = 99_999
MAX_REMAINDERS_IN_ALL = 200_000
_MAX_SHORTENED_REMAINDERS = 999  # A multiple with more must be written with all of its decimals, or none.

_INTEGER = "(?:0|[1-9][0-9]*)"
_FRACTION = r"(?:\.[0-9]+)?"
# Beyond these, a double would be 0 or infinite.
_EXPONENT = r"[eE](?:[+-]?0*(?:[12]?[0-9]?[0-9]|30[0-8])|-0*(?:3[01][0-9]|32[0-3]))"
_TOO_MANY_DIGITS = "has too many digits: use a number of up to five digits, or a power of ten"
_MULTIPLE = re.compile(r'"multipleOf"\s*:\s*([0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?)')
_MAX_COMBINED_DIGITS = 2**16 - 1
_MAX_EXACT = 2**53  # llguidance keeps a multiple's bounds as doubles, and so would round a larger integer.


@dataclass(frozen=True)
class Number:
    """The numbers from `low` to `high`, both included."""

    low: float = -inf
    high: float = inf
    integer: bool = False
    multiple_of: Fraction | None = None

    @property
    def step(self) -> Fraction | None:
        if self.integer:
            return Fraction(self.multiple_of.numerator if self.multiple_of else 1)
        return self.multiple_of

    @property
    def is_empty(self) -> bool:
        if self.step is None or inf in (-self.low, self.high):
            return self.low > self.high
        return ceil(exactly(self.low) / self.step) > floor(exactly(self.high) / self.step)

    def has(self, value: float) -> bool:
        return self.low <= value <= self.high and not (self.step and exactly(value) % self.step)


def exactly(value: float) -> Fraction:
    """Return the number as it was written, so that 0.1 is a tenth."""
    return Fraction(repr(value))


def number_rule(lark: Lark, number: Number) -> str:
    """Return a terminal, or for a multiple a rule, since only llguidance's own schemas can describe one."""
    if number.multiple_of:
        return _multiple_rule(lark, number)
    if (number.low, number.high) == (-inf, inf):
        return lark.terminal(pattern(f"-?{_INTEGER}" + ("" if number.integer else f"{_FRACTION}(?:{_EXPONENT})?")))
    signs = []
    if number.high >= 0:
        signs.append(_magnitudes(lark, number.low, number.high, number.integer))
    if number.low <= 0:
        signs.append('"-" ' + _magnitudes(lark, -number.high, -number.low, number.integer))
    if number.has(0) and not number.integer:
        signs.append(pattern(rf"0(?:\.0+)?{_EXPONENT}"))
    return lark.terminal(any_of(signs))


class Multiples:
    """Limits the multiples of one grammar."""

    def __init__(self) -> None:
        self._steps: set[Fraction] = set()
        self._remainders = 0

    def add(self, number: Number) -> int:
        """Return how many remainders the lexer may search for a multiple, or raise GrammarError."""
        assert number.step
        remainders = sum(map(_remainders, _steps_by_decimals(number.step)))
        lark = Lark()
        try:
            check(lark.source(number_rule(lark, number)))
        except (GrammarError, OverflowError):
            raise GrammarError(_TOO_MANY_DIGITS) from None
        if number.step not in self._steps:
            if self._remainders + remainders > MAX_REMAINDERS_IN_ALL:
                raise GrammarError("is one too many with so many digits: use fewer such numbers, or shorter ones")
            self._steps.add(number.step)
            self._remainders += remainders
        return remainders


def check_multiples_in(grammar: str) -> None:
    """Raise GrammarError if the schemas of a Lark grammar, which llguidance reads itself, may have a costly multiple.

    Any two may be combined, and llguidance multiplies their digits in 32 bits to do so.
    """
    unescaped = re.sub(r"\\u00([4-7][0-9a-fA-F])", lambda escape: chr(int(escape[1], 16)), grammar)
    values = map(float, _MULTIPLE.findall(unescaped) if "%json" in grammar else ())
    common, scale = None, 1
    for step in (exactly(each) for each in values if 0 < each < inf):
        common = common_multiple(common or step, step)
        while scale % step.denominator:
            scale *= 10
        if common * scale > _MAX_COMBINED_DIGITS:
            problem = f"without its decimal point, their common multiple is over {_MAX_COMBINED_DIGITS}"
            raise GrammarError(f"the multipleOf values of %json have too many digits: {problem}")


def common_multiple(first: Fraction, second: Fraction) -> Fraction:
    return Fraction(lcm(first.numerator, second.numerator), gcd(first.denominator, second.denominator))


def _remainders(step: Fraction) -> int:
    while step.denominator > 1:
        step *= 10
    remainders = 1 if str(step).rstrip("0") == "1" else int(step)
    if remainders > MAX_REMAINDERS:
        raise GrammarError(_TOO_MANY_DIGITS)
    return remainders


def fixed_number(value: float) -> str:
    if isinstance(value, int):
        return pattern(str(value))
    decimal = Decimal(repr(value)).normalize()
    power = decimal.adjusted()
    exponent = f"[eE]{'-' if power < 0 else '[+]?'}0*{abs(power)}"
    return pattern(f"{_with_zeros(decimal)}|{_with_zeros(decimal.scaleb(-power))}{exponent}")


def _with_zeros(decimal: Decimal) -> str:
    whole, _, fraction = f"{decimal:f}".partition(".")
    return rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(?:\.0+)?"


def _multiple_rule(lark: Lark, number: Number) -> str:
    step = number.step
    assert step
    shorter = (replace(number, multiple_of=each) for each in _steps_by_decimals(step)[1:])
    options = [_multiples(each) for each in (number, *(each for each in shorter if not each.is_empty))]
    schema = {"anyOf": options, "x-guidance": {"whitespace_flexible": False}}
    zeros = "" if number.integer or step.denominator > 1 else " " + pattern(r"\.0+") + "?"
    return lark.rule(f"%json {json.dumps(schema)}{zeros}")


def _steps_by_decimals(step: Fraction) -> list[Fraction]:
    """Return a step, and then the steps of its multiples that have fewer decimals.

    llguidance wants all of a step's decimals, so that for 0.25 it allows 2.50, but 2.5 only as a multiple of 0.5.
    """
    steps = [step]
    if 1 < _remainders(step) <= _MAX_SHORTENED_REMAINDERS:
        unit = Fraction(1, 10)
        while (shorter := common_multiple(step, unit)) != step:
            steps.append(shorter)
            unit /= 10
    return steps


def _multiples(number: Number) -> dict[str, object]:
    step = number.step
    assert step
    schema: dict[str, object] = {"type": "integer" if number.integer else "number", "multipleOf": float(step)}
    if number.low > -inf:
        schema["minimum"] = float(ceil(exactly(max(number.low, -_MAX_EXACT)) / step) * step)
    if number.high < inf:
        schema["maximum"] = float(floor(exactly(min(number.high, _MAX_EXACT)) / step) * step)
    return schema


def _magnitudes(lark: Lark, low: float, high: float, integer: bool) -> str:
    """Match the numbers with no sign within the bounds. One with an exponent has one digit before its point."""
    parts = [pattern(_INTEGER if integer else f"{_INTEGER}{_FRACTION}|[1-9]{_FRACTION}{_EXPONENT}")]
    if low > 0:
        parts.append(_above(lark, ceil(exactly(low)) if integer else low, or_equal=True))
    if high < inf:
        parts.append("~" + _above(lark, floor(exactly(high)) if integer else high, or_equal=False))
    return all_of(*parts)


def _above(lark: Lark, bound: float, or_equal: bool) -> str:
    """Match the magnitudes above a bound: those of a higher power of ten, and those of the same with higher digits."""
    if not bound:
        return pattern(".*[1-9].*")
    decimal = Decimal(repr(bound))
    power = decimal.adjusted()
    digits = ".*" if or_equal else r"[0.]*[1-9].*"
    for digit in map(int, reversed("".join(map(str, decimal.as_tuple().digits)).rstrip("0"))):
        digits = rf"(?:{digit}\.?{digits}" + (f"|[{digit + 1}-9].*)" if digit < 9 else ")")
    if power >= 0:
        higher = [pattern(rf"[1-9][0-9]{{{power + 1},}}{_FRACTION}|.*[eE]\+?0*{_integers_above(power)}")]
        same = rf"[1-9][0-9]{{{power}}}{_FRACTION}|.*[eE]{r'[+]' if power else '[+-]'}?0*{power}"
    else:
        higher = [
            pattern("[1-9][0-9.]*" + (rf"|0\.0{{0,{-power - 2}}}[1-9][0-9]*" if power < -1 else "")),
            all_of(pattern(".*[eE].*"), "~" + pattern(f".*[eE]-0*{_integers_above(-power - 1)}")),
        ]
        same = rf"0\.0{{{-power - 1}}}[1-9][0-9]*|.*[eE]-0*{-power}"
    return lark.terminal(any_of([*higher, all_of(pattern(same), pattern(f"[0.]*{digits}"))]))


def _integers_above(bound: int) -> str:
    digits = str(bound)
    options = [f"[1-9][0-9]{{{len(digits)},}}"]
    for at, digit in enumerate(map(int, digits)):
        if digit < 9:
            options.append(f"{digits[:at]}[{digit + 1}-9][0-9]{{{len(digits) - at - 1}}}")
    return f"(?:{'|'.join(options)})"
