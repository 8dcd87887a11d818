"""Checks a chat's tools, and lists them as its template takes them."""

import json
import re
from typing import Any

from ropeway.protos import inference_pb2 as api
from ropeway.router.errors import InvalidRequest
from ropeway.router.text.history import Need
from ropeway.router.text.json_text import read_schema
from ropeway.router.text.markup import TOOL_NAME

MAX_TOOLS = 1024


def tool_list(chat: api.Chat, needs: frozenset[Need]) -> list[dict[str, Any]]:
    are_whole = Need.WHOLE_TOOLS in needs
    if len(chat.tools) > MAX_TOOLS:
        raise InvalidRequest(f"has {len(chat.tools)} entries; the limit is {MAX_TOOLS}", field="chat.tools")
    functions: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(chat.tools):
        field = f"chat.tools[{index}]"
        if not re.fullmatch(TOOL_NAME, tool.name):
            raise InvalidRequest("takes 1 to 128 letters, digits or any of _ . : / -", field=f"{field}.name")
        if tool.name in functions:
            raise InvalidRequest(f'is "{tool.name}", as is that of an earlier tool', field=f"{field}.name")
        functions[tool.name] = {"name": tool.name}
        if tool.HasField("description") or are_whole:
            functions[tool.name]["description"] = tool.description
        if tool.parameters:
            functions[tool.name]["parameters"] = read_schema(tool.parameters, f"{field}.parameters")
        elif are_whole:
            functions[tool.name]["parameters"] = {"type": "object", "properties": {}}
        if Need.DEFAULTS_AS_TEXT in needs:
            _spell_defaults(functions[tool.name].get("parameters"))
    return [{"type": "function", "function": function} for function in functions.values()]


def _spell_defaults(schema: Any) -> None:
    """Turn each default beside a list of options into a string, since gpt-oss's template adds it to one."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    for each in properties.values() if isinstance(properties, dict) else ():
        has_options = isinstance(each, dict) and (each.get("enum") or each.get("oneOf"))
        if has_options and not isinstance(each.get("default", ""), str):
            each["default"] = json.dumps(each["default"], ensure_ascii=False)
