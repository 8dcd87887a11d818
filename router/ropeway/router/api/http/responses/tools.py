"""Translates the tools of /v1/responses, all of which the model knows as functions, and the choice among them."""

import json
from typing import Literal, NamedTuple

import msgspec

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.http import settings
from ropeway.router.api.http.conversation import Conversation, forced_hosted_tool
from ropeway.router.api.http.entries import Entry, Kinds, read_entries
from ropeway.router.api.http.failures import Refusal, missing
from ropeway.router.api.http.fields import NULL, Fields, json_text

TOOL_SEARCH = "tool_search"  # The model's name for the client's tool that finds other tools.


class Callee(NamedTuple):
    """A tool as its caller knows it."""

    call_type: str  # The type of the item that calls it.
    names: dict[str, str]  # The fields of that item that say which tool it is.


class _Tool(Entry, kw_only=True):
    name: str
    description: str | None = None
    # Every tool is in the prompt from the start, and only the model calls one.
    defer_loading: bool | None = None
    allowed_callers: list[Literal["direct"]] | None = None


class _Function(_Tool):
    parameters: msgspec.Raw = NULL
    strict: bool | None = None
    output_schema: msgspec.Raw = NULL


class _InputFormat(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str = ""


class _Custom(_Tool):
    format: _InputFormat | None = None


class _Namespace(Entry):
    name: str
    tools: msgspec.Raw
    description: str | None = None


class _Search(Entry):
    execution: Literal["server", "client"] | None = None
    description: str | None = None
    parameters: msgspec.Raw = NULL


class _Choice(msgspec.Struct):
    type: str
    name: str | None = None
    namespace: str | None = None


_IN_NAMESPACE: Kinds = {"": _Function, "function": _Function, "custom": _Custom}
# Any other tool is hosted: OpenAI would run it, and so a client does not depend on its being called.
_TOOLS: Kinds = {
    **_IN_NAMESPACE,
    "namespace": _Namespace,
    TOOL_SEARCH: _Search,
    **dict.fromkeys(
        ("local_shell", "shell", "apply_patch", "computer*"),
        "only OpenAI's models know its arguments, so declare it as a function",
    ),
}


def qualified(namespace: str | None, name: str) -> str:
    """Return the name by which the model knows a tool."""
    return f"{namespace}.{name}" if namespace else name


class Tools:
    def __init__(self, fields: Fields, conversation: Conversation) -> None:
        self.callees: dict[str, Callee] = {}  # By the model's name for each.
        self._fields = fields
        self._conversation = conversation

    def add(self, name: str, raw: bytes | msgspec.Raw, namespace: str | None = None) -> list[str]:
        """Add the tools in the list at the path `name`, and return the model's names for them."""
        added = []
        for source, given in read_entries(self._fields, name, raw, _TOOLS if namespace is None else _IN_NAMESPACE):
            if isinstance(given, _Namespace):
                added += self.add(f"{source}.tools", given.tools, given.name)
            elif isinstance(given, _Search) and given.execution != "client":
                self._fields.unknown.ignore(f"{source}.type={TOOL_SEARCH}")
            else:
                added.append(self._add_one(given, source, namespace))
        return added

    def choose(self) -> None:
        """Give the chat the request's choice of tool. Call this once the chat has all its tools."""
        chat = self._conversation.chat
        choice = self._fields.get("tool_choice", settings.ToolMode | _Choice, "auto")
        parallel = self._fields.get("parallel_tool_calls", bool, True)
        if isinstance(choice, _Choice):
            chat.tool_choice.mode = api.ToolChoice.MODE_REQUIRED
            chat.tool_choice.name = self._forced_name(choice)
        elif choice == "required" and not chat.tools and self._fields.get("tools", list[msgspec.Raw]):
            raise forced_hosted_tool()
        elif chat.tools or choice == "required":
            chat.tool_choice.mode = settings.TOOL_MODES[choice]
        if chat.tools:
            chat.parallel_tool_calls = parallel

    def _forced_name(self, choice: _Choice) -> str:
        if choice.type == "allowed_tools":
            message = 'tool_choice.type is "allowed_tools", which is not supported: send only those tools'
            raise Refusal(message, "tool_choice.type", "invalid_value")
        if choice.type not in ("function", "custom"):
            raise forced_hosted_tool()
        if not choice.name:
            raise missing("tool_choice.name")
        return qualified(choice.namespace, choice.name)

    def _add_one(self, given: _Function | _Custom | _Search, source: str, namespace: str | None) -> str:
        tool = api.Tool(description=given.description)
        if isinstance(given, _Search):
            tool.name = TOOL_SEARCH
            callee = Callee("tool_search_call", {"execution": "client"})
        else:
            tool.name = qualified(namespace, given.name)
            names = {"namespace": namespace, "name": given.name} if namespace else {"name": given.name}
            callee = Callee("custom_tool_call" if isinstance(given, _Custom) else "function_call", names)
        if isinstance(given, _Custom):
            tool.parameters = self._one_string(given.format, source)
        else:
            tool.parameters = json_text(f"{source}.parameters", given.parameters)
        tool.strict = isinstance(given, _Function) and bool(given.strict)
        self._conversation.add_tool(tool, source, "format" if isinstance(given, _Custom) else "parameters")
        self.callees[tool.name] = callee
        return tool.name

    def _one_string(self, form: _InputFormat | None, source: str) -> str:
        """Return a custom tool's parameters. A schema cannot enforce a Lark grammar, so the model is shown that."""
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if form and form.syntax == "regex":
            text["pattern"] = f"^(?:{form.definition})$"
        elif form and form.syntax == "lark":
            text["description"] += f" It follows this Lark grammar:\n{form.definition}"
            self._fields.unknown.ignore(f"{source}.format")
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
        return json.dumps(schema, ensure_ascii=False)
