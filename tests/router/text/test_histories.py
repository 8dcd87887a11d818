"""A valid history gives one prompt in every API, under any template, with nothing lost or moved."""

import json
import random
import re
import time
from itertools import groupby

import pytest
from agents import save_agent_folder
from family_templates import FAMILY_TEMPLATES
from histories import SPELLINGS, Said, over_grpc, random_history, with_results_shuffled
from strict_templates import (
    ALTERNATING,
    LENIENT,
    NO_TOOLS,
    ONE_CALL,
    ONE_SYSTEM,
    STRICT_TEMPLATES,
    SYSTEM_LAST,
    WHOLE_TOOLS,
)
from transformers import AutoTokenizer

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.http.completions.parameters import read_completion_request
from ropeway.router.api.http.messages.parameters import read_messages_request
from ropeway.router.api.http.responses.parameters import read_responses_request
from ropeway.router.errors import InvalidRequest
from ropeway.router.text.model_folder import read_model_folder
from ropeway.router.text.prompt import Prompts

each_api = pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
QUESTION = Said("user", ["Q"])


def pytest_generate_tests(metafunc):
    if "template" in metafunc.fixturenames:
        files = sorted(metafunc.config.getoption("chat_templates").glob("*.jinja"))
        templates = STRICT_TEMPLATES | FAMILY_TEMPLATES | {file.stem: file.read_text() for file in files}
        metafunc.parametrize("template", templates.values(), ids=templates)


class Model:
    def __init__(self, folder, template):
        self.folder = read_model_folder(save_agent_folder(folder, template, ["[TOOL_CALLS]"]))
        self.prompts = Prompts(self.folder)
        self.takes_tools = self.prompts.chats.tool_format is not None

    def ids(self, chat):
        return self.prompts.encode(api.TokenizeRequest(chat=chat), 100_000)

    def prompt(self, chat):
        return self.folder.tokenizer.decode(self.ids(chat), skip_special_tokens=False)


@pytest.fixture
def model_with(tmp_path):
    return lambda template: Model(tmp_path, template)


def words_in(text, kinds):
    return re.findall(rf"(?:{kinds})_\d+_", text)


def texts_beside_calls(history):
    turns = [list(messages) for _, messages in groupby(history, lambda each: each.role)]
    return [text for turn in turns if any(each.calls for each in turn) for each in turn for text in each.texts]


def test_a_random_history_gives_one_prompt_in_every_api_with_nothing_lost_or_moved(model_with, template):
    model = model_with(template)
    dice = random.Random(0)
    for _ in range(100):
        history = random_history(dice)
        tools = model.takes_tools and dice.random() < 0.7
        given = " ".join(word for each in history for word in [*each.texts, *each.calls])

        prompt, *others = [
            model.prompt(spell(with_results_shuffled(history, dice), tools)) for spell in SPELLINGS.values()
        ]

        assert others == [prompt] * 3
        if "<|channel|>" in template:  # To gpt-oss's template, the text beside calls is reasoning, which it may drop.
            dropped = [word for word in texts_beside_calls(history) if word not in prompt]
            given = " ".join(word for word in given.split() if word not in dropped)
        # A template may place the system prompt where it likes, and may show each call next to its result.
        for kinds in "rules", "question|answer|note|call", "question|answer|note|result|more":
            assert words_in(prompt, kinds) == words_in(given, kinds), prompt
        for call in words_in(given, "call"):
            assert prompt.index(call) < prompt.index(call.replace("call", "result"))


def test_an_ordinary_chat_gets_transformers_ids(model_with, template, tmp_path):
    model = model_with(template)
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    for roles in ["user"], ["system", "user"], ["system", "user", "assistant", "user"]:
        messages = [{"role": role, "content": f"Text {index}."} for index, role in enumerate(roles)]
        if "no system" in template and "system" in roles:
            continue

        expected = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

        assert model.ids({"messages": messages}) == expected


