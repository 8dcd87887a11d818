"""Tool calls in every format: what the template writes, the grammar allows and the parser reads back."""

import json
import random

import jsonschema
import pytest
from agents import TEMPLATES, TOOLS, WEATHER, chat, hermes, one_tool, pipelines, rendered, written
from checkpoints import EOS, TEMPLATE
from transformers import AutoTokenizer

from ropeway.protos import inference_pb2 as api
from ropeway.router.errors import InvalidRequest

MARKERS = ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]
EDIT = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "mode": {"type": "string", "enum": ["1", "append"]},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}, "maxItems": 3},
        "force": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "scale": {"type": "number", "minimum": 0, "maximum": 9},
    },
    "required": ["mode", "path"],
    "$defs": {"line": {"type": "object", "properties": {"n": {"type": "integer"}}, "additionalProperties": False}},
}
ALL_TOOLS = [*TOOLS, {"name": "fs.edit", "parameters": json.dumps(EDIT), "strict": True}]
AWKWARD = '12 "}\\ </tool_call> [TOOL_CALLS] </parameter> é\n🙂\n'
CALLS = [
    ("fs.edit", {"force": True, "path": AWKWARD, "lines": [{"n": 1}, {}], "mode": "1", "note": None, "scale": 1.5}),
    ("now", {}),
    ("weather", {"city": "7"}),
]
REQUIRED = {"mode": api.ToolChoice.MODE_REQUIRED}
NONE = {"mode": api.ToolChoice.MODE_NONE}


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    with pipelines(tmp_path_factory) as make:
        yield make


@pytest.fixture(scope="module", params=TEMPLATES)
def each(request, make):
    """A pipeline for each format. Some of the markup is special tokens, as it is in the real models."""
    pipeline = make(TEMPLATES[request.param], [marker for marker in MARKERS if marker in TEMPLATES[request.param]])
    pipeline.parallel = request.param != "llama3"
    assert pipeline.prompts.chats.tool_format.name == request.param.split()[0]
    return pipeline


@pytest.fixture(scope="module")
def pipeline(make):
    return make()


def test_a_rendered_turn_is_allowed_and_parses_back(each):
    calls, content = (CALLS, "Let me look.") if each.parallel else (CALLS[:1], "")
    reasoning = "I could call." if each.prompts.chats.tool_format.name == "glm" else "I could use <tool_call>."
    text = written(each, calls, content=content, reasoning=reasoning)
    request = {"chat": chat(tools=ALL_TOOLS)}
    assert each.accepts(text, **request)
    parts = each.parse(text, **request)
    assert (parts.reasoning, parts.text, parts.parsed_calls) == (reasoning, content, calls)
    assert parts.reason == api.FINISH_REASON_TOOL_CALLS
    assert len(set(parts.ids)) == len(calls)
    assert each.parse(text, random.Random(0), **request) == parts


def test_a_tool_with_no_parameters_gets_an_empty_object(each):
    assert each.parse(written(each, [("now", {})]), chat=chat(tools=TOOLS)).calls == [("now", "{}")]
    assert not each.accepts(written(each, [("now", {"a": 1})]), chat=chat(tools=TOOLS))


@pytest.mark.parametrize(
    "call",
    [("other", {}), ("weather", {}), ("weather", {"city": "x", "days": 10}), ("weather", {"city": "x", "hours": 1})],
)
def test_a_broken_call_cannot_be_written(each, call):
    assert not each.accepts(written(each, [call]), chat=chat(tools=TOOLS))


def test_whatever_the_masks_allow_is_a_valid_call(each):
    tools = [ALL_TOOLS[1], {"name": "fs.edit", "parameters": json.dumps(EDIT | {"required": ["mode"]})}]
    request = {"chat": chat(tools=tools, tool_choice=REQUIRED, enable_thinking=False)}
    walks = [each.sample(random.Random(seed), **request) for seed in range(25)]
    finished = [each.parse(tokens, **request) for tokens in walks if tokens[-1] == EOS]
    assert {name for parts in finished for name, _ in parts.calls} == {"now", "fs.edit"}
    for parts in finished:
        assert (parts.reason, parts.text) == (api.FINISH_REASON_TOOL_CALLS, "")
        for name, arguments in parts.parsed_calls:
            jsonschema.validate(arguments, {"const": {}} if name == "now" else EDIT | {"required": ["mode"]})


def test_the_choice_of_tool_is_enforced(each):
    answers = {"text": "Hello.", "now": written(each, [CALLS[1]]), "weather": written(each, [CALLS[2]])}
    answers |= {"both": written(each, CALLS[1:])} if each.parallel else {}

    def allowed_with(**fields):
        return {name for name, text in answers.items() if each.accepts(text, chat=chat(tools=TOOLS, **fields))}

    assert allowed_with() == answers.keys()
    assert allowed_with(tool_choice=NONE) == {"text"}
    assert allowed_with(tool_choice=REQUIRED) == answers.keys() - {"text"}
    assert allowed_with(tool_choice={"name": "now"}) == {"now"}
    assert allowed_with(parallel_tool_calls=False) == {"text", "now", "weather"}


