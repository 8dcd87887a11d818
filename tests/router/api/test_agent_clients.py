"""Tool loops as agents run them: pydantic-ai itself, and requests in the shapes that three coding agents send."""

import json
import re
import tempfile
from pathlib import Path

import pydantic
import pydantic_ai
import pytest
from agents import TEMPLATES, WEATHER, hermes, save_agent_folder, say, scripted
from openai.types.responses import Response, ResponseStreamEvent
from openai_calls import CHAT, COMPLETIONS, call, events, said
from servers import FakeWorker, running

RESPONSES, MESSAGES, COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
ROUTES = CHAT, COMPLETIONS, RESPONSES, MESSAGES
# As Qwen3.5's does, it takes a system message only at the start.
TEMPLATE = "{% for m in messages[1:] %}{{ raise_exception('late') if m.role == 'system' }}{% endfor %}"
TEMPLATE += "{{ reasoning_effort }}" + TEMPLATES["hermes"]
THOUGHT = "Hm.\n</think>\n\n"
PATCH = 'Add "é" to a\\b\n+ one line\n'
EDIT = {"type": "custom", "name": "edit", "description": "Edits a file."}
NOW = {"type": "function", "name": "now", "strict": False, "parameters": {"type": "object", "properties": {}}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_agent_folder(tmp_path_factory.mktemp("agent"), TEMPLATE)
    with tempfile.TemporaryDirectory() as sockets:
        worker = FakeWorker(f"ipc://{sockets}/w", folder, scripted, max_num_batched_tokens=8192)
        try:
            with running("router", folder, f"--worker-address={worker.address}") as server:
                server.worker = worker
                yield server
        finally:
            worker.stop()


@pytest.fixture(scope="module")
def post(server):
    def post(path, body, status=200):
        """`ignored` holds the names in the response's header, and `json` its body or its stream's events."""
        response = call(server.http_address, body, path)
        assert response.status == status, response.text
        response.ignored = response.headers.get("x-ignored-fields", "").split(", ")
        streamed = [json.loads(each) for each in re.findall(r"^data: (\{.*)", response.text, re.M)]
        response.json = streamed or json.loads(response.text)
        return response

    return post


def last_prompt(server):
    request = [request for plan in server.worker.runner.plans for _, request in plan.admitted][-1]
    return bytes(token if token < 256 else ord("|") for token in request.prompt).decode()


def asking(path, **more):
    if path == RESPONSES:
        return {"input": "hi", "max_output_tokens": 1} | more
    return ({"prompt": "hi"} if path == COMPLETIONS else {"messages": said("hi")}) | {"max_tokens": 1} | more


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("model", ["openai:m", "openai-chat:m", "anthropic:m"])
def test_pydantic_ai_runs_a_tool_loop_to_a_typed_result(server, monkeypatch, model, stream):
    class Forecast(pydantic.BaseModel):
        sky: str

    def weather(city: str) -> str:
        """The forecast."""
        return f"Rain in {city}." + say(hermes("final_result", sky="wet"))

    for name, path in ("OPENAI", "/v1"), ("ANTHROPIC", ""):
        monkeypatch.setenv(f"{name}_BASE_URL", f"http://{server.http_address}{path}")
        monkeypatch.setenv(f"{name}_API_KEY", "none")
    agent = pydantic_ai.Agent(model, system_prompt=["A", "B"], instructions="C", tools=[weather], output_type=Forecast)
    question = say(hermes("weather", city="Oslo"))

    output = agent.run_stream_sync(question).get_output() if stream else agent.run_sync(question).output

    assert output == Forecast(sky="wet")
    assert sorted(re.search(r"system: (.*?)\|", last_prompt(server), re.S)[1].split()) == ["A", "B", "C"]
    assert "tool: Rain in Oslo." in last_prompt(server)


def test_a_loop_in_the_shape_of_codexs_edits_a_file_and_searches_for_a_tool(server, post):
    def message(role, *texts):
        parts = [{"type": "input_text", "text": text} for text in texts]
        return {"type": "message", "id": "msg_1", "role": role, "content": parts}

    def turn(*items):
        body["input"] += items
        response = post(RESPONSES, body)
        for event in response.json:
            pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event, strict=True)
        output = [each["item"] for each in response.json if each["type"] == "response.output_item.done"]
        body["input"] += output
        return response, output[-1]

    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /(.|\\n)+/"}
    search = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": WEATHER}
    found = {"type": "namespace", "name": "clock", "description": "", "tools": [NOW | {"defer_loading": True}]}
    body = {
        "input": [message("developer", "A"), message("developer", "B", "C"), message("user", "D")],
        "tools": [EDIT | {"format": grammar}, search, {"type": "web_search", "external_web_access": False}],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "medium", "context": "all_turns"},
        "text": {"verbosity": "low"},
        "store": False,
        "stream": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
        "client_metadata": {"a": "b"},
    }

    first, edit = turn(message("user", say(THOUGHT + hermes("edit", input=PATCH))))
    script = say(THOUGHT + hermes("tool_search", city="Oslo"))
    _, searched = turn({"type": "custom_tool_call_output", "call_id": edit["call_id"], "output": script})
    tools = {"type": "tool_search_output", "call_id": searched["call_id"], "execution": "client", "tools": [found]}
    _, now = turn(tools, message("developer", say(THOUGHT + hermes("clock.now"))))
    _, last = turn({"type": "function_call_output", "call_id": now["call_id"], "output": say(THOUGHT + "Done.")})

    assert sorted(first.ignored) == ["text.verbosity", "tools[].format", "tools[].type=web_search"]
    assert (edit["type"], edit["name"], edit["input"]) == ("custom_tool_call", "edit", PATCH)
    assert "".join(each["delta"] for each in first.json if "custom_tool_call_input.delta" in each["type"]) == PATCH
    assert (searched["type"], searched["arguments"]) == ("tool_search_call", {"city": "Oslo"})
    assert (now["namespace"], now["name"], last["content"][0]["text"]) == ("clock", "now", "Done.")
    prompt = last_prompt(server)
    assert hermes("edit", input=PATCH) + f"|tool: {script}|" in prompt
    assert json.dumps(grammar["definition"])[1:-1] in prompt
    assert (prompt.count("Hm."), "web_search" in prompt) == (3, False)


