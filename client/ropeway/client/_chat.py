"""Messages and tools, from dicts in OpenAI's shapes to the API's messages.

Each function raises ValueError with the cause. None quotes a message, because errors get logged.
"""

import os
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

from ropeway.client._schemas import json_text, schema_text
from ropeway.protos import inference_pb2 as api
from ropeway.protos.image_urls import image_at

_MODES = {
    "auto": api.ToolChoice.MODE_AUTO,
    "none": api.ToolChoice.MODE_NONE,
    "required": api.ToolChoice.MODE_REQUIRED,
}
_MESSAGE_KEYS = "role", "content", "tool_calls", "tool_call_id", "reasoning", "reasoning_content"


def messages(given: Sequence[Any]) -> list[api.ChatMessage]:
    converted = []
    for index, each in enumerate(given):
        with _named(f"message {index}"):
            converted.append(_message(each))
    return converted


def tools(given: Any) -> list[api.Tool]:
    if not _is_list(given):
        raise ValueError("tools must be a list")
    converted = []
    for index, each in enumerate(given):
        with _named(f"tool {index}"):
            converted.append(_tool(each))
    return converted


def tool_choice(given: Any) -> api.ToolChoice:
    if isinstance(given, str) and given in _MODES:
        return api.ToolChoice(mode=_MODES[given])
    with _named("tool_choice"):
        fields = {"name": given} if isinstance(given, str) else _fields(_function(given), "name")
        return api.ToolChoice(name=_name(fields))


@contextmanager
def _named(name: str) -> Iterator[None]:
    """Put a name before the cause of a failure."""
    try:
        yield
    except UnicodeError:
        raise ValueError(f"{name} is not valid Unicode") from None
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None


def _message(given: Any) -> api.ChatMessage:
    # Older programs repeat the tool's name beside its result, which the call's id already tells.
    is_result = isinstance(given, Mapping) and given.get("role") == "tool"
    fields = _fields(given, *_MESSAGE_KEYS, *(["name"] if is_result else []))
    if "role" not in fields:
        raise ValueError("has no role")
    if not fields.keys() & {"content", "tool_calls", "reasoning", "reasoning_content"}:
        raise ValueError("has no content")
    message = api.ChatMessage(
        role=_text(fields, "role"),
        tool_call_id=_text(fields, "tool_call_id"),
        reasoning=_text(fields, "reasoning") or _text(fields, "reasoning_content"),
    )
    _add_content(message, fields)
    calls = fields.get("tool_calls", [])
    if not _is_list(calls):
        raise ValueError("must have a list as its tool_calls")
    for index, each in enumerate(calls):
        with _named(f"has a call {index} that"):
            message.tool_calls.append(_call(each))
    return message


def _add_content(message: api.ChatMessage, fields: Mapping[str, Any]) -> None:
    """Only a message with an image has parts."""
    if not _is_list(fields.get("content")):
        message.content = _text(fields, "content")
        return
    parts = []
    for index, each in enumerate(fields["content"]):
        with _named(f"has a part {index} that"):
            parts.append(_part(each))
    if any(part.HasField("image") for part in parts):
        message.parts.extend(parts)
    else:
        message.content = "".join(part.text for part in parts)


def _part(given: Any) -> api.ContentPart:
    kind = given.get("type") if isinstance(given, Mapping) else None
    if kind == "text":
        return api.ContentPart(text=_text(given, "text"))
    if kind == "image":
        return api.ContentPart(image=_image(given.get("image", given.get("url"))))
    if kind == "image_url":
        url = given.get("image_url")
        return api.ContentPart(image=_image(url.get("url") if isinstance(url, Mapping) else url))
    raise ValueError(f'has the type {reprlib.repr(kind)}, where only "text", "image" and "image_url" are supported')


def _image(given: Any) -> api.Image:
    """A text is never taken for a file's name, or a message that came as JSON could read this machine's files."""
    if isinstance(given, bytes | bytearray | memoryview):
        return api.Image(data=bytes(given))
    if isinstance(given, str):
        return image_at(given)
    try:
        if isinstance(given, os.PathLike):
            return api.Image(data=Path(given).read_bytes())
        if hasattr(given, "has_transparency_data"):  # It is Pillow's, which the client does not depend on.
            file = BytesIO()
            mode = "RGBA" if given.has_transparency_data else "RGB"
            given.convert(mode).save(file, "PNG", compress_level=1, exif=given.getexif())
            return api.Image(data=file.getvalue())
    except OSError as error:
        raise ValueError(f"cannot be read: {error}") from None
    raise ValueError("must have a file's bytes, a pathlib.Path, a Pillow image or a URL as its image")


def _call(given: Any) -> api.ToolCall:
    fields = _fields(_function(given), "id", "name", "arguments", "index")
    arguments = fields.get("arguments", "{}")
    fields["arguments"] = json_text(arguments) if isinstance(arguments, Mapping) else arguments
    return api.ToolCall(id=_text(fields, "id"), name=_name(fields), arguments=_text(fields, "arguments"))


def _tool(given: Any) -> api.Tool:
    fields = _fields(_function(given), "name", "description", "parameters", "input_schema", "strict")
    tool = api.Tool(name=_name(fields))
    if "description" in fields:
        tool.description = _text(fields, "description")
    if not isinstance(fields.get("strict", False), bool):
        raise ValueError("must have true or false as its strict")
    tool.strict = fields.get("strict", False)
    parameters = fields.get("parameters", fields.get("input_schema"))  # The second is Anthropic's word.
    if parameters is not None:
        with _named("has a schema that"):
            tool.parameters = schema_text(parameters)
    return tool


def _function(given: Any) -> Any:
    """Flatten `{"type": "function", "function": {...}}`. A bare function is returned as it is."""
    if not isinstance(given, Mapping):
        return given
    if given.get("type") not in (None, "function"):
        raise ValueError(f'has the type {reprlib.repr(given["type"])}, where only "function" is supported')
    inner = given.get("function") or {}
    if not isinstance(inner, Mapping):
        raise ValueError("must have an object as its function")
    return {key: value for key, value in {**given, **inner}.items() if key not in ("type", "function")}


def _fields(given: Any, *known: str) -> dict[str, Any]:
    """A null is left out, and so is an unknown key's empty list: SDKs add both to the messages that they return."""
    if not isinstance(given, Mapping):
        raise ValueError(f"must be an object, not {type(given).__name__}")
    fields = {key: value for key, value in given.items() if value is not None and (key in known or value != [])}
    for key in fields:
        if key not in known:
            raise ValueError(f"has the key {reprlib.repr(key)}, but may have only {', '.join(known)}")
    return fields


def _name(fields: Mapping[str, Any]) -> str:
    if not fields.get("name"):
        raise ValueError("has no name")
    return _text(fields, "name")


def _text(fields: Mapping[str, Any], key: str) -> str:
    value = fields.get(key, "")
    if not isinstance(value, str):
        raise ValueError(f"must have text as its {key}")
    value.encode()
    return value


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)
