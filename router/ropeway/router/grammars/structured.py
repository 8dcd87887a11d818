"""The rule for each kind of structured output."""

import re

from ropeway.protos import inference_pb2 as api
from ropeway.router.errors import InvalidRequest
from ropeway.router.grammars.json_rules import JsonRules
from ropeway.router.grammars.lark import GrammarError, Lark, any_of, check, literal, pattern
from ropeway.router.grammars.schemas.intersections import Intersections
from ropeway.router.grammars.schemas.schema import Schema, explaining
from ropeway.router.grammars.terminals.numbers import check_multiples_in
from ropeway.router.parsing.sets import Sets
from ropeway.router.text.json_text import read_schema

MAX_GRAMMAR_CHARACTERS = 1 << 18  # Of a Lark grammar, a regular expression, or all the choices together.
MAX_CHOICES = 10_000


def structured_rule(lark: Lark, output: api.StructuredOutput, excluded: str | None) -> tuple[str, Sets | None]:
    """Add the rule to a grammar, or raise InvalidRequest. Return its name, and where the parser must drop repeats.

    Text that matches `excluded` is left out of a regular expression or a choice.
    """
    kind = output.WhichOneof("kind")
    try:
        if kind in ("json_schema", "json_object"):
            return _json_rule(lark, output.json_schema if kind == "json_schema" else '{"type": "object"}')
        alone = Lark()
        check(alone.source(_text_rule(alone, output, excluded)))
        return _text_rule(lark, output, excluded), None
    except GrammarError as error:
        raise InvalidRequest(f"cannot be enforced: {error}", field=f"structured_output.{kind}") from None


def _json_rule(lark: Lark, text: str) -> tuple[str, Sets | None]:
    intersections = Intersections()
    intersections.grant(len(text))
    with explaining():
        schema = Schema(read_schema(text, "structured_output.json_schema"), intersections, strict=True)
    return JsonRules(lark, shown=False).rule(schema, schema.root), schema.sets


def _text_rule(lark: Lark, output: api.StructuredOutput, excluded: str | None) -> str:
    kind = output.WhichOneof("kind")
    match kind:
        case "grammar":
            _check_size(kind, len(output.grammar))
            if re.search(r"<\[[\d^*]", output.grammar):
                raise GrammarError("it names tokens by id, as in <[1]>, but may describe only text")
            check_multiples_in(output.grammar)
            return lark.include(output.grammar)
        case "regex":
            _check_size(kind, len(output.regex))
            # Either would change its meaning when it is written into the grammar, on one line.
            if (len(output.regex) - len(output.regex.rstrip("\\"))) % 2:
                raise GrammarError("it ends in a lone backslash")
            if "\n" in output.regex and re.search(r"\(\?[a-zA-Z]*x", output.regex):
                raise GrammarError("with the flag x, it must be on one line")
            terminal = pattern(output.regex)
        case _:
            options = output.choice.options
            if not 1 <= len(options) <= MAX_CHOICES:
                problem = f"has {len(options)} entries; it takes 1 to {MAX_CHOICES}"
                raise InvalidRequest(problem, field="structured_output.choice")
            _check_size("choice", sum(map(len, options)))
            terminal = any_of(map(literal, options))
    return lark.terminal(f"{terminal} & ~{pattern(excluded)}" if excluded else terminal)


def _check_size(kind: str, characters: int) -> None:
    if not 1 <= characters <= MAX_GRAMMAR_CHARACTERS:
        problem = f"has {characters} characters; it takes 1 to {MAX_GRAMMAR_CHARACTERS}"
        raise InvalidRequest(problem, field=f"structured_output.{kind}")
