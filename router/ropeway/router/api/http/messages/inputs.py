"""Translates `system` and `messages` into a conversation.

Clients send earlier output back as their own types hold it, so the fields of the type `Raw` are mostly not read.
"""

import re
from itertools import groupby
from typing import Any, Literal

import msgspec
from msgspec import Raw

from ropeway.protos import inference_pb2 as api
from ropeway.protos.image_urls import image_at, image_in
from ropeway.router.api.http.content import NOT_READ, NOT_STORED, Piece, image_from, message_of
from ropeway.router.api.http.conversation import Conversation, joined, now_available
from ropeway.router.api.http.entries import Entry, Kinds, is_string, read_entries
from ropeway.router.api.http.failures import Refusal, missing
from ropeway.router.api.http.fields import NULL, Fields, check_entries, json_text
from ropeway.router.api.http.messages.tools import add_tools

Effort = Literal["low", "medium", "high", "xhigh", "max"]

# Claude Code starts its system prompt with a block of billing data that differs in every request. If the model saw
# it, no request could use the prefix cache.
_BILLING_BLOCK = "x-anthropic-billing-header:"
_ENCRYPTED = re.compile(r'"encrypted_\w+": "[^"\\]*"')  # It is long, and only Anthropic can read it.


class _Block(Entry, kw_only=True):
    cache_control: Raw = NULL


class _Text(_Block):
    text: str
    id: Raw = NULL
    citations: Raw = NULL
    parsed_output: Raw = NULL