def test_an_answer_cut_anywhere_resumes_to_the_same_whole_and_never_claims_a_call(each):
    tokens = each.tokens(written(each, CALLS[1:] if each.parallel else CALLS[2:], reasoning="é?"))
    request = {"chat": chat(tools=TOOLS)}
    whole = each.parse(tokens, **request)
    for cut in range(1, len(tokens), 3):
        before = each.parse(tokens[:cut], **request)
        stream = each.stream(**request, resume_token_ids=tokens[:cut])
        for token in tokens[cut:]:
            stream.push(len(stream.output), token, None)
        rest = stream.take_response()
        assert (before.reasoning + rest.reasoning, before.text + rest.text) == (whole.reasoning, "")
        assert before.ids + [delta.id for delta in rest.tool_calls if delta.id] == whole.ids
        arguments = [text for _, text in before.calls] + [delta.arguments for delta in rest.tool_calls]
        assert "".join(arguments) == "".join(text for _, text in whole.calls)
        assert each.parse(tokens, **request, stopping={"max_tokens": cut}).reason == api.FINISH_REASON_LENGTH


def test_prompts_with_tools_and_results_equal_transformers(pipeline):
    oracle = AutoTokenizer.from_pretrained(pipeline.folder)
    call = {"id": "c1", "name": "weather", "arguments": '{"city": "Zürich"}'}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "9", "tool_call_id": "c1"}]
    ids = pipeline.validate(chat={"messages": messages, "tools": TOOLS}).submit.prompt

    function = {"name": "weather", "arguments": {"city": "Zürich"}}
    messages[0] = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
    tools = [{"type": "function", "function": each} for each in (TOOLS[0] | {"parameters": WEATHER}, TOOLS[1])]
    assert ids == oracle.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_dict=False)


def test_a_call_that_was_cut_short_may_be_sent_back(pipeline):
    message = {"role": "assistant", "tool_calls": [{"id": "1", "name": "weather", "arguments": '{"city": "Os'}]}
    assert '"arguments": {}' in rendered(pipeline, message)


def test_a_template_that_lists_tools_but_not_calls_gets_them_in_the_content(make):
    template = "{{ tools }} Use <tool_call>.{% for m in messages %}[{{ m.content }}]{% endfor %}"
    message = {"role": "assistant", "content": "So.", "tool_calls": [{"name": "now", "arguments": "{}"}]}
    assert rendered(make(template), message).endswith(f"[So.\n{hermes('now')}]")


def test_a_nested_object_that_allows_other_names_may_hold_escaped_text(pipeline):
    schema = {"properties": {"user": {"type": "object", "properties": {"name": {"type": "string"}}}}}
    call = {"name": "f", "arguments": {"user": {"nick": "Pepé", "name": "José García"}}}
    text = f"<tool_call>\n{json.dumps(call, ensure_ascii=True)}\n</tool_call>"
    assert pipeline.accepts(text, **one_tool(schema))
    assert pipeline.parse(text, **one_tool(schema)).parsed_calls == [("f", call["arguments"])]


