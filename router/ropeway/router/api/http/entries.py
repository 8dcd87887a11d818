"""Reads a list in which each object's `type` says what it is: a history's items, a message's blocks, or tools."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from ropeway.router.api.http.failures import MAX_QUOTED, Refusal, missing
from ropeway.router.api.http.fields import NULL, Fields, check_empty_objects

# For each type or pattern of types, the class to decode it as, or else why it is refused. The first match counts.
Kinds = Mapping[str, type | str]


class Entry(msgspec.Struct, forbid_unknown_fields=True, kw_only=True, gc=False):
    """The base of the classes in `Kinds`."""

    type: str | None = None


class _Peek(msgspec.Struct, gc=False):
    type: str | None = None
    text: msgspec.Raw = NULL
    content: msgspec.Raw = NULL


def is_string(raw: bytes | msgspec.Raw) -> bool:
    return bytes(memoryview(raw)[:1]) == b'"'


def read_entries(fields: Fields, name: str, raw: bytes | msgspec.Raw, kinds: Kinds) -> Iterator[tuple[str, Any]]:
    """Yield each entry's path and value. One with no type has the type "". One of an unknown type is ignored.

    An entry that holds words is never ignored, since the answer would then be to another question.
    """
    check_empty_objects(name, raw)
    peeks: list[_Peek] = fields.decode(name, raw, list[_Peek])
    for index, (peek, each) in enumerate(zip(peeks, fields.decode(name, raw, list[msgspec.Raw]), strict=True)):
        source = f"{name}[{index}]"
        param = f"{source}.type"
        given = (peek.type or "")[:MAX_QUOTED]
        kind = kinds.get(given) or next((kinds[pattern] for pattern in kinds if fnmatchcase(given, pattern)), None)
        if isinstance(kind, type):
            yield source, fields.decode(source, each, kind)
        elif not given:
            raise missing(param)
        elif kind or peek.text != NULL or peek.content != NULL:
            reason = f"supported: {kind}" if kind else "known"
            raise Refusal(f'{param} is "{given}", which is not {reason}', param, "invalid_value")
        else:
            fields.unknown.meet_type(param, given, kinds)
