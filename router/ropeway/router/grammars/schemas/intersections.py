"""Intersects shapes, and counts the work, since a small schema can have exponentially many combinations."""

from dataclasses import replace

from ropeway.router.grammars.lark import GrammarError, Lark
from ropeway.router.grammars.schemas.shapes import ANY, TYPES, Array, Choice, Constants, Object, Scalar, Shape, kind_of
from ropeway.router.grammars.terminals.numbers import Multiples, Number, common_multiple
from ropeway.router.grammars.terminals.patterns import parse_pattern
from ropeway.router.grammars.terminals.strings import Pattern, Text, TextMatcher

STEPS_FOR_A_REQUEST = 20_000  # Each character of its schemas adds one more.
_MATCHER_STEPS = 8
_FAILURE_STEPS = 1000  # The lexer gives up only after a lot of work.
_LARGE_CLASS_STEPS = 200
_GRAMMAR_BYTES_FOR_A_STEP = 64
_REMAINDERS_FOR_A_STEP = 16


class TooComplex(Exception):
    """A schema has used up its steps. No one keyword is at fault."""


class Intersections:
    """Serves all the schemas of one request."""

    def __init__(self) -> None:
        self._steps = STEPS_FOR_A_REQUEST
        self._multiples = Multiples()
        self._patterns: dict[str, Pattern] = {}
        self._matchers: dict[Text, TextMatcher] = {}
        self._known: dict[tuple[Shape, Shape], Shape | None] = {}
        self._flat: dict[Choice, list[Shape]] = {}

    def grant(self, steps: int) -> None:
        self._steps = max(self._steps, 0) + steps

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise TooComplex

    def pattern(self, source: str) -> Pattern:
        if source not in self._patterns:
            self._patterns[source] = Pattern(parse_pattern(source, lambda: self.spend(_LARGE_CLASS_STEPS)))
        return self._patterns[source]

    def shapes_of(self, choice: Choice) -> list[Shape]:
        if choice not in self._flat:
            seen: dict[Shape | Choice, None] = {}
            pending: list[Shape | Choice] = [choice]
            while pending:
                each = pending.pop()
                if isinstance(each, Choice) and each not in seen:
                    self.spend(len(each.options))
                    pending += reversed(each.options)
                seen[each] = None
            self._flat[choice] = [each for each in seen if not isinstance(each, Choice)]
        return self._flat[choice]

    def of_choices(self, first: Choice, second: Choice) -> Choice:
        if first is ANY or second is ANY:
            return second if first is ANY else first
        pairs = (self.of_shapes(one, other) for one in self.shapes_of(first) for other in self.shapes_of(second))
        return Choice(tuple(dict.fromkeys(filter(None, pairs))))

    def of_shapes(self, first: Shape, second: Shape) -> Shape | None:
        """Return None if no value has both shapes, as far as that shows without reading their members."""
        self.spend(1)
        if (first, second) not in self._known:
            self._known[first, second] = self._intersection(first, second)
        return self._known[first, second]

    def narrowed(self, choice: Choice, limit: Shape) -> Choice:
        """Apply a keyword to the values of its own kind, and leave the others as they are."""
        shapes: list[Shape | None] = []
        for shape in self.shapes_of(choice):
            if isinstance(shape, Constants):
                self.spend(len(shape.values))
                values = shape.values.values()
                kept = [each for each in values if kind_of(each) is not type(limit) or self.has(limit, each)]
                shapes.append(Constants.of(kept) if kept else None)
            else:
                shapes.append(self.of_shapes(shape, limit) if type(shape) is type(limit) else shape)
        return Choice(tuple(filter(None, shapes)))

    def has(self, shape: Shape, value: Scalar) -> bool:
        if isinstance(shape, Constants):
            return (isinstance(value, bool), value) in shape.values
        if isinstance(shape, Number):
            return isinstance(value, int | float) and not isinstance(value, bool) and shape.has(value)
        if not (isinstance(shape, Text) and isinstance(value, str)):
            return False
        if shape.patterns or shape.unless or shape.except_for:
            self.spend(1 + len(value) // 8)
            return self._matcher(shape).matches(value)
        return shape.least <= len(value) and (shape.most is None or len(value) <= shape.most)

    def _intersection(self, first: Shape, second: Shape) -> Shape | None:
        if isinstance(second, Constants) and not (isinstance(first, Constants) and _is_smaller(first, second)):
            first, second = second, first
        if isinstance(first, Constants):
            self.spend(len(first.values))
            kept = [each for each in first.values.values() if self.has(second, each)]
            return Constants.of(kept) if kept else None
        if isinstance(first, Number) and isinstance(second, Number):
            number = _numbers(first, second)
            if number and number.multiple_of:
                self.spend(_MATCHER_STEPS + self._multiples.add(number) // _REMAINDERS_FOR_A_STEP)
            return number
        if isinstance(first, Number) or isinstance(second, Number | Constants) or type(first) is not type(second):
            return None
        if second in TYPES.values():
            return first
        if first in TYPES.values() and not isinstance(first, Text):
            return second
        least = max(first.least, second.least)
        most = min((each.most for each in (first, second) if each.most is not None), default=None)
        if most is not None and least > most:
            return None
        if isinstance(first, Text) and isinstance(second, Text):
            return self._texts(replace(first, least=least, most=most), second)
        if isinstance(first, Array) and isinstance(second, Array):
            length = max(len(first.prefix), len(second.prefix))
            prefix = tuple(first.item(index) + second.item(index) for index in range(length))
            self.spend(sum(map(len, prefix)) + len(first.rest) + len(second.rest))
            return Array(prefix, first.rest + second.rest, least, most, first.unique or second.unique)
        assert isinstance(first, Object)
        assert isinstance(second, Object)
        properties, names = first.properties + second.properties, first.names + second.names
        required = tuple(dict.fromkeys(first.required + second.required))
        self.spend((len(properties) + len(names) + len(required)) // 8)
        if most is not None and len(required) > most:
            return None
        return Object(properties, required, names, least, most, (first if first.least == least else second).least_at)

    def _texts(self, first: Text, second: Text) -> Text | None:
        patterns = tuple(dict.fromkeys(first.patterns + second.patterns))
        unless, except_for = first.unless + second.unless, first.except_for + second.except_for
        text = Text(first.least, first.most, patterns, unless, except_for)
        may_be_empty = patterns or unless or (except_for and text.most is not None)
        return None if may_be_empty and self._matcher(text).is_empty else text

    def _matcher(self, text: Text) -> TextMatcher:
        if text not in self._matchers:
            lark = Lark()
            try:
                self._matchers[text] = TextMatcher(text, lark)
            except GrammarError:
                self.spend(_FAILURE_STEPS)
                raise
            finally:
                self.spend(_MATCHER_STEPS + lark.bytes // _GRAMMAR_BYTES_FOR_A_STEP)
        return self._matchers[text]


def _is_smaller(first: Constants, second: Constants) -> bool:
    return len(first.values) < len(second.values)


def _numbers(first: Number, second: Number) -> Number | None:
    multiple = first.multiple_of or second.multiple_of
    if first.multiple_of and second.multiple_of:
        multiple = common_multiple(first.multiple_of, second.multiple_of)
    number = Number(max(first.low, second.low), min(first.high, second.high), first.integer or second.integer, multiple)
    return None if number.is_empty else number
