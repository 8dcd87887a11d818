"""Tests how requests are read from frames, and how an iteration's outputs are divided into them."""

import pytest

from ropeway.protos import inference_pb2, link_pb2
from ropeway.worker.engine import Report
from ropeway.worker.link.frames import decode_request, encode_iterations
from ropeway.worker.link.validation import validate
from ropeway.worker.scheduling.outputs import Logprobs, Outputs, Progress, Scores, SpanLogprobs
from ropeway.worker.scheduling.plan import Start
from ropeway.worker.scheduling.sequence import Key, Scoring

A1 = Key(b"a", 1)
B1 = Key(b"b", 1)
LOGPROBS = Logprobs(-0.5, [4], [-0.25])


def report_of(outputs, started=(), preempted=(), scores=()):
    progress = Progress(outputs, started, preempted, failed=(), ended=(), scores=scores)
    return Report(progress, launched_at=1.0, committed_at=1.5)


def test_each_router_gets_only_its_own_requests_with_any_number_of_tokens():
    outputs = Outputs(keys=[A1, A1, B1], indexes=[5, 6, 0], token_ids=[70, 71, 80], logprobs=[None, None, LOGPROBS])

    frames = encode_iterations(report_of(outputs, started=(Start(B1, 16),), preempted=(Key(b"a", 2),)))

    assert frames[b"a"] == link_pb2.Iteration(seconds=0.5, ids=[1, 1], indexes=[5, 6], tokens=[70, 71], preempted=[2])
    logprobs = {0: link_pb2.Logprobs(logprob=-0.5, top_ids=[4], top_logprobs=[-0.25])}
    assert frames[b"b"] == link_pb2.Iteration(
        seconds=0.5, ids=[1], indexes=[0], tokens=[80], logprobs=logprobs, started=[1], cached_tokens=[16]
    )
    assert frames[b"c"] == link_pb2.Iteration()


def test_several_tokens_of_one_request_each_keep_their_log_probabilities():
    outputs = Outputs(keys=[A1, A1], indexes=[0, 1], token_ids=[70, 71], logprobs=[LOGPROBS, Logprobs(-2.0, [], [])])

    logprobs = encode_iterations(report_of(outputs))[b"a"].logprobs

    assert {entry: each.logprob for entry, each in logprobs.items()} == {0: -0.5, 1: -2.0}


def test_scores_reach_their_router_in_an_iteration_that_samples_nothing():
    values = {"logprobs": [-1.0, -2.0], "top_ids": [4, 5], "top_logprobs": [-0.5, -0.25]}

    frames = encode_iterations(report_of(Outputs([], [], [], []), scores=(Scores(B1, 3, SpanLogprobs(**values)),)))

    assert frames == {b"b": link_pb2.Iteration(seconds=0.5, scores=[link_pb2.Scores(id=1, start=3, **values)])}


def validated(**scoring):
    settings = {"prompt": [1, 2, 3], "max_tokens": 1, "vocab_size": 9, "repetition_penalty": 1, "weight": 1}
    submit = link_pb2.Submit(**settings, scoring=inference_pb2.Scoring(**scoring) if scoring else None)
    request = decode_request(b"a", submit, vocab_size=9, now=0)
    validate(request, waited_seconds=0, worker=link_pb2.Welcome(max_context_tokens=4))
    return request


def test_only_a_submit_with_scoring_is_scored():
    assert validated().scoring is None
    assert validated(start=2, top_logprobs=20).scoring == Scoring(start=2, top_logprobs=20)


@pytest.mark.parametrize(
    ("scoring", "problem"),
    [
        ({"start": 0}, "scoring.start is 0"),
        ({"start": 3}, "scoring.start is 3"),
        ({"start": 1, "top_logprobs": 21}, "scoring.top_logprobs is 21"),
    ],
)
def test_scoring_that_would_index_past_a_buffer_is_refused(scoring, problem):
    with pytest.raises(ValueError, match=problem):
        validated(**scoring)
