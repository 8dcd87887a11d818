"""Tools, JSON and reasoning through the official packages, in every dialect, in front of a scripted model."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anthropic
import openai
import pytest
from agents import WEATHER, hermes, save_agent_folder, say, scripted
from dialects import DIALECTS
from openai_calls import said
from servers import FakeWorker, eventually, running

TOOLS = {"weather": WEATHER, "now": {"type": "object", "properties": {}}}
REFUSED = openai.BadRequestError, anthropic.BadRequestError
each_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_agent_folder(tmp_path_factory.mktemp("agent"))
    with tempfile.TemporaryDirectory() as sockets:

        def start_worker():
            return FakeWorker(f"ipc://{sockets}/w", folder, scripted, max_num_batched_tokens=8192)

        worker = start_worker()
        with running("router", folder, f"--worker-address={worker.address}") as server:
            server.worker, server.start_worker = worker, start_worker
            try:
                yield server
            finally:
                server.worker.stop()


@pytest.fixture(scope="module")
def dialects(server):
    made = {name: dialect(server) for name, dialect in DIALECTS.items()}
    yield made
    for each in made.values():
        each.client.close()


@pytest.fixture(params=DIALECTS)
def dialect(request, dialects):
    return dialects[request.param]


def after_reasoning(answer, reasoning="Hm."):
    """The dialects ask for reasoning, so the template has opened it."""
    return say(f"{reasoning}\n</think>\n\n{answer}")


def last_prompt(server):
    request = [request for plan in server.worker.runner.plans for _, request in plan.admitted][-1]
    return bytes(token if token < 256 else ord("|") for token in request.prompt).decode()


@each_way
def test_an_official_package_completes_a_tool_loop(server, dialect, stream):
    calls = hermes("weather", city="Łódź", days=2) + "\n" + hermes("now")
    question, result = after_reasoning(f"One moment.\n{calls}", "Two tools."), after_reasoning("Rain at noon.")
    history = said(question)

    first = dialect.ask(history, stream, TOOLS)
    [(weather, _, _), (now, _, _)] = first.calls
    history += [*first.history, *dialect.results({weather: "rain", now: result})]
    second = dialect.ask(history, stream, TOOLS)

    assert (first.reasoning, first.text, first.end) == ("Two tools.", "One moment.", "tool_calls")
    assert first.called == [("weather", {"city": "Łódź", "days": 2}), ("now", {})]
    assert weather != now
    assert (second.text, second.calls, second.end) == ("Rain at noon.", [], "stop")
    assert last_prompt(server).endswith(
        f"user: {question}|assistant: <think>\nTwo tools.\n</think>\n\nOne moment.{calls}|"
        f"tool: rain|tool: {result}|assistant: <think>\n"
    )
    assert second.tokens[0] == len(last_prompt(server).encode())


@each_way
def test_anthropics_tool_runner_does_without_the_stored_thread_that_it_asks_for(dialects, stream):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """The forecast."""
        return say(f"Rain in {city}.")

    asked = {"model": "m", "messages": said(say(hermes("weather", city="Oslo"))), "max_tokens": 200}
    runner = dialects["messages"].client.beta.messages.tool_runner(**asked, tools=[weather], stream=stream)

    assert runner.until_done().content[0].text == "Rain in Oslo."


def test_every_dialect_gives_the_same_turn_streamed_or_whole(dialects):
    """The tags are quoted where they are text: one while reasoning, and one inside an argument."""
    history = said(after_reasoning(hermes("weather", city="</tool_call>"), "Use <tool_call>."))

    first, *others = [each.ask(history, stream, TOOLS) for each in dialects.values() for stream in (False, True)]

    assert (first.reasoning, first.text) == ("Use <tool_call>.", "")
    assert first.called == [("weather", {"city": "</tool_call>"})]
    assert len(first.reasoning) <= first.tokens[2] < first.tokens[1]
    assert others == [first] * 5


@each_way
def test_a_call_that_is_cut_short_ends_with_length_and_can_be_sent_back(dialect, stream):
    history = said(after_reasoning(hermes("weather", city="x" * 200)))

    cut = dialect.ask(history, stream, TOOLS, max_tokens=100)
    [(call_id, name, _)] = cut.calls
    again = dialect.ask([*history, *cut.history, *dialect.results({call_id: after_reasoning("Ok")})], stream, TOOLS)

    assert (name, cut.end, cut.tokens[1]) == ("weather", "length", 100)
    assert again.text == "Ok"


def test_the_choice_of_tool_is_enforced(dialect):
    calls, talks = said(after_reasoning(hermes("now"))), said(after_reasoning("No."))

    assert dialect.ask(calls, False, TOOLS, "auto").called == [("now", {})]
    assert dialect.ask(calls, False, TOOLS, "none").calls == []
    assert dialect.ask(talks, False, TOOLS, "auto").calls == []
    assert dialect.ask(talks, False, TOOLS, "required", max_tokens=200).calls
    assert dialect.ask(talks, False, TOOLS, "now").called == [("now", {})]


@each_way
def test_a_schema_holds_after_the_reasoning_even_if_the_model_only_pads(dialect, stream):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False

    turn = dialect.ask(said(after_reasoning("{" + " " * 500, "Not JSON.")), stream, schema=schema, max_tokens=400)

    assert (turn.reasoning, turn.end) == ("Not JSON.", "stop")
    assert json.loads(turn.text) in ({"ok": True}, {"ok": False})


def test_a_budget_ends_the_reasoning(dialect):
    turn = dialect.ask(said(say("a" * 100)), True, budget=10)

    assert (turn.reasoning, turn.end) == ("a" * 10, "stop")
    assert turn.text.endswith("aaa")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "contains": {"const": 1}}, "#/contains"),
        ({"$ref": "https://example.invalid/schema.json"}, "$ref"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_parameter_and_keyword(dialects, schema, cause):
    params = "response_format.json_schema.schema", "text.format.schema", "output_config.format.schema"
    for dialect, param in zip(dialects.values(), params, strict=True):
        with pytest.raises(REFUSED) as caught:
            dialect.ask(said("hi"), True, schema=schema)

        message = caught.value.response.json()["error"]["message"]
        assert message.startswith(f"{param} ")
        assert cause in message


def test_a_bad_tool_is_refused_by_the_dialects_own_name_for_it(dialects):
    for tools, params in [
        ({"now": {}, "a b": {}}, ["tools[1].function.name", "tools[1].name", "tools[1].name"]),
        ({"now": []}, ["tools[0].function.parameters", "tools[0].parameters", "tools[0].input_schema"]),
    ]:
        for dialect, param in zip(dialects.values(), params, strict=True):
            with pytest.raises(REFUSED) as caught:
                dialect.ask(said("hi"), False, tools)

            assert caught.value.response.json()["error"]["message"].startswith(f"{param} ")


@pytest.mark.parametrize(
    ("reasoning", "answer", "options"),
    [
        ("é" * 40, hermes("now"), {"tools": TOOLS}),
        ("Hm.", hermes("weather", city="L" + "é" * 10) + hermes("now"), {"tools": TOOLS}),
        ("Hm.", json.dumps({"city": "é" * 40}, ensure_ascii=False), {"schema": WEATHER}),
    ],
    ids=["reasoning", "call", "json"],
)
def test_losing_the_worker_in_the_middle_changes_nothing(server, dialect, reasoning, answer, options):
    ask = partial(dialect.ask, said(after_reasoning(answer, reasoning)), True, **options)
    expected = ask()
    eventually(server.worker.empty)
    before = server.metrics()
    server.worker.allow(75)  # In each script, the 75th token is the first half of an é.

    with ThreadPoolExecutor(1) as thread:
        turn = thread.submit(ask)
        sent = before["ropeway_output_tokens_total"][()] + 75
        eventually(lambda: server.metrics()["ropeway_output_tokens_total"][()] == sent)
        server.worker.stop()
        server.worker = server.start_worker()

        assert turn.result() == expected
    assert server.metrics()["ropeway_migrations_total"][()] == before["ropeway_migrations_total"][()] + 1
