"""The search for the highest request rate that a server sustains within latency limits."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from ropeway.loadtest.document import Document
from ropeway.loadtest.settings import Settings

MAX_TRIALS = 16
MIN_ROWS, MAX_ROWS = 20, 100_000
LOWEST_RATE, HIGHEST_RATE = 0.001, 1e6
_STRIDE = 4  # Until one rate has passed and one has not.
_PRECISION = 1.05
_MOST_WAIT_GROWTH = 0.05  # Seconds a second, which is also the share by which arrivals outrun the server.
_LEAST_SPAN = 3  # In requests' total times. A shorter trial ends before the batch has filled.
_NEARLY_IDLE = 0.1  # Requests in flight on average. Below it they rarely meet, so a lower rate is no faster.

MET, MISSED, BEHIND, TOO_SHORT = "met the limits", "missed the limits", "fell behind", "was too short to tell"


@dataclass(frozen=True)
class Goal:
    attainment: float  # The share of requests that must keep within the limits.
    trial_seconds: float
    most_rows: int
    wanted_rate: float | None = None


@dataclass(frozen=True)
class Trial:
    rate: float  # As asked for.
    verdict: str
    run: Document

    @property
    def offered_rate(self) -> float:
        """What the drawn arrival times came to, which is what the server was put to."""
        return float(self.run["settings"]["load"]["offered_rate"] or self.rate)


def search(measure: Callable[[Settings], Document], settings: Settings, goal: Goal) -> Iterator[Trial]:
    """Starts from the recipe's rate, strides until the answer is bracketed, and then bisects."""
    rate, low, high, seconds = settings.recipe.rate or 1.0, 0.0, math.inf, goal.trial_seconds
    for left in reversed(range(MAX_TRIALS)):
        rows = min(goal.most_rows, max(MIN_ROWS, math.ceil(rate * seconds)))
        run = measure(replace(settings, recipe=replace(settings.recipe, rate=rate, rows=rows)))
        trial = Trial(rate, judge(run, goal.attainment), run)
        typical = run["targets"][0]["summary"]["total_seconds"]["p50"] or 0.0
        if trial.verdict == TOO_SHORT and rows < goal.most_rows and left:
            seconds = 1.5 * max(seconds, _LEAST_SPAN * typical)
            continue
        yield trial

        low, high = (rate, high) if trial.verdict == MET else (low, rate)
        if high <= low * _PRECISION or (not low and rate * typical < _NEARLY_IDLE):
            return
        between = low * _STRIDE if high == math.inf else math.sqrt(low * high) if low else high / _STRIDE
        if not LOWEST_RATE <= (rate := float(f"{between:.3g}")) <= HIGHEST_RATE:
            return


def judge(run: Document, attainment: float) -> str:
    """Limits alone would pass any rate, given a trial that ends before the queue has grown."""
    [target] = run["targets"]
    if target["summary"]["goodput"]["share"] < attainment:
        return MISSED
    if median(_wait_growth(each["requests"]) for each in target["rounds"]) > _MOST_WAIT_GROWTH:
        return BEHIND
    offered = run["settings"]["load"]["offered_rate"]
    span = run["settings"]["workload"]["rows"] / offered if offered else 0.0
    return MET if span >= _LEAST_SPAN * target["summary"]["total_seconds"]["p50"] else TOO_SHORT


def _wait_growth(requests: Sequence[dict[str, Any]]) -> float:
    """From the middle third of the arrivals to the last. In the first, the server is still filling."""
    waits = sorted((r["planned"], r["first_token"] - r["planned"]) for r in requests if r["first_token"] is not None)
    if not (third := len(waits) // 3):
        return 0.0
    (then, before), (now, after) = (
        map(median, zip(*part, strict=True)) for part in (waits[third:-third], waits[-third:])
    )
    return float((after - before) / (now - then)) if now > then else 0.0


def capacity_of(trials: Sequence[Trial], goal: Goal) -> dict[str, Any]:
    """The `capacity` of a sweep's document."""
    best = max((trial for trial in trials if trial.verdict == MET), key=lambda trial: trial.rate, default=None)
    beyond = min((trial for trial in trials if trial.verdict != MET), key=lambda trial: trial.rate, default=None)
    return {
        "attainment": goal.attainment,
        "rate": best.offered_rate if best else None,
        "beyond": beyond.verdict if beyond else None,
        "wanted_rate": goal.wanted_rate,
        "replicas": math.ceil(goal.wanted_rate / best.offered_rate) if best and goal.wanted_rate else None,
        "trials": [
            {"rate": trial.rate, "offered_rate": trial.offered_rate, "verdict": trial.verdict} for trial in trials
        ],
    }


def conclusions_of(capacity: dict[str, Any], simulated: bool) -> list[str]:
    goal, rate = f"keeps {capacity['attainment'] * 100:g}% of the requests within the limits", capacity["rate"]
    if rate is None:
        lowest = min(trial["rate"] for trial in capacity["trials"])
        sentences = [f"No rate was found that {goal}: the lowest tried, {lowest:g} requests/s, {capacity['beyond']}."]
    else:
        beyond = f" The next trial up {capacity['beyond']}." if capacity["beyond"] else " No higher rate was tried."
        sentences = [f"The highest rate found that {goal} is {rate:.3g} requests/s.{beyond}"]
    if capacity["beyond"] == TOO_SHORT:
        sentences.append("The server may take more, and need fewer replicas: give the workload more rows.")
    if replicas := capacity["replicas"]:
        count = f"{replicas} replica{'s' * (replicas > 1)}"
        sentences.append(f"{capacity['wanted_rate']:g} requests/s need {count} of this server, with none to spare.")
    return [f"Simulated: {sentence}" if simulated else sentence for sentence in sentences]
