"""Translates `instructions` and `input` into a conversation.

Clients send earlier output back as their own types hold it, so the fields of the type `Raw` are mostly not read.
"""

from typing import Any, Literal

import msgspec
from msgspec import Raw

from ropeway.protos import inference_pb2 as api
from ropeway.protos.image_urls import image_at
from ropeway.router.api.http.content import NOT_READ, NOT_STORED, Piece, image_from, message_of
from ropeway.router.api.http.conversation import Conversation, custom_arguments, joined, now_available
from ropeway.router.api.http.entries import Entry, Kinds, is_string, read_entries
from ropeway.router.api.http.failures import Refusal, missing
from ropeway.router.api.http.fields import NULL, Fields, check_entries, json_text
from ropeway.router.api.http.responses.tools import TOOL_SEARCH, Tools, qualified
from ropeway.router.api.http.settings import Effort
from ropeway.router.api.http.unsupported import advice_for


class _Text(Entry):
    text: str
    id: Raw = NULL
    annotations: Raw = NULL
    logprobs: Raw = NULL
    parsed: Raw = NULL


class _Refusal(Entry):
    text: str = msgspec.field(name="refusal")


class _Relayed(Entry):
    """Codex passes on here what one agent wrote to another. Only OpenAI's servers would have encrypted it."""

    text: str = msgspec.field(name="encrypted_content")


class _Image(Entry):
    image_url: str | None = None
    file_id: str | None = None
    detail: Raw = NULL  # The model's own processor chooses the size.


class _Item(Entry, kw_only=True):
    id: str | None = None
    status: Raw = NULL


class _Message(_Item):
    role: Literal["system", "developer", "user", "assistant"] | None = None  # A reference has only an id.
    content: Raw = NULL
    phase: Raw = NULL


class _AgentMessage(_Item):
    content: Raw
    author: Raw = NULL
    recipient: Raw = NULL


class _Reasoning(_Item):
    content: Raw = NULL
    summary: Raw = NULL
    encrypted_content: Raw = NULL


class _Call(_Item, kw_only=True):
    call_id: str
    name: str
    namespace: str | None = None


class _FunctionCall(_Call):
    arguments: str
    parsed_arguments: Raw = NULL


class _CustomCall(_Call):
    input: str


class _Result(_Item):
    output: Raw
    call_id: str | None = None
    name: Raw = NULL
    namespace: Raw = NULL


class _SearchCall(_Item):
    arguments: Raw
    call_id: str | None = None
    execution: Raw = NULL


class _FoundTools(_Item):
    tools: Raw
    call_id: str | None = None
    execution: Raw = NULL


class _MoreTools(_Item):
    tools: Raw
    role: Raw = NULL


class _NewEffort(msgspec.Struct, forbid_unknown_fields=True):
    effort: Effort | None = None


class _Update(_Item):
    reasoning: _NewEffort | None = None
    text: None = None
    tools: None = None


class _BuiltIn(_Item, forbid_unknown_fields=False):
    """A call that one of OpenAI's models made to a built-in tool, or its result, or both in one item."""

    call_id: str | None = None
    name: str | None = None
    action: Raw = NULL
    operation: Raw = NULL
    arguments: Raw = NULL
    queries: Raw = NULL
    code: Raw = NULL
    output: Raw = NULL
    outputs: Raw = NULL
    results: Raw = NULL
    error: Raw = NULL


_TEXTS: Kinds = {
    **dict.fromkeys(("input_text", "output_text", "reasoning_text", "summary_text", "text"), _Text),
    "refusal": _Refusal,
    "encrypted_content": _Relayed,
    "*image*": "an image is an input_image, in a message or in a function's output",
    **dict.fromkeys(("*file*", "*audio*", "*video*"), NOT_READ),
}
_PIECES: Kinds = {**_TEXTS, "input_image": _Image}
_ITEMS: Kinds = {
    **dict.fromkeys(("", "message"), _Message),
    "agent_message": _AgentMessage,
    "reasoning": _Reasoning,
    "function_call": _FunctionCall,
    "custom_tool_call": _CustomCall,
    **dict.fromkeys(("function_call_output", "custom_tool_call_output"), _Result),
    "tool_search_call": _SearchCall,
    "tool_search_output": _FoundTools,
    "additional_tools": _MoreTools,
    "configuration_update": _Update,
    "item_reference": advice_for("item_reference"),
    "compaction*": "only OpenAI can read or write one, so send the history itself",
    **dict.fromkeys(
        ("image_generation_call", "computer_call_output"), "declare a function, and return images as its output"
    ),
    **dict.fromkeys(("*_call", "*_call_output"), _BuiltIn),
}


