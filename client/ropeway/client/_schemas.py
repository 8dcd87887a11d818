"""JSON Schemas as callers give them: as text, as a dict, or as a Python type that can also read the answer."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

from ropeway.client._errors import InvalidAnswer

if TYPE_CHECKING:
    from pydantic import TypeAdapter

Schema: TypeAlias = str | Mapping[str, Any] | type[Any]
Parsed = TypeVar("Parsed")

_CACHED_TYPES = 256
_SHOWN_ERRORS = 3


def schema_text(schema: Any) -> str:
    """Return a schema as JSON text. Raises ValueError, with a cause that can follow the schema's name."""
    if isinstance(schema, str):
        try:
            document = json.loads(schema)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"is not JSON ({error})") from None
        bare = _unwrapped(document)
        return schema if bare is document else json_text(bare)
    if isinstance(schema, Mapping | bool | list | int | float):
        return json_text(_unwrapped(schema))
    try:
        return _schema_of(schema)
    except (TypeError, NameError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"is not a schema, nor a type that has one ({reason})") from None


def json_text(value: Any) -> str:
    """Keeps the order of keys, which is the order in which a model sees a tool's parameters."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_as_dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot be written as JSON ({error})") from None


def parse(text: str, kind: type[Parsed], what: str) -> Parsed:
    """No error quotes the text, because errors get logged."""
    from pydantic import ValidationError

    try:
        return cast(Parsed, _adapter(cast(Any, kind)).validate_json(text))
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, each['loc'])) or 'the whole'}: {each['msg']}" for each in error.errors()]
        raise InvalidAnswer(f"cannot read {what} as {error.title}: {'; '.join(faults[:_SHOWN_ERRORS])}") from None


def _as_dict(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def _unwrapped(schema: Any) -> Any:
    """Take a schema out of OpenAI's wrappers. Their keys are no keywords, so as a schema one would allow anything."""
    for key in ("response_format", "json_schema", "schema"):
        if isinstance(schema, Mapping) and key in schema and schema.get("type", "json_schema") == "json_schema":
            schema = schema[key] if schema.keys() <= {key, "type", "name", "description", "strict"} else schema
    if not isinstance(schema, Mapping | bool):
        raise ValueError('must be a JSON object, such as {"type": "string"}')
    return schema


@lru_cache(_CACHED_TYPES)
def _adapter(kind: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter  # Late, so that only programs that pass a type wait for it.

    return TypeAdapter(kind)


@lru_cache(_CACHED_TYPES)
def _schema_of(kind: Any) -> str:
    from ropeway.client._type_schemas import ForGeneration

    return json_text(_adapter(kind).json_schema(schema_generator=ForGeneration))
