"""Each kind of structured output, from the request to the masks."""

import calendar
import json
import random
import time
from fractions import Fraction

import jsonschema
import pytest
from agents import allowed, chat, pipelines, under
from checkpoints import EOS

from ropeway.router.errors import InvalidRequest
from ropeway.router.parsing.sets import RepeatFilter, Sets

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
        ({"json_schema": json.dumps({"pattern": r"^\p{L}+$"})}, ['"Żó\\ud840\\udc00"'], ['"a1"', '"\\ud83d\\ude42"']),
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
        ({"items": {"uniqueItems": True, "minItems": 2}}, "#/items/uniqueItems is not supported with"),
        ({"anyOf": [{"uniqueItems": True}, {"minItems": 2}]}, "#/anyOf/0/uniqueItems is not supported where"),
        ({"properties": {"a/b": {"contains": {}}}}, "#/properties/a~1b/contains is not supported: put that item first"),
        ({"allOf": [{"anyOf": [{"required": [f"{n}{m}"]} for m in "ab"]} for n in range(40)]}, "too many ways"),
        ({"not": {"type": "string"}, "x-guidance": {"lenient": True}}, "not"),
        ({"oneOf": [{"type": "integer"}, {"minimum": 2}]}, "oneOf"),
        ({"$ref": "http://127.0.0.1:9/schema.json"}, "$ref"),
        ({"$ref": "#/$defs/missing"}, "$ref"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"type": "string", "pattern": "(?<=a)b"}, "#/pattern has a look-behind"),
        ({"pattern": "(a"}, "#/pattern is not a regular expression"),
        ({"type": "string", "pattern": "^(?=a)b"}, "#/pattern leaves no value"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"$ref": "#/other/x", "other": {"x": {"minProperties": 2}}}, "minProperties"),
        ({"minimum": 10**400}, "#/minimum must be a number"),
        ({"type": "integer", "multipleOf": 0.123456789}, "#/multipleOf has too many digits"),
        ({"allOf": [{"multipleOf": 997}, {"multipleOf": 991}]}, "#/allOf has too many digits"),
        ({"prefixItems": [{"multipleOf": 99_991 - n} for n in range(3)]}, "#/prefixItems/2/multipleOf is one too many"),
        ({"type": "integer", "pattern": r"\p{L}" * 200}, "simpler patterns"),
        ({"type": "integer", "pattern": "(?i)" + r"\W" * 200}, "simpler patterns"),
        ({"type": "dict"}, "#/type must name"),
        ({"$ref": "#"}, "$ref"),
        ({"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]}, "no finite value"),
        (False, "accepts nothing"),
        ('{"items": ' * 10_000 + "{}" + "}" * 10_000, "nested more than 128"),
        ('{"items": ' * 200 + "{}" + "}" * 200, "nested more than 128"),
        ('{"const": "\\ud800"}', "surrogate"),
        ('{"const": NaN}', "not JSON"),
        ("{", "not JSON"),
        ("[]", "not a JSON Schema"),
        ({"prefixItems": [{}] * 20_000}, "the limit is 20000"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_its_cause(pipeline, schema, cause):
    message = refusal(pipeline, **under(schema))
    assert message.startswith("structured_output.json_schema ")
    assert cause in message
    assert "%json" not in message


@pytest.mark.parametrize(
    "schemas",
    [
        ['{"type": "integer", "multipleOf": 123456789}'],
        ['{"type": "integer", "multi\\u0070le\\u004Ff"\n: 1234567.89E2}'],
        ['{"type": "integer", "allOf": [{"multipleOf": 9973}, {"multipleOf": 9967}]}'],
        ['{"type": "integer", "allOf": [{"multipleOf": 1e9}, {"multipleOf": 10}]}'],
        ['{"multipleOf": 99991}', '{"multipleOf": 99989}', '{"multipleOf": 99971}'],
    ],
)
def test_a_schema_within_a_lark_grammar_cannot_have_a_multiple_that_would_exhaust_a_worker(pipeline, schemas):
    grammar = "start: " + " | ".join(f"%json {each}" for each in schemas)
    assert "multipleOf" in refusal(pipeline, structured_output={"grammar": grammar})


def test_a_schema_within_a_lark_grammar_may_have_ordinary_multiples(pipeline):
    schema = {"prefixItems": [{"multipleOf": each} for each in (0.01, 0.25, 60, 100)]}
    request = {"structured_output": {"grammar": f"start: %json {json.dumps(schema)}"}}
    assert pipeline.accepts("[1.01,0.75,120,3000]", **request)
    assert not pipeline.accepts("[1.01,0.75,121,3000]", **request)


@pytest.mark.parametrize("step", ["0.25", "0.05", "0.125", "0.75", "0.008", "0.01", "2.5", "1.0", "5"])
@pytest.mark.parametrize(("low", "high"), [(-3, 10), (0.7, 0.8)])
def test_a_multiple_may_be_written_as_python_writes_a_float(pipeline, step, low, high):
    multiple = {"type": ["number", "null"], "multipleOf": float(step), "minimum": low, "maximum": high}
    texts = ["0", "0.0", "0.7", "0.75", "0.8", "0.875", "1.5", "-1.5", "2", "2.0", "2.04", "2.5", "10.0", "15.0"]
    valid = [text for text in texts if low <= float(text) <= high and not Fraction(text) % Fraction(step)]
    assert [text for text in texts if pipeline.accepts(f"[{text}]", **under({"items": multiple}))] == valid


def test_a_negative_look_ahead_may_have_any_max_length(pipeline):
    request = under({"type": "string", "pattern": r"^(?!/)(?!.*\.\.)", "maxLength": 1_000_000})
    texts = ['"a/b.c"', '"/a"', '"a/../b"']
    assert [text for text in texts if pipeline.accepts(text, **request)] == texts[:1]


@pytest.mark.parametrize("reference", ["#count", "urn:shapes#/definitions/n", "https://example.org/n.json"])
def test_a_reference_may_name_the_id_of_draft_4(pipeline, reference):
    definitions = {"n": {"id": "#count", "type": "integer"}, "m": {"id": "https://example.org/n.json", "const": 1}}
    schema = {"id": "urn:shapes", "properties": {"id": {"$ref": reference}}, "definitions": definitions}
    schema["$schema"] = "http://json-schema.org/draft-04/schema#"
    assert pipeline.accepts('{"id": 1}', **under(schema))
    assert not pipeline.accepts('{"id": "1"}', **under(schema))


def test_only_free_text_may_escape_a_letter(pipeline):
    request = under({"properties": {"a": {"maxLength": 2}, "b": {"enum": ["b<"]}, "c": {"pattern": "^c.$"}}})
    assert pipeline.accepts('{"a": "\\u0061\\u0020", "b": "b\\u003c", "c": "c\\u00e9"}', **request)
    for text in ('{"\\u0061": ""}', '{"b": "\\u0062<"}', '{"c": "\\u0063c"}'):
        assert not pipeline.accepts(text, **request)


def test_an_escape_cannot_disguise_a_name(pipeline):
    request = under({"properties": {"aé": {"type": "string"}}})
    assert pipeline.accepts('{"a\\u00e9": "\\u00e9", "\\u00e9": 1}', **request)
    for name in ("a\\u00e9", "\\u0061é", "\\u0061\\u00E9"):
        assert not pipeline.accepts(f'{{"{name}": 1}}', **request)


def test_a_model_that_starts_with_a_later_key_can_still_write_the_earlier_at_any_depth(pipeline):
    lines = {"properties": {"end_line": {"type": "integer"}, "start_line": {"type": "integer"}}}
    lines |= {"required": ["start_line"], "additionalProperties": False}
    request = under({"properties": {"a": {"items": {"anyOf": [lines, {"type": "null"}]}}}})
    assert pipeline.accepts('{"start_line": 10, "end_line": 20}', **under(lines))
    assert pipeline.accepts('{"a": [{"start_line": 10, "end_line": 20}]}', **request)
    assert not pipeline.accepts('{"a": [{"end_line": 20}]}', **request)
    assert not pipeline.accepts('{"a": [{"start_line": 10, "start_line": 20}]}', **request)


def test_a_model_that_has_not_seen_the_schema_is_led_to_the_required_names_before_its_own(pipeline):
    schema = {"properties": {"a": {}}, "required": ["a"]}
    assert pipeline.accepts('{"a": 1, "own": 1}', **under(schema))
    assert not pipeline.accepts('{"own": 1, "a": 1}', **under(schema))
    inviting = under(schema | {"additionalProperties": True, "maxProperties": 6})
    assert pipeline.accepts(json.dumps(dict.fromkeys("xyzavw")), **inviting)
    assert not pipeline.accepts(json.dumps(dict.fromkeys("wxyza")), **inviting)
    assert not pipeline.accepts(json.dumps(dict.fromkeys("xyzauvw")), **inviting)


def test_every_one_of_a_hundred_required_properties_must_be_given(pipeline):
    names = [f"p{n}" for n in range(100)]
    request = under({"required": names, "properties": {"more": {}}, "additionalProperties": {"const": 0}})
    mixed = [*names[50:], "more", *reversed(names[:50])]
    assert pipeline.accepts(json.dumps(dict.fromkeys(mixed, 0)), **request)
    for left_out in ("p0", "p70", "p99"):
        assert not pipeline.accepts(json.dumps({name: 0 for name in mixed if name != left_out}), **request)


SET = {"type": "array", "uniqueItems": True}


@pytest.mark.parametrize(
    ("schema", "said", "given"),
    [
        (SET, '["a", "b,]", "\\u0061", "b,]", "c"]', '["a", "b,]", "c"]'),
        (SET, "[\n  1,\n  true,\n  1.0\n]", "[\n  1,\n  true\n]"),
        (SET | {"items": SET}, "[[1, 1], [1], []]", "[[1], []]"),
        (SET, '[[], [""], {}, [ ], {"0": 1}, [1], [[1]], [1.0]]', '[[], [""], {}, {"0": 1}, [1], [[1]]]'),
        (SET, '[{"a": 1, "b": [2, 2]}, {"b": [2, 2], "a": 1}]', '[{"a": 1, "b": [2, 2]}]'),
        ({"properties": {"é": SET, "l": {}}}, '{"l": [1, 1], "\\u00e9": [1, 1]}', '{"l": [1, 1], "\\u00e9": [1]}'),
        (
            {"prefixItems": [{}, SET], "items": {"$ref": "#"}},
            "[[1, 1], [1, 1], [0, [2, 2]]]",
            "[[1, 1], [1], [0, [2]]]",
        ),
    ],
)
def test_a_set_is_given_without_the_repeats_that_the_model_wrote(pipeline, schema, said, given):
    assert pipeline.accepts(said, **under(schema))
    assert pipeline.parse(said, **under(schema)).text == given
    tokens = pipeline.tokens(said)
    for cut in range(1, len(tokens), 4):
        stream = pipeline.stream(**under(schema), resume_token_ids=tokens[:cut])
        for token in tokens[cut:]:
            stream.push(len(stream.output), token, None)
        assert pipeline.parse(tokens[:cut], **under(schema)).text + stream.take_response().text == given


def test_sets_within_sets_take_a_router_no_longer_than_one_set():
    def seconds(depth):
        repeats = RepeatFilter(sets)
        text = "[0," * depth + json.dumps(list(range(3000))) + "]" * depth
        began = time.thread_time()
        assert repeats.push(text, last=True) == text
        return time.thread_time() - began

    sets = Sets(is_set=True)
    sets.other_items = sets
    assert seconds(200) < 5 * seconds(1)


def test_a_set_that_is_cut_short_loses_no_text(pipeline):
    said = '[["a"], ["b", "c'
    assert pipeline.parse(said + "d", **under(SET | {"items": SET}), stopping={"max_tokens": len(said)}).text == said


def test_a_set_of_few_constants_cannot_repeat_one(pipeline):
    assert not pipeline.accepts('["a", "b", "a"]', **under(SET | {"items": {"enum": ["a", "b", "c"]}}))


@pytest.mark.parametrize(("name", "rest"), [("date", ""), ("date-time", "T00:00:00Z")])
def test_only_a_leap_year_has_a_29_february(pipeline, name, rest):
    request = under({"type": "string", "format": name})
    for year in (4, 100, 400, 1900, 1996, 2000, 2008, 2010, 2023, 2024, 2100):
        assert pipeline.accepts(f'"{year:04}-02-29{rest}"', **request) == calendar.isleap(year), year
    for month in range(1, 13):
        last = calendar.monthrange(2023, month)[1]
        assert pipeline.accepts(f'"2023-{month:02}-{last}{rest}"', **request)
        assert not pipeline.accepts(f'"2023-{month:02}-{last + 1}{rest}"', **request)


def test_a_long_chain_of_references_does_not_overflow_a_stack(pipeline):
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