def test_tools_may_come_in_the_input_and_a_custom_one_keeps_to_its_pattern(post):
    digits = EDIT | {"format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]{2}|x"}}
    tools = {"type": "additional_tools", "role": "developer", "tools": [{"type": "namespace", "name": "own"}]}
    tools["tools"][0]["tools"] = [NOW, digits]
    choice = {"type": "custom", "name": "edit", "namespace": "own"}
    body = {"input": [tools, *said(say(hermes("own.edit", input="4242")))], "tool_choice": choice}

    [item] = Response.model_validate(post(RESPONSES, body).json, strict=True).output

    assert (item.type, item.namespace, item.name, item.input) == ("custom_tool_call", "own", "edit", "42")


@pytest.mark.parametrize(("tokens", "text"), [(41, ""), (57, "abcd")])
def test_a_custom_call_that_is_cut_short_has_its_input_so_far(post, tokens, text):
    body = {"input": say(hermes("edit", input="abcdefgh")), "tools": [EDIT], "max_output_tokens": tokens}

    [item] = post(RESPONSES, body).json["output"]

    assert (item["status"], item["input"]) == ("incomplete", text)


def test_a_loop_in_the_shape_of_claude_codes_loads_a_tool_and_calls_it(server, post):
    def texts(*given):
        return [{"type": "text", "text": each, "cache_control": {"type": "ephemeral"}} for each in given]

    def turn(*messages):
        body["messages"] += messages
        response = post(MESSAGES + "?beta=true", body)
        body["messages"] += said(response.json["content"], "assistant")
        return response, response.json["content"][-1]

    def result(use, content):
        return {"type": "tool_result", "tool_use_id": use["id"], "content": content, "is_error": False}

    body = {
        "system": texts("x-anthropic-billing-header: cc_version=2;", "A", "B"),
        "messages": said(texts("C", say(THOUGHT + hermes("find")))),
        "tools": [
            {"name": "find", "input_schema": NOW["parameters"]},
            {"name": "weather", "input_schema": WEATHER, "defer_loading": True},
            {"type": "web_search_20250305", "name": "web_search", "max_uses": 8},
        ],
        "max_tokens": 128_000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "safeguards": [{"type": "any"}],
        "metadata": {"user_id": "u"},
    }

    first, find = turn({"role": "system", "content": texts("D"), "output_config": {"effort": "low"}})
    loaded = result(find, [{"type": "tool_reference", "tool_name": "weather"}])
    _, weather = turn(*said([loaded, *texts(say(THOUGHT + hermes("weather", city="Oslo")))]))
    _, last = turn(*said([result(weather, "Rain.")]), *said(say(THOUGHT + "Done."), "system"))

    assert sorted(first.ignored) == ["safeguards", "tools[].type=web_search_20250305"]
    assert (weather["input"], last["text"]) == ({"city": "Oslo"}, "Done.")
    assert re.match(r"lowtool: .*system: A\nB\|.*\|tool: [^|]*weather.*\|tool: Rain\.\n\n«", last_prompt(server), re.S)


