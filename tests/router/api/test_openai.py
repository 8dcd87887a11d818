"""What /v1 accepts, answers and refuses, in front of a worker whose model repeats the prompt."""

import gzip
import json
import math
import tempfile
import zlib
from contextlib import closing

import openai
import pytest
from checkpoints import EOS, edit_json, save_byte_tokenizer
from fake_model import FakeResult
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai_calls import CHAT, COMPLETIONS, LEGACY, call, client_of, events, said, send
from servers import FakeWorker, eventually, running

from ropeway.worker.scheduling.outputs import Logprobs

pytestmark = LEGACY
TEMPLATE = "{% for m in messages %}{{ m.content }}<{{ m.role }}>{% endfor %}{{ '.' if enable_thinking is false }}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    save_byte_tokenizer(folder)
    edit_json(folder / "config.json", max_position_embeddings=1000)
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    with tempfile.TemporaryDirectory() as sockets:
        worker = FakeWorker(f"ipc://{sockets}/w", folder)
        try:
            with running("router", folder, f"--worker-address={worker.address}") as server:
                server.worker = worker
                yield server
        finally:
            worker.stop()


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


def test_any_model_name_gets_the_served_model(server, client):
    [model] = client.models.list()
    answer = client.completions.create(model="gpt-4", prompt="ab")

    assert model.id == answer.model == server.info().model
    assert client.models.retrieve(model.id) == client.models.retrieve("some/other") == model
    assert (answer.choices[0].text, model.max_model_len) == ("ab" * 8, 1000)


def test_a_chat_can_turn_thinking_off(client):
    def prompt(**variables):
        more = {"chat_template_kwargs": variables, "return_token_ids": True}
        answer = client.chat.completions.create(model="m", messages=said("a"), max_tokens=1, extra_body=more)
        return bytes(answer.prompt_token_ids)

    assert [prompt(), prompt(enable_thinking=True), prompt(enable_thinking=False)] == [b"a<user>"] * 2 + [b"a<user>."]


def test_answers_have_every_field_that_the_clients_types_require(server):
    chat = {"messages": said("hi"), "max_tokens": 3, "logprobs": True, "top_logprobs": 1}

    ChatCompletion.model_validate_json(call(server.http_address, chat, CHAT).text, strict=True)
    Completion.model_validate_json(call(server.http_address, {"prompt": "hi", "logprobs": 1}).text, strict=True)
    for chunk in events(call(server.http_address, chat | {"stream": True}, CHAT).text)[:-1]:
        assert ChatCompletionChunk.model_validate(chunk, strict=True).usage is None


def test_choices_come_in_the_order_of_their_prompts_and_a_prompt_counts_once(server, client):
    asked = {"model": "m", "n": 2, "max_tokens": 4, "stop": "!"}
    answer = client.completions.create(prompt=["abcdefghi", "x!"], **asked)
    again = client.completions.create(prompt=[list(b"abcdefghi"), [121, EOS]], **asked)

    assert [(each.index, each.text, each.finish_reason) for each in answer.choices] == [
        *[(0, "abcd", "length"), (1, "abcd", "length")],
        *[(2, "x", "stop"), (3, "x", "stop")],
    ]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (11, 12, 23)
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (answer, again)] == [0, 8]
    assert (again.choices[3].text, again.choices[3].finish_reason) == ("y", "stop")
    records = [each for each in server.usage() if each["request_id"].startswith(answer._request_id)]
    assert sorted((each["request_id"][32:], each["method"], each["outcome"]) for each in records) == [
        (suffix, COMPLETIONS, outcome)
        for suffix, outcome in [("", "length"), ("-1", "length"), ("-2", "stop"), ("-3", "stop")]
    ]


