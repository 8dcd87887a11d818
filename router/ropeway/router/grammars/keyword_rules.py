"""The rule for a call's arguments, when the model writes them as in Python, with each value in JSON."""

import regex

from ropeway.router.grammars.any_order import Punctuation, in_any_order
from ropeway.router.grammars.json_rules import UNWRITABLE_NAME, JsonRules, unordered
from ropeway.router.grammars.lark import GrammarError, Lark, all_of, literal, pattern
from ropeway.router.grammars.schemas.schema import Schema
from ropeway.router.grammars.schemas.shapes import Choice
from ropeway.router.grammars.terminals.strings import Strings, Text
from ropeway.router.parsing.keyword_arguments import KEYWORD
from ropeway.router.text.markup import SPACE


def keywords_rule(lark: Lark, values: JsonRules, schema: Schema) -> str:
    strings = Strings(lark, escaped=False)

    def entry(name: str | Text, value: Choice) -> str:
        if isinstance(name, str) and not regex.fullmatch(KEYWORD, name):
            raise GrammarError(UNWRITABLE_NAME)
        key = literal(name) if isinstance(name, str) else all_of(strings.text(name), pattern(KEYWORD))
        start = lark.lexeme(f"{key} {literal('=')}")
        return f"{start} {values.rule(schema, value)}"

    marks = Punctuation(lark.lexeme(literal("(")), lark.lexeme(pattern(f",{SPACE}")), lark.lexeme(literal(")")))
    objects = [unordered(schema, schema.members.entries(each), entry) for each in schema.objects]
    return lark.rule(" | ".join(in_any_order(lark, each, marks) for each in objects))
