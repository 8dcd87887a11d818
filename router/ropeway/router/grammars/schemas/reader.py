"""Reads the schema at a place into a choice of shapes, one keyword at a time, so that each can fail alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ropeway.router.grammars.lark import GrammarError
from ropeway.router.grammars.schemas.document import Document, Place
from ropeway.router.grammars.schemas.intersections import Intersections
from ropeway.router.grammars.schemas.keywords import LIMITS, UNSUPPORTED, has_no_effect
from ropeway.router.grammars.schemas.shapes import (
    ANY,
    NOTHING,
    TYPES,
    Array,
    Choice,
    Constants,
    Object,
    Places,
    Properties,
    Scalar,
    Shape,
)
from ropeway.router.grammars.terminals.strings import Text

_COMBINATIONS = ("allOf", "anyOf", "oneOf")
_CONTRADICTION = "leaves no value that the keywords beside it allow"


class KeywordError(Exception):
    """A keyword of a strict schema cannot be enforced."""


class Reader:
    """With `strict`, a keyword that cannot be enforced raises KeywordError. Without, it is skipped and listed."""

    def __init__(self, schema: Any, intersections: Intersections, strict: bool) -> None:
        self.document = Document(schema)
        self.strict = strict
        self.skipped: dict[Place, None] = {}
        self.contradiction = ""  # The first that was met. It may be why the schema has no value.
        self.exclusive: list[tuple[Place, list[Choice]]] = []  # Each `oneOf` that was read as an `anyOf`.
        self._intersections = intersections
        self._choices: dict[Place, Choice] = {}
        self._conjunctions: dict[frozenset[Place], Choice] = {}

    def cannot_enforce(self, keyword: Place, reason: str) -> None:
        if self.strict:
            raise KeywordError(f"{keyword.pointer[-300:]} {reason}")
        self.skipped[keyword] = None

    def read(self, places: Places) -> Choice:
        key = frozenset(places)
        self._intersections.spend(len(places))
        if key not in self._conjunctions:
            choice = ANY
            for place in dict.fromkeys(places):
                with self._enforcing(place):
                    choice = self._intersections.of_choices(choice, self._choice_at(place))
            self._conjunctions[key] = choice
        return self._conjunctions[key]

    @contextmanager
    def _enforcing(self, keyword: Place) -> Iterator[None]:
        try:
            yield
        except GrammarError as error:
            self.cannot_enforce(keyword, str(error))

    def _choice_at(self, start: Place) -> Choice:
        """Read what a schema combines before the schema. A chain of references is too long for Python's stack."""
        begun = set()
        pending = [start]
        while pending:
            place = pending[-1]
            if place in self._choices:
                pending.pop()
            elif place in begun:
                self._choices[place] = self._read(pending.pop())
            else:
                begun.add(place)
                pending += [each for each in self._combined_by(place) if each not in begun]
        return self._choices[start]

    def _combined_by(self, place: Place) -> list[Place]:
        if not isinstance(place.value, dict):
            return []
        combined = [each for keyword in _COMBINATIONS if keyword in place.value for each in place[keyword].children]
        target = self.document.target_of(place["$ref"]) if "$ref" in place.value else None
        return [*combined, target] if target else combined

    def _read(self, place: Place) -> Choice:
        schema = place.value
        if schema is False or (isinstance(schema, dict) and _allows_all(schema.get("not"))):
            return NOTHING
        if not isinstance(schema, dict):
            if schema is not True:
                self.cannot_enforce(place, "must be a schema, which is an object, true or false")
            return ANY
        choice = ANY
        for keyword in filter(schema.__contains__, ("type", "const", "enum", *LIMITS, "pattern")):
            with self._enforcing(place[keyword]):
                choice = self._limited(choice, place[keyword])
        if schema.keys() & {"properties", "patternProperties", "additionalProperties"}:
            choice = self._intersections.narrowed(choice, Object((self._properties(place),)))
        for keyword in filter(schema.__contains__, ("$ref", *_COMBINATIONS)):
            with self._enforcing(place[keyword]):
                choice = self._combined(choice, place[keyword])
        for keyword in filter(schema.__contains__, UNSUPPORTED):
            if not has_no_effect(keyword, schema):
                self.cannot_enforce(place[keyword], f"is not supported: {UNSUPPORTED[keyword]}")
        return choice

    def _limited(self, choice: Choice, keyword: Place) -> Choice:
        intersections = self._intersections
        if keyword.key == "type":
            limited = _types(keyword.value)
        elif keyword.key in ("const", "enum"):
            limited = intersections.of_choices(choice, _enumerated(keyword))
        else:
            limit = LIMITS.get(str(keyword.key), self._matching)(keyword)
            limited = intersections.narrowed(choice, limit) if limit else choice
        if choice.options and not limited.options:
            if not self.strict:  # It is surely a mistake, and would keep the model from giving the value at all.
                raise GrammarError(_CONTRADICTION)
            self.contradiction = self.contradiction or f"{keyword.pointer[-300:]} {_CONTRADICTION}"
        return limited

    def _matching(self, keyword: Place) -> Text:
        if not isinstance(keyword.value, str):
            raise GrammarError("must be a string")
        return Text(patterns=(self._intersections.pattern(keyword.value),))

    def _properties(self, place: Place) -> Properties:
        listed = self._by_name(place, "properties")
        additional = place["additionalProperties"] if "additionalProperties" in place.value else None
        patterns = {}
        for source, each in (self._by_name(place, "patternProperties") or {}).items():
            try:
                pattern = self._intersections.pattern(source)
                self._intersections.of_shapes(Text(), Text(patterns=(pattern,)))
                patterns[pattern] = each
            except GrammarError as error:
                self.cannot_enforce(place["patternProperties"], f"has a pattern that {error}")
                if additional:  # It cannot be told which names that one is for.
                    self.skipped[additional] = None
                additional = Place(True)
        return Properties(listed, patterns, additional)

    def _by_name(self, place: Place, keyword: str) -> dict[str, Place] | None:
        if keyword not in place.value:
            return None
        if not isinstance(place.value[keyword], dict):
            self.cannot_enforce(place[keyword], "must map names to schemas")
            return None
        return {str(each.key): each for each in place[keyword].children}

    def _combined(self, choice: Choice, keyword: Place) -> Choice:
        intersect: Callable[[Choice, Choice], Choice] = self._intersections.of_choices
        if keyword.key == "$ref":
            target = self.document.target_of(keyword)
            if target is None:
                raise GrammarError("leads to no place in this schema: put what it refers to in $defs")
            return intersect(choice, self._already_read(target))
        if not isinstance(keyword.value, list) or not keyword.value:
            raise GrammarError("must be a list of schemas")
        branches = [self._already_read(each) for each in keyword.children]
        if keyword.key == "allOf":
            for branch in branches:
                choice = intersect(choice, branch)
            return choice
        if (tag := _discriminator(keyword)) is not None:
            choice = self._intersections.narrowed(choice, Object(required=(tag,)))
        branches = [intersect(choice, branch) for branch in branches]
        if keyword.key == "oneOf":
            self.exclusive.append((keyword, branches))
        return ANY if ANY in branches else _either(branches)

    def _already_read(self, place: Place) -> Choice:
        if place not in self._choices:
            raise GrammarError("leads back to itself: put the $ref within a property or an item")
        return self._choices[place]


