"""Charts of one round as it went: what its requests were doing, and what the server reported."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from ropeway.loadtest.page.chart import Axis, Chart, Line, Point
from ropeway.loadtest.page.slots import stays_of
from ropeway.loadtest.saved.schema import Round, Sample, Totals

MAX_POINTS = 240


def over_time(measured: Round, style: str) -> Iterator[Chart]:
    times = [*(request.ended for request in measured.requests), *(sample.at for sample in measured.timeline)]
    clock = Axis.linear(0, max(times, default=0), snap=False)

    def chart(title: str, lines: Sequence[Line], least: float = 1) -> Chart:
        highest = max(least, *(value for line in lines for _, value in line.points))
        return Chart(title, "Seconds", clock, Axis.linear(0, highest), lines)

    if measured.requests:
        yield chart("Requests in each phase", _phases(measured, clock.high))
    samples = [sample for sample in measured.timeline if sample.workers]
    if len(samples) < 2:
        return
    # Neighbouring stretches share their end sample, so that no iteration falls between them.
    stride = -(-len(samples) // MAX_POINTS)
    stretches = [samples[start : start + stride + 1] for start in range(0, len(samples) - 1, stride)]
    ends, work = [stretch[-1].at for stretch in stretches], [_work(stretch) for stretch in stretches]

    usage = [(samples[0].at, _fullest(samples[:1]))] + [(each[-1].at, _fullest(each[1:])) for each in stretches]
    yield chart("KV use of the fullest worker, %", [Line("KV use", style, usage)], least=100)
    batch = [
        (stretch[-1].at, done.sequences / done.iterations if done.iterations else _running(stretch[-1]))
        for stretch, done in zip(stretches, work, strict=True)
    ]
    yield chart("Batch size, mean sequences", [Line("Batch size", style, batch)])
    preemptions = list(
        zip([samples[0].at, *ends], accumulate((each.preemptions for each in work), initial=0), strict=True)
    )
    yield chart("Preemptions so far", [Line("Preemptions", style, preemptions)], least=5)


def _phases(measured: Round, seconds: float) -> list[Line]:
    bounds = np.sort([[s.due, s.admitted, s.decoding, s.ended] for s in stays_of(measured.requests)], axis=0).T
    moments = np.linspace(0, seconds, MAX_POINTS)
    passed = [np.searchsorted(each, moments, side="right") for each in bounds]
    lines = []
    for phase, (entered, left) in zip(("queue", "prefill", "decode"), pairwise(passed), strict=True):
        points: list[Point] = list(zip(moments.tolist(), (entered - left).tolist(), strict=True))
        lines.append(Line(phase, phase, points))
    return lines


def _fullest(samples: Sequence[Sample]) -> float:
    return 100 * max(worker.kv_usage for sample in samples for worker in sample.workers)


def _running(sample: Sample) -> float:
    """A stretch in which no iteration ended is idle, or lies within a long one."""
    return sum(worker.running for worker in sample.workers) / len(sample.workers)


def _work(samples: Sequence[Sample]) -> Totals:
    """Matched by instance, because a worker that restarts counts from zero again."""
    steps = []
    for before, after in pairwise(samples):
        known = {worker.instance: worker.totals for worker in before.workers}
        steps += [(known[worker.instance], worker.totals) for worker in after.workers if worker.instance in known]
    return Totals(
        iterations=sum(new.iterations - old.iterations for old, new in steps),
        sequences=sum(new.sequences - old.sequences for old, new in steps),
        preemptions=sum(new.preemptions - old.preemptions for old, new in steps),
    )
