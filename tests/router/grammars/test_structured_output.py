"""Each kind of structured output, from the request to the masks."""

import json
import random

import jsonschema
import pytest
from agents import allowed, chat, pipelines
from checkpoints import EOS

from ropeway.router.errors import InvalidRequest

NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}, "required": ["next"]}
SCHEMAS = [
    {"type": "object", "properties": {"a": {"type": "integer", "minimum": -3, "maximum": 70}}, "required": ["a"]},
    {"type": "array", "items": {"enum": ["x", "é", 1.5, None]}, "minItems": 2, "maxItems": 4},
    {"type": "string", "pattern": "^[a-c]{2}-[0-9]+$", "maxLength": 8},
    {"type": "object", "properties": {"a": {"type": "null"}}, "additionalProperties": {"type": "boolean"}},
    {"type": "object", "properties": {"title": {"const": 1}, "format": {"const": 2}}, "required": ["title", "format"]},
    {"type": "string", "format": "made-up", "minLength": 2},
    {"type": "number", "exclusiveMinimum": 0.5, "maximum": 2},
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    {"type": "string", "maxLength": 2.0},
    NODE,
    True,
]


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    with pipelines(tmp_path_factory) as make:
        yield make()


def under(schema):
    return {"structured_output": {"json_schema": schema if isinstance(schema, str) else json.dumps(schema)}}


def refusal(pipeline, **fields):
    with pytest.raises(InvalidRequest) as caught:
        pipeline.validate(**fields)
    return str(caught.value)


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_every_answer_that_finishes_passes_jsonschema(pipeline, schema):
    walks = [pipeline.sample(random.Random(seed), **under(schema)) for seed in range(15)]
    finished = [tokens for tokens in walks if tokens[-1] == EOS]
    assert len(finished) >= 8
    for tokens in finished:
        jsonschema.validate(json.loads(pipeline.parse(tokens, **under(schema)).text), schema)


@pytest.mark.parametrize(
    ("output", "good", "bad"),
    [
        ({"json_object": True}, ['{"a": [1, {}]}', '{\n  "a": 1\n}'], ["[]", "{", '{"a": 1} and more']),
        ({"regex": r"\d{2}/[a-zé]+"}, ["12/aé"], ["1/a", "12/a!", " 12/a"]),
        ({"regex": "^(yes|no)$"}, ["no"], ["yesno"]),
        ({"regex": "a*"}, ["", "aa"], ["b"]),
        ({"choice": {"options": ["a", "ab", 'q"\\\n/é\x7f\0', ""]}}, ["a", "ab", 'q"\\\n/é\x7f\0', ""], ["b", "abc"]),
        ({"grammar": 'start: "(" start? ")"'}, ["(())"], ["(()", ""]),
        ({"grammar": 'start: rule_0+\nrule_0: "x"\n%ignore " "'}, ["x x"], ["y"]),
    ],
)
def test_each_kind_allows_its_answers_and_no_others(pipeline, output, good, bad):
    assert [text for text in good + bad if pipeline.accepts(text, structured_output=output)] == good