def test_a_loop_in_the_shape_of_opencodes_is_accepted(server, post):
    parts = [{"type": "text", "text": "C", "id": "prt_1"}, {"type": "text", "text": say(hermes("now"))}]
    body = {
        "messages": [*said("A", "system"), *said("B", "system"), *said(parts)],
        "tools": [{"type": "function", "function": {"name": "now", "parameters": NOW["parameters"]}}],
        "tool_choice": "auto",
        "max_tokens": 32_000,  # The context has 30,000.
        "stream": True,
        "stream_options": {"include_usage": True},
    }

    [first, *_] = [
        each for chunk in post(CHAT, body).json[:-1] for each in chunk["choices"][0]["delta"].get("tool_calls", ())
    ]
    made = {"id": first["id"], "type": "function", "function": {"name": "now", "arguments": "{}"}}
    body["messages"] += [{"role": "assistant", "content": "", "tool_calls": [made]}]
    body["messages"] += [{"role": "tool", "tool_call_id": first["id"], "content": say("Noon.")}]
    chunks = events(post(CHAT, body).text)[:-2]

    assert "".join(each["choices"][0]["delta"]["content"] for each in chunks) == "Noon."
    assert "system: A\n\nB|user: C\n«" in last_prompt(server)


def with_a_tool(path, text, limit):
    if path == RESPONSES:
        return {"input": text, "tools": [NOW], "max_output_tokens": limit}
    return {"messages": said(text), "tools": [{"type": "function", "function": {"name": "now"}}], "max_tokens": limit}


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_an_agents_limit_is_lowered_to_what_fits_and_an_answer_that_reaches_it_says_so(post, path):
    answer = post(path, with_a_tool(path, "x" * 28_700 + say("y" * 500), 32_000)).json

    assert answer["usage"]["total_tokens"] == 30_000
    if path == CHAT:
        assert answer["choices"][0]["finish_reason"] == "length"
    else:
        assert answer["incomplete_details"] == {"reason": "max_output_tokens"}


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_an_agent_is_still_told_when_to_shorten_its_history_and_a_limit_of_zero_is_not_raised(post, path):
    assert "prompt is too long" in post(path, with_a_tool(path, "x" * 27_000, 4096), 400).error["message"]
    assert "tokens is 0" in post(path, with_a_tool(path, "x", 0), 400).error["message"]