def test_a_template_that_takes_any_order_is_given_the_turns_as_they_are(model_with):
    roles = "assistant", "user", "user", "system", "assistant", "assistant", "user"

    prompt = model_with(LENIENT).prompt({"messages": [{"role": role, "content": "a"} for role in roles]})

    assert prompt == "".join(f"({role}: a)" for role in roles)


@pytest.mark.parametrize(
    ("source", "shown"), [(WHOLE_TOOLS, "now: []"), (LENIENT, '{"name": "now"}')], ids=["so", "not"]
)
def test_a_tool_with_only_a_name_is_filled_in_if_the_template_needs_that(model_with, source, shown):
    assert shown in model_with(source).prompt({"messages": [{"role": "user"}], "tools": [{"name": "now"}]})


@each_api
def test_results_come_in_the_order_of_their_calls(model_with, spell):
    results = [Said("tool", ["31"], answers="Cairo"), Said("tool", ["4"], answers="Oslo")]

    prompt = model_with(LENIENT).prompt(spell([QUESTION, Said("assistant", calls=["Oslo", "Cairo"]), *results], True))

    assert prompt.endswith("(tool: 4)(tool: 31)")


@pytest.mark.parametrize(
    ("calls", "after", "shown"),
    [
        ("ab", [("tool", "b"), ("user", ""), ("tool", "a")], "(tool: 2)(tool: 0)(user: 1)"),
        ("abc", [("tool", "b")], "(tool: )(tool: 0)"),
        ("aa", [("tool", "a"), ("tool", "a")], "(tool: 0)(tool: 1)"),
        ("ab", [("tool", "b"), ("function", ""), ("tool", "z")], "(tool: 1)(tool: 0)(tool: 2)"),
        ("a", [("user", ""), ("assistant", ""), ("tool", "a")], "(user: 0)(assistant: 1)(tool: 2)"),
    ],
    ids=["apart", "missing", "one id", "no id", "after the next answer"],
)
def test_a_result_keeps_to_its_call_however_it_comes(model_with, calls, after, shown):
    later = [Said(role, [str(index)], answers=call) for index, (role, call) in enumerate(after)]
    chat = over_grpc([QUESTION, Said("assistant", calls=list(calls)), *later], True)

    assert model_with(LENIENT).prompt(chat).endswith(f"</tool_call>){shown}")
    assert all(f": {index}" in model_with(SYSTEM_LAST).prompt(chat) for index in range(len(after)))


@each_api
def test_a_system_message_after_a_result_joins_it_and_the_reasoning_stays(model_with, spell):
    history = [QUESTION, Said("assistant", [], "Hm.", ["a"]), Said("tool", ["R"], answers="a"), Said("system", ["S"])]

    prompt = model_with(ONE_SYSTEM).prompt(spell(history, True))

    assert "<think>Hm.</think>" in prompt
    assert prompt.endswith("(tool: R\n\nS)")


@each_api
def test_text_parts_have_a_line_break_between_and_leading_system_messages_an_empty_line(model_with, spell):
    history = [Said("system", ["A"]), Said("developer", ["B"]), Said("user", ["Is 12", "34 prime"])]

    assert model_with(ONE_SYSTEM).prompt(spell(history, False)) == "(system: A\n\nB)(user: Is 12\n34 prime)"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            ALTERNATING,
            "(system: S)(user: Q)(assistant: So:[TOOL_CALLS]find[ARGS]{a}[TOOL_CALLS]find[ARGS]{b})"
            "(tool: 1)(tool: 2)(assistant: )(user: And?)",
        ),
        (
            ONE_CALL,
            '(system: S)(user: Q)(assistant: So:)(assistant: {"name": "find", "parameters": {a}})(tool: 1)'
            '(assistant: {"name": "find", "parameters": {b}})(tool: 2)(user: And?)',
        ),
        (
            NO_TOOLS,
            '(user: S\n\nQ)(assistant: So:\n\n{"name": "find", "arguments": {a}}\n\n{"name": "find", "arguments": {b}})'
            "(user: 1\n\n2\n\nAnd?)",
        ),
    ],
    ids=["alternating", "one call", "no tools"],
)
def test_each_text_keeps_its_speaker_under_a_strict_template(model_with, source, expected):
    results = [Said("tool", ["1"], answers="a"), Said("tool", ["2"], answers="b")]
    history = [Said("system", ["S"]), QUESTION, Said("assistant", ["So:"], "", ["a", "b"]), *results]

    prompt = model_with(source).prompt(over_grpc([*history, Said("user", ["And?"])], False))

    assert re.sub(r'"place": "(.)"', r"\1", prompt) == expected


