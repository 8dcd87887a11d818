"""The normal form of a schema: a choice among shapes, each of one kind of value.

An array or an object names its members' schemas by their places, and they are read only when needed. So a recursive
schema has a finite form, and a definition is read once however often it is used.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from ropeway.router.grammars.schemas.document import Place
from ropeway.router.grammars.terminals.numbers import Number
from ropeway.router.grammars.terminals.strings import Pattern, Text

Scalar: TypeAlias = bool | int | float | str | None
Places: TypeAlias = tuple[Place, ...]  # A value must match the schemas at all of them.


@dataclass(frozen=True, eq=False)
class Constants:
    values: dict[tuple[bool, Scalar], Scalar]  # The keys tell true from 1, but not 1 from 1.0.

    @staticmethod
    def of(values: Iterable[Scalar]) -> "Constants":
        return Constants({(isinstance(each, bool), each): each for each in values})


@dataclass(frozen=True, eq=False)
class Array:
    prefix: tuple[Places, ...] = ()
    rest: Places = ()
    least: int = 0
    most: int | None = None
    unique: Place | None = None  # Its `uniqueItems`.

    def item(self, index: int) -> Places:
        return self.prefix[index] if index < len(self.prefix) else self.rest


@dataclass(frozen=True)
class Properties:
    """What one schema says of an object's values. `additional` is for the names that this schema does not match."""

    listed: dict[str, Place] | None = None
    patterns: dict[Pattern, Place] = field(default_factory=dict)
    additional: Place | None = None


@dataclass(frozen=True, eq=False)
class Object:
    properties: tuple[Properties, ...] = ()
    required: tuple[str, ...] = ()
    names: Places = ()
    least: int = 0
    most: int | None = None
    least_at: Place | None = None  # Its `minProperties`.
    closed: bool = False  # Set to rule out the names that no schema lists.


Shape: TypeAlias = Constants | Number | Text | Array | Object


@dataclass(frozen=True, eq=False)
class Choice:
    """Choices stay nested, since flattening each link of a chain of them would take quadratic time."""

    options: tuple["Shape | Choice", ...]


TYPES: dict[str, Shape] = {
    "null": Constants.of([None]),
    "boolean": Constants.of([True, False]),
    "integer": Number(integer=True),
    "number": Number(),
    "string": Text(),
    "array": Array(),
    "object": Object(),
}
ANY = Choice(tuple(shape for name, shape in TYPES.items() if name != "integer"))
NOTHING = Choice(())


def kind_of(value: Scalar) -> type[Shape]:
    """Return the kind of shape whose keywords apply to a value."""
    if isinstance(value, str):
        return Text
    return Constants if value is None or isinstance(value, bool) else Number
