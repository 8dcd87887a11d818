"""What both clients send and return for structured output, tools, reasoning and scoring, with a scripted server."""

import json
from dataclasses import dataclass
from datetime import date

import pytest
from fake_fleet import scripted
from grpc import StatusCode
from openai.types.chat import ChatCompletionMessage

from ropeway.client import InvalidAnswer, InvalidRequest, ServerError, ToolCall
from ropeway.protos import inference_pb2 as api

CHAT = [{"role": "user", "content": "hi"}]
GONE = StatusCode.UNAVAILABLE, "gone"


@dataclass
class Peak:
    metres: int


def whole(reason="FINISH_REASON_EOS", **fields):
    return [{"token_ids": [1], "seed": 0, "finish": {"reason": reason}, **fields}]


def scores(*positions):
    return {"prompt_logprobs": [{"position": each, "token_id": 9, "logprob": -each} for each in positions]}


def test_every_option_reaches_the_server(connect):
    sent_as = [
        ({"json_schema": {"type": "null"}}, {"structured_output": {"json_schema": '{"type": "null"}'}}),
        ({"json_object": True}, {"structured_output": {"json_object": True}}),
        ({"json_object": False, "regex": ""}, {"structured_output": {"regex": ""}}),
        ({"choices": ("a", "b")}, {"structured_output": {"choice": {"options": ["a", "b"]}}}),
        ({"grammar": 'start: "a"'}, {"structured_output": {"grammar": 'start: "a"'}}),
        ({"reasoning_effort": "low"}, {"chat": {"reasoning_effort": "low"}}),
        ({"separate_reasoning": False, "max_reasoning_tokens": 0}, {"reasoning": {"separate": False, "max_tokens": 0}}),
        ({"prompt_logprobs": 0, "max_tokens": 0}, {"scoring": {}, "stopping": {"max_tokens": 0}}),
        ({"prompt_logprobs": 2, "prompt_logprobs_start": 5}, {"scoring": {"top_logprobs": 2, "start": 5}}),
        ({"parallel_tool_calls": False}, {"chat": {"parallel_tool_calls": False}}),
        ({"tool_choice": "none"}, {"chat": {"tool_choice": {"mode": "MODE_NONE"}}}),
        ({"tool_choice": "required"}, {"chat": {"tool_choice": {"mode": "MODE_REQUIRED"}}}),
        ({"tool_choice": "look"}, {"chat": {"tool_choice": {"name": "look"}}}),
        ({"tool_choice": {"function": {"name": "none"}}}, {"chat": {"tool_choice": {"name": "none"}}}),
    ]
    with scripted(*[whole()] * len(sent_as)) as server:
        client = connect(server)
        for options, fields in sent_as:
            client.generate(CHAT, **options)

            expected = api.GenerateRequest(**fields)
            expected.chat.messages.add(**CHAT[0])
            assert server.requests[-1] == expected


def test_tools_and_a_history_may_be_written_as_the_sdks_write_them(connect):
    schema = {"type": "object"}
    tools = [
        {"type": "function", "function": {"name": "a", "description": "", "parameters": schema, "strict": True}},
        {"name": "b", "input_schema": schema},
        {"name": "c", "description": None},
    ]
    call = {"id": "1", "type": "function", "function": {"name": "a", "arguments": '{"x": 1}'}}
    history = [
        {"role": "user", "content": [{"type": "text", "text": "hi"}]},
        ChatCompletionMessage(role="assistant", tool_calls=[call], annotations=[]).model_dump(),
        {"role": "tool", "tool_call_id": "1", "name": "a", "content": "ok"},
        {"role": "assistant", "reasoning_content": "hm", "tool_calls": [{"name": "a", "arguments": {"x": 1}}]},
    ]
    with scripted(whole()) as server:
        connect(server).generate(history, tools=tools)

    assert server.requests[0].chat == api.Chat(
        tools=[
            {"name": "a", "description": "", "parameters": json.dumps(schema), "strict": True},
            {"name": "b", "parameters": json.dumps(schema)},
            {"name": "c"},
        ],
        messages=[
            {"role": "user", "content": "hi"},
            {"role": "assistant", "tool_calls": [{"id": "1", "name": "a", "arguments": '{"x": 1}'}]},
            {"role": "tool", "tool_call_id": "1", "content": "ok"},
            {"role": "assistant", "reasoning": "hm", "tool_calls": [{"name": "a", "arguments": '{"x": 1}'}]},
        ],
    )


