"""A JSON object whose values are decoded only when asked for, each as one type.

Decoding holds the GIL, on any thread. Skipping is quick and builds nothing, so a body cannot pause the router with
millions of values that nothing will use.
"""

from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import msgspec

from ropeway.router.api.http.failures import MAX_QUOTED, Refusal, TooLong, missing
from ropeway.router.api.http.tidying import NULL as NULL
from ropeway.router.api.http.tidying import count_strings, decode_tidied
from ropeway.router.api.http.unknown import UnknownFields
from ropeway.router.api.http.unsupported import not_supported
from ropeway.router.text.prompt import MAX_CHAT_MESSAGES

MAX_VALUE_BYTES = 1 << 20
MAX_STRINGS = 20 * MAX_CHAT_MESSAGES
Count = Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)]
_MAX_MODEL_BYTES = 4096


class Fields:
    def __init__(self, values: dict[str, bytes], unknown: UnknownFields) -> None:
        self.raw = values  # The JSON of each value. A null counts as absent.
        self.unknown = unknown

    def get(self, name: str, kind: Any, default: Any = None, bulk: bool = False) -> Any:
        """Decode a value as the type `kind`. Only a `bulk` value, the prompt or the messages, may be large."""
        raw = self.raw.get(name)
        if raw is None:
            return default
        if len(raw) > MAX_VALUE_BYTES and not bulk:
            message = f"{name} has {len(raw)} bytes; the limit is {MAX_VALUE_BYTES}"
            raise TooLong(message, name) if name == "tools" else Refusal(message, name, "invalid_value")
        return self.decode(name, raw, kind)

    def decode(self, name: str, raw: bytes | msgspec.Raw, kind: Any) -> Any:
        """Decode the JSON of the parameter `name`, which may lie within another, as the type `kind`."""
        try:
            return decode_tidied(name, raw, kind, self.unknown)
        except UnicodeError:
            raise Refusal(f"{name} is not valid UTF-8", name, "invalid_value") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise _bad_value(name, bytes(raw), error) from None

    def model(self) -> str:
        """Return the name in `model`. No value is refused here, since a router may answer to any."""
        raw = self.raw.get("model", b'""')[:_MAX_MODEL_BYTES]
        try:
            return msgspec.json.decode(raw, type=str)
        except (msgspec.DecodeError, UnicodeError):
            return raw.decode(errors="replace")

    def is_one_of(self, name: str, values: Iterable[Any]) -> bool:
        return len(self.raw.get(name, b"")) <= 256 and self.get(name, Any) in values

    def input(self, name: str) -> bytes:
        """Return the JSON of the prompt or the messages, having checked that it is there and cheap enough to decode."""
        if name not in self.raw:
            raise missing(name)
        raw = self.raw[name]
        if count_strings(raw) > MAX_STRINGS:
            raise TooLong(f"{name} holds more than {MAX_STRINGS} keys and strings", name)
        return raw


def json_text(name: str, raw: bytes | msgspec.Raw) -> str:
    """Return JSON that is passed on undecoded, such as a schema, as one line of text. A null gives an empty string."""
    try:
        text = msgspec.json.format(raw, indent=0).decode()
    except UnicodeError:
        raise Refusal(f"{name} is not valid UTF-8", name, "invalid_value") from None
    except RecursionError:
        raise Refusal(f"{name} is nested too deeply", name, "invalid_value") from None
    return "" if text == "null" else text


def check_entries(name: str, count: int) -> None:
    if count > MAX_CHAT_MESSAGES:
        raise TooLong(f"{name} has {count} entries; the limit is {MAX_CHAT_MESSAGES}", name)


def check_empty_objects(name: str, raw: bytes | msgspec.Raw) -> None:
    """An empty object holds no string, so it is the one kind that `Fields.input` has not counted."""
    if len(raw) > 2 * MAX_STRINGS and bytes(raw).translate(None, b" \t\r\n").count(b"{}") > MAX_STRINGS:
        raise Refusal(f"{name} holds more than {MAX_STRINGS} empty objects", name, "invalid_value")


def _bad_value(name: str, raw: bytes, error: Exception) -> Refusal:
    """Reword an error of msgspec's, which reads like "Expected `int`, got `str` - at `$[1]`"."""
    cause, _, path = str(error).partition(" - at ")
    element = path.partition("$")[2].rstrip("`")
    param = name + element[:MAX_QUOTED]
    can_quote = len(raw) <= MAX_QUOTED and not path
    problem = f"is {raw.decode(errors='replace')}" if can_quote else "is not accepted"
    cause = cause[:1].lower() + cause[1 : 2 * MAX_QUOTED]
    return Refusal(f"{param} {problem}: {cause}", param, "invalid_value")


class BodyParser:
    """Splits a body into its undecoded values. It ignores other keys than `names` if `lenient`, or else refuses them.

    Any other key of `unsupported` is accepted only with one of the values listed for it, which ask for nothing.
    """

    def __init__(self, names: Iterable[str], unsupported: Mapping[str, list[Any]], lenient: bool = False) -> None:
        self._names = frozenset(names)
        self._unsupported = {name: neutral for name, neutral in unsupported.items() if name not in self._names}
        self._lenient = lenient
        fields = [(name, msgspec.Raw, NULL) for name in sorted(self._names | self._unsupported.keys())]
        self._type = msgspec.defstruct("Body", fields, forbid_unknown_fields=True)

    def parse(self, body: bytearray) -> Fields:
        fields = self._split(body)
        for name in fields.raw:
            neutral = self._unsupported.get(name)
            if neutral is not None and not fields.is_one_of(name, neutral):
                raise not_supported(name, neutral, self._names)
        return fields

    def _split(self, body: bytearray) -> Fields:
        unknown = UnknownFields(self._lenient)
        try:
            return Fields(self._values(body[len(BOM_UTF8) :] if body.startswith(BOM_UTF8) else body, unknown), unknown)
        except RecursionError:
            raise Refusal("the body is nested too deeply") from None
        except msgspec.ValidationError as error:
            if key := str(error).partition("unknown field `")[2][:-1][:MAX_QUOTED]:
                message = f"{key} is not a known parameter, and the body has too many values to pass over it"
                raise Refusal(message, key, "unknown_parameter") from None
            raise Refusal("the body must be a JSON object") from None
        except (msgspec.DecodeError, UnicodeError) as error:
            if name := self._field_with_lone_surrogate(body):
                raise Refusal(f"{name} holds half of a UTF-16 surrogate pair", name, "invalid_value") from None
            raise Refusal(f"the body is not valid JSON: {str(error).removeprefix('JSON is malformed: ')}") from None

    def _values(self, body: bytearray, unknown: UnknownFields) -> dict[str, bytes]:
        values = msgspec.structs.asdict(decode_tidied("", body, self._type, unknown))
        return {name: bytes(raw) for name, raw in values.items() if raw != NULL}

    def _field_with_lone_surrogate(self, body: bytearray) -> str | None:
        """Return the parameter that holds half of a surrogate pair, if that is why the body did not parse.

        msgspec does not say which it is. With the surrogates masked the body can be split, and each value tried alone.
        """
        masked = body.replace(b"\\ud", b"\\u0").replace(b"\\uD", b"\\u0")
        name = None
        try:
            for name, raw in self._values(masked, UnknownFields(self._lenient)).items():  # noqa: B007
                if b"\\u0" in raw:  # A bare number could be found inside another value.
                    start = masked.find(raw)
                    msgspec.json.decode(body[start : start + len(raw)], type=msgspec.Raw)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return name
        return None
