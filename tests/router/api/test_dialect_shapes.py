"""What each dialect alone accepts, refuses and sends, down to the bytes."""

import json
import tempfile

import anthropic
import openai
import pydantic
import pytest
from agents import WEATHER, hermes, save_agent_folder, say, scripted
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from dialects import Messages
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from openai_calls import CHAT, COMPLETIONS, call, client_of, events, said
from servers import FakeWorker, running

from ropeway.router.auth.api_keys import add_api_key

RESPONSES, MESSAGES, COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
THOUGHT = "<think>\nHm.\n</think>\n\n"
EVERYTHING = say("Hm.\n</think>\n\nSo:\n" + hermes("weather", city="Oslo") + hermes("now"))
FUNCTIONS = [{"name": "weather", "parameters": WEATHER}, {"name": "now"}]
CHAT_TOOLS = [{"type": "function", "function": each} for each in FUNCTIONS]
RESPONSES_TOOLS = [{"type": "function", **each} for each in FUNCTIONS]
MESSAGES_TOOLS = [{"name": "weather", "input_schema": WEATHER}, {"name": "now", "input_schema": {"type": "object"}}]


def failing_at_tilde(context, request):
    token = scripted(context, request)
    return -1 if token == ord("~") else token


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_agent_folder(tmp_path_factory.mktemp("agent"))
    key = add_api_key(folder / "keys.toml", "team")
    with tempfile.TemporaryDirectory() as sockets:
        worker = FakeWorker(f"ipc://{sockets}/w", folder, failing_at_tilde, max_num_batched_tokens=512)
        flags = f"--worker-address={worker.address}", "--max-context-tokens=2000", "--api-keys", folder / "keys.toml"
        try:
            with running("router", folder, *flags) as server:
                server.worker, server.key = worker, key
                yield server
        finally:
            worker.stop()


@pytest.fixture(scope="module")
def post(server):
    def post(path, body):
        """The body has line breaks, which must not reach an event."""
        response = call(server.http_address, json.dumps(body, indent=1), path, headers={"x-api-key": server.key})
        response.json = None if response.text.startswith(("data: ", "event: ")) else json.loads(response.text)
        return response

    return post


def last_prompt(server):
    request = [request for plan in server.worker.runner.plans for _, request in plan.admitted][-1]
    return bytes(token if token < 256 else ord("|") for token in request.prompt).decode()


def named_events(text, kind=None):
    """Each event's name must be its type, and with `kind` it must have all that the package's type requires."""
    found = []
    for event in text.removesuffix("\n\n").split("\n\n"):
        name, data = event.split("\n")
        found.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
        if kind:
            kind.validate_python(found[-1], strict=True)
    return found


def kinds_in_order(found):
    kinds = [each["type"].removeprefix("response.") for each in found]
    return [kind for kind, before in zip(kinds, [None, *kinds], strict=False) if kind != before]


@pytest.mark.parametrize("delay", [0, 0.001])
def test_a_chats_deltas_name_each_call_once_and_join_to_the_whole_answer(server, post, monkeypatch, delay):
    body = {"messages": said(EVERYTHING), "tools": CHAT_TOOLS, "reasoning_effort": "low", "seed": 1}
    whole = ChatCompletion.model_validate(post(CHAT, body).json, strict=True).choices[0].message
    monkeypatch.setattr(server.worker, "delay", delay)

    chunks = events(post(CHAT, body | {"stream": True}).text)[:-1]

    deltas = [ChatCompletionChunk.model_validate(each, strict=True).choices[0].delta for each in chunks]
    assert "".join(getattr(each, "reasoning_content", "") for each in deltas) == whole.reasoning_content == "Hm."
    assert [each.function.arguments for each in whole.tool_calls] == ['{"city": "Oslo"}', "{}"]
    for index, expected in enumerate(whole.tool_calls):
        first, *rest = [part for each in deltas for part in each.tool_calls or () if part.index == index]
        assert (first.id, first.type, first.function.name) == (expected.id, "function", expected.function.name)
        assert not any(part.id or part.function.name for part in rest)
        assert "".join(part.function.arguments for part in [first, *rest]) == expected.function.arguments


