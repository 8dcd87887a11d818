"""Seeded schemas, patterns and bounds, for which the grammar must agree with an independent validator."""

import json
import math
import random
import time
from contextlib import suppress

import pytest
import regex
from agents import TEMPLATES, one_tool, pipelines, under, written
from checkpoints import EOS
from schema_cases import spelled, validator_of

from ropeway.protos import inference_pb2 as api
from ropeway.protos.grammars import GrammarThreads
from ropeway.router.errors import InvalidRequest
from ropeway.router.grammars.answer_grammar import Form, answer_grammar
from ropeway.router.text.json_text import objects_in
from ropeway.router.text.markup import HERMES

SEEDS = range(60)
NAMES = ["a", "b", "é", "ab"]
SCALARS = [None, True, False, 0, 1, -2, 6, 1.5, "", "a", "ab", "1", "é/"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    with pipelines(tmp_path_factory) as make:
        yield make


@pytest.fixture(scope="module")
def pipeline(make):
    return make()


def random_value(dice, depth=2):
    kind = dice.randrange(3) if depth else 0
    if kind == 1:
        return [random_value(dice, dice.randrange(depth)) for _ in range(dice.randrange(4))]
    if kind == 2:
        return {name: random_value(dice, dice.randrange(depth)) for name in dice.sample(NAMES, dice.randrange(4))}
    return dice.choice(SCALARS)


def random_schema(dice, depth=2):
    def inner():
        return random_schema(dice, depth - 1)

    def member():
        return dice.choice([inner, inner, inner, lambda: {"$ref": "#"}, lambda: dice.random() < 0.5])()

    def names():
        return dice.sample(NAMES, dice.randint(1, 2))

    def small():
        return dice.randrange(4)

    keywords = {"type": lambda: dice.sample(TYPES, dice.randint(1, 3)), "pattern": lambda: dice.choice(["^a", "b$"])}
    keywords |= {"enum": lambda: [random_value(dice, 1) for _ in range(6)], "required": names}
    keywords |= dict.fromkeys(["minimum", "exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems"], small)
    keywords |= {"minProperties": small, "maxProperties": small, "multipleOf": lambda: dice.choice([2, 0.5])}
    if depth:
        keywords |= dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: [inner(), inner()])
        keywords |= {"items": member, "prefixItems": lambda: [member(), member()], "additionalProperties": member}
        keywords |= {"properties": lambda: {name: member() for name in names()}, "uniqueItems": lambda: True}
        keywords |= {"patternProperties": lambda: {"^a": member(), "b": member()}}
        keywords |= {"propertyNames": lambda: dice.choice([{"enum": names()}, {"maxLength": 1}, {"pattern": "a"}])}
    return {keyword: keywords[keyword]() for keyword in dice.sample(list(keywords), dice.randint(1, 2 + 3 * depth))}


def test_a_random_schema_is_refused_or_allows_just_its_valid_values(pipeline):
    verdicts = []
    for dice in map(random.Random, SEEDS):
        schema = random_schema(dice)
        validator, request = validator_of(schema), under(schema)
        with suppress(InvalidRequest):
            for value in [random_value(dice) for _ in range(12)]:
                text = spelled(dice, value)
                verdicts.append(validator.is_valid(value))
                if pipeline.accepts(text, **request):
                    validator.validate(json.loads(pipeline.parse(text, **request).text))
                else:
                    assert not verdicts[-1] or '"required"' in json.dumps(schema), (schema, text)
    assert min(verdicts.count(True), verdicts.count(False)) > 100


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma4"])
def test_a_random_tool_allows_its_valid_arguments_and_never_leads_to_a_dead_end(make, name):
    pipeline, finished = make(TEMPLATES[name]), 0
    for dice in map(random.Random, SEEDS):
        schema = {"properties": {"p": {"$ref": "#/$defs/p"}}, "$defs": {"p": random_schema(dice)}}
        schema = json.loads(json.dumps(schema).replace('"#"', '"#/$defs/p"'))
        validator, request = validator_of(schema), one_tool(schema, strict=True)
        with suppress(InvalidRequest):
            for value in [{"p": random_value(dice)} for _ in range(4)]:
                text = written(pipeline, [("f", value)])
                assert pipeline.accepts(text, **request) or not validator.is_valid(value), (schema, text)
                tokens = pipeline.mutate(dice, text, **request)
                for _, arguments in pipeline.parse(tokens, **request).parsed_calls if tokens[-1] == EOS else ():
                    validator.validate(arguments)
                    finished += 1
    assert finished > 30


def test_a_malformed_schema_is_at_worst_refused_and_never_fails_a_tool_that_is_not_strict(make):
    formats = [make(TEMPLATES[name]) for name in ("hermes", "qwen-xml", "gemma4", "olmo3")]
    keywords = ["$ref", "$id", "$anchor", "not", "if", "format", "const", "discriminator", "exclusiveMinimum"]
    odd = [-1, 2**70, 1e308, 1e-300, "#", "#/0", "#a", "//[", "(", "[z-a]", r"\p{X}", "a{9,1}", [[]], {"$ref": 1}]
    for dice in map(random.Random, SEEDS):
        schema = random_schema(dice)
        for each in list(objects_in(schema)):
            each[dice.choice([*keywords, *each, *each])] = dice.choice([*odd, random_value(dice)])
        with suppress(InvalidRequest):
            assert not formats[0].matcher(**under(schema)).error
        assert not dice.choice(formats).matcher(**one_tool({"properties": {"p": schema}})).error
        assert not dice.choice(formats).matcher(**one_tool(schema)).error


