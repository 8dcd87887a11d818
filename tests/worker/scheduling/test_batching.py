import math
from statistics import fmean

import pytest
from fake_model import History, fake_engine, request, run_to_end

from ropeway.fairness.queue import SchedulingInfo
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.engine_setup import batch_policy_for

OUTPUTS = [26, 19, 7, 4, 10, 7, 21, 5, 9, 12, 33, 9, 4, 19, 13, 4]


def run(name, outputs):
    engine, _ = fake_engine(max_num_seqs=4, policy=batch_policy_for(WorkerSettings(batching=name)))
    history = run_to_end(engine, [request(n, output=length) for n, length in enumerate(outputs)])
    return history.count, [history.iterations[n][-1] for n in range(len(outputs))]


def test_static_batches_wait_for_their_longest_member():
    iterations, ends = run("static", OUTPUTS)

    assert (iterations, round(100 * sum(OUTPUTS) / (4 * iterations), 1)) == (99, 51.0)
    assert fmean(max(ends[first : first + 4]) for first in range(0, 16, 4)) == 63
    assert 4 * run("static", [100, 200, 350, 800])[0] == 3200


def test_continuous_batching_refills_each_slot():
    iterations, ends = run("continuous", OUTPUTS)

    assert (iterations, round(100 * sum(OUTPUTS) / (4 * iterations), 1), round(fmean(ends), 2)) == (59, 85.6, 29.44)


@pytest.mark.parametrize(
    ("name", "arrivals", "starts"),
    [
        ("continuous", [0], 0),
        ("dynamic", [0, 0.25], 0.5),
        ("static", [0], 2),
        ("static", [0, 1.5, 3], 5),
        ("static", [0, 1.5, 3, 4], 4),
    ],
)
def test_a_batch_starts_when_it_is_full_or_has_waited_long_enough(name, arrivals, starts):
    now = 0
    policy = batch_policy_for(WorkerSettings(batching=name, max_batch_delay_ms=500))
    engine, runner = fake_engine(max_num_seqs=4, policy=policy, clock=lambda: now)
    for number, now in enumerate(arrivals):
        assert not runner.plans
        engine.scheduler.submit(request(number, scheduling=SchedulingInfo(since=now)))
        wait = engine.seconds_until_ready()
        History().step(engine)

    now += wait
    History().step(engine)

    assert now == starts
    assert len(runner.plans[0].admitted) == len(arrivals)
    assert engine.seconds_until_ready() == math.inf