@pytest.mark.parametrize(
    ("odd", "keyword", "good", "bad"),
    [
        ({"type": "array", "uniqueItems": True, "items": {"type": "string"}}, "uniqueItems", ["a", "a"], [1]),
        ({"type": "string", "pattern": r"\bx", "maxLength": 2}, "pattern", "12", "xyz"),
        ({"type": "integer", "not": {"const": 1}, "maximum": 5}, "not", 1, 6),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf", 1, None),
        ({"type": "integer", "$ref": "#/nowhere"}, "$ref", 1, 1.5),
        ({"type": "array", "enum": ["a"], "maxItems": 1}, "enum", ["a"], ["a", "a"]),
        ({"type": "object", "required": True, "maxProperties": 0}, "required", {}, {"a": 1}),
        ({"type": "string", "pattern": "^(?!a)"}, None, "b", "a"),
        ({"type": "object", "propertyNames": {}}, None, {"a": 1}, [1]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_the_keyword_that_cannot_be_enforced_is_dropped_and_it_is_named(each, odd, keyword, good, bad):
    others = {"amount": {"type": "integer", "minimum": 1000}, "level": {"enum": ["low"]}, "zip": {"type": "string"}}
    request = one_tool({"type": "object", "properties": {"odd": odd, **others}})
    arguments = {"odd": good, "amount": 1000, "level": "low", "zip": "94110"}

    for wrong in ({"amount": 7}, {"level": "urgent"}, {"odd": bad}):
        assert not each.accepts(written(each, [("f", arguments | wrong)]), **request)
    assert each.accepts(written(each, [("f", arguments)]), **request)
    assert each.parse(written(each, [("f", arguments)]), **request).parsed_calls == [("f", arguments)]
    named = each.stream(**request).take_response().unenforced_keywords
    assert named == ([f"f#/properties/odd/{keyword}"] if keyword else [])


def test_a_string_may_have_any_max_length(each):
    request = one_tool({"properties": {"a": {"type": "string", "maxLength": 1_000_000}}}, strict=True)
    assert each.accepts(written(each, [("f", {"a": AWKWARD})]), **request)


def test_a_strict_tool_is_enforced_whole_or_refused(each):
    with pytest.raises(InvalidRequest, match=r"chat.tools\[0\].parameters cannot be enforced: #/properties/a/not is"):
        each.validate(**one_tool({"properties": {"a": {"not": {"const": 1}}}}, strict=True))
    request = one_tool({"properties": {"a": {"type": "array", "uniqueItems": True}}}, strict=True)
    assert each.parse(written(each, [("f", {"a": [1, 2, 1]})]), **request).parsed_calls == [("f", {"a": [1, 2]})]


def test_a_schema_that_no_value_matches_is_named_whole_and_keeps_its_strings(each):
    request = one_tool({"type": "object", "properties": {"s": {"type": "string"}, "n": False}, "required": ["n"]})
    text = written(each, [("f", {"s": "94110", "n": 1})])
    assert each.accepts(text, **request)
    assert each.parse(text, **request).parsed_calls == [("f", {"s": "94110", "n": 1})]
    assert each.stream(**request).take_response().unenforced_keywords == ["f#"]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"anyOf": [{"const": "fast", "type": "string"}, {"type": "null"}]}, ["fast", None], ["slow", '"fast"']),
        ({"enum": ["1", "b", None]}, ["1", None], ["c"]),
        ({"type": ["string", "array"], "items": {"type": "string"}}, ["a", "12", "[1]", ["a"]], ['["a", 1]']),
        ({"type": "string", "example": "x"}, ["12", '"a"', "None"], []),
        ({"type": ["boolean", "null"]}, [True, False, None], ["yes"]),
        ({"type": ["integer", "string"], "minimum": 10, "minLength": 3}, [12, "007", "-12", "10.0", "1e999"], ["ab"]),
        ({"type": "string", "pattern": "^[0-9]{5}$"}, ["94110"], ["9411", '"94110"']),
    ],
)
def test_xml_takes_a_bare_value_as_the_template_writes_it(make, schema, good, bad):
    xml, request = make(TEMPLATES["qwen-xml"]), one_tool({"properties": {"a": schema}})
    for value in good:
        text = written(xml, [("f", {"a": value})])
        assert xml.accepts(text, **request), text
        assert xml.parse(text, **request).parsed_calls == [("f", {"a": value})]
    assert not any(xml.accepts(written(xml, [("f", {"a": value})]), **request) for value in bad)


@pytest.mark.parametrize("layout", [{}, {"indent": 4}, {"separators": (",", ":")}], ids=str)
@pytest.mark.parametrize("start", [{}, {"type": "function"}], ids=str)
def test_llama_3s_other_spellings_of_a_call_are_calls(make, start, layout):
    llama, request = make(TEMPLATES["llama3"]), {"chat": chat(tools=TOOLS)}
    call = start | {"name": "weather", "parameters": {"city": "Oslo"}}
    for text in (json.dumps(call, **layout), "<|python_tag|>" + json.dumps(call, **layout) + "\n"):
        assert llama.accepts(text, **request)
        parts = llama.parse(text, **request)
        assert (parts.text, parts.parsed_calls) == ("", [("weather", {"city": "Oslo"})])
    assert not llama.accepts(json.dumps(call | {"parameters": {}}, **layout), **request)
    answer = json.dumps({"name": "Bob", "age": 3}, **layout)
    assert llama.accepts(answer, **request)
    assert llama.parse(answer, **request).text == answer


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"anyOf": [{"properties": {"a": {"const": 1}}, "required": ["a"]}]}, {"a": 1}, {"a": 2}),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, {"z": 1}, {"z": "1"}),
        ({"properties": {f"p{n}": {"const": n} for n in range(64)}}, {"p63": 63, "p0": 0}, {"p1": 0}),
        ({"properties": {f"p{n}": {"const": n} for n in range(65)}}, {"p64": 64, "p0": 0}, {"p1": 0}),
        ({"properties": {"in": {"$ref": "#"}, "n": {"const": 1}}}, {"in": {"n": 1}}, {"in": {"n": 2}}),
        ({"properties": {'q"\\é': {"const": 1}}}, {'q"\\é': 1}, {"q": 1}),
    ],
)
def test_unusual_schemas_are_still_enforced(pipeline, schema, good, bad):
    assert pipeline.accepts(hermes("f", **good), **one_tool(schema, strict=True))
    assert not pipeline.accepts(hermes("f", **bad), **one_tool(schema, strict=True))


