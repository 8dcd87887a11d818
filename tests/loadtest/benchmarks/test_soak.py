import asyncio
import random
from collections import Counter

import pytest

from ropeway.loadtest.benchmarks.soak.traffic import BrokenStream, read
from ropeway.loadtest.benchmarks.soak.verdict import IDLE_GAUGES, REQUIRED_EVENTS, Observations, failures
from ropeway.protos.inference_pb2 import GenerateResponse

TIMES = range(1200)


def observed(series=None, **changes):
    healthy = {"events": Counter(REQUIRED_EVENTS), "gauges": dict.fromkeys(IDLE_GAUGES, 0.0)}
    return Observations(series or {}, **healthy | changes)


def test_warm_up_noise_and_a_worker_that_comes_and_goes_are_not_leaks():
    noise = random.Random(0)
    memory = [100 + min(t, 250) / 5 + noise.uniform(0, 10) for t in TIMES]
    descriptors = [40 + 4 * (t % 80 < 60) + noise.randrange(8) for t in TIMES]

    assert failures(observed({("router", "MiB"): memory, ("router", "descriptors"): descriptors})) == []


@pytest.mark.parametrize(
    ("unit", "samples", "failure"),
    [
        ("MiB", [100 + t / 120 + t % 2 * 20 for t in TIMES], "the worker grew by 5.0 MiB, and the limit is 4"),
        ("descriptors", [40 + t // 100 for t in TIMES], "the worker grew by 6.0 descriptors, and the limit is 2"),
        ("MiB", [100] * 3, "3 samples of the worker's MiB are too few to judge"),
    ],
)
def test_a_slow_leak_or_too_short_a_series_fails(unit, samples, failure):
    assert failures(observed({("router", unit): [50] * 100, ("worker", unit): samples})) == [failure]


def test_a_gauge_that_is_stuck_or_missing_fails():
    gauges = {"ropeway_requests_running": 0, "ropeway_requests_live": 0, "ropeway_kv_cache_usage_ratio": 0.01}

    assert failures(observed(gauges=gauges)) == [
        "ropeway_requests_waiting is missing with no traffic",
        "ropeway_kv_cache_usage_ratio is 0.01 with no traffic",
    ]


def test_one_broken_stream_or_a_run_with_no_kill_fails():
    assert failures(observed(faults=Counter(["a gap"]))) == ["a gap (count: 1)"]
    [failure] = failures(observed(events=Counter(set(REQUIRED_EVENTS) - {"workers killed"})))
    assert failure.endswith("workers killed")


def read_all(*responses):
    async def stream():
        for index, tokens, usage in responses:
            yield GenerateResponse(
                index=index, token_ids=[7] * tokens, finish=usage and {"usage": {"output_tokens": usage}}
            )

    return asyncio.run(read(stream()))


def test_a_whole_stream_gives_its_finish():
    assert read_all((0, 2, None), (2, 1, 3)).usage.output_tokens == 3


@pytest.mark.parametrize(
    ("responses", "fault"),
    [
        ([(0, 2, None)], "no finish"),
        ([], "no finish"),
        ([(0, 2, None), (3, 1, 4)], "skipped or repeated"),
        ([(0, 2, None), (1, 1, 2)], "skipped or repeated"),
        ([(0, 2, 3)], "usage differs"),
        ([(0, 2, 2), (2, 1, None)], "after its finish"),
    ],
)
def test_a_broken_stream_is_caught(responses, fault):
    with pytest.raises(BrokenStream, match=fault):
        read_all(*responses)
