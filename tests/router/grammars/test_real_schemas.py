"""For schemas from Pydantic and Zod, a grammar allows every valid value however it is spelled, and no other."""

import json
import random
import re
import shutil
import subprocess

import pytest
from agents import TEMPLATES, one_tool, pipelines, under, written
from checkpoints import EOS
from schema_cases import (
    STRICTER_THAN_THEIR_SCHEMAS,
    ZOD,
    pydantic_cases,
    seeded_pydantic_cases,
    shuffled,
    spelled,
    zod_cases,
)

from ropeway.protos import inference_pb2 as api
from ropeway.router.text.prompt_choices import PromptChoices

WALKS = 6
CASES = [*pydantic_cases(), *seeded_pydantic_cases(8), *zod_cases()]
TYPES = [case for case in CASES if "seeded" not in case.name]


def each_of(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@pytest.fixture(scope="module")
def formats(tmp_path_factory):
    with pipelines(tmp_path_factory) as make:
        yield {name: make(template) for name, template in TEMPLATES.items()}


@pytest.fixture(scope="module")
def pipeline(formats):
    return formats["hermes"]


def finished_answers(pipeline, case):
    """Near misses of the valid values, which the masks must turn into valid ones."""
    dice, request = random.Random(case.name), under(case.schema)
    walks = [pipeline.mutate(dice, json.dumps(dice.choice(case.values)), **request) for _ in range(WALKS)]
    return [pipeline.parse(tokens, dice, **request).text for tokens in walks if tokens[-1] == EOS]


@each_of(CASES)
def test_a_valid_answer_is_allowed_in_any_order_of_keys_and_with_any_encoders_escapes(pipeline, case):
    dice, request = random.Random(case.name), under(case.schema)
    for value in case.values:
        for text in (json.dumps(value), spelled(dice, value), spelled(dice, value)):
            assert pipeline.accepts(text, **request), text
        assert pipeline.parse(text, dice, **request).text == text


@each_of(CASES)
def test_valid_arguments_are_allowed_as_a_template_spells_them_and_parse_back(formats, case):
    dice = random.Random(case.name)
    request = one_tool(case.schema, strict=dice.random() < 0.5)
    for pipeline in (formats["qwen-xml"], formats[dice.choice(["hermes", "llama3", "mistral", "mistral list"])]):
        for value in case.values:
            text = written(pipeline, [("f", shuffled(dice, value))])
            assert pipeline.accepts(text, **request), text
            assert pipeline.parse(text, dice, **request).parsed_calls == [("f", value)]


def test_valid_arguments_are_allowed_as_the_models_own_templates_spell_them(tmp_path_factory, pytestconfig):
    files = sorted(pytestconfig.getoption("--chat-templates").glob("*.jinja"))
    if not files:
        pytest.skip("needs --chat-templates")
    with pipelines(tmp_path_factory) as make:
        calling = [each for each in (make(file.read_text()) for file in files) if each.prompts.chats.tool_format]
        assert calling
        for index, case in enumerate(CASES):
            dice, request = random.Random(case.name), one_tool(case.schema)
            xml = [each for each in calling if each.prompts.chats.tool_format.xml_arguments]
            for pipeline in {calling[index % len(calling)], *xml}:
                value = dice.choice(case.values)
                text = own_turn(pipeline, request["chat"], shuffled(dice, value))
                assert pipeline.accepts(text, **request), text
                assert pipeline.parse(text, **request).parsed_calls == [("f", value)]


def own_turn(pipeline, chat, arguments):
    """What the template puts between its prompt for an answer and the token that ends a turn with one call."""
    chats = pipeline.prompts.chats
    turn = {"role": "assistant", "tool_calls": [{"id": "1", "name": "f", "arguments": json.dumps(arguments)}]}
    answered = chat | {"messages": [*chat["messages"], turn], "add_generation_prompt": False}
    prompt, whole = (chats.render(chats.inputs(api.Chat(**each)), PromptChoices()) for each in (chat, answered))
    assert whole.startswith(prompt)
    return re.split(r"<\|im_end\|>|<\|eot_id\|>|</s>", whole.removeprefix(prompt))[0]


@each_of([case for case in TYPES if case.name not in STRICTER_THAN_THEIR_SCHEMAS])
def test_no_finished_answer_fails_its_types_validator(pipeline, case):
    answers = finished_answers(pipeline, case)
    assert answers
    for text in answers:
        case.validate(text)


@pytest.mark.skipif(
    not (shutil.which("node") and (ZOD / "node_modules").exists()), reason=f"needs npm install in {ZOD}"
)
def test_zod_itself_wrote_the_schemas_and_accepts_the_finished_answers(pipeline):
    def generate(*arguments, **options):
        return subprocess.check_output(["node", "generate.mjs", *arguments], cwd=ZOD, text=True, **options)

    cases = [case for case in TYPES if case.name.startswith("zod") and case.name not in STRICTER_THAN_THEIR_SCHEMAS]
    pairs = [f'["{case.name[4:]}", {text}]' for case in cases for text in finished_answers(pipeline, case)]

    assert generate() == (ZOD / "schemas.jsonl").read_text()
    assert json.loads(generate("check", input=f"[{','.join(pairs)}]")) == []