def random_pattern(dice, depth=2):
    def part():
        kind = dice.randrange(8 if depth else 5)
        if kind < 4:
            atom = dice.choice(["a", "b", "é", ".", r"\d", r"\W", "[^a]", "[a-c🙂]", r"[^[\]]", r"[^\0]", r"\n", '"'])
            return atom + dice.choice(["", "", "*", "+?", "?", "{2}", "{0,2}"])
        if kind == 4:
            return dice.choice("^$")
        opening = dice.choice(["(", "(?:", "(?=", "(?!"])
        return f"{opening}{random_pattern(dice, depth - 1)})" + dice.choice(["", "?"] if opening == "(" else [""])

    return "|".join("".join(part() for _ in range(dice.randint(1, 3))) for _ in range(dice.randint(1, 2)))


def test_a_random_pattern_matches_what_the_regex_package_finds(pipeline):
    verdicts = []
    for dice in map(random.Random, SEEDS):
        pattern = dice.choice(["", "^"]) + f"(?:{random_pattern(dice)})" + dice.choice(["", "$"])
        request = under({"type": ["string", "null"], "pattern": pattern})
        for _ in range(8):
            text = "".join(dice.choices('aabbé1🙂[\0\n"', k=dice.randrange(4)))
            verdicts.append(bool(regex.search(pattern.replace("$", r"\Z"), text, regex.ASCII)))
            assert pipeline.accepts(spelled(dice, text), **request) == verdicts[-1], (pattern, text)
    assert min(verdicts.count(True), verdicts.count(False)) > 100


def test_random_bounds_allow_just_the_numbers_between_them_however_they_are_written(pipeline):
    for dice in map(random.Random, SEEDS):
        low, high = sorted(dice.choice([0, 1, -1, 25, -305, 999]) * 10 ** dice.randint(-12, 12) for _ in range(2))
        kind, is_open = dice.choice(["number", "number", "integer"]), dice.random() < 0.5
        bounds = ("exclusiveMinimum", "exclusiveMaximum") if is_open else ("minimum", "maximum")
        request = under({"type": [kind, "null"], bounds[0]: low, bounds[1]: high})
        for bound in (low, high):
            near = [
                bound * 10,
                bound / 10,
                bound * 1.01,
                bound * 0.99,
                -bound,
                math.nextafter(bound, 1e99) if bound else 1e-300,
            ]
            for value in [bound, *dice.sample(near, 3)]:
                text = (
                    str(int(value))
                    if kind == "integer"
                    else format(value + 0, dice.choice(["", ".3e", ".14f" if abs(value) < 1 else ".2f"]))
                )
                number = json.loads(text)
                expected = low < number < high if is_open else low <= number <= high
                if number or not text.startswith("-"):
                    assert pipeline.accepts(text, **request) == expected, (low, high, is_open, text)


def _definitions(count, definition):
    return {"$defs": {str(n): definition(n) for n in range(count)} | {str(count): {"type": "null"}}}


def _reference(n):
    return {"$ref": f"#/$defs/{n}"}


def _structured(schema):
    return Form(structured=api.StructuredOutput(json_schema=json.dumps(schema)))


def _tools(schemas):
    tools = [api.Tool(name=f"t{n}", parameters=json.dumps(each), strict=True) for n, each in enumerate(schemas)]
    return Form(tool_format=HERMES, tools=dict(enumerate(tools)))


GROWING = {
    "references into a list": lambda count: _structured(
        {"prefixItems": [{"$ref": f"#/x/{n}"} for n in range(count)], "x": [{"const": n} for n in range(8 * count)]}
    ),
    "references to one large definition": lambda count: _structured(
        {"properties": {f"p{n}": _reference(0) | {"type": "object"} for n in range(count)}}
        | _definitions(1, lambda _: {"properties": {f"q{n}": {} for n in range(count)}})
    ),
    "a chain that is used at every link": lambda count: _structured(
        {"properties": {f"p{n}": _reference(n) for n in range(count)}}
        | _definitions(count, lambda n: {"anyOf": [_reference(n + 1), {"const": n}]})
    ),
    "a definition that requires a whole chain": lambda count: _structured(
        _definitions(count, lambda n: {"type": "object", "properties": {"a": _reference(n + 1)}, "required": ["a"]})
        | {"type": "object", "properties": {str(n): _reference(n) for n in range(count)}}
        | {"required": [str(n) for n in range(count)]}
    ),
    "a tagged union": lambda count: _structured(
        {"oneOf": [_reference(n) for n in range(count)], "discriminator": {"propertyName": "t"}}
        | _definitions(count, lambda n: {"type": "object", "properties": {"t": {"const": n}}})
    ),
    "tools": lambda count: _tools(
        {"properties": {f"p{n}_{m}": {"maximum": n} for m in range(4)}} for n in range(count)
    ),
}


@pytest.mark.parametrize("name", GROWING)
def test_the_work_on_a_schema_is_linear_in_its_size(name):
    def seconds(count):
        form, began = GROWING[name](count), time.thread_time()
        answer_grammar(form)
        return time.thread_time() - began

    with GrammarThreads() as threads:
        small, large = (min(threads.submit(seconds, count).result() for _ in range(2)) for count in (124, 8 * 124))
    assert large < 2.5 * 8 * small
