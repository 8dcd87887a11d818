"""What browsers, proxies, gateways and vLLM's clients rely on, in every dialect."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from importlib.metadata import version
from pathlib import Path

import anthropic
import grpc
import pytest
from checkpoints import BOS, EOS, edit_json, save_byte_tokenizer
from openai_calls import CHAT, COMPLETIONS, call, client_of, said, send
from servers import FakeWorker, eventually, failure_of, running
from tokenizers import Tokenizer, processors

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.http.completions.parameters import read_completion_request
from ropeway.router.api.http.failures import Refusal
from ropeway.router.auth.api_keys import add_api_key

RESPONSES, MESSAGES, COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
CHATS = CHAT, RESPONSES, MESSAGES
DIALECTS = (*CHATS, COMPLETIONS)
PAGE = "https://app.example"
TEMPLATE = (
    "{{ mood }}{% for m in messages %}{{ m.content }};{% endfor %}"
    "{{ '>' if add_generation_prompt }}{{ '.' if enable_thinking is false and mood }}"
)


@contextmanager
def serving(folder, *flags):
    save_byte_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "config.json", max_position_embeddings=1024)
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    with tempfile.TemporaryDirectory() as sockets:
        worker = FakeWorker(f"ipc://{sockets}/w", folder)
        try:
            with running("router", folder, f"--worker-address={worker.address}", *flags) as server:
                server.worker = worker
                yield server
        finally:
            worker.stop()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("plain")) as server:
        server.key = ""
        yield server


@pytest.fixture(scope="module")
def flagged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flagged")
    key = add_api_key(folder / "keys.toml", "team")
    names = "--served-model-name=first", "--served-model-name=org/second"
    origins = "--allow-origin=HTTPS://App.example:443/", "--allow-origin=http://localhost:3000"
    with serving(folder, *names, *origins, "--stream-keep-alive=0.02", f"--api-keys={folder}/keys.toml") as server:
        server.key = key
        yield server


def asking(path, text="ab", tokens=2):
    """A body with `text` as its prompt or its one message, or as its history if that is a list."""
    if path == COMPLETIONS:
        return {"prompt": text, "max_tokens": tokens}
    history = said(text) if isinstance(text, str) else text
    if path == RESPONSES:
        return {"input": history, "max_output_tokens": tokens}
    return {"messages": history} | ({} if path == "/tokenize" else {"max_tokens": tokens})


def ask(server, path, body=None, method="POST", headers=None):
    response = call(server.http_address, body, path, method, {"x-api-key": server.key} | (headers or {}))
    is_json = response.headers.get_content_type() == "application/json"
    response.json = json.loads(response.text) if is_json else None
    return response


def prompt_of(server, path, body):
    """The ids that the worker was given."""
    response = ask(server, path, body)
    assert response.status == 200, response.text
    return list([request for plan in server.worker.runner.plans for _, request in plan.admitted][-1].prompt)


def test_a_preflight_needs_no_key_and_is_granted_only_to_an_allowed_origin(server, flagged):
    def preflight(server, origin, path=CHAT):
        wanted = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-os"}
        return call(server.http_address, None, path, "OPTIONS", {"Origin": origin} | wanted)

    for path in *DIALECTS, "/v1/models", "/tokenize":
        granted = preflight(flagged, PAGE, path)
        assert (granted.status, granted.headers["Access-Control-Allow-Origin"]) == (200, PAGE)
        assert granted.headers["Access-Control-Allow-Headers"] == "authorization, x-os"
        assert "POST" in granted.headers["Access-Control-Allow-Methods"]
    for target, origin in (server, PAGE), (flagged, PAGE + ".org"), (flagged, "http://localhost"), (flagged, "null"):
        refused = preflight(target, origin)
        assert (refused.status, refused.headers["Access-Control-Allow-Origin"]) == (403, None)
        assert "--allow-origin" in refused.error["message"]


def test_an_allowed_page_can_read_answers_streams_and_errors(flagged):
    page = {"Origin": PAGE, "Content-Type": "text/plain"}
    responses = [
        ask(flagged, CHAT, asking(CHAT), headers=page),
        ask(flagged, MESSAGES, asking(MESSAGES) | {"stream": True}, headers=page),
        ask(flagged, "/v1/models", method="GET", headers=page),
        ask(flagged, CHAT, asking(CHAT), headers=page | {"x-api-key": "wrong"}),
    ]
    other = ask(flagged, CHAT, asking(CHAT), headers=page | {"Origin": "https://other.example"})

    assert [each.status for each in responses] == [200, 200, 200, 401]
    for each in responses:
        assert (each.headers["Access-Control-Allow-Origin"], each.headers["Vary"]) == (PAGE, "Origin")
        assert "Retry-After" in each.headers["Access-Control-Expose-Headers"]
    assert (other.status, other.headers["Access-Control-Allow-Origin"], other.headers["Vary"]) == (403, None, "Origin")


@pytest.mark.parametrize("path", DIALECTS)
def test_a_silent_stream_gets_comments_before_and_between_its_tokens(flagged, stack, path):
    eventually(flagged.worker.empty)
    flagged.worker.allow(0)
    stack.callback(flagged.worker.allow, None)
    body = asking(path, tokens=9) | {"stream": True}
    connection = stack.enter_context(
        closing(send(flagged.http_address, body, path, headers={"x-api-key": flagged.key}))
    )
    connection.sock.settimeout(10)

    response = connection.getresponse()
    assert response.headers.get_content_type() == "text/event-stream"
    assert [response.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
    flagged.worker.allow(3)
    assert any(line.startswith(b"data:") for line in response)
    assert b": keep-alive\n" in response
    flagged.worker.allow(None)
    assert response.read().rstrip().endswith((b"[DONE]", b"}"))


def test_the_official_clients_skip_comments_and_a_late_failure_is_an_event(flagged, monkeypatch):
    monkeypatch.setattr(flagged.worker, "delay", 0.06)
    asked = {"model": "first", "messages": said("ab"), "max_tokens": 2}
    with client_of(flagged, flagged.key) as client:
        chunks = client.chat.completions.create(stream=True, **asked)
        assert "".join(each.choices[0].delta.content for each in chunks) == "ab"
    url = f"http://{flagged.http_address}"
    with anthropic.Anthropic(base_url=url, api_key=flagged.key) as client, client.messages.stream(**asked) as stream:
        assert stream.get_final_text() == "ab"

    assert ask(flagged, CHAT, asking(CHAT, "x" * 1500) | {"stream": True}).status == 400
    assert ask(flagged, CHAT, asked).json["choices"], "a whole answer has no comments"
    monkeypatch.setattr(flagged.worker.runner, "_sample", lambda *_: -1)
    failed = ask(flagged, CHAT, asked | {"stream": True})
    assert json.loads(failed.text.split("data: ")[-1])["error"]["type"] == "server_error"


def test_only_the_served_names_are_models(flagged):
    listed = ask(flagged, "/v1/models", method="GET").json["data"]
    assert [each["id"] for each in listed] == ["first", "org/second"]
    assert ask(flagged, "/v1/models/org%2Fsecond", method="GET").json == listed[1]
    assert ask(flagged, "/v1/models/third", method="GET").error["code"] == "model_not_found"

    bodies = {path: asking(path) for path in (*DIALECTS, COUNT, "/tokenize")} | {"/detokenize": {"tokens": [1]}}
    for path, body in bodies.items():
        for named in {}, {"model": "first"}, {"model": "org/second"}:
            assert ask(flagged, path, body | named).json.get("model", "first") == "first"
        refused = ask(flagged, path, body | {"model": "third" * 1000})
        assert refused.status == 404
        assert "first, org/second" in refused.error["message"]
        assert len(refused.text) < 400


def test_a_callers_request_id_is_returned_and_logged_as_text(server):
    for path in DIALECTS:
        answers = [ask(server, path, asking(path), headers={"X-Request-Id": f"my {path}"}) for _ in range(2)]
        assert {each.headers[name] for each in answers for name in ("x-request-id", "request-id")} == {f"my {path}"}
        assert answers[0].json["id"] != answers[1].json["id"], "clients merge messages that have one id"
    for given, kept in ("x" * 5000, "x" * 128), (b'\xff\xc2\x9b"\tb', '%FF%C2%9B"%09b'):
        refused = ask(server, MESSAGES, {}, headers={"X-Request-Id": given})
        assert refused.headers["x-request-id"] == refused.json["request_id"] == kept

    logged = {each["request_id"] for each in server.usage()}
    assert {f"my {CHAT}", "x" * 128, '%FF%C2%9B"%09b'} <= logged


def test_grpc_returns_and_logs_a_callers_request_id(server):
    stream = server.start(max_tokens=1, headers={"x-request-id": "over grpc"})
    refused = failure_of(server.start(max_tokens=5000, headers={"x-request-id": "r" * 500}))

    assert next(iter(list(stream))).request_id == "over grpc"
    eventually(lambda: {"over grpc", "r" * 128} <= {each["request_id"] for each in server.usage()})
    assert dict(stream.trailing_metadata())["x-request-id"] == "over grpc"
    assert dict(refused.trailing_metadata())["x-request-id"] == "r" * 128


def test_grpc_takes_the_key_from_x_api_key(flagged):
    assert flagged.generate(max_tokens=1, headers={"x-api-key": flagged.key}).finish.reason == api.FINISH_REASON_LENGTH
    assert failure_of(flagged.start(headers={"x-api-key": "wrong"})).code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("path", DIALECTS)
def test_a_misspelt_parameter_is_refused_only_if_it_is_not_null(server, path):
    nulls = {f"unknown{index}": None for index in range(100)}

    assert ask(server, path, nulls | asking(path)).status == 200
    assert "top_pp is not a known" in ask(server, path, nulls | asking(path) | {"top_pp": 0}).error["message"]


@pytest.mark.parametrize("path", CHATS)
def test_a_history_may_have_the_nulls_that_an_sdk_adds(server, path):
    nulls = dict.fromkeys(["thinking_blocks", "images", "tool_calls", "name"])
    part = {"type": "text", "text": "b", "citations": None}
    earlier = {"role": "assistant", "content": [part], **nulls} | ({"reasoning_content": "r"} if path == CHAT else {})

    assert bytes(prompt_of(server, path, asking(path, [*said("a"), earlier, *said("c")]))) == b"a;b;c;>"


def test_nulls_are_dropped_only_where_they_are_unknown():
    wanted = {"type": "json_schema", "json_schema": {"schema": {"const": None}, "const": None}, "other": None}
    typo = [{"role": "user", "content": "a", "other": None, "typo": 1}]

    asked = read_completion_request(json.dumps(asking(CHAT) | {"response_format": wanted}).encode(), chat=True)

    assert json.loads(asked.settings.structured_output.json_schema) == {"const": None}
    with pytest.raises(Refusal, match="typo"):
        read_completion_request(json.dumps(asking(CHAT, typo)).encode(), chat=True)


def test_an_effort_of_none_suits_a_model_that_does_not_reason(server):
    for path in CHAT, COMPLETIONS:
        assert ask(server, path, asking(path) | {"reasoning_effort": "none"}).status == 200
    assert ask(server, RESPONSES, asking(RESPONSES) | {"reasoning": {"effort": "none"}}).status == 200


@pytest.mark.parametrize("path", CHATS)
def test_an_answer_can_go_on_from_the_assistants_words(server, path):
    begun = asking(path, said("a") + said("b", "assistant"))
    asked = {} if path == MESSAGES else {"continue_final_message": True, "add_generation_prompt": False}

    assert bytes(prompt_of(server, path, begun | asked)) == b"a;b"
    assert bytes(prompt_of(server, path, asking(path) | {"add_generation_prompt": False})) == b"ab;"
    both = ask(server, path, begun | {"continue_final_message": True, "add_generation_prompt": True})
    assert (both.status, "chat." in both.text) == (400, False)


@pytest.mark.parametrize("path", DIALECTS)
def test_vllms_fields_shape_the_prompt_and_the_text(server, path):
    text = b"abcd" if path == COMPLETIONS else b"abcd;>"
    body = asking(path, "abcd")

    assert prompt_of(server, path, body | {"truncate_prompt_tokens": 3}) == list(text[-3:])
    assert len(prompt_of(server, path, asking(path, "x" * 2000) | {"truncate_prompt_tokens": -1})) == 1022
    assert prompt_of(server, path, body | {"add_special_tokens": False}) == list(text)
    assert prompt_of(server, path, body | {"add_special_tokens": True}) == [BOS, *text]
    for skip in True, False:
        answer = ask(server, path, body | {"add_special_tokens": True, "skip_special_tokens": skip})
        assert ("<s>a" in answer.text) is not skip
    for name, bad in ("truncate_prompt_tokens", 0), ("truncate_prompt_tokens", 2**31), ("cache_salt", "s" * 2000):
        assert ask(server, path, body | {name: bad}).error["message"].startswith(name)


@pytest.mark.parametrize("path", DIALECTS)
def test_only_requests_with_one_salt_share_a_cached_prefix(server, path):
    def is_cached(salt):
        usage = ask(server, path, asking(path, path * 4) | {"cache_salt": path + salt}).json["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return bool(details["cached_tokens"] if details else usage["cache_read_input_tokens"])

    assert [is_cached(salt) for salt in "aab"] == [False, True, False]


@pytest.mark.parametrize("path", CHATS)
def test_the_template_gets_its_variables(server, path):
    def asked(**variables):
        return asking(path) | {"chat_template_kwargs": variables}

    assert bytes(prompt_of(server, path, asked(mood="!", enable_thinking=False))) == b"!ab;>."
    assert bytes(prompt_of(server, path, asked(mood="!", enable_thinking=True))) == b"!ab;>"
    for bad in asked(messages=[]), asked(enable_thinking="no"):
        assert ask(server, path, bad).error["message"].startswith("chat_template_kwargs")


def test_every_choice_echoes_the_truncated_prompt_and_offsets_count_special_tokens(server):
    cut = {"prompt": "abcd", "max_tokens": 1, "n": 2, "echo": True, "truncate_prompt_tokens": 2}
    spelled = {"prompt": "a", "max_tokens": 3, "logprobs": 0, "skip_special_tokens": False}

    choices = ask(server, COMPLETIONS, cut | {"add_special_tokens": True}).json["choices"]
    [choice] = ask(server, COMPLETIONS, spelled).json["choices"]

    assert [each["text"] for each in choices] == ["cdc"] * 2
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("<s>a<s>", [0, 3, 4])


@pytest.mark.parametrize("path", DIALECTS)
def test_every_overflow_has_the_words_that_gateways_look_for(server, path):
    bodies = [asking(path, text) for text in ("word " * 2000, "word " * 40_000, "word " * 1_700_000)]
    if path == COMPLETIONS:
        bodies.append(asking(path, [1] * 1_100_000))
    else:
        bodies += [asking(path, said("a") * count) for count in (10_001, 60_000)]
        bodies.append(asking(path) | {"tools": [{"description": "x" * 2**20}]})
    if path != MESSAGES:  # It lowers max_tokens to what fits.
        bodies.append(asking(path, "word " * 200, 100))

    for body in bodies:
        refused = ask(server, path, body | {"stream": True})
        assert refused.status == 400
        assert refused.error["message"].count("prompt is too long") == 1
        assert "This model's maximum context length is 1024 tokens" in refused.error["message"]


def test_tokenize_and_detokenize_have_vllms_shapes(server):
    def tokens(**body):
        return ask(server, "/tokenize", body).json["tokens"]

    answer = ask(server, "/tokenize", {"prompt": "a ", "return_token_strs": True}).json

    assert answer == {"count": 3, "max_model_len": 1024, "tokens": [BOS, 97, 32], "token_strs": ["<s>", "a", "Ġ"]}
    assert tokens(prompt="x" * 2000, add_special_tokens=False) == [120] * 2000
    assert bytes(tokens(messages=said("a"), chat_template_kwargs={"mood": "!"})) == b"!a;>"
    assert bytes(tokens(messages=said("a", "assistant"), continue_final_message=True)) == b"a"
    assert ask(server, "/detokenize", {"tokens": [*"é".encode(), EOS]}).json == {"prompt": "é</s>"}
    for path, body, param in [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": said("a")}, "prompt"),
        ("/tokenize", {"messages": []}, "messages"),
        ("/detokenize", {"tokens": [258]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens[0]"),
    ]:
        assert ask(server, path, body).error["param"] == param


def test_health_and_version_need_no_key_and_the_tokenizer_does(flagged):
    assert flagged.http("/health") == 200
    assert json.loads(flagged.get("/version")[1]) == {"version": version("ropeway")}
    assert [call(flagged.http_address, {}, path).status for path in ("/tokenize", "/detokenize")] == [401, 401]


def test_one_tenants_uploads_leave_room_for_anothers(server, stack):
    large = json.dumps({"prompt": "a", "max_tokens": 1}).encode().ljust(8 << 20)
    for _ in range(32):
        headers = {"x-tenant": "greedy", "Content-Length": str(len(large))}
        stack.enter_context(closing(send(server.http_address, large[:-1], headers=headers)))

    def status(tenant, body):
        return ask(server, COMPLETIONS, body, headers={"x-tenant": tenant}).status

    eventually(lambda: status("greedy", large) == 429)
    assert (status("other", large), status("greedy", asking(COMPLETIONS))) == (200, 200)
    stack.close()
    eventually(lambda: status("greedy", large) == 200)


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads the peak from /proc")
def test_forty_refused_bodies_take_no_more_memory_than_the_cap(server):
    def peak_mib():
        return int(Path(f"/proc/{server.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) >> 10

    body = json.dumps(asking(CHAT, "x" * 8_380_000)).encode()
    with ThreadPoolExecutor(40) as callers:
        statuses = set(callers.map(lambda _: ask(server, CHAT, body).status, range(40)))

    assert 400 in statuses <= {400, 429}
    assert peak_mib() < 100 + 256 + 64, "an idle router, the cap, and the copies of two parses"
