"""The parsers on their own, with text that no grammar has held in shape."""

import json
import random
import re

import pytest
from agents import TEMPLATES, TOOLS, chat, pipelines

from ropeway.router.parsing.calls import Callees, CallParser
from ropeway.router.parsing.gemma_arguments import GemmaArguments
from ropeway.router.parsing.json_arguments import JsonArguments
from ropeway.router.parsing.keyword_arguments import KeywordArguments
from ropeway.router.parsing.reasoning import ReasoningParser
from ropeway.router.parsing.xml_arguments import Spellings, XmlArguments
from ropeway.router.text.markup import Notation, reasoning_tags_of, tool_format_of

TAGS = reasoning_tags_of("<think>")
# For each format: the start of a call, some arguments with a word in them, and the ways to go on after them.
FRAGMENTS = {
    "hermes": ['<tool_call>\n{"name": "f", "arguments": ', '{"s": "§"}', "}\n</tool_call>"],
    "llama3": ['{"name": "f", "parameters": ', '{"s": "§"}', "}", "<|python_tag|>"],
    "mistral list": ['[TOOL_CALLS][{"name": "f", "arguments": ', '{"s": "§"}', "}]", '}, {"name": "f", "arguments": '],
    "mistral": ["[TOOL_CALLS]f[ARGS]", '{"s": "§"}', "[CALL_ID]abcdefghi"],
    "qwen-xml": [
        "<tool_call>\n<function=f>\n",
        "<parameter=s>\n§\n</parameter>\n",
        "<parameter=n>\n§\n</parameter>\n",
        "</function>\n</tool_call>",
    ],
    "glm on one line": ["<tool_call>f<arg_key>s</arg_key>", "<arg_value>§</arg_value>", "</tool_call>"],
    "gemma4": ["<|tool_call>call:f{", 's:<|"|>§<|"|>', ",n:[1,{§:true}]", "}<tool_call|>"],
    "olmo3": ["<function_calls>f(", 's="§"', ', n=[1, {"§": 2}]', ")\nf(", ")</function_calls>"],
}


def noise(dice, fragments):
    """Whole fragments, their starts and ends, and words. The words are numbered, in digits that no markup has."""
    parts = fragments[: dice.randrange(len(fragments) + 1)]
    for _ in range(dice.randrange(8)):
        fragment = dice.choice([*fragments, "§", "§", "\n", " ", '"', "\\", "{", "}"])
        at = dice.randrange(len(fragment) + 1)
        parts.append(dice.choice([fragment, fragment, fragment[:at], fragment[at:]]))
    words = iter("一二三四五六七八九十百千万")
    return re.sub("§", lambda _: next(words), "".join(parts))


def split(dice, text):
    cuts = sorted(dice.choices(range(len(text) + 1), k=dice.choice([1, 4, len(text)])))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def parse_calls(form, pieces):
    def arguments(tool):
        parsers = {Notation.JSON: JsonArguments, Notation.GEMMA: GemmaArguments, Notation.KEYWORDS: KeywordArguments}
        if form.arguments in parsers:
            return parsers[form.arguments]()
        return XmlArguments(form.arguments, Spellings({"s": None}, lambda text, value: True))

    parser, text, calls = CallParser(form, form.anchored, Callees(str, arguments)), "", []
    for piece, last in [*((piece, False) for piece in pieces), ("", True)]:
        for part in parser.push(piece, last):
            if isinstance(part, str):
                text += part
            elif part.name:
                calls.append([part.name, ""])
            else:
                calls[part.index][1] += part.arguments
    return text, calls


@pytest.mark.parametrize("name", FRAGMENTS)
def test_noise_parses_alike_however_it_is_split_and_no_word_is_lost(name):
    form, dice, with_calls = tool_format_of(TEMPLATES[name]), random.Random(0), 0
    for _ in range(1500):
        whole = noise(dice, FRAGMENTS[name]) + " 終\n終"  # So that the end never cuts a name short.
        text, calls = parse_calls(form, [whole])
        assert parse_calls(form, split(dice, whole)) == (text, calls), whole
        output = json.dumps([text, calls], ensure_ascii=False)
        assert sorted(re.findall("[一-龥]", output)) == sorted(re.findall("[一-龥]", whole)), whole
        assert calls or text == whole
        with_calls += bool(calls)
    assert with_calls > 500


