"""gpt-oss's channels over gRPC and through the official packages, in front of a scripted model."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest
from agents import WEATHER, analysis, final, harmony_call, save_agent_folder, say, scripted
from dialects import DIALECTS
from family_templates import FAMILIES
from openai_calls import said
from servers import FakeWorker, eventually, running

from ropeway.client import Client

TOOLS = {"weather": WEATHER}
CALLING = say(
    analysis("é" * 40)
    + "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    + harmony_call("weather", city="Łódź")
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_agent_folder(tmp_path_factory.mktemp("agent"), FAMILIES["gpt-oss"].template)
    with tempfile.TemporaryDirectory() as sockets:
        start_worker = partial(FakeWorker, f"ipc://{sockets}/w", folder, scripted, max_num_batched_tokens=8192)
        worker = start_worker()
        with running("router", folder, f"--worker-address={worker.address}") as server:
            server.worker, server.start_worker = worker, start_worker
            try:
                yield server
            finally:
                server.worker.stop()


@pytest.fixture(scope="module", params=DIALECTS)
def dialect(request, server):
    made = DIALECTS[request.param](server)
    with closing(made.client):
        yield made


def last_prompt(server):
    request = [request for plan in server.worker.runner.plans for _, request in plan.admitted][-1]
    return bytes(request.prompt).decode()


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_an_official_package_completes_a_tool_loop_that_ends_in_json(server, dialect, stream):
    history = said(CALLING)

    first = dialect.ask(history, stream, TOOLS)
    [(call_id, _, _)] = first.calls
    history += [*first.history, *dialect.results({call_id: say(analysis("So.") + final('{"city": "a"}'))})]
    second = dialect.ask(history, stream, TOOLS, schema=WEATHER)

    assert (first.reasoning, first.text, first.end, first.tokens[2]) == ("é" * 40, "Wait.", "tool_calls", 80)
    assert first.called == [("weather", {"city": "Łódź"})]
    assert (second.reasoning, json.loads(second.text), second.end) == ("So.", {"city": "a"}, "stop")
    assert analysis("é" * 40 + "\n\nWait.") + " to=functions.weather" in last_prompt(server)


def test_a_budget_ends_the_analysis(dialect):
    assert dialect.ask(said(say(analysis("a" * 100))), True, budget=10, max_tokens=200).reasoning == "a" * 10


def test_the_client_gives_an_effort_and_gets_the_channels_apart(server):
    with Client(server.address) as client:
        answer = client.generate(said(say(analysis("Hm.") + final("Hi"))), reasoning_effort="low")

        assert (answer.reasoning, answer.text, answer.usage.reasoning_tokens) == ("Hm.", "Hi", 3)
    assert "Reasoning: low" in last_prompt(server)
    assert (server.info().tool_format, server.info().reasons) == ("harmony", True)


def test_losing_the_worker_within_a_header_changes_nothing(server):
    dialect = DIALECTS["responses"](server)
    ask = partial(dialect.ask, said(CALLING), True, TOOLS)
    expected = ask()
    eventually(server.worker.empty)
    tokens = len(analysis("é" * 40).encode()) + 5
    sent = server.metrics()["ropeway_output_tokens_total"][()] + tokens
    server.worker.allow(tokens)

    with closing(dialect.client), ThreadPoolExecutor(1) as thread:
        turn = thread.submit(ask)
        eventually(lambda: server.metrics()["ropeway_output_tokens_total"][()] == sent)
        server.worker.stop()
        server.worker = server.start_worker()

        assert turn.result() == expected
    assert server.metrics()["ropeway_migrations_total"][()] == 1
