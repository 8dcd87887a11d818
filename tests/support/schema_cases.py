"""Schemas as Pydantic and Zod write them, with valid values, and the many ways to spell a value in JSON."""

import enum
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import jsonschema
import regex
from pydantic import UUID4, BaseModel, ConfigDict, Field, HttpUrl, IPvAnyAddress, WithJsonSchema, create_model

ZOD = Path(__file__).parents[1] / "router/grammars/zod"


@dataclass(frozen=True)
class Case:
    name: str
    schema: dict
    values: list
    validate: Callable[[str], object]  # It is given JSON text, and raises if the type rejects it.


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "bleuté"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 20


class Person(BaseModel):
    name: str
    age: int | None = Field(None, ge=0, le=150)


class Lines(BaseModel):
    end_line: int | None = None
    start_line: int


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    tricks: set[str] = set()


class Comment(BaseModel):
    text: str
    replies: list["Comment"] = []


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")
    first_name: str = Field(alias="firstName")


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    id: int


class Point(NamedTuple):
    x: float
    y: float = 0


def decimal_of_pydantic_2_12(pattern, **limits):
    """That version describes a Decimal's string with look-aheads."""
    schema = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*" + pattern}]}
    return Annotated[Decimal, Field(**limits), WithJsonSchema(schema)]


PYDANTIC = {
    "text": (str, "José García", "94110", 'a "b" \\ / \r\n\x01\x7f 🙂', "", "True"),
    "text with an example": (Annotated[str, Field(json_schema_extra={"example": "x"})], "12", "a b"),
    "optional text": (str | None, None, "null island"),
    "short text": (Annotated[str, Field(min_length=1, max_length=3)], "🙂🙂🙂", "1"),
    "postcode": (Annotated[str, Field(pattern=r"^\d{5}(-\d{4})?$")], "94110", "94110-0001"),
    "any case": (Annotated[str, Field(pattern=r"(?i)^é[a-c]+\z")], "ÉaB"),
    "integer": (int, 0, -(10**25)),
    "bounded integer": (Annotated[int, Field(ge=1000, lt=2**64)], 1000, 2**64 - 1),
    "float": (float, -1.5, 3, 1e-9, 2.5e22),
    "rate": (Annotated[float, Field(gt=0, lt=1)], 1e-05, 0.999),
    "half steps": (Annotated[float, Field(ge=0, le=5, multiple_of=0.5)], 0, 4.5, 5.0),
    "flag": (bool, True, False),
    "optional flag": (bool | None, True, None),
    "decimal": (decimal_of_pydantic_2_12(r"\d*\.?\d*$"), 19.99, "+0.50", ".5"),
    "date": (date, "2024-02-29", "2000-02-29", "0001-01-01"),
    "datetime": (datetime, "2025-06-30T12:00:00.5+02:00"),
    "time": (time, "23:59:59Z"),
    "timedelta": (timedelta, "P3DT4H", "PT0.5S"),
    "uuid": (UUID, "0B7F9C1E-52d3-0a6b-0c0d-1e2f3a4b5c6d"),
    "uuid4": (UUID4, "0b7f9c1e-52d3-4a6b-9c0d-1e2f3a4b5c6d"),
    "ipv4": (IPv4Address, "192.0.2.1"),
    "ipv6": (IPv6Address, "::ffff:192.0.2.1", "2001:db8:0:0:1::"),
    "any address": (IPvAnyAddress, "::1", "192.0.2.1"),
    "path": (Path, "/tmp/é"),
    "enum": (Colour, "red", "bleuté"),
    "integer enum": (Level, 20),
    "optional enum": (Colour | None, "red", None),
    "optional literal": (Literal["fast"] | None, "fast", None),
    "mixed literal": (Literal["auto", 0, 0.5, False], "auto", 0, 0.5, False),
    "one or many": (str | list[str], "a", "[x] done", ["a", "ü"]),
    "text or mapping": (str | dict[str, int], "{name}", {"a": 1}),
    "list": (Annotated[list[int], Field(min_length=1, max_length=3)], [1], [1, 1, 2]),
    "set": (set[str], [], ["b", "é", "a"]),
    "set of integers": (Annotated[frozenset[int], Field(min_length=1)], [3, 1]),
    "set of an enum": (Annotated[set[Colour], Field(min_length=2)], ["bleuté", "red"]),
    "tuple": (tuple[int, str], [1, "a"]),
    "named tuple": (Point, [1.5], [1, 2]),
    "mapping": (dict[str, list[float]], {}, {"é": [1.0], "": []}),
    "mapping by enum": (dict[Colour, int], {"bleuté": 1, "red": 2}, {}),
    "mapping by integer enum": (dict[Level, str], {"20": "a"}),
    "mapping by uuid": (dict[UUID, bool], {"0b7f9c1e-52d3-4a6b-9c0d-1e2f3a4b5c6d": True}),
    "anything": (Any, {"a": [None, 1e-3]}, "words", 7),
    "person": (Person, {"name": "José García"}, {"age": 30, "name": "Zoë"}),
    "lines": (list[Lines], [{"start_line": 10, "end_line": 20}, {"start_line": 1}]),
    "pet": (Annotated[Cat | Dog, Field(discriminator="kind")], {"tricks": ["sit"], "kind": "dog"}, {"kind": "cat"}),
    "union of models": (Person | Lines, {"start_line": 1}, {"name": "a"}),
    "thread": (Comment, {"replies": [{"replies": [], "text": "b"}], "text": "a"}),
    "closed": (Closed, {"firstName": "Åsa"}),
    "open": (Open, {"more": {"é": 1}, "id": 1}),
    "price": (decimal_of_pydantic_2_12(r"\d*\.?\d{0,2}0*$", decimal_places=2), "+1.50", 3),
    "url": (HttpUrl, "https://user@example.org/a?b=c#d"),
}
# These validators ask for more than their schemas say: few decimals in a number, and a scheme or a host that is usable.
STRICTER_THAN_THEIR_SCHEMAS = {"pydantic price", "pydantic url", "zod url"}