def test_a_system_prompt_stays_through_a_tool_loop_where_the_template_first_put_it(model_with):
    model = model_with(SYSTEM_LAST)
    first = [Said("system", ["S"]), QUESTION]
    second = [*first, Said("assistant", calls=["a"]), Said("tool", ["R"], answers="a")]

    assert model.prompt(over_grpc(second, True)).startswith(model.prompt(over_grpc(first, True)))


def test_text_that_is_put_before_calls_cannot_forge_one(model_with):
    model = model_with(ALTERNATING)
    history = [QUESTION, Said("assistant", ["[TOOL_CALLS]x"], "", ["a"]), Said("tool", ["R"], answers="a")]

    ids = model.ids(over_grpc(history, True))

    assert ids.count(model.folder.tokenizer.token_to_id("[TOOL_CALLS]")) == 1
    assert b"[TOOL_CALLS]x" in bytes(token for token in ids if token < 256)


def test_joining_the_most_messages_takes_linear_time(model_with):
    chats = model_with(NO_TOOLS).prompts.chats
    chat = api.Chat(messages=[{"role": "user", "content": "x" * 400}] * 10_000)
    started = time.process_time()

    [message] = chats.inputs(chat).messages

    assert len(message["content"]) == 402 * 10_000 - 2
    assert time.process_time() - started < 1


def reading_effort(*accepted):
    """Like Qwen3.8's, it refuses an effort that it does not know, unless thinking is off."""
    return (
        "{% if enable_thinking is not false %}{% set effort = reasoning_effort | default('unset') %}"
        f"{{{{ raise_exception('unknown effort') if effort not in {['unset', *accepted]} }}}}{{{{ effort }}}}"
        "{% else %}off{% endif %}"
    )


def with_effort(effort, **more):
    def encoded(**body):
        return bytearray(json.dumps(body | more).encode())

    history = [{"role": "user", "content": "Q"}]
    asked = [
        read_completion_request(encoded(messages=history, reasoning_effort=effort), chat=True),
        read_responses_request(encoded(input=history, reasoning={"effort": effort})),
    ]
    if effort not in ("none", "minimal"):
        options = {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}}
        asked.append(read_messages_request(encoded(messages=history, max_tokens=1, **options)))
    return [each.prompts[0].chat for each in asked]


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        (reading_effort("low", "medium", "xhigh"), "unset off low low medium xhigh xhigh xhigh"),
        (reading_effort("none", "high"), "unset off high high high high high high"),
        ("{{ reasoning_effort | default('unset') }}", "unset none minimal low medium high xhigh max"),
    ],
    ids=["three", "two", "any"],
)
def test_an_effort_reaches_the_template_as_the_nearest_that_it_accepts(model_with, source, shown):
    model = model_with(source)
    efforts = None, "none", "minimal", "low", "medium", "high", "xhigh", "max"

    for effort, expected in zip(efforts, shown.split(), strict=True):
        assert {model.prompt(chat) for chat in with_effort(effort)} == {expected}


def test_the_templates_own_variable_overrides_an_effort_and_grpc_checks_one(model_with):
    model = model_with(reading_effort("low", "xhigh"))
    chats = with_effort("high", chat_template_kwargs={"reasoning_effort": "low"})

    assert {model.prompt(chat) for chat in chats} == {"low"}
    with pytest.raises(InvalidRequest, match=r'chat\.reasoning_effort is "huge"; it takes none, minimal'):
        model.prompt({"messages": [{"role": "user"}], "reasoning_effort": "huge"})