def test_an_agents_limit_is_lowered_to_the_servers_own(server, tmp_path):
    flags = f"--worker-address={server.worker.address}", "--max-output-tokens=5"
    with running("router", save_agent_folder(tmp_path, TEMPLATE), *flags) as limited:
        response = call(limited.http_address, with_a_tool(CHAT, say("abcdefgh"), 100), CHAT)

    assert response.status == 200, response.text
    [choice] = json.loads(response.text)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("abcde", "length")


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        ({"content": "0 rows", "is_error": True}, "Error: 0 rows"),
        ({"is_error": True}, "Error"),
        ({"content": "error: no such file", "is_error": True}, "error: no such file"),
        ({"content": "0 rows", "is_error": False}, "0 rows"),
    ],
    ids=str,
)
def test_the_model_sees_that_a_tool_failed(server, post, result, shown):
    use = {"type": "tool_use", "id": "a", "name": "now", "input": {}}
    history = [*said("Q"), *said([use], "assistant"), *said([{"type": "tool_result", "tool_use_id": "a", **result}])]

    post(MESSAGES, asking(MESSAGES, messages=history))

    assert f"|tool: {shown}|" in last_prompt(server)


HISTORIES = {
    "a chat's refusals and older calls": (
        CHAT,
        [
            {"role": "assistant", "refusal": "W1", "annotations": [{"type": "url_citation"}]},
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "W2"}]},
            {"role": "assistant", "function_call": {"name": "W3", "arguments": "{}"}},
            {"role": "function", "name": "f", "content": "W4"},
            {
                "role": "assistant",
                "tool_calls": [{"id": "a", "type": "custom", "custom": {"name": "f", "input": "W5"}}],
            },
            {"role": "tool", "tool_call_id": "a", "content": "W6"},
        ],
    ),
    "a response's refusals, summaries and built-in calls": (
        RESPONSES,
        [
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "W7"},
            {"type": "reasoning", "id": "a", "summary": [{"type": "summary_text", "text": "W1"}]},
            {"role": "assistant", "phase": "commentary", "content": [{"type": "refusal", "refusal": "W2"}]},
            {"type": "web_search_call", "id": "b", "status": "completed", "action": {"query": "W3"}},
            {"type": "mcp_call", "id": "c", "name": "f", "arguments": "{}", "server_label": "s", "output": "W4"},
            {"type": "shell_call", "call_id": "d", "action": {"commands": ["W5"]}},
            {"type": "shell_call_output", "call_id": "d", "output": [{"stdout": "W6"}]},
        ],
    ),
    "what Codex's agents tell each other": (
        RESPONSES,
        [
            {"type": "agent_message", "author": "a", "content": [{"type": "input_text", "text": "W1 W2 W3"}]},
            {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "W4 W5 W6"}]},
        ],
    ),
    "a message's built-in calls and changes of tools": (
        MESSAGES,
        [
            *said(
                [
                    {"type": "redacted_thinking", "data": "W7"},
                    {"type": "server_tool_use", "id": "a", "name": "tool_search_tool_regex", "input": {"query": "W1"}},
                    {
                        "type": "tool_search_tool_result",
                        "tool_use_id": "a",
                        "content": {"tool_references": [{"type": "tool_reference", "tool_name": "W2"}]},
                    },
                    {"type": "text", "text": "W3", "citations": [{}]},
                ],
                "assistant",
            ),
            *said([{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "W4"}}], "system"),
            {"role": "system", "content": "W0", "clear_at": "next_user_message"},
            *said("W5"),
            {"role": "system", "content": "W6", "clear_at": "next_user_message"},
        ],
    ),
}


@pytest.mark.parametrize(("path", "history"), HISTORIES.values(), ids=HISTORIES)
def test_the_rarer_parts_of_a_history_reach_the_model_in_order(server, post, path, history):
    key = "input" if path == RESPONSES else "messages"

    response = post(path, asking(path, **{key: [*said("Q"), *history]}))

    assert re.findall(r"W\d", last_prompt(server)) == ["W1", "W2", "W3", "W4", "W5", "W6"]
    assert response.ignored == [""]


