"""gpt-oss's channels: what the grammar allows, what the parser makes of it, and what OpenAI's library says."""

import json
import random
import re
from datetime import date
from functools import partial

import jsonschema
import openai_harmony as harmony
import pytest
from agents import TOOLS, WEATHER, Parts, analysis, chat, final, harmony_call, pipelines, under
from checkpoints import EOS
from family_templates import FAMILIES

from ropeway.protos import inference_pb2 as api
from ropeway.router.parsing.calls import Callees
from ropeway.router.parsing.harmony import HarmonyParser
from ropeway.router.parsing.json_arguments import JsonArguments
from ropeway.router.parsing.output import Thought

FAMILY = FAMILIES["gpt-oss"]
NEXT = "<|end|><|start|>assistant"
PREAMBLE = f"<|channel|>commentary<|message|>Wait.{NEXT}"
CALL = harmony_call("weather", city="Łódź")
WITH_TOOLS = {"chat": chat(tools=TOOLS)}


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    with pipelines(tmp_path_factory) as make:
        yield partial(make, special_tokens=FAMILY.special_tokens.split())


@pytest.fixture(scope="module")
def pipeline(make):
    return make(FAMILY.template)


def prompt_of(pipeline, **fields):
    return pipeline.model.tokenizer.decode(pipeline.validate(chat=fields).submit.prompt, skip_special_tokens=False)


@pytest.mark.parametrize(
    ("output", "reasoning", "text"),
    [
        (analysis("Hé") + final("Hi"), "Hé", "Hi"),
        (analysis("A") + analysis("B") + PREAMBLE + final("Hi"), "A\n\nB", "Wait.\n\nHi"),
        (final("Hi <|end|> a <"), "", "Hi <|end|> a <"),
        (final("Hi<|end|>"), "", "Hi"),
        ("<|channel|>analysis<|message|>A<|end|><|channel|>final<|message|>Hi", "A", "Hi"),
        ("<|channel|>analysis to=python code<|message|>1", "1", ""),
        ("Hi", "", "Hi"),
        ("<|channel|>analysis<|message|>A<|channel|>final<|message|>Hi", "A", "Hi"),
        (analysis("A") + "<|message|>Hi", "A", "Hi"),
        (analysis("A") + "<|start|>assistant" + final("Hi"), "A", "Hi"),
        (analysis("A") + "<|channel|>final Hi", "A", "Hi"),
        (analysis("A") + "<|channel|>final\nif a < b", "A", "if a < b"),
        (analysis("A") + "<|channel|>final to=user<|message|>Hi", "A", "Hi"),
        (f"<|channel|>??{NEXT}{final('Hi')}", "??", "Hi"),
        ("<|channel|>commentary?<|channel|>analysis<|message|>A" + NEXT + final("Hi"), "A", "Hi"),
        (final("Write <|channel|>final<|message|>."), "", "Write <|channel|>final<|message|>."),
    ],
)
def test_a_plain_chat_needs_no_masks_and_its_channels_are_told_apart(pipeline, output, reasoning, text):
    parts = pipeline.parse(output, chat=chat())

    assert not pipeline.validate(chat=chat()).submit.HasField("grammar")
    assert (parts.reasoning, parts.text, parts.reason) == (reasoning, text, api.FINISH_REASON_EOS)
    assert parts.reasoning_tokens == len(reasoning.replace("\n", "").encode())


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.now <|constrain|>json",
        "<|channel|>commentary to=functions.now<|constrain|>json",
        "<|channel|>analysis to=functions.now",
        "<|channel|>analysis to=functions.now code",
        " to=functions.now<|channel|>commentary json",
    ],
)
def test_a_call_may_have_any_of_the_headers_that_the_model_writes(pipeline, header):
    output = f"{analysis('Hm.')}{PREAMBLE}{header}<|message|>{{}}"

    assert pipeline.accepts(output, **WITH_TOOLS)
    parts = pipeline.parse(output, **WITH_TOOLS)
    assert (parts.reasoning, parts.text, parts.calls) == ("Hm.", "Wait.", [("now", "{}")])
    assert parts.reason == api.FINISH_REASON_TOOL_CALLS