def read_conversation(fields: Fields) -> tuple[Conversation, Tools]:
    conversation = Conversation("input")
    messages = conversation.chat.messages
    tools = Tools(fields, conversation)
    tools.add("tools", fields.get("tools", Raw, b"[]"))
    if instructions := fields.get("instructions", str, bulk=True):
        messages.add(role="system", content=instructions)
    raw = fields.input("input")
    if is_string(raw):
        messages.add(role="user", content=fields.decode("input", raw, str))
    else:
        for source, item in read_entries(fields, "input", raw, _ITEMS):
            if isinstance(item, _MoreTools):
                tools.add(f"{source}.tools", item.tools)
            elif isinstance(item, _Update):
                conversation.effort = (item.reasoning and item.reasoning.effort) or conversation.effort
            else:
                messages.extend(_messages_of(item, source, fields, tools))
            check_entries("input", len(messages))
    conversation.finish()
    return conversation, tools


def _messages_of(item: Any, source: str, fields: Fields, tools: Tools) -> list[api.ChatMessage]:
    match item:
        case _Message():
            _check_message(item, source)
            return [message_of(_pieces(fields, f"{source}.content", item.content), role=item.role)]
        case _AgentMessage():
            return [message_of(_pieces(fields, f"{source}.content", item.content), role="user")]
        case _Reasoning():
            text = _text(fields, f"{source}.content", item.content) or _text(fields, f"{source}.summary", item.summary)
            return [api.ChatMessage(role="assistant", reasoning=text)] if text else []
        case _FunctionCall():
            return [_call(item.call_id, qualified(item.namespace, item.name), item.arguments)]
        case _CustomCall():
            return [_call(item.call_id, qualified(item.namespace, item.name), custom_arguments(item.input))]
        case _SearchCall():
            return [_call(item.call_id, TOOL_SEARCH, json_text(f"{source}.arguments", item.arguments))]
        case _Result():
            return [_result(item.call_id, *_pieces(fields, f"{source}.output", item.output))]
        case _FoundTools():
            return [_result(item.call_id, now_available(tools.add(f"{source}.tools", item.tools)))]
    return _built_in(item, source)


def _check_message(item: _Message, source: str) -> None:
    if item.role is None and item.content == NULL and item.id:
        message = f"{source} is an item_reference, which is not supported: {advice_for('item_reference')}"
        raise Refusal(message, source, "invalid_value")
    if item.role is None or item.content == NULL:
        param = f"{source}.content" if item.role else f"{source}.role"
        raise missing(param)


def _built_in(item: _BuiltIn, source: str) -> list[api.ChatMessage]:
    """A hosted tool's item has no `call_id`, and is both the call and its result."""

    def json_of(*names: str) -> str:
        given = {name: getattr(item, name) for name in names if getattr(item, name) != NULL}
        return json_text(source, msgspec.json.encode(given))

    kind = item.type or ""
    call_id = item.call_id or item.id
    result = _result(call_id, json_of("status", "output", "outputs", "results", "error"))
    if kind.endswith("_output"):
        return [result]
    arguments = json_of("action", "operation", "arguments", "queries", "code")
    call = _call(call_id, item.name or kind.removesuffix("_call"), arguments)
    return [call] if item.call_id else [call, result]


def _call(call_id: str | None, name: str, arguments: str) -> api.ChatMessage:
    return api.ChatMessage(role="assistant", tool_calls=[api.ToolCall(id=call_id, name=name, arguments=arguments)])


def _result(call_id: str | None, *pieces: Piece) -> api.ChatMessage:
    return message_of(pieces, role="tool", tool_call_id=call_id)


def _text(fields: Fields, name: str, content: Raw) -> str:
    if content == NULL or is_string(content):
        return str(fields.decode(name, content, str | None) or "")
    return joined(part.text for _, part in read_entries(fields, name, content, _TEXTS))


def _pieces(fields: Fields, name: str, content: Raw) -> list[Piece]:
    if content == NULL or is_string(content):
        return [_text(fields, name, content)]
    parts = read_entries(fields, name, content, _PIECES)
    return [_image(part, source) if isinstance(part, _Image) else part.text for source, part in parts]


def _image(part: _Image, source: str) -> api.Image:
    if part.image_url is not None:
        return image_from(image_at, part.image_url, f"{source}.image_url")
    if part.file_id is not None:
        raise Refusal(f"{source}.file_id is set, but {NOT_STORED}", f"{source}.file_id", "invalid_value")
    raise missing(f"{source}.image_url")