def test_annotations_at_the_top_of_a_schema_change_nothing(each):
    request = one_tool(WEATHER | {"$id": "urn:weather", "x-order": 1}, strict=True)
    assert each.accepts(written(each, [("f", {"days": 1, "city": "12"})]), **request)
    assert not each.accepts(written(each, [("f", {})]), **request)


def test_shared_definitions_cannot_multiply_the_size_of_a_grammar(pipeline):
    properties = {f"p{n}": {"$ref": "#/$defs/big", "maxLength": 9000 + n} for n in range(64)}
    schema = {"properties": properties, "$defs": {"big": {"const": "x" * 9000}}}
    assert len(pipeline.validate(**one_tool(schema, strict=True)).submit.grammar.source) < 2 * len(json.dumps(schema))
    assert pipeline.validate(**one_tool({"$defs": ["0"], "properties": {"a": {"$ref": "#/$defs/0"}}})).answer


def test_arguments_may_be_laid_out_as_a_model_likes(pipeline):
    for options in ({"indent": 2}, {"separators": (",", ":")}):
        arguments = json.dumps({"days": 2, "city": "a"}, **options)
        assert pipeline.accepts(hermes("weather").replace("{}", arguments), chat=chat(tools=TOOLS))


def test_a_parameter_cannot_be_given_twice(pipeline):
    assert not pipeline.accepts(
        hermes("weather", city="a", days=1).replace('"days": 1', '"city": "b"'), chat=chat(tools=TOOLS)
    )


def test_with_structured_output_the_answer_is_either_that_or_calls(pipeline):
    request = {"chat": chat(tools=TOOLS), "structured_output": {"json_object": True}}
    quoting = json.dumps({"a": hermes("now")})
    assert [pipeline.accepts(text, **request) for text in (quoting, hermes("now"), "Hi")] == [True, True, False]
    assert pipeline.parse(quoting, **request).text == quoting
    assert pipeline.parse(hermes("now"), **request).calls == [("now", "{}")]


def test_a_stop_string_applies_to_the_text_alone(pipeline):
    request = {"chat": chat(tools=TOOLS), "stopping": {"stop": ["Oslo"]}}
    parts = pipeline.parse("<think>Oslo</think>\n\nOs" + hermes("weather", city="Oslo"), **request)
    assert (parts.reasoning, parts.text, parts.parsed_calls) == ("Oslo", "Os", [("weather", {"city": "Oslo"})])
    parts = pipeline.parse("In Oslo" + hermes("now"), **request)
    assert (parts.text, parts.calls, parts.reason) == ("In ", [], api.FINISH_REASON_STOP)


def test_call_ids_differ_between_seeds_and_between_turns(pipeline):
    requests = [{"chat": chat(text, tools=TOOLS), "sampling": {"seed": seed}} for text in "ab" for seed in (1, 2)]
    assert len({pipeline.parse(hermes("now"), **request).ids[0] for request in requests}) == 4


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [{"name": "a b"}]}, r"chat.tools\[0\].name takes"),
        ({"tools": [{"name": "a"}, {"name": "a"}]}, r"chat.tools\[1\].name .* earlier tool"),
        ({"tools": [{"name": "a", "parameters": "{"}]}, r"chat.tools\[0\].parameters is not JSON"),
        ({"tools": [{"name": "a", "parameters": '{"type": "string"}', "strict": True}]}, 'type must be "object"'),
        ({"tools": [{"name": f"t{n}"} for n in range(1025)]}, "the limit is 1024"),
        ({"tools": TOOLS, "tool_choice": {"name": "other"}}, "not among the tools"),
        ({"tool_choice": REQUIRED}, "there are no tools"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_tools_are_refused(pipeline, fields, message):
    with pytest.raises(InvalidRequest, match=message):
        pipeline.validate(chat=chat(**fields))


def test_tools_are_refused_if_the_model_would_not_see_them_or_its_calls_could_not_be_read(make):
    with pytest.raises(InvalidRequest, match="template ignores tools"):
        make(TEMPLATE, tool_format="hermes").validate(chat=chat(tools=TOOLS))
    with pytest.raises(InvalidRequest, match="--tool-format"):
        make("{{ tools }}").validate(chat=chat(tools=TOOLS))
    assert make("{{ tools }}", tool_format="hermes").parse(hermes("now"), chat=chat(tools=TOOLS)).calls
