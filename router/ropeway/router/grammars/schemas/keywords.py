"""What each keyword that limits one kind of value means, as a shape."""

import sys
from collections.abc import Callable
from math import inf, nextafter
from typing import Any

from ropeway.router.grammars.lark import GrammarError
from ropeway.router.grammars.schemas.document import Place
from ropeway.router.grammars.schemas.formats import format_pattern
from ropeway.router.grammars.schemas.shapes import Array, Object, Shape
from ropeway.router.grammars.terminals.numbers import Number, exactly
from ropeway.router.grammars.terminals.patterns import MAX_COUNT
from ropeway.router.grammars.terminals.strings import Text

_MAX_EXACT_BOUND = 10**40


def _count(place: Place) -> int:
    value = place.value
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 0 or value % 1:
        raise GrammarError("must be a whole number that is not negative")
    return min(int(value), MAX_COUNT)


def _most(place: Place) -> int | None:
    return None if _count(place) == MAX_COUNT else _count(place)


def _number(place: Place) -> float:
    value = place.value
    if isinstance(value, bool) or not isinstance(value, int | float) or abs(value) > sys.float_info.max:
        raise GrammarError("must be a number that fits a double")
    return value if abs(value) < _MAX_EXACT_BOUND else float(value)


def _exclusive(place: Place, inclusive: str, direction: int) -> float:
    """Return the nearest number within an exclusive bound. In draft 4, `true` makes the inclusive bound exclusive."""
    assert place.parent
    if isinstance(place.value, bool):
        if not (place.value and inclusive in place.parent.value):
            return -direction * inf
        place = place.parent[inclusive]
    bound = _number(place)
    if bound == direction * sys.float_info.max:
        raise GrammarError("leaves no double")
    return bound + direction if isinstance(bound, int) and abs(bound) >= 2**52 else nextafter(bound, direction * inf)


def _multiple(place: Place) -> Number:
    if _number(place) <= 0:
        raise GrammarError("must be above 0")
    return Number(multiple_of=exactly(_number(place)))


def _format(place: Place) -> Text | None:
    pattern = format_pattern(place.value)
    return Text(patterns=(pattern,)) if pattern else None


def _required(place: Place) -> Object:
    if not isinstance(place.value, list) or not all(isinstance(each, str) for each in place.value):
        raise GrammarError("must be a list of names")
    return Object(required=tuple(dict.fromkeys(place.value)))


def _items(place: Place) -> Array:
    """Before draft 2020-12, a list of `items` was the prefix, and `additionalItems` the rest."""
    schema = place.parent
    assert schema
    is_old = isinstance(schema.value.get("items"), list)
    prefix, rest = ("items", "additionalItems") if is_old else ("prefixItems", "items")
    if place.key == prefix:
        if not isinstance(place.value, list):
            raise GrammarError("must be a list of schemas")
        return Array(prefix=tuple((each,) for each in place.children))
    if place.key != rest:
        return Array()
    skipped: Any = schema.value.get(prefix)
    return Array(prefix=((),) * len(skipped) if isinstance(skipped, list) else (), rest=(place,))


LIMITS: dict[str, Callable[[Place], Shape | None]] = {
    "maximum": lambda place: Number(high=_number(place)),
    "minimum": lambda place: Number(low=_number(place)),
    "exclusiveMaximum": lambda place: Number(high=_exclusive(place, "maximum", -1)),
    "exclusiveMinimum": lambda place: Number(low=_exclusive(place, "minimum", 1)),
    "multipleOf": _multiple,
    "maxLength": lambda place: Text(most=_most(place)),
    "minLength": lambda place: Text(least=_count(place)),
    "format": _format,
    "prefixItems": _items,
    "items": _items,
    "additionalItems": _items,
    "maxItems": lambda place: Array(most=_most(place)),
    "minItems": lambda place: Array(least=_count(place)),
    "uniqueItems": lambda place: Array(unique=place) if place.value else None,
    "required": _required,
    "propertyNames": lambda place: Object(names=(place,)),
    "maxProperties": lambda place: Object(most=_most(place)),
    "minProperties": lambda place: Object(least=_count(place), least_at=place),
}

_AS_CASES = "write each case as a branch of anyOf"
# For each keyword that no grammar here enforces, what to write instead.
UNSUPPORTED = {
    "not": "list what is allowed, with enum, pattern or anyOf",
    "if": _AS_CASES,
    "dependencies": _AS_CASES,
    "dependentRequired": _AS_CASES,
    "dependentSchemas": _AS_CASES,
    "contains": "put that item first, with prefixItems and minItems",
    "unevaluatedItems": "use items",
    "unevaluatedProperties": "use additionalProperties",
    "$dynamicRef": "use $ref",
    "$recursiveRef": "use $ref",
}


def has_no_effect(keyword: str, schema: dict[str, Any]) -> bool:
    """Whether a keyword of UNSUPPORTED allows every value here."""
    value = schema[keyword]
    if keyword == "if":
        return "then" not in schema and "else" not in schema
    if keyword == "not":
        return value is False
    return keyword.startswith(("depend", "unevaluated")) and (value is True or value == {})
