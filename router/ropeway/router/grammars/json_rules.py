"""The rules for a schema's values, written as JSON in any order of keys."""

import json
from collections.abc import Callable, Collection

from ropeway.router.grammars.any_order import Punctuation, Unordered, in_any_order, listed
from ropeway.router.grammars.lark import EMPTY, Lark, literal, pattern, repeated
from ropeway.router.grammars.schemas.members import Entries, Items
from ropeway.router.grammars.schemas.schema import Part, Schema
from ropeway.router.grammars.schemas.shapes import Array, Choice, Constants, Object, Scalar
from ropeway.router.grammars.terminals.numbers import Number, fixed_number, number_rule
from ropeway.router.grammars.terminals.strings import QUOTE, Strings, Text
from ropeway.router.text.markup import SPACE

MAX_EARLY_NAMES = 3
UNWRITABLE_NAME = "a name in properties cannot be written in this model's format for calls"


class JsonRules:
    """Writes the schemas of one grammar, which share the rules of the parts that they share.

    If the model has not been shown the schemas, names that an object does not list must wait for the required ones,
    except for a few where the schema asks for them. The model would otherwise write names of its own for ever.
    """

    def __init__(self, lark: Lark, shown: bool) -> None:
        self._lark = lark
        self._shown = shown
        self._strings = Strings(lark, escaped=True)
        self._names: dict[Part, str] = {}
        self._undefined: list[tuple[str, Choice | Array | Object]] = []
        self._colon = lark.lexeme(pattern(f"{SPACE}:{SPACE}"))
        comma = lark.lexeme(pattern(f"{SPACE},{SPACE}"))
        self._braces, self._brackets = (
            Punctuation(lark.lexeme(pattern(opening + SPACE)), comma, lark.lexeme(pattern(SPACE + closing)))
            for opening, closing in ((r"\{", r"\}"), (r"\[", r"\]"))
        )

    def rule(self, schema: Schema, part: Part) -> str:
        """Return the name that matches a possible part of a schema."""
        name = self._name(part)
        while self._undefined:
            reserved, each = self._undefined.pop()
            self._lark.define(reserved, self._definition(schema, each))
        return name

    def _name(self, part: Part) -> str:
        """A part with members only gets its name here, since they may lead back to it."""
        if isinstance(part, Choice) and len(part.options) == 1 and not isinstance(part.options[0], Choice):
            part = part.options[0]
        if part not in self._names:
            if isinstance(part, Constants):
                self._names[part] = self._constants(part.values.values())
            elif isinstance(part, Number):
                self._names[part] = self._lark.rule(number_rule(self._lark, part))
            elif isinstance(part, Text):
                self._names[part] = self._lark.lexeme(self._string(part))
            else:
                self._names[part] = self._lark.reserve()
                self._undefined.append((self._names[part], part))
        return self._names[part]

    def _constants(self, values: Collection[Scalar]) -> str:
        options = [self._scalar(each) for each in values if not isinstance(each, str)]
        if strings := [each for each in values if isinstance(each, str)]:
            options.append(self._string(strings))
        return self._lark.lexeme(" | ".join(options))

    def _scalar(self, value: float | None) -> str:
        return fixed_scalar(value)

    def _string(self, allowed: Text | list[str]) -> str:
        return f"{QUOTE} {self._strings.any_in(allowed)} {QUOTE}"

    def _definition(self, schema: Schema, part: Choice | Array | Object) -> str:
        if isinstance(part, Choice):
            return " | ".join(self._name(each) for each in part.options if schema.is_possible(each))
        if isinstance(part, Array):
            return self._array(schema, schema.members.items(part))
        entries = schema.members.entries(part)
        most_early = None if self._shown else MAX_EARLY_NAMES if entries.invites_unlisted else 0
        return in_any_order(self._lark, unordered(schema, entries, self._entry, most_early), self._braces)

    def _entry(self, name: str | Text, value: Choice) -> str:
        key = self._constants([name]) if isinstance(name, str) else self._name(name)
        return f"{key} {self._colon} {self._name(value)}"

    def _array(self, schema: Schema, items: Items) -> str:
        marks = self._brackets
        if items.each_once:
            values = [self._constants([each]) for each in items.each_once.values.values()]
            return in_any_order(self._lark, Unordered(optional=values, least=items.least, most=items.most), marks)
        names = []
        for value in items.values:
            if not schema.is_possible(value):
                break
            names.append(self._name(value))
        prefix, rest = names[: len(items.prefix)], names[len(items.prefix) :]
        if not prefix:
            return listed(rest[0] if rest else None, items.least, items.most, marks)
        following = EMPTY
        if rest:
            most = None if items.most is None else items.most - len(prefix)
            following = repeated(f"{marks.separator} {rest[0]}", max(items.least - len(prefix), 0), most)
        for index in reversed(range(len(prefix))):
            item = f"({marks.separator if index else ''} {prefix[index]} {following})"
            following = self._lark.rule(item if index < items.least else f"{item}?")
        return f"{marks.opening} {following} {marks.closing}"


def fixed_scalar(value: float | None) -> str:
    return literal(json.dumps(value)) if value is None or isinstance(value, bool) else fixed_number(value)


def unordered(
    schema: Schema, entries: Entries, entry: Callable[[str | Text, Choice], str], most_early: int | None = None
) -> Unordered:
    """Return the entries of an object that can be given, each as `entry` writes it from its name and its value."""
    return Unordered(
        [entry(name, value) for name, value in entries.required.items()],
        [entry(name, value) for name, value in entries.optional.items() if schema.is_possible(value)],
        [entry(names, value) for names, value in entries.unlisted if schema.is_possible(value)],
        entries.least,
        entries.most,
        most_early,
    )
