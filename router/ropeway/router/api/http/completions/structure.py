"""Translates the parameters that give an answer its form: tools, `response_format` and `structured_outputs`."""

from typing import Any, Literal

import msgspec

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.http.failures import Refusal, missing
from ropeway.router.api.http.fields import NULL, Fields, json_text
from ropeway.router.api.http.settings import TOOL_MODES, ToolMode


class _Function(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    description: str | None = None
    parameters: msgspec.Raw = NULL
    strict: bool | None = None


class _Tool(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["function"]
    function: _Function
    cache_control: msgspec.Raw = NULL


class _Name(msgspec.Struct):
    name: str


class _NamedChoice(msgspec.Struct):
    type: Literal["function"]
    function: _Name


class _NamedSchema(msgspec.Struct, forbid_unknown_fields=True):
    schema: msgspec.Raw = NULL
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # The schema is enforced either way.


class _ResponseFormat(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class _StructuredOutputs(msgspec.Struct, forbid_unknown_fields=True):
    json: msgspec.Raw = NULL  # A schema, or a string that holds one.
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


def add_tools(chat: api.Chat, fields: Fields, names: dict[str, str]) -> None:
    """Put the tools and the choice among them into `chat`, and their parameters' names into `names`."""
    for index, tool in enumerate(fields.get("tools", list[_Tool], [])):
        function = tool.function
        source = f"tools[{index}].function"
        names[f"chat.tools[{index}]"] = source
        parameters = json_text(f"{source}.parameters", function.parameters)
        chat.tools.add(
            name=function.name, description=function.description, parameters=parameters, strict=function.strict
        )
    choice = fields.get("tool_choice", ToolMode | _NamedChoice, "auto")
    if isinstance(choice, _NamedChoice):
        chat.tool_choice.mode = api.ToolChoice.MODE_REQUIRED
        chat.tool_choice.name = choice.function.name
        names["chat.tool_choice.name"] = "tool_choice.function.name"
    elif chat.tools or choice == "required":
        chat.tool_choice.mode = TOOL_MODES[choice]
    if chat.tools:
        chat.parallel_tool_calls = fields.get("parallel_tool_calls", bool, True)


def structured_output(fields: Fields, names: dict[str, str]) -> api.StructuredOutput | None:
    """Return the form that the answer must have, if any, and put the names of its parameters into `names`."""
    wanted: _ResponseFormat | None = fields.get("response_format", _ResponseFormat)
    if wanted is None or wanted.type == "text":
        names["structured_output"] = "structured_outputs"
        names["structured_output.json_schema"] = "structured_outputs.json"
        return _structured_outputs(fields)
    if "structured_outputs" in fields.raw:
        raise Refusal("structured_outputs cannot be given with response_format", "structured_outputs", "invalid_value")
    names["structured_output"] = "response_format"
    if wanted.type == "json_object":
        return api.StructuredOutput(json_object=True)
    param = "response_format.json_schema.schema"
    if wanted.json_schema is None or wanted.json_schema.schema == NULL:
        raise missing(param)
    names["structured_output.json_schema"] = param
    return api.StructuredOutput(json_schema=json_text(param, wanted.json_schema.schema))


def _structured_outputs(fields: Fields) -> api.StructuredOutput | None:
    given: _StructuredOutputs | None = fields.get("structured_outputs", _StructuredOutputs)
    if given is None:
        return None
    param = "structured_outputs.json"
    schema = json_text(param, given.json)
    kinds: dict[str, Any] = {
        "json_schema": fields.decode(param, given.json, str) if schema.startswith('"') else schema or None,
        "json_object": given.json_object or None,
        "regex": given.regex,
        "choice": None if given.choice is None else api.Choices(options=given.choice),
        "grammar": given.grammar,
    }
    if sum(value is not None for value in kinds.values()) != 1:
        message = "structured_outputs takes exactly one of json, json_object, regex, choice and grammar"
        raise Refusal(message, "structured_outputs", "invalid_value")
    return api.StructuredOutput(**kinds)