def test_a_mistake_is_named_before_anything_is_sent(connect):
    class Plain:
        pass

    with scripted() as server:
        client = connect(server)
        for prompt, options, cause in [
            ("hi", {"regex": "a", "choices": ["a"]}, "both regex and choices"),
            ("hi", {"choices": "yes"}, "not one text"),
            ("hi", {"json_schema": "{"}, "json_schema is not JSON"),
            ("hi", {"json_schema": {"enum": {1}}}, "it holds a set"),
            ("hi", {"json_schema": Plain}, "nor a type that has one"),
            ("hi", {"max_reasoning_tokens": -1}, "max_reasoning_tokens cannot be -1"),
            ("hi", {"tools": [{"name": "a"}]}, "only a list of messages"),
            (CHAT, {"tools": {"name": "a"}}, "tools must be a list"),
            (CHAT, {"tools": [{"name": "a"}, {"type": "web_search"}]}, "tool 1 has the type 'web_search'"),
            (CHAT, {"tools": [{"name": "a", "parameter": {}}]}, "tool 0 has the key 'parameter'"),
            (CHAT, {"tool_choice": {}}, "tool_choice has no name"),
            ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "message 0 has a part 0 that must have"),
            ([{"role": "user", "content": [{"type": "image", "image": "a.png"}]}], {}, "neither a data URL"),
            ([{"role": "user", "content": [{"type": "input_audio"}]}], {}, "part 0 that has the type 'input_audio'"),
        ]:
            with pytest.raises(InvalidRequest, match=cause):
                client.generate(prompt, **options)
        with pytest.raises(InvalidRequest, match="parse takes a type"):
            client.parse("hi", {"type": "object"})
        with pytest.raises(InvalidRequest, match="cannot be given too"):
            client.parse("hi", Peak, json_schema={})

    assert server.requests == []


def test_parse_says_why_an_answer_is_no_instance(connect):
    called = whole("FINISH_REASON_TOOL_CALLS", tool_calls=[{"id": "1", "name": "look", "arguments": "{}"}])
    with scripted(whole("FINISH_REASON_LENGTH", text="12"), called) as server:
        for cause in "cut short", "called look instead":
            with pytest.raises(InvalidAnswer, match=cause):
                connect(server).parse(CHAT, int)


def test_a_result_that_is_not_text_is_sent_as_json():
    call = ToolCall(id="1", name="look", arguments="{}")

    assert call.result_message("é") == {"role": "tool", "tool_call_id": "1", "content": "é"}
    assert call.result_message([Peak(1), date(2024, 2, 29), "é"])["content"] == '[{"metres": 1}, "2024-02-29", "é"]'


def test_a_stream_that_breaks_among_the_prompts_scores_gives_each_once(connect):
    end = {"finish": {"reason": "FINISH_REASON_LENGTH"}}
    scripts = [scores(2, 3) | {"seed": 7}, GONE], [scores(3), scores(4, 5), GONE], [scores(5) | end]
    with scripted(*scripts) as server:
        answer = connect(server, retries=1).generate("hi", max_tokens=0, prompt_logprobs_start=2)

    assert [(each.position, each.logprob) for each in answer.prompt_logprobs] == [(2, -2), (3, -3), (4, -4), (5, -5)]
    assert [each.scoring.start for each in server.requests] == [2, 3, 5]
    assert server.requests[-1].sampling.seed == 7


def test_a_gap_among_the_prompts_scores_is_no_answer(connect):
    with scripted([scores(0), scores(2)]) as server, pytest.raises(ServerError, match="position 2 in place of 1"):
        connect(server).generate("hi", prompt_logprobs=0)
