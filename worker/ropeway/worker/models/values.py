"""Typed values out of config.json."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from ropeway.kernels.errors import UnsupportedError

Settings = Mapping[str, Any]

MAX_LAYERS = 4096
_LARGEST_NUMBER = 1e38  # About float32's.


def require(settings: Settings, **implemented: list[Any]) -> None:
    """For settings that change the arithmetic: each has one of the values listed, or is left out."""
    for key, values in implemented.items():
        if key in settings and settings[key] not in values:
            choices = " or ".join(map(json.dumps, values)) or "none"
            raise UnsupportedError(f"config.json: {key} is {json.dumps(settings[key])}; supported: {choices}")


def refuse(key: str, value: Any, wanted: str) -> NoReturn:
    raise UnsupportedError(f"config.json: {key} is {json.dumps(value)}, but must be {wanted}")


def number(settings: Settings, key: str, default: float | None = None) -> float:
    value: Any = settings.get(key, default)
    if type(value) not in (int, float) or not 0 < value < _LARGEST_NUMBER:
        refuse(key, value, "a positive number")
    return float(value)


def size(
    settings: Settings, key: str, default: int | None = None, *, minimum: int = 1, maximum: int = 2**31 - 1
) -> int:
    value: Any = settings.get(key, default)
    if type(value) not in (int, float) or not minimum <= value <= maximum or value % 1:
        refuse(key, value, f"a whole number from {minimum} to {maximum}")
    return int(value)


def flag(settings: Settings, key: str, default: bool = False) -> bool:
    if (value := settings.get(key, default)) not in (True, False):
        refuse(key, value, "true or false")
    return bool(value)


def listed(settings: Settings, key: str) -> list[Any]:
    if not isinstance(value := settings.get(key, []), list):
        refuse(key, value, "a list")
    return value


def table(settings: Settings, key: str) -> dict[str, Any]:
    """Without its nulls."""
    if not isinstance(value := settings.get(key, {}), dict):
        refuse(key, value, "an object")
    return {name: each for name, each in value.items() if each is not None}
