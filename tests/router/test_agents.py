"""Grammars, tool calls, reasoning and scoring through a router process and real sockets."""

import json
import tempfile
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from agents import TOOLS, WEATHER, Parts, chat, hermes, save_agent_folder, say, scripted
from fake_model import logprob_of
from grpc import StatusCode
from servers import FakeWorker, eventually, failure_of, running

from ropeway.protos import inference_pb2 as api

THOUGHT = "<think>\nIt may rain.\n</think>\n\n"
CALLING = {"chat": chat(say(f"{THOUGHT}Wait.\n{hermes('weather', city='Tromsø')}\n{hermes('now')}"), tools=TOOLS)}
STRUCTURED = {
    "chat": chat(say(THOUGHT + '{"city": "Tromsø", "days": 3}')),
    "structured_output": {"json_schema": json.dumps(WEATHER)},
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """One router and one worker. `replace` stops the worker at once, and starts another at its address."""
    folder = save_agent_folder(tmp_path_factory.mktemp("agent"))
    with ExitStack() as stack:
        address = f"ipc://{stack.enter_context(tempfile.TemporaryDirectory())}/w"
        fleet = SimpleNamespace(worker=FakeWorker(address, folder, scripted))
        stack.callback(lambda: fleet.worker.stop())

        def replace():
            old = statuses(fleet)[0].instance
            fleet.worker.stop()
            fleet.worker = FakeWorker(address, folder, scripted)
            eventually(lambda: any(status.instance != old for status in statuses(fleet)))

        fleet.replace = replace
        fleet.router = stack.enter_context(running("router", folder, f"--worker-address={address}"))
        yield fleet


def statuses(fleet):
    return fleet.router.stub.GetStatus(api.GetStatusRequest()).workers


def answer(fleet, **fields):
    return Parts(list(fleet.router.start(None, seed=1, **fields)))


def test_an_answer_is_reasoning_then_text_then_calls(fleet):
    parts = answer(fleet, **CALLING)

    assert (parts.reasoning, parts.reasoning_tokens, parts.text) == ("It may rain.", 14, "Wait.")
    assert parts.parsed_calls == [("weather", {"city": "Tromsø"}), ("now", {})]
    assert parts.reason == api.FINISH_REASON_TOOL_CALLS
    assert (fleet.router.info().tool_format, fleet.router.info().reasons) == ("hermes", True)
    eventually(lambda: fleet.router.metrics()["ropeway_requests_finished_total"][("tool_calls",)])


def test_a_model_that_tries_a_broken_call_or_a_forbidden_one_does_not_succeed(fleet):
    broken = answer(fleet, chat=chat(say(hermes("wether", town=1)), tools=TOOLS[1:], parallel_tool_calls=False))
    forbidden = answer(fleet, chat=chat(say(hermes("now")), tools=TOOLS, tool_choice={"mode": "MODE_NONE"}))

    assert broken.calls == [("now", "{}")]
    assert (forbidden.calls, forbidden.reason) == ([], api.FINISH_REASON_EOS)
    assert "<tool_call>" not in forbidden.text


def test_a_bias_cannot_break_a_grammar(fleet):
    fields = {"structured_output": {"choice": {"options": ["yes"]}}, "logit_bias": {ord("y"): -100, 257: 100}}
    assert fleet.router.generate(**fields).text == "yes"


@pytest.mark.parametrize(("fields", "cuts"), [(CALLING, [12, 45, 90, 110]), (STRUCTURED, [47])], ids=["calls", "json"])
def test_losing_the_worker_at_any_stage_changes_nothing(fleet, fields, cuts):
    whole = answer(fleet, **fields)
    for cut in cuts:
        fleet.worker.allow(cut)
        call, responses = fleet.router.start(None, seed=1, **fields), []
        while sum(len(response.token_ids) for response in responses) < cut - 8:  # Its prefill takes a few iterations.
            responses.append(next(call))
        fleet.replace()
        responses += call

        assert Parts(responses) == whole
        assert responses[-1].finish.timings.migrations == 1


def test_a_grammar_that_fails_in_the_worker_harms_no_other_request(fleet):
    other = fleet.router.start(None, seed=1, **STRUCTURED)
    dead_end = failure_of(fleet.router.start(structured_output={"grammar": 'start: "ab" more\nmore: more'}))
    off_grammar = failure_of(fleet.router.start(structured_output={"regex": "abc"}, resume_token_ids=[1]))

    assert (dead_end.code(), off_grammar.code()) == (StatusCode.INVALID_ARGUMENT,) * 2
    assert "grammar" in dead_end.details()
    assert "resume_token_ids" in off_grammar.details()
    assert json.loads(Parts(list(other)).text) == {"city": "Tromsø", "days": 3}


def test_a_cancelled_request_leaves_nothing_in_the_worker(fleet):
    call = fleet.router.start(structured_output={"regex": "a{9999}"})
    next(call)
    assert len(fleet.worker.engine.masks) == 1
    call.cancel()
    eventually(lambda: fleet.worker.empty() and not fleet.worker.engine.masks)


def scores_of(responses):
    entries = [entry for response in responses for entry in response.prompt_logprobs]
    return [(each.position, each.token_id, each.logprob if each.HasField("logprob") else None) for each in entries]


def expected_scores(prompt, start=0):
    return [(at, prompt[at], logprob_of(prompt[: at + 1]) if at else None) for at in range(start, len(prompt))]


@pytest.mark.parametrize(("length", "start", "max_tokens"), [(1, 0, 0), (9, 0, 0), (9, 8, 1), (500, 3, 2), (500, 0, 0)])
def test_every_position_is_scored_once_before_or_with_the_first_token(fleet, length, start, max_tokens):
    prompt = [at % 97 for at in range(length)]
    scoring = {"start": start, "top_logprobs": 20}

    result = fleet.router.generate(prompt, scoring=scoring, max_tokens=max_tokens, ignore_eos=True)

    assert scores_of(result.responses) == expected_scores(prompt, start)
    assert (len(result.tokens), result.finish.usage.output_tokens) == (max_tokens, max_tokens)
    assert result.finish.reason == api.FINISH_REASON_LENGTH
    with_scores = [response for response in result.responses if response.prompt_logprobs]
    assert with_scores == result.responses[: 3 if length == 500 else 1]
    assert not any(response.token_ids for response in with_scores[:-1])
    assert [bool(response.request_id) for response in with_scores] == [True, False, False][: len(with_scores)]
    assert {len(entry.top) for each in with_scores for entry in each.prompt_logprobs if entry.position} <= {20}


def test_another_worker_scores_only_the_rest_of_the_prompt(fleet):
    prompt = [at % 97 for at in range(300)]
    iterations = len(fleet.worker.runner.plans)
    fleet.worker.allow(2)
    call = fleet.router.start(prompt, scoring={}, max_tokens=0)
    eventually(lambda: statuses(fleet)[0].totals.iterations == iterations + 2)
    fleet.replace()

    assert scores_of(list(call)) == expected_scores(prompt)
    assert fleet.worker.runner.plans[0].admitted[0].request.scoring.start > 100


@pytest.mark.parametrize(
    ("fields", "field"),
    [({"scoring": {"start": 2}}, "scoring.start"), ({"scoring": {"top_logprobs": 21}}, "scoring.top_logprobs")],
)
def test_bad_scoring_is_refused(fleet, fields, field):
    assert failure_of(fleet.router.start("hi", **fields)).details().startswith(field)
