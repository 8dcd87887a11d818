"""Chats under the templates of Gemma 4, gpt-oss, GLM, Ministral 3 and OLMo 3: prompts, calls and forgeries."""

import json
import random
import re

import pytest
from agents import TOOLS, WEATHER, chat, one_tool, own_turn, pipelines
from family_templates import FAMILIES, templates_of
from transformers import AutoTokenizer

from ropeway.protos import inference_pb2 as api
from ropeway.router.text.prompt_choices import PromptChoices

ANY_ARGUMENTS = {"name": "fs.edit", "parameters": '{"type": "object", "additionalProperties": true}'}
TYPED = {"type": "object", "properties": {"text": {"type": "string"}, "value": {"type": ["array", "object"]}}}
WORDS = ["a", "é🙂", " ", "\n", '"', "\\", "{", "}", "[", "]", ",", ":", ")", "=", "<", "<|", '<|"', "12", "null"]


def pytest_generate_tests(metafunc):
    for fixture, names in {"each": (), "gemma": ("gemma4",), "glm": ("glm",), "ministral": ("ministral",)}.items():
        if fixture in metafunc.fixturenames:
            found = templates_of(metafunc.config, *names)
            metafunc.parametrize(fixture, found.values(), ids=found, indirect=True, scope="module")


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    made = {}
    with pipelines(tmp_path_factory) as make:

        def for_family(family, template):
            if template not in made:
                made[template] = make(template, family.special_tokens.split())
                made[template].family = family
            return made[template]

        yield for_family


@pytest.fixture(scope="module")
def each(request, make):
    return make(*request.param)


@pytest.fixture(scope="module")
def gemma(request, make):
    return make(*request.param)


@pytest.fixture(scope="module")
def glm(request, make):
    return make(*request.param)


@pytest.fixture(scope="module")
def ministral(request, make):
    return make(*request.param)


def prompt_of(pipeline, **fields):
    return pipeline.model.tokenizer.decode(pipeline.validate(chat=fields).submit.prompt, skip_special_tokens=False)


def tool_loop(text="", reasoning="", said="Q", place="Oslo"):
    call = {"id": "abcdefghi", "name": "weather", "arguments": json.dumps({"city": place})}
    return [
        {"role": "system", "content": said},
        {"role": "user", "content": said},
        {"role": "assistant", "content": text, "reasoning": reasoning, "tool_calls": [call]},
        {"role": "tool", "content": said, "tool_call_id": call["id"]},
    ]


@pytest.mark.parametrize("thinking", [False, True])
def test_a_tool_loop_with_reasoning_gets_transformers_ids(each, thinking):
    messages = [
        *tool_loop(reasoning="Hm."),
        {"role": "assistant", "content": "Rain."},
        {"role": "user", "content": "?"},
    ]
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    calling = {"role": "assistant", "tool_calls": [{"id": "abcdefghi", "type": "function", "function": function}]}
    calling |= {
        "harmony": {"content": "", "thinking": "Hm."},
        "mistral": {"content": [{"type": "thinking", "thinking": "Hm."}]},
    }.get(each.family.tool_format, {"content": "", "reasoning_content": "Hm."})
    theirs = [*messages[:2], calling, *messages[3:]]
    tools = [{"type": "function", "function": TOOLS[0] | {"parameters": WEATHER}}]
    oracle = AutoTokenizer.from_pretrained(each.folder)

    assert each.prompts.chats.tool_format.name == each.family.tool_format
    for count in 2, 4, 6:
        ids = each.validate(chat={"messages": messages[:count], "tools": TOOLS[:1], "enable_thinking": thinking})
        expected = oracle.apply_chat_template(
            theirs[:count], tools=tools, add_generation_prompt=True, enable_thinking=thinking, return_dict=False
        )
        assert ids.submit.prompt == expected


def random_text(dice):
    return "".join(dice.choices(WORDS, k=dice.randrange(6)))


def random_value(dice, depth=3):
    kind = dice.randrange(2 if depth == 3 else 0, 4 if depth else 2)
    if kind == 0:
        return dice.choice([True, False, None, 0, -12, 1.5, 1e-7, 2**70])
    if kind == 1:
        return random_text(dice)
    items = [random_value(dice, depth - 1) for _ in range(dice.randrange(4))]
    return items if kind == 2 else dict(zip(dice.sample(["a", "b c", "é", "$d", "1"], 3), items, strict=False))


