"""The rule for each tool's arguments."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from ropeway.protos import inference_pb2 as api
from ropeway.router.errors import InvalidRequest
from ropeway.router.grammars.gemma_rules import GemmaRules
from ropeway.router.grammars.json_rules import JsonRules
from ropeway.router.grammars.keyword_rules import keywords_rule
from ropeway.router.grammars.lark import GrammarError, Lark
from ropeway.router.grammars.schemas.intersections import Intersections
from ropeway.router.grammars.schemas.schema import Schema, explaining
from ropeway.router.grammars.xml_rules import XmlRules
from ropeway.router.parsing.calls import ArgumentsParser
from ropeway.router.parsing.gemma_arguments import GemmaArguments
from ropeway.router.parsing.json_arguments import JsonArguments
from ropeway.router.parsing.keyword_arguments import KEYWORD, KeywordArguments
from ropeway.router.parsing.sets import Sets
from ropeway.router.parsing.xml_arguments import PARAMETER_NAME, XmlArguments
from ropeway.router.text.json_text import read_schema
from ropeway.router.text.markup import Elements, Notation

MAX_NAMED_KEYWORDS = 64  # Of those that a request's tools have, and that are not enforced.


@dataclass(frozen=True)
class Arguments:
    """One tool's rule, and what the parser and the caller must know of it."""

    rule: str
    parser: Callable[[], ArgumentsParser]
    sets: Sets | None
    unenforced: list[str]  # JSON pointers.


def arguments_of(lark: Lark, tools: dict[int, api.Tool], notation: Notation | Elements) -> dict[str, Arguments]:
    """`tools` are those that may be called, by their index in the request. Return their arguments by name."""
    builder = _Builder(lark, notation)
    built: dict[tuple[str, bool], Arguments] = {}
    for index, tool in tools.items():
        if (tool.parameters, tool.strict) not in built:
            built[tool.parameters, tool.strict] = builder.build(tool, f"chat.tools[{index}].parameters")
    return {tool.name: built[tool.parameters, tool.strict] for tool in tools.values()}


class _Builder:
    def __init__(self, lark: Lark, notation: Notation | Elements) -> None:
        self._lark = lark
        self._notation = notation
        self._intersections = Intersections()
        self._values = GemmaRules(lark) if notation is Notation.GEMMA else JsonRules(lark, shown=True)
        self._xml_rules = XmlRules(lark, self._values, notation) if isinstance(notation, Elements) else None

    def build(self, tool: api.Tool, field: str) -> Arguments:
        given = read_schema(tool.parameters, field) if tool.parameters else {}
        if given is True or (isinstance(given, dict) and given.keys() <= {"title", "description"}):
            given = {"properties": {}}
        try:
            return self._build(given, len(tool.parameters), tool.strict)
        except GrammarError as error:
            if tool.strict:
                raise InvalidRequest(f"cannot be enforced: {error}", field=field) from None
            outline = _outline(given, KEYWORD if self._notation is Notation.KEYWORDS else PARAMETER_NAME)
            return replace(self._build(outline, len(tool.parameters), strict=False), unenforced=["#"])

    def _build(self, given: Any, characters: int, strict: bool) -> Arguments:
        self._intersections.grant(characters)
        with explaining():
            schema = Schema(given, self._intersections, strict, of_tool=True)
            rule, parser = self._rule_and_parser(schema)
        skipped = islice(schema.reader.skipped, MAX_NAMED_KEYWORDS)
        return Arguments(rule, parser, schema.sets, [each.pointer for each in skipped])

    def _rule_and_parser(self, schema: Schema) -> tuple[str, Callable[[], ArgumentsParser]]:
        if self._xml_rules:
            parser = partial(XmlArguments, self._xml_rules.tags, self._xml_rules.spellings(schema))
            return self._xml_rules.rule(schema), parser
        if self._notation is Notation.KEYWORDS:
            return keywords_rule(self._lark, self._values, schema), KeywordArguments
        rule = self._values.rule(schema, schema.root)
        return rule, GemmaArguments if self._notation is Notation.GEMMA else JsonArguments


def _outline(schema: Any, writable_name: str) -> dict[str, Any]:
    """Return what can be kept of a schema that fails as a whole: which of its parameters are strings."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    declared = properties.items() if isinstance(properties, dict) else ()
    strings = [name for name, each in declared if isinstance(each, dict) and each.get("type") == "string"]
    listed = {name: {"type": "string"} for name in strings[:1000] if re.fullmatch(writable_name, name)}
    return {"type": "object", "properties": listed, "additionalProperties": True}
