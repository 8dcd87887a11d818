"""Builds a Chat for the dialects whose tools may come in the history, as well as beside it."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.http.failures import Refusal
from ropeway.router.api.http.prompt_options import CHAT_OPTION_NAMES


class _Declared(NamedTuple):
    tool: api.Tool
    source: str  # The HTTP parameter that it came from, for errors to name.
    schema_name: str


class Conversation:
    """Messages go into `chat` as they are. The router gives every history one form before a template sees it."""

    def __init__(self, input_name: str) -> None:
        self.chat = api.Chat()
        self.names = {"chat": input_name, "chat.messages": input_name, **CHAT_OPTION_NAMES}
        self.effort: str | None = None  # The last that the history sets, which overrides the request's.
        self._tools: dict[str, _Declared] = {}

    def add_tool(self, tool: api.Tool, source: str, schema_name: str) -> None:
        """A tool in the history replaces an earlier one of its name, but `tools` may not have a name twice."""
        if tool.name in self._tools and source.startswith("tools"):
            param = f"{source}.name"
            raise Refusal(f'{param} is "{tool.name[:128]}", as is that of an earlier tool', param, "invalid_value")
        self._tools[tool.name] = _Declared(tool, source, schema_name)

    def remove_tool(self, name: str) -> None:
        self._tools.pop(name, None)

    def finish(self) -> None:
        """Give `chat` the tools that are left at the end of the history."""
        for index, (tool, source, schema_name) in enumerate(self._tools.values()):
            self.names[f"chat.tools[{index}]"] = source
            self.names[f"chat.tools[{index}].parameters"] = f"{source}.{schema_name}"
            self.chat.tools.append(tool)


def joined(parts: Iterable[str]) -> str:
    """Return the text of one message. A line break keeps the end of a part from running into the next, as in vLLM."""
    return "\n".join(filter(None, parts))


def custom_arguments(text: str) -> str:
    """Return the arguments for a call to a custom tool, which the model knows as a function of one string."""
    return json.dumps({"input": text}, ensure_ascii=False)


def now_available(names: Iterable[str]) -> str:
    """Return the words that stand for a reference to tools. Their definitions are with those of all the others."""
    return f"Tools now available: {', '.join(names) or 'none'}."


def forced_hosted_tool() -> Refusal:
    message = "tool_choice forces a hosted tool, but this server runs none: declare a function, and run it yourself"
    return Refusal(message, "tool_choice", "unsupported_parameter")
