"""Structured output, tools, reasoning and scoring through both clients and real routers, which may be killed."""

import re
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import agents
import pytest
from agents import hermes, save_agent_folder, say
from fake_fleet import scripted
from grpc import StatusCode
from servers import FakeWorker, eventually, running

from ropeway.client import InvalidRequest


@dataclass
class Place:
    city: str


TOOLS = [{"name": "weather", "parameters": Place}, {"name": "now"}]
THOUGHT = "Tromsø is far, so I must look it up."
THINKING = f"<think>\n{THOUGHT}\n</think>\n\n"
CITY = "Tromsø, beyond the Arctic Circle"
CALLING = f"{THINKING}Looking.\n{hermes('weather', city=CITY)}\n{hermes('now')}"
JSON = f'{{"city": "{CITY}"}}'


def asking_for(answer):
    return [{"role": "user", "content": say(answer)}]


def next_token(context, request):
    """A prompt with no script is the manual's, which gets a call, and then an answer that depends on its result."""
    prompt = bytes(token for token in request.prompt if token < 256).decode()
    if "«" in prompt:
        return agents.scripted(context, request)
    answer = "Cold." if 'tool: {"city": "Oslo", "celsius": 4}' in prompt else hermes("weather", city="Oslo")
    return [*answer.encode(), *[agents.EOS] * 2][len(context) - len(request.prompt)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_agent_folder(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def worker(folder):
    with tempfile.TemporaryDirectory() as sockets, ExitStack() as stack:
        worker = FakeWorker(f"ipc://{sockets}/w", folder, next_token)
        stack.callback(worker.stop)
        yield worker


@pytest.fixture(scope="module")
def server(folder, worker):
    with running("router", folder, f"--worker-address={worker.address}") as server:
        yield server


def fields_of(message):
    return {field.name: value for field, value in message.ListFields()}


def seen_by_the_caller(answer):
    """Leaves out what belongs to the router that finished the answer."""
    return replace(answer, request_id="", timings=None, usage=replace(answer.usage, cached_prompt_tokens=0))


def test_an_answer_has_the_form_that_was_asked_for(connect, server):
    client = connect(server)

    assert client.parse(asking_for(THINKING + JSON), Place) == Place(CITY)
    assert client.generate(asking_for("nope"), choices=["yes", "no"]).text == "no"
    assert client.generate(asking_for("12345"), regex="[0-9]{3}").text == "123"
    assert client.generate(asking_for("ababab"), grammar='start: "ab" "ab"').text == "abab"
    assert client.generate(asking_for("{} and more"), json_object=True).text == "{}"
    with pytest.raises(InvalidRequest, match="contains"):
        client.generate("hi", json_schema={"type": "array", "contains": {"const": 1}})


def test_reasoning_comes_apart_and_keeps_to_its_budget(connect, server):
    client, prompt = connect(server), asking_for(THINKING + "Far.")

    apart = client.generate(prompt)
    short = client.generate(prompt, max_reasoning_tokens=4)

    assert client.generate(prompt, separate_reasoning=False).text == THINKING + "Far."
    assert (apart.reasoning.strip(), apart.text) == (THOUGHT, "Far.")
    assert (short.reasoning.strip(), short.usage.reasoning_tokens) == ("Tro", 4)


def test_calls_and_their_results_go_back_to_the_model(connect, server):
    client, messages = connect(server), asking_for(CALLING)

    answer = client.generate(messages, tools=TOOLS)
    weather, now = answer.tool_calls
    messages += [answer.as_message(), weather.result_message({"celsius": 4}), now.result_message(say("Cold."))]
    reply = client.generate(messages, tools=TOOLS)

    assert (answer.finish_reason, weather.parse(Place), now.arguments) == ("tool_calls", Place(CITY), "{}")
    assert (reply.finish_reason, reply.text) == ("eos", "Cold.")
    prompt = client.tokenize(messages, tools=TOOLS)
    assert len(prompt) == reply.usage.prompt_tokens
    for part in THOUGHT, hermes("weather", city=CITY), 'tool: {"celsius": 4}':
        assert part.encode() in bytes(token for token in prompt if token < 256)
    assert (client.model_info().tool_format, client.model_info().reasons) == ("hermes", True)


def test_a_keyword_that_is_not_enforced_is_named(connect, server):
    tool = {"name": "f", "parameters": {"properties": {"tags": {"uniqueItems": True}}}}

    answer = connect(server).generate(asking_for("Hi"), tools=[tool])

    assert answer.unenforced_keywords == ("f#/properties/tags/uniqueItems",)


def test_the_manuals_tool_loop_runs(server, capsys):
    page = (Path(__file__).parents[2] / "docs/reference/client.md").read_text()
    [code] = [each for each in re.findall(r"^```python\n(.*?)^```", page, re.M | re.S) if "tools=" in each]

    exec(code.replace("127.0.0.1:50051", server.address), {"__name__": "__main__"})

    assert capsys.readouterr().out == "Cold.\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "options", "killed_after"),
    [
        pytest.param(CALLING, {"tools": TOOLS}, ["so I", "beyond"], id="reasoning, and then a call"),
        pytest.param(JSON, {"json_schema": Place}, ["beyond"], id="JSON"),
    ],
)
def test_a_killed_router_leaves_no_mark(connect, folder, worker, server, stack, script, options, killed_after):
    address = f"--worker-address={worker.address}"
    doomed = [stack.enter_context(running("router", folder, address)) for _ in killed_after]
    client = connect(*doomed, server)
    connect(server).generate(asking_for(script), **options)  # With its prompt cached, each iteration gives a token.
    stack.callback(worker.allow, None)
    eventually(worker.empty)
    stream = client.stream(asking_for(script), top_logprobs=1, **options)
    chunks = []

    for router, words in zip(doomed, killed_after, strict=True):
        tokens = script.encode().index(words.encode()) + len(words)
        worker.allow(tokens - sum(len(chunk.token_ids) for chunk in chunks) + 4)  # Tokens lag their iterations.
        while sum(len(chunk.token_ids) for chunk in chunks) < tokens:
            chunks.append(next(stream))
        router.process.kill()
        router.process.wait()
        worker.allow(None)
        eventually(worker.empty)  # The client resumes only when it is read.
    chunks += stream

    answer = stream.result()
    undisturbed = client.generate(asking_for(script), top_logprobs=1, seed=answer.seed, **options)
    assert seen_by_the_caller(answer) == seen_by_the_caller(undisturbed)
    assert bytes(answer.token_ids[:-1]).decode() == script
    openings = [(delta.id, delta.name) for chunk in chunks for delta in chunk.tool_calls if delta.id or delta.name]
    assert openings == [(call.id, call.name) for call in undisturbed.tool_calls]
    eventually(lambda: answer.request_id in server.log)


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_a_router_lost_among_the_prompts_scores_leaves_no_mark(connect, server, max_tokens):
    """Scores come in one burst, which no kill is sure to hit. So a server replays a real router's first messages."""
    prompt, options = "x" * 500 + say("abc"), {"seed": 1, "max_tokens": max_tokens}
    undisturbed = connect(server).generate(prompt, prompt_logprobs=20, **options)
    messages = list(server.start(prompt, scoring={"top_logprobs": 20}, **options))
    assert [score.position for score in undisturbed.prompt_logprobs] == list(range(len(prompt.encode())))

    for received in 1, 2:
        assert not messages[received - 1].token_ids
        with scripted([*map(fields_of, messages[:received]), (StatusCode.UNAVAILABLE, "gone")]) as lost:
            answer = connect(lost, server).generate(prompt, prompt_logprobs=20, **options)

        assert seen_by_the_caller(answer) == seen_by_the_caller(undisturbed)