def test_a_system_message_may_add_a_tool_or_withdraw_one(server, post):
    def tool(name):
        return {"name": name, "input_schema": {"type": "object"}, "input_examples": [{"like": name}]}

    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("new")}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
    ]

    post(MESSAGES, asking(MESSAGES, messages=[*said("Q"), *said(changes, "system")], tools=[tool("old"), tool("kept")]))

    assert re.findall(r'"name": "(\w+)"[^\n]*like', last_prompt(server)) == ["kept", "new"]


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES, COUNT])
def test_a_field_that_is_not_known_changes_nothing_and_is_named_in_a_header(server, post, path):
    def body(**new):
        history = [
            {"role": "user", "content": [{"type": "text", "text": "," * 110_000 * (path == COUNT), **new}], **new}
        ]
        if path == RESPONSES:
            return asking(path, input=history * 2, tools=[NOW | new], reasoning=new, **new)
        tools = [{"name": "now", "input_schema": {}} | new]
        return asking(path, messages=history * 2, tools=tools, output_config=new, **new)

    assert post(path, body()).ignored == [""]
    plain = last_prompt(server)
    response = post(path, body(novelty={"a": [1]}, absent=None))

    history, settings = ("input", "reasoning") if path == RESPONSES else ("messages", "output_config")
    places = "", f"{history}[].", f"{history}[].content[].", "tools[].", f"{settings}."
    assert sorted(response.ignored) == sorted(f"{place}novelty" for place in places)
    assert last_prompt(server) == plain


def test_a_new_kind_of_block_is_ignored_unless_it_holds_words(post):
    def body(**block):
        return asking(MESSAGES, messages=said([{"type": "text", "text": "a"}, {"type": "novelty", **block}]))

    assert post(MESSAGES, body(level=1)).ignored == ["messages[].content[].type=novelty"]
    assert post(MESSAGES, body(text="b"), 400).error["message"].startswith('messages[0].content[1].type is "novelty"')


def test_the_names_in_the_header_stay_text_and_are_bounded(post):
    odd = post(MESSAGES, asking(MESSAGES) | {"a\r\nSet-Cookie: é, b": 1, "x" * 5000: 1})
    many = post(MESSAGES, asking(MESSAGES) | {f"{'x' * 50}{index}": 1 for index in range(128)})
    too_many = post(MESSAGES, asking(MESSAGES) | {f"novelty{index}": 1 for index in range(129)}, 400)

    assert (odd.ignored, odd.headers["Set-Cookie"]) == (["a%0D%0ASet-Cookie%3A%20%C3%A9%2C%20b", "x" * 60], None)
    assert (len(many.headers["x-ignored-fields"]) < 1100, many.ignored[-1]) == (True, "...")
    assert "more than 128" in too_many.error["message"]