@pytest.mark.parametrize("own_options", [{}, {"x-guidance": {"whitespace_pattern": r"\s+", "lenient": True}}])
def test_a_model_cannot_pad_with_whitespace_for_ever(pipeline, own_options):
    matcher = pipeline.matcher(**under({"type": "array", "items": {"const": 1}, "maxItems": 1} | own_options))
    for _ in range(200):
        options = allowed(matcher.mask)
        if options == [EOS]:
            return
        matcher.advance([min(options)])  # Whitespace has the lowest ids.
    raise AssertionError("the answer did not have to end")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {"type": "string"}, "x-guidance": {"lenient": True}}, "not"),
        ({"oneOf": [{"type": "integer"}, {"minimum": 2}]}, "oneOf"),
        ({"$ref": "http://127.0.0.1:9/schema.json"}, "$ref"),
        ({"$ref": "#/$defs/missing"}, "$ref"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"type": "string", "pattern": "(?=a)b"}, "pattern"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"$ref": "#/other/x", "other": {"x": {"minProperties": 2}}}, "minProperties"),
        ({"enum": [[1234567890123456789]]}, "enum has an integer beyond"),
        ({"minimum": 2**60}, "minimum has an integer beyond"),
        ({"$ref": "#"}, "$ref"),
        ({"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]}, "no finite value"),
        (False, "accepts nothing"),
        ('{"items": ' * 10_000 + "{}" + "}" * 10_000, "nested more than 128"),
        ('{"items": ' * 200 + "{}" + "}" * 200, "nested more than 128"),
        ('{"const": "\\ud800"}', "surrogate"),
        ('{"const": NaN}', "not JSON"),
        ("{", "not JSON"),
        ("[]", "not a JSON Schema"),
        ({"anyOf": [{"$ref": f"#/$defs/{n}"} for n in range(1001)]}, "the limit is 1000"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_its_cause(pipeline, schema, cause):
    message = refusal(pipeline, **under(schema))
    assert message.startswith("structured_output.json_schema ")
    assert cause in message
    assert "%json" not in message


def test_escapes_are_allowed_wherever_they_cannot_disguise_a_name(pipeline):
    schema = {"properties": {"a": {"type": "string"}}}
    assert not pipeline.accepts('{"\\u0061": 1}', **under(schema))
    assert not pipeline.accepts('{"a": 1, "\\u0061": 1}', **under({"required": ["a"], "minProperties": 2}))
    assert pipeline.accepts('{"a": "\\u00e9"}', **under(schema | {"additionalProperties": False}))


def test_the_longest_chain_of_references_does_not_overflow_a_stack(pipeline):
    links = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}, {"const": n}]} for n in range(998)}
    assert pipeline.accepts("997", **under({"$ref": "#/$defs/0", "$defs": links | {"998": {"const": None}}}))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"structured_output": {}}, "structured_output is empty"),
        ({"structured_output": {"regex": "(a"}}, "structured_output.regex cannot be enforced"),
        ({"structured_output": {"regex": "a" * 300_000}}, "structured_output.regex has 300000 characters"),
        ({"structured_output": {"choice": {}}}, "structured_output.choice has 0 entries"),
        ({"structured_output": {"grammar": "start: missing"}}, "missing"),
        ({"structured_output": {"grammar": 'start: "a" <[257]> "b"'}}, "tokens by id"),
        ({"structured_output": {"regex": "a\\"}}, "lone backslash"),
        ({"structured_output": {"regex": "(?x) a # c\n b"}}, "one line"),
        ({"stopping": {"stop": ["}"]}}, "stopping.stop cannot be used with structured output"),
        ({"stopping": {"stop_token_ids": [5]}}, "stopping.stop_token_ids cannot"),
        ({"stopping": {"min_tokens": 5}}, "stopping.min_tokens cannot"),
        ({"stopping": {"ignore_eos": True}}, "stopping.ignore_eos cannot"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_request_at_odds_with_its_grammar_is_refused(pipeline, fields, message):
    assert message in refusal(pipeline, **{"structured_output": {"json_object": True}} | fields)


def test_the_grammar_starts_after_the_reasoning(pipeline):
    request = {"chat": chat(), "structured_output": {"regex": "(?s).{1,40}"}}
    assert not pipeline.accepts("<think>unfinished", **request)
    request["structured_output"] = {"json_object": True}
    assert pipeline.accepts("{}", **request)
    assert pipeline.accepts("<think>\nNot {JSON\n</think>\n\n{}", **request)
    assert not pipeline.accepts("<think>\nhm\n</think>\n\nSure: {}", **request)
    assert pipeline.accepts("hm</think>\n\n{}", **request | {"chat": chat(enable_thinking=True)})
    assert not pipeline.accepts("{}", **request | {"chat": chat(enable_thinking=True)})
    assert not pipeline.accepts("<think></think>\n\n{}", **request | {"chat": chat(enable_thinking=False)})


def test_a_lark_grammar_is_never_mistaken_for_reasoning(pipeline):
    request = {"chat": chat(), "structured_output": {"grammar": 'start: "<" /[a-z]+/ ">x"'}}
    for text in ("<title>x", "<think>x"):
        assert pipeline.accepts(text, **request)
        assert pipeline.parse(text, **request).text == text
    request["reasoning"] = {"max_tokens": 50}
    assert pipeline.accepts("<think>hm</think>\n\n<title>x", **request)
    assert not pipeline.accepts("<b>x", **request)


def test_an_object_may_have_a_thousand_optional_properties(pipeline):
    schema = {"type": "object", "properties": {f"p{n}": {"type": "null"} for n in range(1000)}}
    assert pipeline.accepts('{"p999": null}', **under(schema))


def test_resumed_tokens_must_fit_the_grammar(pipeline):
    assert allowed(pipeline.matcher(structured_output={"regex": "abc"}, resume_token_ids=list(b"ab")).mask) == [
        ord("c")
    ]
    with pytest.raises(ValueError, match="resume_token_ids"):
        pipeline.matcher(structured_output={"regex": "abc"}, resume_token_ids=list(b"ax"))
