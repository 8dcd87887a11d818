"""Decodes JSON that its type refuses only over a field that it lacks, or a whole number that is written as 3.0.

This is the slow path. It follows the type that the JSON is to be decoded as, so a schema or a call's arguments stay as
they are. A null counts as absent, since SDKs add nulls under names of their own.
"""

import re
from decimal import Decimal
from functools import cache
from typing import Any

import msgspec
from msgspec.inspect import IntType, ListType, StructType, Type, UnionType, type_info

from ropeway.router.api.http.unknown import UnknownFields

MAX_VALUES = 200_000
NULL = msgspec.Raw(b"null")
_MAY_BE_TIDIED = re.compile(r"Object contains unknown field|Expected `[^`]*\bint\b[^`]*`, got `float`")
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_SHORT_NUMBER = re.compile(rb"-?[\d.]{1,40}(?:[eE][+-]?\d{1,2})?")  # A longer one would be slow to make whole.
_type_info = cache(type_info)


def decode_tidied(path: str, raw: bytes | bytearray | msgspec.Raw, kind: Any, unknown: UnknownFields) -> Any:
    """Decode the JSON at `path` as the type `kind`. `unknown` meets each field that is neither known nor null."""
    try:
        return msgspec.json.decode(raw, type=kind)
    except msgspec.ValidationError as error:
        if not _MAY_BE_TIDIED.match(str(error)):
            raise
        whole = msgspec.json.decode(raw, type=msgspec.Raw)
        if not _has_few_values(bytes(whole)):
            raise
    tidied = _tidied(path, whole, _type_info(kind), unknown)
    return msgspec.json.decode(msgspec.json.encode(tidied), type=kind)


def count_strings(raw: bytes) -> int:
    """Counting quotes is far quicker than building that many objects. It misses at most half of them."""
    return (raw.count(b'"') - raw.count(b'\\"')) // 2


def _has_few_values(raw: bytes) -> bool:
    """The commas outside strings bound how many values valid JSON has, and counting them builds none."""
    if raw.count(b",") <= MAX_VALUES:
        return True
    return count_strings(raw) <= MAX_VALUES and _STRING.sub(b"", raw).count(b",") <= MAX_VALUES


def _tidied(path: str, raw: msgspec.Raw, kind: Type, unknown: UnknownFields) -> Any:
    """Return a value that encodes as `raw` does, but for its unknown fields and the form of its whole numbers."""
    first_byte = bytes(memoryview(raw)[:1])
    for option in kind.types if isinstance(kind, UnionType) else [kind]:
        if isinstance(option, ListType) and first_byte == b"[":
            items = enumerate(msgspec.json.decode(raw, type=list[msgspec.Raw]))
            return [_tidied(f"{path}[{index}]", item, option.item_type, unknown) for index, item in items]
        if isinstance(option, StructType) and first_byte == b"{":
            return _tidied_object(path, raw, option, unknown)
        if isinstance(option, IntType) and _SHORT_NUMBER.fullmatch(raw):
            number = Decimal(bytes(raw).decode())  # A float would round a large seed.
            return int(number) if number == int(number) else raw
    return raw


def _tidied_object(path: str, raw: msgspec.Raw, kind: StructType, unknown: UnknownFields) -> dict[str, Any]:
    types = {field.encode_name: field.type for field in kind.fields}
    kept = {}
    for name, value in msgspec.json.decode(raw, type=dict[str, msgspec.Raw]).items():
        if name in types:
            kept[name] = _tidied(f"{path}.{name}", value, types[name], unknown)
        elif value != NULL and kind.forbid_unknown_fields:
            unknown.meet(path, name, types)
    return kept