REFUSED = [
    (MESSAGES, {"temprature": 0}, "temprature is not a known parameter; did you mean temperature?"),
    (MESSAGES, {"stopSequences": ["a"]}, "did you mean stop_sequences?"),
    (MESSAGES, {"thinking": {"type": "enabled", "budget_token": 9}}, "thinking.budget_token is not a known"),
    (MESSAGES, {"stop": ["a"]}, "stop is not supported: use stop_sequences"),
    (MESSAGES, {"response_format": {"type": "json_object"}}, "use output_config"),
    (MESSAGES, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "that is OpenAI's form"),
    (MESSAGES, {"n": 2}, "n is not supported"),
    (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "give it an input_schema"),
    (
        MESSAGES,
        {"tools": [{"type": "web_search_20250305", "name": "s"}], "tool_choice": {"type": "tool", "name": "s"}},
        "tool_choice forces a hosted tool",
    ),
    (RESPONSES, {"tool_choise": "none"}, "did you mean tool_choice?"),
    (RESPONSES, {"max_tokens": 5}, "max_tokens is not supported: use max_output_tokens"),
    (RESPONSES, {"reasoning_effort": "low"}, "use reasoning"),
    (RESPONSES, {"ignore_eos": True}, "ignore_eos is not supported"),
    (RESPONSES, {"tools": [NOW | {"type": "fuction"}]}, "did you mean function?"),
    (RESPONSES, {"tools": [{"type": "function", "name": "f", "paramters": {}}]}, "did you mean parameters?"),
    (RESPONSES, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "missing required field `name`"),
    (RESPONSES, {"tools": [{"type": "function", "name": "f", "input_schema": {}}]}, "did you mean parameters?"),
    (RESPONSES, {"tools": [{"type": "local_shell"}]}, "declare it as a function"),
    (
        RESPONSES,
        {"tools": [NOW, {"type": "web_search"}], "tool_choice": {"type": "web_search"}},
        "forces a hosted tool",
    ),
    (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "forces a hosted tool"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "store: false"),
    (RESPONSES, {"input": [{"id": "a"}]}, "store: false"),
    (RESPONSES, {"previous_response_id": "a"}, "store: false"),
    (CHAT, {"temprature": 0}, "did you mean temperature?"),
    (CHAT, {"novelty": 1}, "novelty is not a known parameter"),
    (CHAT, {"guided_json": {}}, "use structured_outputs"),
]


@pytest.mark.parametrize(("path", "fields", "message"), REFUSED, ids=[each[2] for each in REFUSED])
def test_a_near_miss_and_what_cannot_be_done_are_refused_with_what_to_do(post, path, fields, message):
    assert message in post(path, asking(path, **fields), 400).error["message"]


@pytest.mark.parametrize("path", ROUTES)
def test_vllms_fields_get_the_answer_that_the_manual_gives(post, path):
    page = (Path(__file__).parents[3] / "docs/reference/from-vllm.md").read_text()
    rows = re.findall(r"^\| (`.*) \| (.*) \|$", page.partition("## Request fields")[2].partition("## ")[0], re.M)
    different = [(re.findall("`(.*?)`", names), answer) for names, answer in rows if "The same" not in answer]

    assert len(different) >= 5
    for names, answer in different:
        for name in names:
            message = post(path, asking(path, **{name: [7]}), 400).error["message"]
            assert message.startswith(f"{name} is not supported: ")
            for word in re.findall("`(.*?)`", answer) or ["leave it out"]:
                assert word in message


@pytest.mark.parametrize("path", ROUTES)
def test_a_whole_number_may_have_a_decimal_point(server, post, path):
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    text = {"prompt": [97.0, 98.0, *say("abcdef").encode()]}
    if path != COMPLETIONS:
        text = {"input" if path == RESPONSES else "messages": said(say("abcdef"))}
    nested = {"thinking": {"type": "disabled", "budget_tokens": 2e3}} if path == MESSAGES else {}
    body = json.dumps(text | nested | {limit: 3.0, "top_k": 5.0, "seed": "SEED"})

    response = post(path, body.replace('"SEED"', "9007199254740993.0"))

    request = [request for plan in server.worker.runner.plans for _, request in plan.admitted][-1]
    assert ('"abc"' in response.text, "3.0" in response.text, request.sampling.seed) == (True, False, 2**53 + 1)
    for number in "3.5", "1e999999999", "-3.0":
        refused = post(path, json.dumps(asking(path, **{limit: "N"})).replace('"N"', number), 400)
        assert refused.error["message"].startswith(f"{limit} is {number}")


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES])
def test_a_short_prompt_is_not_blamed_for_a_limit_that_does_not_fit(post, path):
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"

    message = post(path, asking(path, **{limit: 10**6}), 400).error["message"]

    assert message.startswith(f"{limit} is 1000000")
    assert ("too long" in message, "maximum context length is 30000" in message) == (False, True)