def test_the_choice_of_tool_and_the_form_of_the_answer_are_enforced(pipeline):
    answers = {
        "text": final("Hi"),
        "json": '<|channel|>final <|constrain|>json<|message|>{"city": "a"}',
        "now": harmony_call("now"),
        "weather": CALL,
        "unknown": harmony_call("other"),
        "broken": harmony_call("weather", days=1),
        "unended": PREAMBLE,
    }

    def allowed_with(choice=None, **more):
        request = {"chat": chat(tools=TOOLS, tool_choice=choice), **more}
        return {name for name, text in answers.items() if pipeline.accepts(analysis("Hm.") + text, **request)}

    assert allowed_with() == {"text", "json", "now", "weather"}
    assert allowed_with({"mode": "MODE_NONE"}) == {"text", "json"}
    assert allowed_with({"mode": "MODE_REQUIRED"}) == {"now", "weather"}
    assert allowed_with({"name": "now"}) == {"now"}
    assert allowed_with(**under(WEATHER)) == {"json", "now", "weather"}
    assert allowed_with(structured_output={"regex": "H."}) == {"text", "now", "weather"}


def test_structured_output_may_spell_markup(pipeline):
    value = json.dumps({"city": NEXT + analysis("x")})

    assert pipeline.parse(analysis("Hm.") + final(value), chat=chat(), **under(WEATHER)).text == value


def test_whatever_the_masks_allow_is_text_or_a_valid_call(pipeline):
    walks = [pipeline.mutate(random.Random(seed), analysis("Hm.") + CALL, **WITH_TOOLS) for seed in range(30)]
    finished = [pipeline.parse(tokens, **WITH_TOOLS) for tokens in walks if tokens[-1] == EOS]

    assert sum(bool(parts.calls) for parts in finished) > 5
    for parts in finished:
        assert "<|channel|>" not in parts.reasoning + parts.text
        for name, arguments in parts.parsed_calls:
            jsonschema.validate(arguments, WEATHER if name == "weather" else {"const": {}})


def test_a_budget_ends_the_analysis_for_good_and_an_effort_sets_none(pipeline):
    request = {"chat": chat(), "reasoning": {"max_tokens": 3}}

    assert pipeline.accepts(analysis("abc") + final("Hello"), **request)
    assert not pipeline.accepts(analysis("abcd") + final("Hi"), **request)
    assert not pipeline.accepts(analysis("abc") + analysis("d") + final("Hi"), **request)
    assert not pipeline.validate(chat=chat(reasoning_effort="low")).submit.HasField("grammar")


def test_an_effort_becomes_one_of_the_three_that_the_model_knows(pipeline):
    efforts = "", "none", "minimal", "low", "medium", "high", "xhigh", "max"
    prompts = [prompt_of(pipeline, **chat(reasoning_effort=effort)) for effort in efforts]

    assert " ".join(re.findall(r"Reasoning: (\w+)", "".join(prompts))) == "medium low low low medium high high high"


def test_reasoning_that_stays_in_the_text_can_be_sent_back(pipeline):
    text = pipeline.parse(analysis("Hm.") + final("Hi"), chat=chat(), reasoning={"separate": False}).text

    def after(**answer):
        return prompt_of(pipeline, messages=[{"role": "assistant", **answer}, {"role": "user", "content": "?"}])

    assert text == "<|channel|>analysis<|message|>Hm.<|end|>Hi"
    assert after(content=text) == after(content="Hi", reasoning="Hm.")


def test_a_continued_answer_and_a_raw_prompt_start_where_they_end(pipeline):
    continued = {"messages": [{"role": "assistant", "content": "It"}], "continue_final_message": True, "tools": TOOLS}
    opened = {"prompt": "<|start|>assistant<|channel|>analysis<|message|>", "reasoning": {"max_tokens": 1}}

    assert pipeline.accepts(" is." + NEXT + CALL, chat=continued)
    assert pipeline.parse(" is." + NEXT + CALL, chat=continued).text == " is."
    assert pipeline.accepts("{}", prompt="Say:", **under({}))
    assert pipeline.accepts("A" + NEXT + final("Hi"), **opened)
    assert pipeline.parse("A" + NEXT + final("Hi"), **opened).reasoning == "A"


def test_no_part_of_a_header_that_max_tokens_cuts_off_is_sent(pipeline):
    start = pipeline.tokens(analysis("A"))[:-1]
    header = pipeline.tokens("<|channel|>final <|constrain|>json<|message|>")[:-1]
    for cut in range(len(header)):
        parts = pipeline.parse(start + header, chat=chat(), stopping={"max_tokens": len(start) + cut})

        assert (parts.reasoning, parts.text) == ("A", "")


def test_a_stop_string_applies_to_the_text_alone(pipeline):
    parts = pipeline.parse(analysis("In Oslo") + final("To Oslo."), chat=chat(), stopping={"stop": ["Oslo"]})

    assert (parts.reasoning, parts.text, parts.reason) == ("In Oslo", "To ", api.FINISH_REASON_STOP)


