"""For schemas from Pydantic and Zod, a grammar allows every valid value however it is spelled, and no other."""

import json
import random
import shutil
import subprocess

import pytest
from agents import TEMPLATES, one_tool, own_turn, pipelines, under, written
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

from ropeway.router.text.markup import Notation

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
    in_json = dice.choice(["hermes", "llama3", "mistral", "mistral list"])
    for pipeline in map(formats.get, ["qwen-xml", in_json, dice.choice(["gemma4", "gemma4", "glm", "olmo3"])]):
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
            unlike_json = [each for each in calling if each.prompts.chats.tool_format.arguments is not Notation.JSON]
            for pipeline in [calling[index % len(calling)], *unlike_json[index % 4 :: 4]]:
                value = dice.choice(case.values)
                text = own_turn(pipeline, request["chat"], shuffled(dice, value))
                assert pipeline.accepts(text, **request), text
                assert pipeline.parse(text, **request).parsed_calls == [("f", value)]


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
