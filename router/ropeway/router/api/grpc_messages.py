"""Parses gRPC messages within a bound on memory. Two bytes on the wire can become a hundred once they are parsed."""

from typing import TypeVar

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message

from ropeway.router.errors import InvalidRequest

Request = TypeVar("Request", bound=Message)

MAX_PARSED_BYTES = 64 << 20
# These are upper estimates. An array grows by doubling, and what it outgrows is not freed.
_FIELD_BYTES = 64
_MESSAGE_BYTES = 192
_PACKED_FACTOR = 8
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_LENGTHS = {1: 8, 5: 4}  # By wire type.


def parse(kind: type[Request], data: bytes) -> Request:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise _malformed(kind) from None


def parse_large(kind: type[Request], data: bytes) -> tuple[Request, int]:
    """Return a message and about how much memory it takes, or refuse it unparsed if that is over the limit."""
    try:
        size = _parsed_size(kind.DESCRIPTOR, data)  # type: ignore[arg-type]
    except IndexError:
        raise _malformed(kind) from None
    if size > MAX_PARSED_BYTES:
        raise InvalidRequest(f"the message has too many fields or ids: it would take over {MAX_PARSED_BYTES} bytes")
    return parse(kind, data), size


def _malformed(kind: type[Message]) -> InvalidRequest:
    return InvalidRequest(f"the message is not a {kind.__name__}, or its text is not UTF-8")


def _parsed_size(root: Descriptor, data: bytes) -> int:
    """Walk the fields until the limit is passed. protobuf has no way to count them without building them."""
    size = 0
    messages = [(root, 0, len(data))]
    while messages:
        descriptor, at, end = messages.pop()
        while at < end and size <= MAX_PARSED_BYTES:
            tag, at = _varint(data, at)
            wire_type = tag & 7
            length = _FIXED_LENGTHS.get(wire_type, 0)
            if wire_type == _VARINT:
                _, at = _varint(data, at)
            elif wire_type == _LENGTH_DELIMITED:
                length, at = _varint(data, at)
            if at + length > end:
                raise IndexError(at + length)
            field = descriptor.fields_by_number.get(tag >> 3) if wire_type == _LENGTH_DELIMITED else None
            if field is None or field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES):
                size += _FIELD_BYTES + length
            elif field.message_type is None:
                size += _FIELD_BYTES + _PACKED_FACTOR * length
            elif field.message_type.GetOptions().map_entry:
                size += _MESSAGE_BYTES + length
            else:
                size += _MESSAGE_BYTES
                messages.append((field.message_type, at, at + length))
            at += length
    return size


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """Return a number, and the offset after it."""
    value = 0
    for offset in range(10):
        byte = data[start + offset]
        value |= (byte & 0x7F) << 7 * offset
        if byte < 0x80:
            return value, start + offset + 1
    raise IndexError(start)