def test_a_stream_finishes_each_choice_once_and_ends_with_usage(server, monkeypatch):
    monkeypatch.setattr(server.worker, "delay", 0.005)
    body = {"messages": said("é🦩"), "n": 20, "max_tokens": 6, "stream": True}  # More than the worker has slots.

    response = call(server.http_address, body | {"stream_options": {"include_usage": True}}, CHAT)

    *chunks, last, done = events(response.text)
    assert response.headers.get_content_type() == "text/event-stream"
    assert (last["choices"], last["usage"]["completion_tokens"], done) == ([], 120, "[DONE]")
    assert {(each["id"], each["usage"]) for each in chunks} == {(f"chatcmpl-{response.headers['x-request-id']}", None)}
    for index in range(20):
        own = [each["choices"][0] for each in chunks if each["choices"][0]["index"] == index]
        assert [each["finish_reason"] for each in own] == [None] * (len(own) - 1) + ["length"]
        assert [each["delta"].get("role") for each in own] == ["assistant"] + [None] * (len(own) - 1)
        assert "".join(each["delta"]["content"] for each in own) == "é🦩"


def test_logprobs_spell_a_split_character_and_are_never_infinite(client, monkeypatch):
    monkeypatch.setattr(FakeResult, "logprobs", lambda *_: Logprobs(-math.inf, [EOS, 200], [-0.5, math.nan]))
    asked = {"model": "m", "max_tokens": 6}

    stream = client.chat.completions.create(messages=said("a🦩b"), logprobs=True, top_logprobs=2, stream=True, **asked)
    content = [each for chunk in stream for each in chunk.choices[0].logprobs.content]
    legacy = client.completions.create(prompt="a🦩b", logprobs=2, **asked).choices[0].logprobs

    assert b"".join(bytes(each.bytes) for each in content) == b"".join(map(bytes, legacy.bytes)) == "a🦩b".encode()
    assert [each.logprob for each in content] == legacy.token_logprobs == [-9999] * 6
    assert legacy.top_logprobs[0] == {"</s>": -0.5, "bytes:\\xc8": -9999, "a": -9999}
    assert (legacy.tokens[1], legacy.text_offset) == ("bytes:\\xf0", [0, 1, 1, 1, 1, 2])


def test_what_real_clients_send_is_accepted(client):
    earlier = client.chat.completions.create(model="m", messages=said("c"), max_tokens=1).choices[0].message
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        *said(parts, "developer"),
        earlier.model_dump() | {"tool_calls": []},
        *said(parts, "assistant"),
        *said(parts),
    ]
    nulls = dict.fromkeys(["seed", "stop", "n", "temperature", "logit_bias", "audio", "stream_options", "logprobs"])
    neutral = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "top_logprobs": 0}
    labels = {"user": "u", "metadata": {"a": "b"}, "store": True, "service_tier": "auto"}
    extras = {"top_k": -1, "return_token_ids": True}

    answer = client.chat.completions.create(
        model="m", messages=messages, max_completion_tokens=2, extra_body=extras, **nulls, **neutral, **labels
    )

    assert bytes(answer.prompt_token_ids) == b"a\nb<system>c<assistant>a\nb<assistant>a\nb<user>"
    assert answer.choices[0].message.content == "a\n"
    assert client.completions.create(model="m", prompt=["a"], best_of=1, echo=False, suffix=None).choices[0].text


def test_service_tiers_are_priorities(server, client):
    for tier in "flex", "default", "priority":
        client.completions.create(model="m", prompt=tier, max_tokens=1, extra_body={"service_tier": tier})

    requests = [request for plan in server.worker.runner.plans for _, request in plan.admitted]
    low, normal, high = [request.scheduling.priority for request in requests[-3:]]
    assert low < normal < high


