import asyncio
import time
from datetime import UTC, datetime

import numpy as np
import pytest

from ropeway.loadtest import load
from ropeway.loadtest.document import Measurement, document_of
from ropeway.loadtest.drivers import Usage
from ropeway.loadtest.prompts import Prompts
from ropeway.loadtest.records import Record, Round, Sample, WorkerSample
from ropeway.loadtest.settings import Settings
from ropeway.loadtest.statistics import FailureCount, Goodput, Limits, Percentiles, ServerFigures, by_tenant, summarize
from ropeway.loadtest.workload import Row, Workload
from ropeway.worker.scheduling.cost import Totals

PROMPTS = Prompts(range(1000), seed=0)


class ScriptedDriver:
    """Answers every request with the same (seconds to wait, tokens) messages, on a clock of its own."""

    def __init__(self, messages):
        self.messages = messages
        self.now = 100.0
        self.running = 0
        self.running_at_each_start = []

    async def generate(self, request, on_output):
        self.running += 1
        self.running_at_each_start.append(self.running)
        for wait, tokens in self.messages:
            await asyncio.sleep(0)
            self.now += wait
            on_output(tokens, (), "")
        self.running -= 1
        return Usage(len(request.prompt), 0, request.max_tokens)

    async def status(self, at):
        return None

    def run(self, rows, clients=1, clock=None):
        workload = Workload(None, tuple(rows))
        return asyncio.run(load.run_round(self, workload, PROMPTS, clients, 60, clock=clock or (lambda: self.now)))


def record(first_token=1, gaps=(), ended=9, **more):
    times = {"planned": 0, "started": 0, "first_token": first_token, "ended": ended, "gaps": np.array(gaps)}
    return Record(row=0, prompt_tokens=10, output_tokens=100, **times | more)


def warnings_of(measured):
    measurement = Measurement("a", "ropeway", "", {}, [measured])
    return document_of([measurement], Settings(), datetime.now(UTC))["targets"][0]["warnings"]


def test_empty_messages_are_not_timed_and_the_tokens_of_a_message_share_its_wait():
    result = ScriptedDriver([(1, 0), (2, 2), (5, 0), (3, 4), (1, 1)]).run([Row(1, 7)])

    (only,) = result.records
    assert (only.first_token, only.ended, result.seconds) == (3, 12, 12)
    assert only.gaps.tolist() == [2, 2, 2, 2, 1]


def test_each_client_takes_a_new_request_as_soon_as_its_last_one_ends():
    driver = ScriptedDriver([(1, 1)])

    result = driver.run([Row(1, 1)] * 7, clients=3)

    assert driver.running_at_each_start == [1, 2, 3, 3, 3, 3, 3]
    assert len(result.records) == 7


@pytest.mark.parametrize("arrived", [2, 10**15])
def test_usage_figures_must_agree_with_the_tokens_that_arrived(arrived):
    result = ScriptedDriver([(1, 1), (1, arrived - 1)]).run([Row(1, 3)])

    assert [each.outcome for each in result.records] == ["wrong_length"]


def test_a_cancel_comes_at_its_token_and_its_tokens_count_but_not_the_request():
    result = ScriptedDriver([(1, 1)] * 9).run([Row(1, 4, unused_tokens=5, cancels=True)])

    figures = summarize([result])
    assert (figures.cancelled_requests, figures.completed_requests, figures.failed_requests) == (1, 0, 0)
    assert (figures.output_tokens, figures.seconds, figures.total_seconds.p50) == (4, 4, None)


def test_when_the_tester_stalls_latency_counts_from_the_planned_time_and_the_lag_is_reported():
    class Stalling(ScriptedDriver):
        async def generate(self, request, on_output):
            self.now += 2 * (not self.running_at_each_start)  # As if the first call had blocked the loop.
            return await super().generate(request, on_output)

    driver = Stalling([(0, 1)])

    result = driver.run([Row(1, 1, arrival=n / 100) for n in range(5)], clock=lambda: driver.now + time.perf_counter())

    figures = summarize([result])
    assert figures.first_token_seconds.p50 >= figures.lag_seconds.p50 > 1.9
    assert "ms late" in warnings_of(result)[0]


def test_a_busy_tester_is_reported_and_an_idle_one_is_not():
    assert "90% of a core" in warnings_of(Round(10, [record()], tester_cpu_seconds=9))[0]
    assert warnings_of(Round(10, [record()], tester_cpu_seconds=1)) == []


def test_a_long_timeline_is_thinned_and_keeps_both_ends(monkeypatch):
    class Watched(ScriptedDriver):
        polls = 0

        async def status(self, at):
            self.polls += 1
            return Sample(at, self.polls, ())

    monkeypatch.setattr(load, "POLL_SECONDS", 0)
    monkeypatch.setattr(load, "MAX_SAMPLES", 8)
    driver = Watched([(1, 1)] * 50)

    timeline = driver.run([Row(1, 50)]).timeline

    assert len(timeline) <= 8 < driver.polls
    assert (timeline[0].at, timeline[-1].at) == (0, 50)


def test_rates_are_medians_of_rounds_and_latencies_are_pooled():
    rounds = [
        Round(1, [record(0.3, [0.011] * 97), record(outcome="timeout", detail="first")]),
        Round(4, [record(0.1, [0.55, 0.6]), record(outcome="timeout", detail="second")]),
        Round(50, [record(0.2, [0.9])]),
    ]

    figures = summarize(rounds)

    assert (figures.output_tokens_per_second, figures.requests_per_second) == pytest.approx((25, 0.25))
    assert (figures.seconds, figures.output_tokens, figures.completed_requests) == (55, 300, 3)
    assert figures.first_token_seconds == Percentiles(p50=0.2, p90=0.3, p99=0.3)
    assert figures.inter_token_seconds == Percentiles(p50=0.011, p90=0.011, p99=0.6)
    assert figures.failures == [FailureCount("timeout", 2, "first")]
    histogram = figures.inter_token_histogram
    assert histogram.counts == [97, *[0] * 16, 2, 0, 1]
    assert (histogram.edges[0], histogram.edges[-1]) == pytest.approx((0.01, 1))


def test_goodput_needs_every_limit_met_counts_failures_as_misses_and_leaves_out_cancels():
    good = record(1, gaps=[0.1, 0.3], ended=9, tenant="a")
    slow = [record(1.1), record(gaps=[0.3]), record(ended=9.1), record(outcome="timeout")]
    rounds, limits = [Round(10, [good, *slow, record(outcome="cancelled", tenant="b")])], Limits(1, 0.25, 9)

    assert summarize(rounds, limits).goodput == Goodput(0.1, 10, share=0.2)
    assert summarize(rounds).goodput is None
    assert {name: each.goodput.share for name, each in by_tenant(rounds, limits).items()} == {"a": 1, "b": 0}


def test_server_figures_are_differences_of_totals_within_each_instance():
    def sample(instance, iterations, sequences, preemptions, kv_usage=0.0):
        totals = Totals(iterations=iterations, sequences=sequences, preemptions=preemptions)
        totals.drafted_tokens, totals.accepted_tokens = 3 * iterations, iterations
        return Sample(0, 2, (WorkerSample(instance, 8, 64, 1000, 1, 3, kv_usage, totals),))

    timeline = [sample("a", 100, 100, 7), sample("a", 110, 150, 8, 0.5), sample("b", 1, 1, 0), sample("b", 11, 31, 2)]

    assert summarize([Round(1, [], timeline)]).server == ServerFigures(
        4, 0.5, peak_waiting=5, preemptions=3, drafted_tokens=60, accepted_tokens=20
    )
