"""The rule for a call's arguments, when the model writes each as a key and a bare value, in tags.

A string has no quotes there, so only the schema tells "1" from 1. Where it allows both, the text is a string unless it
is a scalar that the schema allows, or starts as one of its arrays or objects does.
"""

import json
import re
from collections import defaultdict
from dataclasses import dataclass

from ropeway.router.grammars.any_order import Punctuation, in_any_order
from ropeway.router.grammars.json_rules import UNWRITABLE_NAME, JsonRules, fixed_scalar, unordered
from ropeway.router.grammars.lark import ANY_BYTES, ANY_TEXT, GrammarError, Lark, all_of, any_of, literal, pattern
from ropeway.router.grammars.schemas.schema import Schema
from ropeway.router.grammars.schemas.shapes import ANY, Array, Choice, Constants, Object, Scalar, Shape
from ropeway.router.grammars.terminals.numbers import Number, number_rule
from ropeway.router.grammars.terminals.strings import Strings, Text
from ropeway.router.parsing.xml_arguments import PARAMETER_NAME, PYTHON_CONSTANTS, IsJson, Spellings
from ropeway.router.text.markup import FREE_TEXT_ONLY, SPACE, Elements

_FIRST_CHARACTERS = {Text: '"', Object: "{", Array: "[", Number: "-0123456789"}


@dataclass(frozen=True)
class _Value:
    """The shapes of a parameter, by how they are written."""

    texts: list[Text]
    words: list[str]
    numbers: list[Number]
    scalars: Constants
    containers: list[Array | Object]
    container_start: str  # A regular expression, or "" with no containers.

    @property
    def has_strings(self) -> bool:
        return bool(self.texts or self.words)

    @property
    def has_others(self) -> bool:
        return bool(self.numbers or self.scalars.values or self.containers)

    def is_json(self, text: str, value: object) -> bool:
        if not self.has_strings:
            return True
        if isinstance(value, list | dict):
            return bool(self.container_start and re.match(self.container_start, text))
        if text != text.strip() or not (value is None or isinstance(value, int | float)):
            return False
        # Beside integers, "1.0" is a string.
        constant = self.scalars.values.get((isinstance(value, bool), value), "")
        if constant == value and (isinstance(constant, float) or not isinstance(value, float)):
            return True
        if value is None or isinstance(value, bool):
            return False
        return any(each.has(value) and (isinstance(value, int) or not each.integer) for each in self.numbers)


