"""The fields that shape a prompt or its answer's text, and the ways in which a request overflows the context."""

import json

import pytest
from agents import TEMPLATES as AGENT_TEMPLATES
from agents import chat, pipelines
from chat_templates import TEMPLATES
from checkpoints import BOS, EOS, edit_json, save_sentencepiece_tokenizer
from transformers import AutoTokenizer

from ropeway.protos import inference_pb2 as api
from ropeway.router.errors import CONTEXT_LENGTH_EXCEEDED, InvalidRequest
from ropeway.router.requests.validation import Limits, Validator
from ropeway.router.text.model_folder import read_model_folder
from ropeway.router.text.prompt import Prompts

LIMITS = Limits(input_tokens=50, output_tokens=63, context_tokens=64, vocab_size=258)
ROOMY = Limits(input_tokens=999, output_tokens=999, context_tokens=1000, vocab_size=300)
MIDNIGHT = 1_800_057_600  # The start of 16 January 2027, in UTC.


def validate(folder, limits=LIMITS, template=None, options=(), **fields):
    if template:
        edit_json(folder / "tokenizer_config.json", chat_template=template)
    model = read_model_folder(folder)
    return Validator(model, Prompts(model), **dict(options)).validate(api.GenerateRequest(**fields), limits)


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    with pipelines(tmp_path_factory) as make:
        yield make


@pytest.mark.parametrize("template", [TEMPLATES["llama2"], TEMPLATES["qwen"], AGENT_TEMPLATES["hermes"]], ids=len)
def test_continuing_a_message_and_leaving_out_the_generation_prompt_give_transformers_ids(text_only, template):
    edit_json(text_only / "tokenizer_config.json", chat_template=template)
    oracle = AutoTokenizer.from_pretrained(text_only)
    for words in ("It is", "It is ", "", "a < b\n"):
        messages = [{"role": "user", "content": "It is?"}, {"role": "assistant", "content": words}]
        for options in ({"continue_final_message": True}, {"add_generation_prompt": False}):
            valid = validate(text_only, ROOMY, chat={"messages": messages, **options})

            assert valid.submit.prompt == oracle.apply_chat_template(messages, **options)["input_ids"]


@pytest.mark.parametrize(
    ("words", "reasoning", "text"),
    [("<think>\nSo", "<think>a", "b"), ("<think>So</think>It is", "", "<think>a</think>b")],
)
def test_a_continued_message_says_whether_the_answer_starts_within_reasoning(make, words, reasoning, text):
    continued = {"messages": [{"role": "assistant", "content": words}], "continue_final_message": True}

    answer = make().parse("<think>a</think>b", chat=continued, reasoning={"separate": True})

    assert (answer.reasoning, answer.text) == (reasoning, text)


def test_template_arguments_reach_the_template(text_only):
    arguments = json.dumps({"style": {"a": [1]}, "documents": ["d"], "enable_thinking": True})
    fields = chat(template_arguments=arguments, enable_thinking=False)

    valid = validate(text_only, template="{{ style }}{{ documents }}{{ enable_thinking }}", chat=fields)

    assert bytes(list(valid.submit.prompt)) == b"{'a': [1]}['d']False"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"chat": chat(continue_final_message=True, add_generation_prompt=True)}, "chat.continue_final_message cannot"),
        ({"chat": chat(continue_final_message=True)}, "chat.continue_final_message .* leaves out"),
        ({"chat": chat(template_arguments="[]")}, "chat.template_arguments is not a JSON object"),
        ({"chat": chat(template_arguments="{")}, "chat.template_arguments is not JSON"),
        ({"chat": chat(template_arguments=" " * 70_000)}, "chat.template_arguments has 70000 characters"),
        *(
            ({"chat": chat(template_arguments=json.dumps({name: 1}))}, f'chat.template_arguments sets "{name}"')
            for name in ("messages", "tools", "eos_token", "strftime_now", "namespace", "add_generation_prompt")
        ),
        ({"prompt": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens is 0"),
        ({"prompt": "a", "truncate_prompt_tokens": -2}, "truncate_prompt_tokens is -2"),
        ({"prompt": "a", "cache_salt": "s" * 1025}, "cache_salt has 1025 characters"),
        ({"prompt": "a", "fingerprint": "f+t" + "9" * 30}, "fingerprint is not one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_option_is_refused_by_name(text_only, fields, message):
    with pytest.raises(InvalidRequest, match=message):
        validate(text_only, template="fixed", **fields)


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"prompt": "abcdef", "truncate_prompt_tokens": 2}, b"ef"),
        ({"prompt": "abcdef", "truncate_prompt_tokens": 9999}, b"abcdef"),
        ({"prompt_tokens": {"ids": list(b"abcdef")}, "truncate_prompt_tokens": 2}, b"ef"),
        ({"prompt": "x" * 3_000_000 + "yz", "truncate_prompt_tokens": 3}, b"xyz"),
        ({"chat": chat("x" * 3_000_000 + "</s>"), "truncate_prompt_tokens": 6}, b"x</s>!"),
        ({"prompt": "x" * 99, "truncate_prompt_tokens": -1}, b"x" * 50),
        ({"prompt": "x" * 99, "truncate_prompt_tokens": -1, "stopping": {"max_tokens": 60}}, b"xxxx"),
    ],
    ids=range(7),
)
def test_truncation_keeps_the_last_tokens(text_only, fields, kept):
    assert validate(text_only, template="{{ messages[0].content }}!", **fields).submit.prompt == list(kept)