def test_every_choice_of_a_chat_has_its_own_calls(post):
    body = {"messages": said(say(hermes("now") + hermes("now"))), "tools": CHAT_TOOLS, "parallel_tool_calls": False}

    choices = post(CHAT, body | {"n": 3}).json["choices"]

    assert [(each["message"]["content"], len(each["message"]["tool_calls"])) for each in choices] == [(None, 1)] * 3
    assert len({each["message"]["tool_calls"][0]["id"] for each in choices}) == 3


def test_reasoning_comes_apart_from_a_chats_content_unless_a_parameter_keeps_it_there(server, post):
    def messages(**more):
        choices = post(CHAT, {"messages": said(say(THOUGHT + "Yes")), "n": 2, **more}).json["choices"]
        return {(each["message"].get("reasoning"), each["message"]["content"]) for each in choices}

    assert messages(separate_reasoning=False) == {(None, THOUGHT + "Yes")}
    assert messages() == messages(thinking_token_budget=99) == {("Hm.", "Yes")}
    messages(reasoning_effort="none")
    assert last_prompt(server).endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize("stream", [False, True])
def test_a_header_names_the_keywords_of_tools_that_are_not_enforced(post, stream):
    def header(path, **body):
        response = post(path, {"stream": stream, "max_output_tokens" if path == RESPONSES else "max_tokens": 1, **body})
        assert response.status == 200, response.text
        return response.headers.get("x-unenforced-keywords")

    def chat_tools(schema):
        return [{"type": "function", "function": {"name": "f", "parameters": schema}}]

    schema = {"type": "object", "properties": {"é\r\n, x": {"uniqueItems": True}}, "not": {"required": ["a"]}}
    named = "f#/not, f#/properties/%C3%A9%0D%0A%2C%20x/uniqueItems"
    assert header(CHAT, messages=said("hi"), tools=chat_tools(schema), n=2) == named
    assert header(RESPONSES, input="hi", tools=[{"type": "function", "name": "f", "parameters": schema}]) == named
    assert header(MESSAGES, messages=said("hi"), tools=[{"name": "f", "input_schema": schema}]) == named
    assert header(CHAT, messages=said("hi"), tools=CHAT_TOOLS) is None
    many = {"properties": {"é" * 40 + str(n): {"not": 1} for n in range(12)}}
    assert header(CHAT, messages=said("hi"), tools=chat_tools(many)).endswith("/not, ...")


def test_an_effort_is_a_budget(post):
    asked = {"messages": said(say("a" * 300)), "reasoning_effort": "minimal"}

    assert post(CHAT, asked).json["choices"][0]["message"]["reasoning"] == "a" * 256


@pytest.mark.parametrize(
    ("form", "answers"),
    [
        ({"structured_outputs": {"choice": ["up", "down"]}}, ["up", "down"]),
        ({"structured_outputs": {"regex": "[xy]z"}}, ["xz", "yz"]),
        ({"structured_outputs": {"grammar": 'start: "go"'}}, ["go"]),
        ({"structured_outputs": {"json": {"const": 7}}}, ["7"]),
        ({"structured_outputs": {"json": '{"const": 7}'}}, ["7"]),
        ({"structured_outputs": {"json_object": True}}, ["{}"]),
        ({"response_format": {"type": "json_object"}}, ["{}"]),
    ],
)
def test_a_completion_takes_every_form(post, form, answers):
    [choice] = post(COMPLETIONS, {"prompt": say("!}"), **form}).json["choices"]

    assert (choice["text"] in answers, choice["finish_reason"]) == (True, "stop")