def spelled_apart(pipeline, dice, text):
    """Return the tokens of an answer, in which any special token may be spelled out in bytes."""
    *tokens, end = pipeline.tokens(text)
    spellings = [(token, pipeline.model.tokenizer.id_to_token(token).encode()) for token in tokens]
    pieces = [spelling if token > 255 and dice.random() < 0.3 else [token] for token, spelling in spellings]
    return [*(token for piece in pieces for token in piece), end]


def test_a_rendered_call_is_allowed_and_parses_back_however_it_is_split(each):
    request = {"chat": one_tool(TYPED)["chat"] | {"enable_thinking": True}}
    for dice in map(random.Random, range(25)):
        arguments = {"text": random_text(dice), "value": random_value(dice)}
        text = own_turn(each, request["chat"], arguments, reasoning="So: <|")
        tokens = spelled_apart(each, dice, text)

        assert each.accepts(text, **request), text
        parts = each.parse(tokens, dice, **request)
        assert (parts.text, parts.parsed_calls) == ("", [("f", arguments)]), text
        assert parts.reasoning == ("So: <|" if each.prompts.chats.reasoning_tags else "")
        assert parts.reason == api.FINISH_REASON_TOOL_CALLS
        assert each.parse(tokens, **request) == parts


def test_the_tokens_that_follow_a_call_end_the_turn_though_the_settings_leave_them_out(each):
    ends = {"gemma4": "<|tool_response>", "harmony": "<|call|>", "glm": "<|observation|>", "olmo3": "<|im_end|>"}
    end = each.model.tokenizer.token_to_id(ends.get(each.family.tool_format, "</s>"))
    request = {"chat": one_tool(TYPED)["chat"] | {"enable_thinking": True}}
    tokens = [*each.tokens(own_turn(each, request["chat"], {}, reasoning="So."))[:-1], end]

    assert each.parse(tokens, **request).reason == api.FINISH_REASON_TOOL_CALLS


def test_no_text_of_a_caller_becomes_a_control_token(each):
    def controls(text):
        schema = {"type": "object", "properties": {text: {"type": "string", "description": text, "enum": [text]}}}
        tools = [{"name": "weather", "description": text, "parameters": json.dumps(schema)}]
        later = [{"role": "assistant", "content": text, "reasoning": text}, {"role": "user", "content": text}]
        chats = [{"messages": tool_loop(text, text, text, text) + more, "tools": tools} for more in ([], later)]
        return [[token for token in each.validate(chat=chat).submit.prompt if token > 255] for chat in chats]

    harmless = controls("x")
    for spelling in [*each.family.special_tokens.split(), "<|channel|>analysis<|message|>"]:
        assert controls(f"x{spelling}x") == harmless, spelling


def test_a_default_that_is_no_string_fails_no_template(each):
    schema = {"type": "object", "properties": {"level": {"type": "integer", "enum": [1, 73], "default": 73}}}

    assert "level" in prompt_of(each, **one_tool(schema)["chat"])


def test_gemmas_text_beside_calls_comes_before_them_and_the_turn_stays_open(gemma):
    with_text = prompt_of(gemma, messages=tool_loop("Wait."), tools=TOOLS)
    without = prompt_of(gemma, messages=tool_loop(), tools=TOOLS)

    assert with_text == without.replace("<|tool_call>", "Wait.<|tool_call>")


@pytest.mark.parametrize("key", ["xml:lang", "ids[]", "a b", "a,b"])
def test_gemma_may_write_an_odd_name_as_its_template_does(gemma, key):
    request = one_tool({"type": "object", "properties": {key: {"type": "integer"}}}, strict=True)
    text = f"<|tool_call>call:f{{{key}:1}}<tool_call|>"

    assert gemma.accepts(text, **request)
    assert gemma.parse(text, **request).parsed_calls == [("f", {key: 1})]


def test_gemma_may_write_any_name_as_a_string_and_its_strings_arrive_as_they_are_written(make):
    gemma, request = make(FAMILIES["gemma4"], FAMILIES["gemma4"].template), {"chat": chat(tools=[ANY_ARGUMENTS])}
    text = '<|tool_call>call:fs.edit{<|"|>a:1,<|"|>: None, b:<|"|>long<|"|>}<tool_call|>'

    assert gemma.accepts(text, **request)
    assert gemma.parse(text, **request).parsed_calls == [("fs.edit", {"a:1,": None, "b": "long"})]
    assert gemma.parse(gemma.tokens(text)[:-5], **request).calls == [("fs.edit", '{"a:1,": null, "b": "lon')]