def parse_reasoning(pieces, opened=False, separate=True):
    parser = ReasoningParser(TAGS, opened, separate)
    parts = [*(parser.push(piece) for piece in pieces), parser.push("", last=True)]
    return "".join(reasoning for reasoning, _ in parts), "".join(answer for _, answer in parts), parser.tokens


def test_reasoning_parses_alike_however_it_is_split_and_nothing_is_lost():
    dice = random.Random(0)
    for _ in range(3000):
        whole, opened = noise(dice, ["<think>", "\n§\n", "</think>", "\n\n"]), dice.random() < 0.3
        start = "" if opened else "<think>\n?"
        match = re.fullmatch(f"{start}(.*?)(?:\n?</think>\n{{0,2}}(.*))?", whole, re.DOTALL)
        expected = match.groups("") if match else ("", whole)
        assert parse_reasoning(split(dice, whole), opened)[:2] == expected, whole
        assert "".join(parse_reasoning(split(dice, whole), opened, separate=False)[:2]) == whole


@pytest.mark.parametrize(
    ("pieces", "count"),
    [
        (["<think>", "\n", "a", "\n", "</think>", "\n\n", "b"], 3),
        (["<th", "ink>", "a", "", "é", "</", "think", ">\n\nb"], 3),
        (["<think>a", "b</think>", "c"], 2),
        (["<think>", "a", "b"], 2),
        (["a", "<think>"], 0),
    ],
)
def test_reasoning_tokens_are_those_between_the_tags(pieces, count):
    assert parse_reasoning(pieces)[2] == count


@pytest.mark.parametrize("special_tokens", [(), ("<think>", "</think>")])
@pytest.mark.parametrize("more", [{}, {"chat": chat(tools=TOOLS)}, {"reasoning": {"max_tokens": 9}}])
def test_a_chats_reasoning_is_separate_unless_the_request_or_the_flag_says_not(tmp_path_factory, special_tokens, more):
    said = "<think>\nhm\n</think>\n\nHi"
    with pipelines(tmp_path_factory) as make:
        usual = make(special_tokens=special_tokens)
        flagged = make(special_tokens=special_tokens, separate_reasoning=False)

        def parts(pipeline, **asked):
            reasoning = more.get("reasoning", {}) | asked or None
            answer = pipeline.parse(said, **{"chat": chat()} | more | {"reasoning": reasoning})
            return answer.reasoning, answer.text

        assert parts(usual) == parts(flagged, separate=True) == ("hm", "Hi")
        assert parts(flagged) == parts(usual, separate=False) == ("", said)


def test_a_prompts_reasoning_stays_in_its_text_unless_the_request_asks(tmp_path_factory):
    said = "<think>\nhm\n</think>\n\nHi"
    with pipelines(tmp_path_factory) as make:
        pipeline = make()
        assert pipeline.parse(said, prompt="hi").text == said
        assert pipeline.parse(said, prompt="hi", reasoning={"separate": True}).text == "Hi"


def test_an_effort_is_the_default_of_the_switch_and_of_the_budget(tmp_path_factory):
    with pipelines(tmp_path_factory) as make:
        pipeline = make()

        def asked(effort, reasoning=None, **more):
            submit = pipeline.validate(chat=chat(reasoning_effort=effort, **more), reasoning=reasoning).submit
            return submit.prompt[-8:] == list(b"<think>\n"), submit.grammar.budget.tokens

        assert [asked(effort) for effort in ("none", "low", "high")] == [(False, 0), (True, 1024), (True, 0)]
        assert asked("low", {"max_tokens": 7}) == (True, 7)
        assert asked("low", enable_thinking=False) == (False, 0)
