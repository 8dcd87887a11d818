"""A model may write its calls before it closes its reasoning. They are delivered if it then ends its turn."""

import random

import pytest
from agents import TEMPLATES, TOOLS, chat, hermes, pipelines, written

from ropeway.protos import inference_pb2 as api

CALLS = [("weather", {"city": "a </think> b"}), ("now", {})]
REQUEST = {"chat": chat(tools=TOOLS, enable_thinking=True)}


@pytest.fixture(scope="module", params=[name for name in TEMPLATES if name != "llama3"])
def each(request, tmp_path_factory):
    with pipelines(tmp_path_factory) as make:
        yield make(TEMPLATES[request.param])


@pytest.mark.parametrize("ending", ["", "\n</think>", "</think>\n\n"])
@pytest.mark.parametrize("opened", [False, True])
def test_calls_that_end_the_turn_within_the_reasoning_are_delivered(each, opened, ending):
    text = ("" if opened else "<think>\n") + "So.\n" + written(each, CALLS) + ending
    request = REQUEST if opened else {"chat": chat(tools=TOOLS)}

    assert each.accepts(text, **request)
    parts = each.parse(text, **request)
    assert (parts.reasoning, parts.text, parts.parsed_calls) == ("So.", "", CALLS)
    assert parts.reason == api.FINISH_REASON_TOOL_CALLS
    assert each.parse(text, random.Random(0), **request) == parts


def test_only_whole_and_valid_calls_may_end_the_turn_there(each):
    call = written(each, CALLS[:1])
    for text in ("So.", call[:-1], call + " Or not.", written(each, [("weather", {"days": 1})])):
        assert not each.accepts(text, **REQUEST), text


def test_a_call_that_the_reasoning_goes_on_from_is_only_a_draft(each):
    draft, call = written(each, CALLS[:1]), written(each, CALLS[1:])
    for reasoning, rest, text, calls in [
        (f"Say {draft} No.", "\n</think>\n\nHi", "Hi", []),
        (draft, "\n</think>\n\nHi", "Hi", []),
        (draft, f"\n</think>\n\n{call}", "", CALLS[1:]),
        (f"{draft} No:", f"\n{call}", "", CALLS[1:]),
    ]:
        assert each.accepts(reasoning + rest, **REQUEST)
        parts = each.parse(reasoning + rest, **REQUEST)
        assert (parts.reasoning, parts.text, parts.parsed_calls) == (reasoning, text, calls)


def test_calls_that_max_tokens_ends_stay_reasoning_and_resumed_ones_are_delivered(each):
    text = written(each, CALLS)
    tokens = each.tokens(text)
    cut_short = each.parse(tokens, **REQUEST, stopping={"max_tokens": len(tokens) - 1})
    assert (cut_short.reasoning, cut_short.calls) == (text, [])
    stream = each.stream(**REQUEST, resume_token_ids=tokens[:-9])
    for token in tokens[-9:]:
        stream.push(len(stream.output), token, None)
    assert [delta.id for delta in stream.take_response().tool_calls] == each.parse(tokens, **REQUEST).ids


def test_a_budget_waits_for_the_end_of_a_call(each):
    call = written(each, [("weather", {"city": "Oslo"})])
    request = REQUEST | {"reasoning": {"max_tokens": call.index("Oslo")}}
    assert each.accepts(call + "</think>\n\nHi", **request)
    assert not each.accepts(call + " And so on.</think>\n\nHi", **request)


def test_where_one_call_is_allowed_the_last_is_delivered(tmp_path_factory):
    with pipelines(tmp_path_factory) as make:
        request = {"chat": chat(tools=TOOLS, enable_thinking=True, parallel_tool_calls=False)}
        parts = make().parse(f"{hermes('weather', city='a')}\n{hermes('now')}", **request)
    assert (parts.reasoning, parts.parsed_calls) == (hermes("weather", city="a"), [("now", {})])