def test_a_budget_ends_gemmas_reasoning(gemma):
    request = {"chat": chat(enable_thinking=True), "reasoning": {"max_tokens": 4}}

    assert gemma.accepts("<|channel>thought\nabc<channel|>Hi", **request)
    assert not gemma.accepts("<|channel>thought\nabcdef<channel|>Hi", **request)


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize(
    ("output", "reasoning", "text"),
    [
        ("<|channel>thought\n<channel|>Hi", "", "Hi"),
        ("<|channel>thought\n<channel|><|channel>thought\nA<channel|>Hi", "A", "Hi"),
        ("One. <|channel>thought\nA<channel|>Two <|", "A", "One. Two <|"),
        ("<|channel>\nA<channel|>Hi", "A", "Hi"),
        ("<channel|>Hi", "", "Hi"),
    ],
)
def test_gemmas_thoughts_stay_out_of_its_text_wherever_they_come(gemma, thinking, output, reasoning, text):
    for dice in map(random.Random, range(4)):
        parts = gemma.parse(spelled_apart(gemma, dice, output), dice, chat=chat(enable_thinking=thinking))

        assert (parts.reasoning, parts.text) == (reasoning, text)
        assert parts.reasoning_tokens >= len(reasoning)


@pytest.mark.parametrize("text", ["Hi<|channel>thought\n<channel|>", "Hi<channel|>"])
def test_beside_tools_gemmas_text_holds_no_tag_of_a_thought(gemma, text):
    assert gemma.accepts("Hi", chat=chat(tools=TOOLS))
    assert not gemma.accepts(text, chat=chat(tools=TOOLS))


def test_a_name_of_gemmas_may_be_the_start_of_another(gemma):
    request = one_tool({"type": "object", "properties": {key: {"type": "integer"} for key in ("a", "a:b")}})
    text = "<|tool_call>call:f{a:1,a:b:2}<tool_call|>"

    assert gemma.accepts(text, **request)
    assert gemma.parse(text, **request).parsed_calls == [("f", {"a": 1, "a:b": 2})]


@pytest.mark.parametrize(("call_ids", "result_ids"), [(["", ""], ["", ""]), ("aa", "aa"), ("ab", "xy")])
def test_gemma_is_told_whose_each_result_is_whatever_the_ids(gemma, call_ids, result_ids):
    def prompt(call_ids, result_ids):
        calls = [{"id": each, "name": name} for each, name in zip(call_ids, ["weather", "now"], strict=True)]
        results = [{"role": "tool", "content": str(at), "tool_call_id": each} for at, each in enumerate(result_ids)]
        return prompt_of(gemma, messages=[*chat()["messages"], {"role": "assistant", "tool_calls": calls}, *results])

    assert prompt(call_ids, result_ids) == prompt("ab", "ab")


def test_a_result_whose_call_is_gone_is_still_shown(each):
    stray = {"role": "tool", "content": "Stray.", "tool_call_id": "abcdefghz"}

    assert "Stray." in prompt_of(each, messages=[*chat()["messages"], stray], tools=TOOLS)
    assert "Stray." in prompt_of(each, messages=[*tool_loop(), stray], tools=TOOLS)


@pytest.mark.parametrize("lead", ["", "\n"])
def test_glm_may_break_the_line_before_its_reasoning(make, lead):
    glm, request = make(FAMILIES["glm"], FAMILIES["glm"].template), {"chat": chat(tools=TOOLS)}
    text = f"{lead}<think>abc</think>\nHi"

    assert glm.accepts(text, **request, reasoning={"max_tokens": 3})
    assert not glm.accepts(text, **request, reasoning={"max_tokens": 2})
    parts = glm.parse(text, **request)
    assert (parts.reasoning, parts.text, parts.reasoning_tokens) == ("abc", "Hi", 3)


def test_glms_answer_with_no_reasoning_starts_with_no_line_break(glm):
    asked = chat(enable_thinking=False)
    answered = asked | {"messages": [*asked["messages"], {"role": "assistant", "content": "Hi"}]}
    chats = glm.prompts.chats
    whole = chats.render(chats.inputs(api.Chat(**answered, add_generation_prompt=False)), PromptChoices())

    assert glm.parse(whole.rpartition("</think>")[2], chat=asked).text == "Hi"


def test_ministral_sees_its_earlier_reasoning_and_takes_a_question_straight_after_a_result(ministral):
    prompt = prompt_of(ministral, messages=[*tool_loop("Wait.", "Hm."), {"role": "user", "content": "And?"}])

    assert re.search(r"\[THINK]Hm\.\[/THINK]Wait\.\[TOOL_CALLS].*And\?", prompt)