def test_an_answer_cut_anywhere_resumes_to_the_same_whole_and_never_claims_a_call(pipeline):
    tokens = pipeline.tokens(analysis("é?") + PREAMBLE + CALL)
    whole = pipeline.parse(tokens, **WITH_TOOLS)
    for cut in range(1, len(tokens), 2):
        first, second = pipeline.stream(**WITH_TOOLS), pipeline.stream(**WITH_TOOLS, resume_token_ids=tokens[:cut])
        for index, token in enumerate(tokens):
            (first if index < cut else second).push(index, token, None)

        assert Parts([first.take_response(), second.take_response()]) == whole
        assert pipeline.parse(tokens, **WITH_TOOLS, stopping={"max_tokens": cut}).reason == api.FINISH_REASON_LENGTH


def test_noise_parses_alike_however_it_is_split():
    def parsed(pieces):
        parser = HarmonyParser(None, True, False, ["now"], Callees(str, lambda name: JsonArguments()))
        parts = [part for piece in pieces for part in parser.push(piece)] + parser.end("", True)
        return (
            "".join(part.text for part in parts if isinstance(part, Thought)),
            "".join(part for part in parts if isinstance(part, str)),
            "".join(part.name + part.arguments for part in parts if isinstance(part, api.ToolCallDelta)),
        )

    fragments = [analysis("a"), final("b"), PREAMBLE, harmony_call("now"), NEXT, "<|end|>", "\n", " to=", "c"]
    fragments += ["<|channel|>final", "<|channel|>", "<|message|>", "d" * 250]
    for dice in map(random.Random, range(500)):
        whole = "".join(each[: dice.choice([None, None, dice.randrange(60)])] for each in dice.choices(fragments, k=5))
        cuts = sorted(dice.choices(range(len(whole) + 1), k=dice.choice([2, len(whole)])))
        pieces = [whole[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]

        assert parsed(pieces) == parsed([whole]), whole


def test_openais_library_renders_the_same_prompt_and_its_calls_parse_back(make, pytestconfig, monkeypatch):
    folder = pytestconfig.getoption("chat_templates")
    template = min(folder.glob("*gpt-oss*.jinja"), default=None)
    vocabularies = folder.parent / "vocabularies"
    if not (template and (vocabularies / "o200k_base.tiktoken").exists()):
        pytest.skip("needs --chat-templates with gpt-oss's, and ../vocabularies/o200k_base.tiktoken")
    monkeypatch.setenv("TIKTOKEN_ENCODINGS_BASE", str(vocabularies))
    encoding = harmony.load_harmony_encoding("HarmonyGptOss")
    pipeline = make(template.read_text())

    def message(role, content, channel=None):
        return harmony.Message.from_role_and_content(harmony.Role(role), content).with_channel(channel)

    system = harmony.SystemContent(reasoning_effort="High", conversation_start_date=date.today().isoformat())
    tools = [harmony.ToolDescription.new("weather", "The forecast.", WEATHER)]
    developer = harmony.DeveloperContent(instructions="Be brief.").with_function_tools(tools)
    theirs = [message("system", system), message("developer", developer), message("user", "Q")]
    theirs += [message("assistant", "Hm.", "analysis"), message("assistant", "A", "final"), message("user", "R")]
    ours = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Q"}]
    ours += [{"role": "assistant", "content": "A", "reasoning": "Hm."}, {"role": "user", "content": "R"}]
    conversation = harmony.Conversation(messages=theirs)
    expected = encoding.render_conversation_for_completion(conversation, harmony.Role.ASSISTANT)
    assert prompt_of(pipeline, messages=ours, tools=TOOLS[:1], reasoning_effort="high") == encoding.decode(expected)

    call = message("assistant", '{"city": "Łódź"}', "commentary").with_recipient("functions.weather")
    turn = [theirs[3], message("assistant", "Wait.", "commentary"), call.with_content_type("<|constrain|>json")]
    output = "".join(encoding.decode(encoding.render(each)) for each in turn)
    output = output.removeprefix("<|start|>assistant").removesuffix("<|call|>")
    assert pipeline.accepts(output, **WITH_TOOLS)
    parts = pipeline.parse(output, **WITH_TOOLS)
    assert (parts.reasoning, parts.text, parts.parsed_calls) == ("Hm.", "Wait.", [("weather", {"city": "Łódź"})])
