"""Typed values out of config.json."""

import json
import math
from collections.abc import Mapping
from typing import Any

from ropeway.kernels.interface import UnsupportedError


def number(settings: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = settings.get(key, default)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise UnsupportedError(f"config.json: {key} is {json.dumps(value)}, but must be a positive number")
    return float(value)


def size(settings: Mapping[str, Any], key: str, default: int | None = None) -> int:
    if not (value := number(settings, key, default)).is_integer():
        raise UnsupportedError(f"config.json: {key} is {value}, but must be a whole number")
    return int(value)


def table(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Without its nulls."""
    if not isinstance(value := settings.get(key, {}), dict):
        raise UnsupportedError(f"config.json: {key} is {json.dumps(value)}, but must be an object")
    return {name: each for name, each in value.items() if each is not None}