def _allows_all(schema: Any) -> bool:
    return schema is True or schema == {}


def _types(value: Any) -> Choice:
    names = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) and name in TYPES for name in names):
        raise GrammarError(f"must name some of {', '.join(TYPES)}")
    return Choice(tuple(TYPES[name] for name in dict.fromkeys(names)))


def _enumerated(keyword: Place) -> Choice:
    if keyword.key == "enum" and not isinstance(keyword.value, list):
        raise GrammarError("must be a list")
    values = keyword.value if keyword.key == "enum" else [keyword.value]

    def fixed(value: Any) -> Place:
        return Place({"const": value}, keyword)

    scalars = [each for each in values if not isinstance(each, list | dict)]
    shapes: list[Shape] = [Constants.of(scalars)] if scalars else []
    for value in values:
        if isinstance(value, list):
            shapes.append(Array(tuple((fixed(each),) for each in value), least=len(value), most=len(value)))
        elif isinstance(value, dict):
            listed = {name: fixed(each) for name, each in value.items()}
            shapes.append(Object((Properties(listed, additional=Place(False)),), required=tuple(value)))
    return Choice(tuple(shapes))


def _discriminator(keyword: Place) -> str | None:
    """A union's tag must be given, even if each branch has a default for it, or no reader could choose the branch."""
    assert keyword.parent
    discriminator = keyword.parent.value.get("discriminator")
    name = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    return name if isinstance(name, str) else None


def _either(branches: list[Choice]) -> Choice:
    """Join the branches that are one constant each, so that a long list of them is one terminal."""
    values: list[Scalar] = []
    others = []
    for branch in branches:
        only = branch.options[0] if len(branch.options) == 1 else None
        if isinstance(only, Constants) and len(only.values) == 1:
            values += only.values.values()
        elif branch.options:
            others.append(branch)
    return Choice((*others, Constants.of(values)) if values else tuple(others))
