import asyncio

import numpy as np
import pytest

from ropeway.loadtest.drivers import Usage
from ropeway.loadtest.load import Completion, Failure, Round, closed_loop
from ropeway.loadtest.prompts import Request
from ropeway.loadtest.statistics import FailureCount, Percentiles, summarize


class ScriptedDriver:
    """Answers every request with the same (seconds to wait, tokens) messages, on a clock of its own."""

    def __init__(self, messages):
        self.messages = messages
        self.now = 100.0
        self.running = 0
        self.running_at_each_start = []

    async def generate(self, request, on_tokens):
        self.running += 1
        self.running_at_each_start.append(self.running)
        for wait, tokens in self.messages:
            await asyncio.sleep(0)
            self.now += wait
            on_tokens(tokens)
        self.running -= 1
        return Usage(len(request.prompt), 0, request.output_tokens)

    def run(self, requests, clients):
        return asyncio.run(closed_loop(self, iter(requests), clients, timeout_seconds=60, clock=lambda: self.now))


def test_empty_messages_are_not_timed_and_the_tokens_of_a_message_share_its_wait():
    driver = ScriptedDriver([(1, 0), (2, 2), (5, 0), (3, 4), (1, 1)])

    result = driver.run([Request([1], output_tokens=7)], clients=1)

    (completion,) = result.completions
    assert completion.first_token_seconds == 3
    assert completion.inter_token_seconds.tolist() == [2, 2, 2, 2, 1]
    assert result.seconds == 12


def test_each_client_takes_a_new_request_as_soon_as_its_last_one_ends():
    driver = ScriptedDriver([(1, 1)])

    result = driver.run([Request([1], output_tokens=1)] * 7, clients=3)

    assert driver.running_at_each_start == [1, 2, 3, 3, 3, 3, 3]
    assert len(result.completions) == 7


def test_usage_figures_must_agree_with_the_tokens_that_arrived():
    result = ScriptedDriver([(1, 2)]).run([Request([1], output_tokens=3)], clients=1)

    assert [failure.kind for failure in result.failures] == ["wrong_length"]


def test_rates_are_medians_of_rounds_and_latencies_are_pooled():
    rounds = [
        Round(seconds, [Completion(100, first_token, np.array(gaps))], failures)
        for seconds, first_token, gaps, failures in [
            (1, 0.3, [0.01] * 97, [Failure("timeout", "first")]),
            (4, 0.1, [0.5, 0.6], [Failure("timeout", "second")]),
            (50, 0.2, [0.9], []),
        ]
    ]

    figures = summarize(rounds)

    assert (figures.output_tokens_per_second, figures.requests_per_second) == pytest.approx((25, 0.25))
    assert (figures.seconds, figures.output_tokens, figures.completed_requests) == (55, 300, 3)
    assert figures.first_token_seconds == Percentiles(p50=0.2, p99=0.3)
    assert figures.inter_token_seconds == Percentiles(p50=0.01, p99=0.6)
    assert figures.failures == [FailureCount("timeout", 2, "first")]