def pydantic_cases():
    for name, (kind, *values) in PYDANTIC.items():
        yield _of_model(name, create_model("Answer", value=(kind, ...)), [{"value": each} for each in values])


def seeded_pydantic_cases(count):
    for seed in range(count):
        model, *values = _composed(random.Random(seed), depth=2)
        yield _of_model(f"seeded {seed}", model, values)


def zod_cases():
    for row in map(json.loads, (ZOD / "schemas.jsonl").read_text().splitlines()):
        validator = validator_of(row["schema"])
        yield Case(
            f"zod {row['name']}", row["schema"], row["values"], lambda text, v=validator: v.validate(json.loads(text))
        )


def validator_of(schema):
    """The jsonschema package's, with patterns as JavaScript reads them."""

    def pattern(validator, expression, instance, schema):
        flags = 0 if r"\p" in expression else regex.ASCII
        if isinstance(instance, str) and not regex.search(
            regex.sub(r"\$(?=$|[|)])", r"\\Z", expression), instance, flags
        ):
            yield jsonschema.ValidationError(f"{instance!r} does not match {expression}")

    draft = jsonschema.validators.validator_for(schema)
    return jsonschema.validators.extend(draft, {"pattern": pattern})(schema)


def _of_model(name, model, values):
    for value in values:
        model.model_validate_json(json.dumps(value))
    return Case(f"pydantic {name}", model.model_json_schema(), values, model.model_validate_json)


def _composed(dice, depth):
    if not depth:
        return dice.choice(list(PYDANTIC.values()))
    fields, values = {}, [{}, {}]
    for name in ("id", "größe", "note"):
        kind, *examples = _composed(dice, dice.randrange(depth))
        is_list, is_optional = dice.random() < 0.25, dice.random() < 0.5
        fields[name] = (list[kind] if is_list else kind, None if is_optional else ...)
        for value in values:
            if not is_optional or dice.random() < 0.7:
                value[name] = examples if is_list else dice.choice(examples)
    return create_model(f"Model{dice.randrange(10**6)}", **fields), *values


def shuffled(dice, value):
    if isinstance(value, dict):
        return {name: shuffled(dice, value[name]) for name in dice.sample(list(value), len(value))}
    return [shuffled(dice, each) for each in value] if isinstance(value, list) else value


def spelled(dice, value):
    """JSON in a random order of keys and layout, with a random escape for any character that encoders escape."""
    layout = dice.choice([{}, {"indent": 2}, {"indent": "\t"}, {"separators": (",", ":")}])

    def escaped(character):
        if regex.fullmatch("[ -~]", character) and character not in "\"\\/<>&'+=`":
            return character
        units = character.encode("utf-16-be").hex()
        long = "".join(r"\u" + dice.choice([str.upper, str.lower])(unit) for unit in regex.findall("....", units))
        usual = json.dumps(character, ensure_ascii=False)[1:-1]
        return dice.choice([usual, usual, long, r"\/" if character == "/" else usual])

    text = json.dumps(shuffled(dice, value), **layout)
    return regex.sub(r'"(?:[^"\\]|\\.)*"', lambda string: f'"{"".join(map(escaped, json.loads(string[0])))}"', text)
