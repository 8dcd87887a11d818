"""Translates `messages` and `prompt` into the inputs of GenerateRequests."""

import re
from typing import Literal

import msgspec

from ropeway.protos import inference_pb2 as api
from ropeway.protos.image_urls import image_at
from ropeway.router.api.http.content import NOT_READ, Piece, image_from, message_of
from ropeway.router.api.http.conversation import custom_arguments
from ropeway.router.api.http.failures import MAX_QUOTED, Refusal, TooLong, missing
from ropeway.router.api.http.fields import NULL, Count, Fields, check_empty_objects, check_entries
from ropeway.router.api.http.prompt_options import add_chat_options
from ropeway.router.api.http.settings import Effort

MAX_CHOICES = 128
MAX_PROMPT_IDS = 1 << 20


class _ImageUrl(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    url: str
    detail: msgspec.Raw = NULL  # The model's own processor chooses the size.
    format: msgspec.Raw = NULL  # LiteLLM's. The file itself tells it.


class _Part(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: _ImageUrl | str | None = None
    # These are known so that their parts are refused by type.
    input_audio: msgspec.Raw = NULL
    audio_url: msgspec.Raw = NULL
    video_url: msgspec.Raw = NULL
    file: msgspec.Raw = NULL
    id: msgspec.Raw = NULL
    cache_control: msgspec.Raw = NULL
    prompt_cache_breakpoint: msgspec.Raw = NULL


class _Function(msgspec.Struct, gc=False):
    name: str
    arguments: str | None = None


class _Custom(msgspec.Struct, gc=False):
    name: str
    input: str


class _ToolCall(msgspec.Struct, gc=False):
    function: _Function | None = None
    custom: _Custom | None = None
    id: str | None = None
    type: Literal["function", "custom"] | None = None


class _Message(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    role: str
    content: str | list[_Part] | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    function_call: _Function | None = None
    # Clients send an earlier answer back with every field that their own type has.
    name: str | None = None
    annotations: msgspec.Raw = NULL
    audio: None = None
    parsed: msgspec.Raw = NULL
    cache_control: msgspec.Raw = NULL
    provider_specific_fields: msgspec.Raw = NULL


def chat_input(fields: Fields) -> api.GenerateRequest:
    check_empty_objects("messages", fields.input("messages"))
    given: list[_Message] = fields.get("messages", list[_Message], bulk=True)
    check_entries("messages", len(given))
    request = api.GenerateRequest(chat=api.Chat())
    request.chat.reasoning_effort = fields.get("reasoning_effort", Effort, "")
    add_chat_options(request.chat, fields)
    for index, message in enumerate(given):
        added = message_of(
            _content(message, f"messages[{index}].content"),
            role=message.role,
            tool_call_id=message.tool_call_id,
            reasoning=message.reasoning or message.reasoning_content,
        )
        for position, call in enumerate(message.tool_calls or ()):
            added.tool_calls.append(_call(call, f"messages[{index}].tool_calls[{position}]"))
        if message.function_call:
            added.tool_calls.add(name=message.function_call.name, arguments=message.function_call.arguments)
        request.chat.messages.append(added)
    return request


def _content(message: _Message, param: str) -> list[Piece]:
    if message.content is None and message.role not in ("assistant", "function"):
        raise missing(param)
    if not isinstance(message.content, list):
        return [message.content or "", message.refusal or ""]
    return [*(_piece(part, f"{param}[{index}]") for index, part in enumerate(message.content)), message.refusal or ""]


def _piece(part: _Part, source: str) -> Piece:
    if part.type not in ("text", "refusal", "image_url"):
        is_media = any(word in part.type for word in ("audio", "video", "file"))
        reason = NOT_READ if is_media else "use text or image_url"
        message = f'{source}.type is "{part.type[:MAX_QUOTED]}", which is not supported: {reason}'
        raise Refusal(message, f"{source}.type", "invalid_value")
    value: _ImageUrl | str | None = getattr(part, part.type)
    param = f"{source}.{part.type}"
    if value is None:
        raise missing(param)
    if isinstance(value, _ImageUrl):
        return image_from(image_at, value.url, f"{param}.url")
    return image_from(image_at, value, param) if part.type == "image_url" else value


def _call(call: _ToolCall, source: str) -> api.ToolCall:
    if call.custom:
        return api.ToolCall(id=call.id, name=call.custom.name, arguments=custom_arguments(call.custom.input))
    if call.function is None:
        raise missing(f"{source}.function")
    return api.ToolCall(id=call.id, name=call.function.name, arguments=call.function.arguments)


def prompt_inputs(fields: Fields) -> list[api.GenerateRequest]:
    """Return an input for each prompt. `prompt` is a string, a list of ids, or a list of either.

    Its first characters tell which. Ids are counted before they are decoded, since decoding millions would be slow.
    """
    raw = fields.input("prompt")
    if not raw.startswith(b"["):
        return [api.GenerateRequest(prompt=fields.get("prompt", str, bulk=True))]
    if re.match(rb'\[\s*"', raw):
        texts = fields.get("prompt", list[str], bulk=True)
        _check_prompt_count(len(texts))
        return [api.GenerateRequest(prompt=text) for text in texts]
    check_token_count("prompt", raw)
    inner_lists = raw.count(b"[") - 1
    _check_prompt_count(inner_lists)
    if inner_lists:
        prompts = fields.get("prompt", list[list[Count]], bulk=True)
    else:
        prompts = [fields.get("prompt", list[Count], bulk=True)]
    return [api.GenerateRequest(prompt_tokens=api.TokenIds(ids=ids)) for ids in prompts]


def check_token_count(name: str, raw: bytes) -> None:
    """Refuse a JSON list that has too many ids, without decoding it."""
    count = raw.count(b",") + 1
    if count > MAX_PROMPT_IDS:
        raise TooLong(f"{name} has {count} token ids; the limit is {MAX_PROMPT_IDS}", name)


def _check_prompt_count(count: int) -> None:
    if count > MAX_CHOICES:
        raise Refusal(f"prompt has {count} entries; the limit is {MAX_CHOICES}", "prompt", "invalid_value")
