"""`generate_many` of both clients, against a real router whose model repeats its prompt."""

import pytest
from servers import eventually

from ropeway.client import InvalidRequest


@pytest.fixture(scope="module")
def server(fleet):
    return fleet.router()


def test_answers_keep_their_order_and_a_pipe_gets_no_bar(connect, fleet, server, stack, capsys):
    prompts = [f"{'a' * (20 - number)}{number}." for number in range(12)]  # The later ones end sooner.
    fleet.worker.runner.plans.clear()
    fleet.worker.delay = 0.002
    stack.callback(setattr, fleet.worker, "delay", 0)

    answers = connect(server).generate_many(iter(prompts), concurrency=3, stop=".")

    assert [answer.text + "." for answer in answers] == prompts
    assert max(plan.decodes for plan in fleet.worker.runner.plans) > 1
    assert capsys.readouterr() == ("", "")


def test_no_more_are_sent_than_the_concurrency(connect, fleet, server):
    fleet.worker.runner.plans.clear()

    connect(server).generate_many(["ab"] * 20, concurrency=2, max_tokens=30)

    assert max(plan.decodes for plan in fleet.worker.runner.plans) <= 2


def test_the_first_failure_names_its_prompt_and_cancels_the_rest(connect, fleet, server, stack):
    fleet.worker.runner.plans.clear()
    fleet.worker.delay = 0.01
    stack.callback(setattr, fleet.worker, "delay", 0)

    with pytest.raises(InvalidRequest) as caught:
        connect(server).generate_many(["a", [10**6], *["b"] * 50], concurrency=2, max_tokens=20_000)

    assert "prompts[1]" in caught.value.__notes__[0]
    eventually(fleet.worker.empty)
    assert len(fleet.worker.prompts_run()) <= 2


def test_failures_may_take_their_answers_places(connect, server):
    first, failure, last = connect(server).generate_many(["a", [10**6], "b"], max_tokens=2, return_exceptions=True)

    assert (first.text, type(failure), last.text) == ("aa", InvalidRequest, "bb")


def test_a_terminal_gets_a_bar_unless_it_is_turned_off(connect, server, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    client = connect(server)

    client.generate_many(["a", "b"], max_tokens=1, progress=False)
    assert capsys.readouterr().err == ""
    client.generate_many(["a", "b"], max_tokens=1)
    assert "2/2" in capsys.readouterr().err


def test_mistakes_are_refused_before_any_call(connect, server):
    client = connect(server)

    assert client.generate_many([]) == []
    with pytest.raises(InvalidRequest, match="prompts must be a list, not str"):
        client.generate_many("one prompt")
    with pytest.raises(InvalidRequest, match="concurrency is 0"):
        client.generate_many(["a"], concurrency=0)
    with pytest.raises(TypeError, match="max_token"):
        client.generate_many(["a"], max_token=1, return_exceptions=True)