class XmlRules:
    def __init__(self, lark: Lark, json_rules: JsonRules, tags: Elements) -> None:
        self.tags = tags
        self._lark = lark
        self._json_rules = json_rules
        self._strings = Strings(lark, escaped=False)
        self._values: dict[Choice, _Value] = {}
        self._rules: dict[Choice, str] = {}

    def spellings(self, schema: Schema) -> Spellings:
        """Tell the parser how to read each parameter, or raise GrammarError if it could not."""
        entries = [schema.members.entries(each) for each in schema.objects]
        unlisted = [value for each in entries for _, value in each.unlisted]
        typed = [value for value in unlisted if value is not ANY]
        listed = defaultdict(list)
        for each in entries:
            for name, value in each.listed.items():
                if not re.fullmatch(PARAMETER_NAME, name):
                    raise GrammarError(UNWRITABLE_NAME)
                listed[name].append(value)
        named = {
            name: self._reading(schema, values if len(values) == len(entries) else values + typed)
            for name, values in listed.items()
        }
        return Spellings(named, self._reading(schema, typed or [ANY]))

    def rule(self, schema: Schema) -> str:
        def entry(name: str | Text, value: Choice) -> str:
            if isinstance(name, str):
                key = self._strings.one_of([name])
            else:
                key = all_of(self._strings.text(name), pattern(PARAMETER_NAME))
            start = self._lark.lexeme(" ".join([literal(self.tags.key_start), key, literal(self.tags.key_end)]))
            return f"{start} {self._value_rule(schema, value)}"

        objects = [unordered(schema, schema.members.entries(each), entry) for each in schema.objects]
        return self._lark.rule(" | ".join(in_any_order(self._lark, each, Punctuation()) for each in objects))

    def _reading(self, schema: Schema, values: list[Choice]) -> IsJson | None:
        """`values` are what the branches of a union allow for one name. The parser does not know the branch."""
        values = [each for each in dict.fromkeys(values) if schema.is_possible(each)]
        if values == [ANY]:
            return _is_no_string
        merged = self._value(schema, values[0] if len(values) == 1 else Choice(tuple(values)))
        if len(values) > 1 and merged.has_strings and merged.has_others:
            root = schema.reader.document.root
            keywords = [each for each in root.children if each.key in ("anyOf", "oneOf", "patternProperties")]
            problem = "gives a parameter a string in one branch and another type in another: give them different names"
            schema.reader.cannot_enforce(keywords[0] if keywords else root, problem)
        return merged.is_json if merged.has_others else None

    def _value(self, schema: Schema, choice: Choice) -> _Value:
        if choice not in self._values:
            shapes = schema.shapes_of(choice)
            constants = [value for each in shapes if isinstance(each, Constants) for value in each.values.values()]
            schema.intersections.spend(len(constants))
            containers = [each for each in shapes if isinstance(each, Array | Object)]
            self._values[choice] = _Value(
                [each for each in shapes if isinstance(each, Text)],
                [each for each in constants if isinstance(each, str)],
                [each for each in shapes if isinstance(each, Number)],
                Constants.of(each for each in constants if not isinstance(each, str)),
                containers,
                "|".join(dict.fromkeys(_start_of(schema, each) for each in containers)),
            )
        return self._values[choice]

    def _value_rule(self, schema: Schema, choice: Choice) -> str:
        """Match a value and its closing tag. Scalars are one terminal with it, since a string may hold its start."""
        if choice in self._rules:
            return self._rules[choice]
        value = self._value(schema, Choice((Text(),)) if choice is ANY else choice)
        end = self.tags.value_end
        multiples = [each for each in value.numbers if each.multiple_of]
        bare = [*map(_scalar, value.scalars.values.values())]
        bare += [number_rule(self._lark, each) for each in value.numbers if not each.multiple_of]
        if value.has_strings:
            words = [self._strings.one_of(value.words)] if value.words else []
            strings = any_of([*map(self._strings.text, value.texts), *words])
            # The lexer must leave a string at once where the text starts as a value that needs rules of its own.
            starts = filter(None, [value.container_start, f"-?[0-9.]+{end[0]}" if multiples else ""])
            starts_no_value = "|".join([f"{ANY_TEXT}(?:{end}|{FREE_TEXT_ONLY})", *starts])
            ends_in_tag = ANY_TEXT + end.rstrip()  # A line break after such a value would complete the closing tag.
            excluded = any_of([f"{pattern(starts_no_value)} {ANY_BYTES}", pattern(ends_in_tag)])
            bare.append(all_of(strings, "~" + excluded))
        options = [self._lark.terminal(f"{any_of(bare)} {literal(end)}")] if bare else []
        for shape in [*value.containers, *multiples]:
            options.append(f"{self._json_rules.rule(schema, shape)} {literal(end)}")
        self._rules[choice] = self._lark.rule(" | ".join(options))
        return self._rules[choice]


def _is_no_string(text: str, value: object) -> bool:
    return not isinstance(value, str)


def _scalar(value: Scalar) -> str:
    assert not isinstance(value, str)
    return any_of([fixed_scalar(value), literal(str(value))]) if str(value) in PYTHON_CONSTANTS else fixed_scalar(value)


def _start_of(schema: Schema, container: Array | Object) -> str:
    """Match a container up to the character that tells it from a string such as "[draft]" or "{name}"."""
    if isinstance(container, Object):
        return rf'\{{{SPACE}(?:"|{SPACE}\}})'
    shapes = schema.shapes_of(schema.members.items(container).values[0])
    first = sorted({character for shape in shapes for character in _first_characters(shape)})
    return rf"\[{SPACE}(?:{'|'.join([*map(re.escape, first), SPACE + re.escape(']')])})"


def _first_characters(shape: Shape) -> str:
    if isinstance(shape, Constants):
        return "".join(json.dumps(each)[0] for each in shape.values.values())
    return _FIRST_CHARACTERS[type(shape)]
