"""The rule for each tool's arguments."""

import re
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from ropeway.protos import inference_pb2 as api
from ropeway.router.errors import InvalidRequest
from ropeway.router.grammars.json_rules import JsonRules
from ropeway.router.grammars.lark import GrammarError, Lark
from ropeway.router.grammars.schemas.intersections import Intersections
from ropeway.router.grammars.schemas.schema import Schema, explaining
from ropeway.router.grammars.xml_rules import XmlRules
from ropeway.router.parsing.sets import Sets
from ropeway.router.parsing.xml_arguments import PARAMETER_NAME, Spellings
from ropeway.router.text.json_text import read_schema

MAX_NAMED_KEYWORDS = 64  # Of those that a request's tools have, and that are not enforced.


@dataclass(frozen=True)
class Arguments:
    """One tool's rule, and what the parser and the caller must know of it."""

    rule: str
    spellings: Spellings | None  # Set if they are written as XML.
    sets: Sets | None
    unenforced: list[str]  # JSON pointers.


def arguments_of(lark: Lark, tools: dict[int, api.Tool], xml: bool) -> dict[str, Arguments]:
    """`tools` are those that may be called, by their index in the request. Return their arguments by name."""
    builder = _Builder(lark, xml)
    built: dict[tuple[str, bool], Arguments] = {}
    for index, tool in tools.items():
        if (tool.parameters, tool.strict) not in built:
            built[tool.parameters, tool.strict] = builder.build(tool, f"chat.tools[{index}].parameters")
    return {tool.name: built[tool.parameters, tool.strict] for tool in tools.values()}


class _Builder:
    def __init__(self, lark: Lark, xml: bool) -> None:
        self._intersections = Intersections()
        self._json_rules = JsonRules(lark, shown=True)
        self._xml_rules = XmlRules(lark, self._json_rules) if xml else None

    def build(self, tool: api.Tool, field: str) -> Arguments:
        given = read_schema(tool.parameters, field) if tool.parameters else {}
        if given is True or (isinstance(given, dict) and given.keys() <= {"title", "description"}):
            given = {"properties": {}}
        try:
            return self._build(given, len(tool.parameters), tool.strict)
        except GrammarError as error:
            if tool.strict:
                raise InvalidRequest(f"cannot be enforced: {error}", field=field) from None
            return replace(self._build(_outline(given), len(tool.parameters), strict=False), unenforced=["#"])

    def _build(self, given: Any, characters: int, strict: bool) -> Arguments:
        self._intersections.grant(characters)
        xml = self._xml_rules
        with explaining():
            schema = Schema(given, self._intersections, strict, of_tool=True)
            spellings = xml.spellings(schema) if xml else None
            rule = xml.rule(schema) if xml else self._json_rules.rule(schema, schema.root)
        skipped = islice(schema.reader.skipped, MAX_NAMED_KEYWORDS)
        return Arguments(rule, spellings, schema.sets, [each.pointer for each in skipped])


def _outline(schema: Any) -> dict[str, Any]:
    """Return what can be kept of a schema that fails as a whole: which of its parameters are strings."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    declared = properties.items() if isinstance(properties, dict) else ()
    strings = [name for name, each in declared if isinstance(each, dict) and each.get("type") == "string"]
    listed = {name: {"type": "string"} for name in strings[:1000] if re.fullmatch(PARAMETER_NAME, name)}
    return {"type": "object", "properties": listed, "additionalProperties": True}