REFUSED = [
    (COMPLETIONS, {"prompt": None}, "prompt"),
    *[(COMPLETIONS, {"prompt": each}, "prompt") for each in ("", [], [258], 5, {}, "\ud83d", "x" * 20_000_000)],
    *[(COMPLETIONS, {"prompt": each}, "prompt") for each in (["a"] * 129, [[1]] * 129, [0] * 2_000_000)],
    *[(COMPLETIONS, {"prompt": each}, "prompt[1]") for each in ([1, -1], [1, "a"], [1, True], [1, 2**32])],
    (COMPLETIONS, {"prompt": [[]]}, "prompt"),
    (COMPLETIONS, {"prompt": ["a", "b"], "n": 65}, "n"),
    *[(CHAT, {"n": each}, "n") for each in (0, 10**6, 1.5, "2")],
    *[(CHAT, {"stop": each}, "stop") for each in ("", ["a"] * 10**5, "x" * 10**6, "x" * 2**21, ["a", "\udc00"])],
    *[(CHAT, {"seed": each}, "seed") for each in (2**64, 10**400, "1")],
    *[(CHAT, {"temperature": each}, "temperature") for each in (-1, 1e300, 10**400, "hot", [[[]]])],
    *[(CHAT, {"max_completion_tokens": each}, "max_completion_tokens") for each in (0, -1, 1000, 2**70)],
    (CHAT, {"stop_token_ids": [-1]}, "stop_token_ids[0]"),
    (CHAT, {"stop_token_ids": [258]}, "stop_token_ids"),
    *[(CHAT, {"logit_bias": each}, "logit_bias") for each in ({258: 1}, {-1: 1}, {"a": 1}, {1: 101})],
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (COMPLETIONS, {"logprobs": 21}, "logprobs"),
    *[(CHAT, {"messages": each}, "messages") for each in (None, [], "hi", said("\ud83d"), said("a", role=""))],
    (CHAT, {"messages": said([{"type": "text", "text": ""}] * 60_000)}, "messages"),
    (CHAT, {"messages": said(None)}, "messages[0].content"),
    (CHAT, {"messages": said([{"type": "image_url", "image_url": {}}])}, "messages[0].content[0].image_url"),
    (CHAT, {"messages": said([{"type": "image_url", "image_url": "a.png"}])}, "messages[0].content[0].image_url"),
    (CHAT, {"messages": said([{"type": "image_url", "image_url": "data:;base64,"}])}, "messages"),
    (CHAT, {"messages": said([{"type": "input_audio", "input_audio": {}}])}, "messages[0].content[0].type"),
    (CHAT, {"messages": said([{"type": "video_url", "video_url": {}}])}, "messages[0].content[0].type"),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0].function"),
    (CHAT, {"tools": [{"type": "function"}]}, "tools[0]"),
    (CHAT, {"tools": [{"type": "function", "function": {"name": "a"}}]}, "tools"),  # This template ignores them.
    (CHAT, {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type"),
    (CHAT, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice.type"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
    *[(CHAT, {"structured_outputs": each}, "structured_outputs") for each in ({}, {"regex": "a", "choice": ["a"]})],
    (CHAT, {"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "structured_outputs"),
    (CHAT, {"reasoning_effort": "some"}, "reasoning_effort"),
    (CHAT, {"prompt_logprobs": 1}, "prompt_logprobs"),
    (COMPLETIONS, {"tools": [{"type": "function", "function": {"name": "a"}}]}, "tools"),
    (CHAT, {"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs"),
    (COMPLETIONS, {"seed": 1, "n": 800, "prompt": "\ud800"}, "prompt"),
    (CHAT, {"temprature": 0}, "temprature"),
    (CHAT, {"prompt": "hi"}, "prompt"),
    (CHAT, {"echo": True}, "echo"),
    (COMPLETIONS, {"best_of": 2}, "best_of"),
]


@pytest.mark.parametrize(("path", "fields", "param"), REFUSED, ids=[each[2] for each in REFUSED])
def test_a_bad_parameter_is_refused_by_its_own_name_before_dispatch(server, path, fields, param):
    eventually(server.worker.empty)
    plans = len(server.worker.runner.plans)
    given = {"messages": said("hi")} if path == CHAT else {"prompt": "hi"}

    response = call(server.http_address, given | {"stream": True} | fields, path)

    assert (response.status, response.error["param"], response.error["type"]) == (400, param, "invalid_request_error")
    assert param in response.error["message"]
    assert not any(word in response.text for word in ("sampling.", "stopping.", "chat.", "prompt_tokens"))
    assert len(response.text) < 400
    assert len(server.worker.runner.plans) == plans


def test_what_does_not_fit_the_context_says_so_even_in_a_stream(client):
    for create, fields, param in [
        (client.chat.completions.create, {"messages": said("x" * 1000)}, "messages"),
        (client.chat.completions.create, {"messages": said("x" * 200_000)}, "messages"),
        (client.completions.create, {"prompt": ["x", "x" * 3000]}, "prompt[1]"),
        (client.completions.create, {"prompt": "x" * 900, "max_tokens": 101}, "max_tokens"),
        (client.completions.create, {"prompt": "x", "max_tokens": 5000}, "max_tokens"),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            create(model="m", stream=True, **fields)
        assert (caught.value.code, caught.value.param) == ("context_length_exceeded", param)


def test_a_body_that_is_not_a_json_object_is_refused(server):
    deep = b'{"prompt": "a", "metadata": ' + b"[" * 10**6 + b"]" * 10**6 + b"}"
    for body in b"", b"[]", b"{", b"a=b", b'{"prompt": "\xff"}', b'{"\xff": 1}', b'{"\\ud83d": 1}', b'{"n": NaN}', deep:
        assert call(server.http_address, body).status == 400, body[:30]


def test_a_body_is_bounded_however_it_is_sent(server):
    small = b'{"prompt": "a"}'
    huge = b'{"prompt": "a"' + b" " * 9_000_000 + b"}"
    for encoding, pack in ("gzip", gzip.compress), ("deflate", zlib.compress), ("identity", lambda data: iter([data])):
        headers = {"Content-Encoding": encoding}
        assert call(server.http_address, pack(small), headers=headers).status == 200
        assert call(server.http_address, pack(huge), headers=headers).error["code"] == "body_too_large"
    assert call(server.http_address, small, headers={"Content-Encoding": "gzip"}).status == 400
    assert call(server.http_address, small, headers={"Content-Encoding": "br"}).status == 415


def test_a_huge_prompt_is_refused_before_it_is_sent_and_holds_nobody_up(server):
    with closing(send(server.http_address, None, headers={"Content-Length": "20000000"})) as connection:
        response = connection.getresponse()

        assert (response.status, json.load(response)["error"]["param"]) == (400, "prompt")
        assert server.http("/healthz") == 200
        assert events(call(server.http_address, {"prompt": "a", "stream": True}).text)[-1] == "[DONE]"


def test_a_form_is_accepted_from_curl_but_not_from_a_page(server):
    def status(kind, **headers):
        return call(server.http_address, {"prompt": "a"}, headers={"Content-Type": kind, **headers}).status

    for kind in "application/x-www-form-urlencoded", "text/plain", "text/plain; application/json", "":
        assert (status(kind), status(kind, Origin="null")) == (200, 403)
    assert status("application/json; charset=utf-8", Origin="app://editor") == 200
    preflight = call(server.http_address, None, method="OPTIONS", headers={"Origin": "null"})
    assert (preflight.status, preflight.headers["Access-Control-Allow-Origin"]) == (405, None)


def test_unknown_routes_and_methods_get_an_error_body(server):
    for method, path, status, allow in [
        ("POST", "/v1/moderations", 404, None),
        ("GET", "/v1", 404, None),
        ("GET", "/v1/%ff%0a", 404, None),
        ("GET", CHAT, 405, "POST"),
        ("DELETE", "/v1/models/m", 405, "GET, HEAD"),
    ]:
        response = call(server.http_address, None, path, method)
        assert (response.status, response.headers["Allow"]) == (status, allow)
        assert response.error["message"]
        assert response.headers["x-request-id"]


def test_the_official_stream_helper_puts_many_choices_together(server, client):
    asked = {"model": "m", "messages": said("ab"), "n": 20, "max_tokens": 4, "logprobs": True}

    with client.chat.completions.stream(**asked) as stream:
        stream.until_done()
        choices = stream.current_completion_snapshot.choices

    assert [(each.index, each.message.role) for each in choices] == [(index, "assistant") for index in range(20)]
    assert {(len(each.message.content), len(each.logprobs.content)) for each in choices} == {(4, 4)}
    assert call(server.http_address, asked, path="/chat/completions").error["code"] == "unknown_url"