def test_a_prompt_that_was_cut_to_fit_is_cut_alike_by_a_router_with_more_room(text_only):
    fields = {"prompt": "x" * 99, "truncate_prompt_tokens": -1}
    first = validate(text_only, **fields)

    resumed = validate(text_only, ROOMY, **fields, fingerprint="f" + first.fingerprint_suffix)

    assert (len(resumed.submit.prompt), resumed.fingerprint_suffix) == (50, first.fingerprint_suffix)


def test_an_answer_resumed_after_midnight_keeps_its_date(text_only):
    def at(seconds, **fields):
        template = "{% macro day() %}{{ strftime_now('%d %b') }}{% endmacro %}{{ day() }}"
        return validate(text_only, template=template, options={"clock": lambda: seconds}, chat=chat(), **fields)

    first = at(MIDNIGHT - 0.5)

    assert first.submit.prompt == list(b"15 Jan")
    assert at(MIDNIGHT).submit.prompt == list(b"16 Jan")
    assert at(MIDNIGHT, fingerprint="f" + first.fingerprint_suffix).submit.prompt == list(b"15 Jan")


@pytest.mark.parametrize(
    ("fields", "bos"),
    [
        ({"prompt": "a", "add_special_tokens": False}, 0),
        ({"prompt": "a", "add_special_tokens": True}, 1),
        ({"chat": chat("a")}, 0),
        ({"chat": chat("a"), "add_special_tokens": True}, 1),
        ({"chat": chat("<s>"), "add_special_tokens": True}, 1),
    ],
    ids=str,
)
def test_add_special_tokens_decides_whether_the_tokenizer_adds_its_bos(tmp_path, fields, bos):
    save_sentencepiece_tokenizer(tmp_path)

    prompt = list(validate(tmp_path, ROOMY, "{{ messages[0].content }}", **fields).submit.prompt)

    assert prompt.count(1) == prompt[:1].count(1) == bos


@pytest.mark.parametrize("fields", [{}, {"chat": chat(), "reasoning": {"separate": True}}], ids=["plain", "parsed"])
def test_special_tokens_are_spelled_out_on_request_and_after_a_resume(make, fields):
    pipeline, tokens = make(), [*b"a", BOS, *b"b", BOS, *b"c", EOS]
    spelled = fields | {"skip_special_tokens": False}
    stopped = spelled | {"stopping": {"stop": ["<s>c"]}}

    assert pipeline.parse(tokens, **fields).text == "abc"
    assert pipeline.parse(tokens, **spelled).text == "a<s>b<s>c"
    assert pipeline.parse(tokens, **stopped).text == "a<s>b"
    assert pipeline.parse(tokens[2:], **stopped, resume_token_ids=tokens[:2]).text == "<s>b"


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "x" * 51},
        {"prompt": "x" * 200_000},
        {"prompt_tokens": {"ids": [1] * 51}},
        {"chat": chat("x" * 51)},
        {"chat": chat("x" * 200_000)},
        {"chat": {"messages": [{"role": "user"}] * 10_001}},
        {"prompt": "x" * 50, "stopping": {"max_tokens": 15}},
        {"prompt": "x" * 50, "stopping": {"min_tokens": 15}},
        {"prompt": "x" * 99, "truncate_prompt_tokens": 51},
        {"prompt": "x" * 5_000_000, "truncate_prompt_tokens": 5},
    ],
    ids=range(10),
)
def test_every_overflow_has_the_phrases_that_gateways_look_for(text_only, fields):
    with pytest.raises(InvalidRequest, match=r"prompt is too long.*model's maximum context length is 64") as caught:
        validate(text_only, **fields)

    assert caught.value.code == CONTEXT_LENGTH_EXCEEDED


def test_long_reasoning_is_refused_unread_only_if_the_template_shows_it(text_only):
    history = {"messages": [{"role": "assistant", "reasoning": "x" * 200_000}]}

    assert validate(text_only, template="a", chat=history).submit.prompt == list(b"a")
    with pytest.raises(InvalidRequest, match="chat has 200000 characters"):
        validate(text_only, template="{{ messages[0].reasoning_content }}", chat=history)