class _Source(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["base64", "url", "file"]
    data: str | None = None
    url: str | None = None
    media_type: Raw = NULL
    file_id: Raw = NULL


class _Image(_Block):
    source: _Source


class _Thinking(_Block):
    thinking: str = ""  # A redacted block has only `data`, which only the model that wrote it can read.
    signature: Raw = NULL
    data: Raw = NULL


class _ToolUse(_Block):
    id: str
    name: str
    input: Raw
    caller: Raw = NULL


class _ToolResult(_Block):
    tool_use_id: str
    content: Raw = NULL
    is_error: bool | None = None


class _ToolReference(_Block):
    tool_name: str


class _ChangedTool(msgspec.Struct):
    name: str = ""
    definition: Raw = NULL


class _ToolChange(_Block):
    tool: _ChangedTool


class _OutputConfig(msgspec.Struct, forbid_unknown_fields=True):
    effort: Effort | None = None


class _Message(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    role: Literal["user", "assistant", "system"]
    content: Raw = NULL
    output_config: _OutputConfig | None = None
    clear_at: Literal["next_user_message", "never"] | None = None


_TEXTS: Kinds = {
    "text": _Text,
    "tool_reference": _ToolReference,
    "image": "it goes in a user's message, or in a tool's result",
    "search_result": "send it as text",
    **dict.fromkeys(("document", "container_upload", "*audio*", "*video*"), NOT_READ),
}
_PIECES: Kinds = {**_TEXTS, "image": _Image}
_BLOCKS: Kinds = {
    **_PIECES,
    **dict.fromkeys(("thinking", "redacted_thinking"), _Thinking),
    **dict.fromkeys(("tool_use", "*_tool_use"), _ToolUse),
    **dict.fromkeys(("tool_result", "*_tool_result"), _ToolResult),
    **dict.fromkeys(("tool_addition", "tool_removal"), _ToolChange),
    "compaction": "send the history itself",
}


def read_conversation(fields: Fields) -> Conversation:
    conversation = Conversation("messages")
    add_tools(conversation, fields, "tools", fields.get("tools", Raw, b"[]"))
    if "system" in fields.raw:
        texts = _texts(fields, "system", fields.input("system"))
        if text := joined(each for each in texts if not each.startswith(_BILLING_BLOCK) or "\n" in each.rstrip()):
            conversation.chat.messages.add(role="system", content=text)
    messages: list[_Message] = fields.decode("messages", fields.input("messages"), list[_Message])
    check_entries("messages", len(messages))
    if not messages:
        raise Refusal("messages is empty", "messages", "invalid_value")
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    for index, message in enumerate(messages):
        if message.output_config:
            conversation.effort = message.output_config.effort or conversation.effort
        is_cleared = message.clear_at == "next_user_message" and index < last_user
        has_only_settings = message.output_config and message.content == NULL
        if not (is_cleared or has_only_settings):
            _add_message(conversation, fields, message, f"messages[{index}].content")
    conversation.finish()
    return conversation


def _add_message(conversation: Conversation, fields: Fields, message: _Message, name: str) -> None:
    """Each result is a message of its own, and the blocks between results are one."""
    messages = conversation.chat.messages
    if is_string(message.content):
        messages.add(role=message.role, content=fields.decode(name, message.content, str))
        return
    blocks = list(read_entries(fields, name, message.content, _BLOCKS))
    for source, block in blocks:
        _check_role(message.role, block, source)
    for are_results, group in groupby(blocks, lambda entry: isinstance(entry[1], _ToolResult)):
        if are_results:
            messages.extend(_result(fields, block, f"{source}.content") for source, block in group)
        else:
            messages.append(_turn(conversation, fields, message.role, list(group)))


def _check_role(role: str, block: Any, source: str) -> None:
    """A hosted tool's result is in the assistant's message, after the call."""
    owner = "user" if block.type == "tool_result" else "assistant"
    if isinstance(block, _Thinking | _ToolUse | _ToolResult) and role != owner:
        raise Refusal(f"{source} is a block that only the role {owner} may have", source, "invalid_value")


def _turn(conversation: Conversation, fields: Fields, role: str, blocks: list[tuple[str, Any]]) -> api.ChatMessage:
    pieces: list[Piece] = []
    thoughts = []
    calls = []
    for source, block in blocks:
        match block:
            case _Thinking():
                thoughts.append(block.thinking)
            case _ToolUse():
                arguments = json_text(f"{source}.input", block.input)
                calls.append(api.ToolCall(id=block.id, name=block.name, arguments=arguments))
            case _ToolChange():
                pieces.append(_change_tools(conversation, fields, block, f"{source}.tool.definition"))
            case _:
                pieces.append(_piece_of(block, source))
    return message_of(pieces, role=role, reasoning=joined(thoughts), tool_calls=calls)


def _change_tools(conversation: Conversation, fields: Fields, change: _ToolChange, source: str) -> str:
    """Add or remove a tool, and return the words that tell the model so."""
    tool = change.tool
    if change.type == "tool_removal":
        conversation.remove_tool(tool.name)
        return f"Tools no longer available: {tool.name}."
    if tool.definition == NULL:
        return now_available([tool.name])
    return now_available(add_tools(conversation, fields, source, b"[" + bytes(tool.definition) + b"]"))


def _result(fields: Fields, block: _ToolResult, name: str) -> api.ChatMessage:
    """Each hosted tool has its own form of result, so the model is given that as JSON."""
    pieces: list[Piece]
    if block.type != "tool_result" or block.content == NULL:
        pieces = [_ENCRYPTED.sub('"encrypted": true', json_text(name, block.content))]
    elif is_string(block.content):
        pieces = [fields.decode(name, block.content, str)]
    else:
        pieces = [_piece_of(each, source) for source, each in read_entries(fields, name, block.content, _PIECES)]
    message = message_of(pieces, role="tool", tool_call_id=block.tool_use_id)
    text = message.content or next((part.text for part in message.parts), "")
    if block.is_error and text[:5].lower() != "error":  # No template has a place for the flag.
        message.content = f"Error: {message.content}" if text else "Error"
    return message


def _texts(fields: Fields, name: str, content: bytes | Raw) -> list[str]:
    if is_string(content):
        return [fields.decode(name, content, str)]
    return [_text_of(block) for _, block in read_entries(fields, name, content, _TEXTS)]


def _piece_of(block: _Text | _ToolReference | _Image, name: str) -> Piece:
    if not isinstance(block, _Image):
        return _text_of(block)
    source = block.source
    if source.type == "file":
        raise Refusal(f"{name}.source is a file, but {NOT_STORED}", f"{name}.source.type", "invalid_value")
    read, key = (image_in, "data") if source.type == "base64" else (image_at, "url")
    if (given := getattr(source, key)) is None:
        raise missing(f"{name}.source.{key}")
    return image_from(read, given, f"{name}.source.{key}")


def _text_of(block: _Text | _ToolReference) -> str:
    return block.text if isinstance(block, _Text) else now_available([block.tool_name])