def test_echo_gives_every_token_of_the_prompt_the_logprob_that_generating_it_gave(post):
    prompt = say("é!")
    written = post(COMPLETIONS, {"prompt": prompt, "max_tokens": 3, "logprobs": 0}).json["choices"][0]["logprobs"]
    text = prompt + "é!"

    for given in text, list(text.encode()):  # The second finds the prefix cache warm.
        [choice] = post(COMPLETIONS, {"prompt": given, "echo": True, "logprobs": 2, "max_tokens": 0}).json["choices"]
        scores = choice["logprobs"]
        assert (choice["text"], choice["finish_reason"]) == (text, "length")
        assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
        assert scores["token_logprobs"][-3:] == written["token_logprobs"]
        assert {len(each) for each in scores["top_logprobs"][1:]} == {3}
        assert scores["text_offset"][-3:] == [len(prompt), len(prompt), len(prompt) + 1]


def test_a_long_echo_is_the_same_streamed_or_whole_and_counts_once(post):
    prompt = "x" * 500 + "</s>" + say("ab")  # With 20 alternatives, its scores take several responses.
    body = {"prompt": prompt, "echo": True, "logprobs": 20, "max_tokens": 1}
    tokens = len(prompt.encode()) - 3

    whole = post(COMPLETIONS, body).json
    chunks = events(post(COMPLETIONS, body | {"stream": True}).text)[:-1]

    [choice], parts = whole["choices"], [each["choices"][0] for each in chunks]
    assert len(parts) > 1
    assert "".join(each["text"] for each in parts) == choice["text"] == prompt + "a"
    for name, column in choice["logprobs"].items():
        assert [value for each in parts for value in each["logprobs"][name]] == column
    offsets = choice["logprobs"]["text_offset"]
    assert (len(offsets), offsets[500:502], offsets[-1]) == (tokens + 1, [500, 504], len(prompt))
    assert (whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"]) == (tokens, 1)


def test_prompt_logprobs_have_vllms_form(post):
    [choice] = post(COMPLETIONS, {"prompt": [9, 1, 97], "prompt_logprobs": 2, "max_tokens": 0}).json["choices"]
    chat = post(CHAT, {"messages": said("hi"), "prompt_logprobs": 0, "max_tokens": 0}).json

    first, second, third = choice["prompt_logprobs"]
    assert (first, choice["text"], choice["logprobs"]) == (None, "", None)
    assert {token: each["rank"] for token, each in second.items()} == {"0": 1, "1": 2}
    assert (third["97"]["rank"], third["97"]["decoded_token"], len(third)) == (None, "a", 3)
    assert [len(each or ()) for each in chat["prompt_logprobs"]] == [0] + [1] * (chat["usage"]["prompt_tokens"] - 1)
    assert post(COMPLETIONS, {"prompt": "ab", "echo": True, "max_tokens": 0}).json["choices"][0]["text"] == "ab"


def test_a_response_and_its_events_have_all_that_the_packages_types_require(post):
    body = {"input": EVERYTHING, "tools": RESPONSES_TOOLS, "reasoning": {"effort": "low"}}

    whole = Response.model_validate(post(RESPONSES, body).json, strict=True)
    found = named_events(post(RESPONSES, body | {"stream": True}).text, pydantic.TypeAdapter(ResponseStreamEvent))

    assert [each.type for each in whole.output] == ["reasoning", "message", "function_call", "function_call"]
    assert [each.name for each in whole.tools] == ["weather", "now"]
    assert [each["sequence_number"] for each in found] == list(range(len(found)))
    text = "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done "
    calls = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done " * 2
    expected = f"created in_progress {text.format('reasoning_text')}{text.format('output_text')}{calls}completed"
    assert kinds_in_order(found) == expected.split()
    done = [each["item"] for each in found if each["type"] == "response.output_item.done"]
    assert done == found[-1]["response"]["output"]


def test_a_message_and_its_events_have_all_that_the_packages_types_require(post):
    body = {"messages": said(EVERYTHING), "tools": MESSAGES_TOOLS, "thinking": {"type": "adaptive"}, "max_tokens": 500}

    whole = Message.model_validate(post(MESSAGES, body).json, strict=True)
    found = named_events(post(MESSAGES, body | {"stream": True}).text, pydantic.TypeAdapter(RawMessageStreamEvent))

    assert [each.type for each in whole.content] == ["thinking", "text", "tool_use", "tool_use"]
    blocks = ["content_block_start", "content_block_delta", "content_block_stop"] * 4
    assert kinds_in_order(found) == ["message_start", *blocks, "message_delta", "message_stop"]
    usage = found[0]["message"]["usage"]
    assert usage["cache_read_input_tokens"] > 0
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == post(COUNT, body).json["input_tokens"]


def test_a_message_says_why_it_stopped_and_has_no_thinking_unless_asked(post):
    def stop(script, **more):
        answer = post(MESSAGES, {"messages": said(script), "max_tokens": 9000, **more}).json
        [block] = answer["content"]
        return block["text"][:3], answer["stop_reason"], answer["stop_sequence"]

    assert stop(say("ab;c"), stop_sequences=[";"]) == ("ab", "stop_sequence", ";")
    assert stop(say("abcd"), max_tokens=2) == ("ab", "max_tokens", None)
    assert stop(say("a" * 900)) == ("aaa", "model_context_window_exceeded", None)


IMAGE = {"type": "image", "source": {"type": "base64", "data": ""}}
JSON = {"response_format": {"type": "json_object"}}
REFUSED = [
    *[(CHAT, JSON | {name: value}, f"{name} cannot") for name, value in [("stop", "}"), ("min_tokens", 5)]],
    (CHAT, JSON | {"ignore_eos": True}, "ignore_eos cannot"),
    (CHAT, {"structured_outputs": {"regex": "("}}, "structured_outputs.regex "),
    (CHAT, {"structured_outputs": {"json": "{"}}, "structured_outputs.json "),
    (CHAT, {"tool_choice": "required"}, "tool_choice requires"),
    (CHAT, {"tools": CHAT_TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice "),
    (CHAT, {"prompt_logprobs": 21}, "prompt_logprobs is 21"),
    (RESPONSES, {"input": None}, "input is required"),
    (RESPONSES, {"input": []}, "input has 0"),
    (RESPONSES, {"input": [{}] * 300_000}, "input holds more"),
    (RESPONSES, {"input": said("a") * 10_001}, "input has 10001"),
    (RESPONSES, {"input": said([{"type": "input_image"}])}, "input[0].content[0].image_url is required"),
    (RESPONSES, {"input": said([{"type": "input_image", "file_id": "f"}])}, "input[0].content[0].file_id .*stored"),
    (RESPONSES, {"input": said([{"type": "input_audio"}])}, "input[0].content[0].type .*input_audio"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type .*item_reference"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
    (RESPONSES, {"background": True}, "background is not supported"),
    (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include "),
    (RESPONSES, {"max_output_tokens": 5000}, "max_output_tokens is 5000"),
    (MESSAGES, {"max_tokens": None}, "max_tokens is required"),
    (MESSAGES, {"max_tokens": 0}, "max_tokens is 0"),
    (MESSAGES, {"messages": []}, "messages is empty"),
    (MESSAGES, {"messages": said([IMAGE])}, "messages has an image, but this model reads only text"),
    (MESSAGES, {"messages": said([IMAGE | {"source": {"type": "file"}}])}, "messages[0].content[0].source .*stored"),
    (MESSAGES, {"messages": said([{"type": "video"}])}, "messages[0].content[0].type .*video"),
    (COUNT, {"messages": said([{"type": "tool_result", "tool_use_id": "1", "content": [IMAGE]}])}, "messages.*image"),
    (MESSAGES, {"messages": said([{"type": "thinking", "thinking": "a"}])}, "messages[0].content[0] is a block"),
    (
        MESSAGES,
        {"messages": said([{"type": "tool_use", "id": "1", "name": "a", "input": {}}], "assistant")},
        "messages ends with",
    ),
    (MESSAGES, {"messages": said("x" * 2000)}, "prompt is too long: messages has"),
    (COUNT, {"tools": [{"name": "a", "input_schema": 1}]}, "tools[0].input_schema "),
    (MESSAGES, {"tool_choice": {"type": "tool"}}, "tool_choice.name "),
    (MESSAGES, {"stop_sequences": [""]}, "stop_sequences[0] "),
    (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers is not supported"),
    (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.*compact"),
]


@pytest.mark.parametrize(("path", "fields", "message"), REFUSED, ids=[each[2] for each in REFUSED])
def test_what_cannot_be_done_is_refused_by_name(post, path, fields, message):
    given = {"input": "hi"} if path == RESPONSES else {"messages": said("hi"), "max_tokens": 9}

    response = post(path, given | fields)

    start, _, later = message.partition(".*")
    assert (response.status, response.error["type"]) == (400, "invalid_request_error")
    assert response.error["message"].startswith(start)
    assert later in response.error["message"]
    if path.startswith(MESSAGES):
        assert ErrorResponse.model_validate(response.json, strict=True).request_id == response.headers["request-id"]
    else:
        assert start.startswith(response.error["param"])


def test_a_schema_that_is_not_text_or_has_10_000_levels_is_refused(server):
    for schema, cause in (b'{"title": "\xff"}', "UTF-8"), (b'{"items":' * 10_000 + b"{}" + b"}" * 10_000, "nested"):
        body = b'{"input": "a", "text": {"format": {"type": "json_schema", "schema": ' + schema + b"}}}"

        response = call(server.http_address, body, RESPONSES, headers={"x-api-key": server.key})

        assert (response.status, cause in response.error["message"]) == (400, True)


def test_a_stream_that_fails_raises_in_each_package_and_never_finishes(server, post, monkeypatch):
    monkeypatch.setattr(server.worker, "delay", 0.001)
    history = said(say("abc~"))

    with client_of(server, server.key) as client, pytest.raises(openai.APIError, match="see the server's log"):
        list(client.responses.create(model="m", input=history, stream=True))
    with Messages(server, server.key).client as client, pytest.raises(anthropic.APIError, match="api_error"):
        list(client.messages.create(model="m", messages=history, max_tokens=9, stream=True))
    found = named_events(post(RESPONSES, {"input": history, "stream": True}).text)

    assert kinds_in_order(found)[-3:] == ["output_text.delta", "error", "failed"]
    assert Response.model_validate(found[-1]["response"], strict=True).error.code == "server_error"


def test_a_key_may_come_in_x_api_key_and_is_needed_to_count_tokens(server):
    asked = {"model": "m", "messages": said("hi")}
    with Messages(server, server.key).client as client:
        assert client.messages.count_tokens(**asked).input_tokens == len("user: hi|assistant: <think>\n\n</think>\n\n")
    with Messages(server, "wrong").client as client, pytest.raises(anthropic.AuthenticationError) as caught:
        client.messages.count_tokens(**asked)

    def status(path, method="POST", **headers):
        return call(server.http_address, asked, path, method, headers).status

    assert caught.value.body["error"]["type"] == "authentication_error"
    assert status(COUNT) == status(MESSAGES) == status(RESPONSES) == 401
    assert status(COUNT, **{"x-api-key": "unused", "authorization": f"Bearer {server.key}"}) == 200
    assert status(COUNT, **{"x-api-key": server.key, "authorization": "Bearer wrong"}) == 401
    assert status(COUNT, **{"x-api-key": server.key, "x-tenant": "other"}) == 403
    assert status(COUNT, "GET", **{"x-api-key": server.key}) == 405
