"""Translates the tools of /v1/messages, and the choice among them."""

from typing import Literal

import msgspec

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.http import settings
from ropeway.router.api.http.conversation import Conversation, forced_hosted_tool, joined
from ropeway.router.api.http.entries import Entry, Kinds, read_entries
from ropeway.router.api.http.failures import Refusal
from ropeway.router.api.http.fields import NULL, Fields, json_text

_TOOL_MODES = settings.TOOL_MODES | dict.fromkeys(("any", "tool"), api.ToolChoice.MODE_REQUIRED)


class _Tool(Entry):
    name: str
    input_schema: msgspec.Raw
    description: str | None = None
    input_examples: msgspec.Raw = NULL
    strict: bool | None = None
    # Every tool is in the prompt from the start, only the model calls one, and arguments are always streamed.
    defer_loading: bool | None = None
    allowed_callers: list[Literal["direct"]] | None = None
    eager_input_streaming: bool | None = None
    cache_control: msgspec.Raw = NULL


class _Named(msgspec.Struct):
    name: str | None = None


class _ToolChoice(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


# Any other tool is hosted: Anthropic would run it, and so a client does not depend on its being called.
_TOOLS: Kinds = {
    **dict.fromkeys(("", "custom"), _Tool),
    "function": "that is OpenAI's form; here a tool has a name and an input_schema, and no type",
    **dict.fromkeys(
        ("bash_*", "text_editor_*", "computer_*", "browser_*", "memory_*"),
        "only Anthropic's models know its arguments, so leave out its type and give it an input_schema",
    ),
}


def add_tools(conversation: Conversation, fields: Fields, name: str, raw: bytes | msgspec.Raw) -> list[str]:
    """Add the tools in the list at the path `name`, and return their names."""
    added = []
    for source, given in read_entries(fields, name, raw, _TOOLS):
        parameters = json_text(f"{source}.input_schema", given.input_schema)
        tool = api.Tool(name=given.name, description=given.description, parameters=parameters, strict=given.strict)
        if examples := json_text(f"{source}.input_examples", given.input_examples):
            tool.description = joined([tool.description, f"Examples of its arguments: {examples}"])
        conversation.add_tool(tool, source, "input_schema")
        added.append(tool.name)
    return added


def add_tool_choice(chat: api.Chat, fields: Fields) -> None:
    choice: _ToolChoice = fields.get("tool_choice", _ToolChoice, _ToolChoice("auto"))
    if (choice.type == "tool") != bool(choice.name):
        message = 'tool_choice.name is needed with the type "tool", and with no other'
        raise Refusal(message, "tool_choice.name", "invalid_value")
    is_forced = choice.type in ("any", "tool")
    if is_forced and not any(choice.name in (None, tool.name) for tool in chat.tools):
        declared = fields.get("tools", list[_Named], [])
        if any(choice.name in (None, tool.name) for tool in declared):
            raise forced_hosted_tool()
    if chat.tools or is_forced:
        chat.tool_choice.mode = _TOOL_MODES[choice.type]
        chat.tool_choice.name = choice.name or ""
        chat.parallel_tool_calls = not choice.disable_parallel_tool_use
