"""Figures from rounds. These field names are keys of the stored JSON: add to them, but change none."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ropeway.loadtest.records import CANCELLED, COMPLETED, Record, Round

BINS_PER_DECADE = 10
SHORTEST_BIN_SECONDS = 1e-5


@dataclass(frozen=True)
class Limits:
    """The latencies that a request must keep within to count towards goodput. None is no limit."""

    first_token_seconds: float | None = None
    inter_token_seconds: float | None = None  # On the mean of the request's gaps.
    total_seconds: float | None = None

    @property
    def stated(self) -> bool:
        return any(getattr(self, each.name) is not None for each in fields(self))

    def met_by(self, record: Record) -> bool:
        if record.outcome != COMPLETED or record.first_token is None:
            return False
        pairs = (
            (record.first_token - record.planned, self.first_token_seconds),
            (record.gaps.sum() / max(1, record.gaps.size), self.inter_token_seconds),
            (record.ended - record.planned, self.total_seconds),
        )
        return all(limit is None or seconds <= limit for seconds, limit in pairs)


NO_LIMITS = Limits()


@dataclass(frozen=True)
class Percentiles:
    p50: float | None
    p90: float | None
    p99: float | None


@dataclass(frozen=True)
class FailureCount:
    kind: str
    count: int
    example: str


@dataclass(frozen=True)
class Goodput:
    requests_per_second: float
    output_tokens_per_second: float
    share: float  # Of the requests that were not cancelled. One that failed missed the limits.


@dataclass(frozen=True)
class Histogram:
    edges: list[float]  # One more than there are counts, unless both are empty.
    counts: list[int]


@dataclass(frozen=True)
class ServerFigures:
    mean_batch_size: float | None
    peak_kv_usage: float
    peak_waiting: int
    preemptions: int
    drafted_tokens: int
    accepted_tokens: int


@dataclass(frozen=True)
class Figures:
    seconds: float
    completed_requests: int
    cancelled_requests: int
    failed_requests: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    prompt_tokens_per_second: float
    output_tokens_per_second: float
    requests_per_second: float
    first_token_seconds: Percentiles
    inter_token_seconds: Percentiles
    queue_seconds: Percentiles
    total_seconds: Percentiles
    lag_seconds: Percentiles
    prompt_lengths: Percentiles
    output_lengths: Percentiles
    inter_token_histogram: Histogram
    goodput: Goodput | None
    server: ServerFigures | None
    tester_cpu_share: float
    failures: list[FailureCount]


def summarize(rounds: Sequence[Round], limits: Limits = NO_LIMITS) -> Figures:
    """Counts are totals, rates are medians of the rounds' rates, and latencies are pooled."""
    records = [record for each in rounds for record in each.records]
    served = [record for record in records if not record.failed]
    completed = [record for record in served if record.outcome == COMPLETED]
    failed = [record for record in records if record.failed]
    examples = {record.outcome: record.detail for record in reversed(failed)}
    gaps = np.concatenate([[], *(record.gaps for record in served)])
    seconds = sum(each.seconds for each in rounds)
    return Figures(
        seconds=seconds,
        completed_requests=len(completed),
        cancelled_requests=len(served) - len(completed),
        failed_requests=len(failed),
        prompt_tokens=sum(record.prompt_tokens for record in served),
        cached_tokens=sum(record.cached_tokens for record in served),
        output_tokens=sum(record.output_tokens for record in served),
        prompt_tokens_per_second=_rate(rounds, lambda record: 0 if record.failed else record.prompt_tokens),
        output_tokens_per_second=_rate(rounds, lambda record: 0 if record.failed else record.output_tokens),
        requests_per_second=_rate(rounds, lambda record: record.outcome == COMPLETED),
        first_token_seconds=_percentiles([r.first_token - r.planned for r in served if r.first_token is not None]),
        inter_token_seconds=_percentiles(gaps),
        queue_seconds=_percentiles([r.queue_seconds for r in served if r.queue_seconds is not None]),
        total_seconds=_percentiles([record.ended - record.planned for record in completed]),
        lag_seconds=_percentiles([record.started - record.planned for record in records]),
        prompt_lengths=_percentiles([record.prompt_tokens for record in served]),
        output_lengths=_percentiles([record.output_tokens for record in served]),
        inter_token_histogram=_histogram(gaps),
        goodput=_goodput(rounds, limits) if limits.stated else None,
        server=_server(rounds),
        tester_cpu_share=sum(each.tester_cpu_seconds for each in rounds) / seconds,
        failures=[
            FailureCount(kind, count, examples[kind])
            for kind, count in Counter(record.outcome for record in failed).most_common()
        ],
    )


def by_tenant(rounds: Sequence[Round], limits: Limits = NO_LIMITS) -> dict[str, Figures]:
    """Each named tenant's figures. Its rates are over the whole of each round."""
    split: defaultdict[str, list[Round]] = defaultdict(lambda: [Round(each.seconds, []) for each in rounds])
    for index, each in enumerate(rounds):
        for record in each.records:
            if record.tenant is not None:
                split[record.tenant][index].records.append(record)
    return {tenant: summarize(split[tenant], limits) for tenant in sorted(split)}


def _rate(rounds: Sequence[Round], amount: Callable[[Record], int]) -> float:
    return float(np.median([sum(map(amount, each.records)) / each.seconds for each in rounds]))


def _goodput(rounds: Sequence[Round], limits: Limits) -> Goodput:
    good = [replace(each, records=list(filter(limits.met_by, each.records))) for each in rounds]
    judged = sum(record.outcome != CANCELLED for each in rounds for record in each.records)
    return Goodput(
        requests_per_second=_rate(good, lambda record: 1),
        output_tokens_per_second=_rate(good, lambda record: record.output_tokens),
        share=sum(len(each.records) for each in good) / max(1, judged),
    )


def _server(rounds: Sequence[Round]) -> ServerFigures | None:
    samples = [sample for each in rounds for sample in each.timeline]
    if not samples:
        return None
    # Matched by instance, because a worker that restarts counts from zero again.
    steps = [
        (old.totals, new.totals)
        for each in rounds
        for before, after in pairwise(each.timeline)
        for old in before.workers
        for new in after.workers
        if old.instance == new.instance
    ]
    iterations = sum(new.iterations - old.iterations for old, new in steps)
    return ServerFigures(
        mean_batch_size=sum(new.sequences - old.sequences for old, new in steps) / iterations if iterations else None,
        peak_kv_usage=max((worker.kv_usage for sample in samples for worker in sample.workers), default=0.0),
        peak_waiting=max(sample.waiting + sum(worker.waiting for worker in sample.workers) for sample in samples),
        preemptions=sum(new.preemptions - old.preemptions for old, new in steps),
        drafted_tokens=sum(new.drafted_tokens - old.drafted_tokens for old, new in steps),
        accepted_tokens=sum(new.accepted_tokens - old.accepted_tokens for old, new in steps),
    )


def _percentiles(samples: ArrayLike) -> Percentiles:
    """Nearest rank, so that each figure is a value that was seen."""
    values = np.asarray(samples, dtype=np.float64)
    if not values.size:
        return Percentiles(None, None, None)
    return Percentiles(*np.percentile(values, [50, 90, 99], method="inverted_cdf").tolist())


def _histogram(seconds: NDArray[np.float64]) -> Histogram:
    """Every run's edges lie on one logarithmic grid, so that histograms can be laid over each other."""
    if not seconds.size:
        return Histogram([], [])
    bins = np.floor(np.log10(seconds.clip(min=SHORTEST_BIN_SECONDS)) * BINS_PER_DECADE).astype(int)
    edges = 10 ** (np.arange(bins.min(), bins.max() + 2) / BINS_PER_DECADE)
    return Histogram(edges.tolist(), np.bincount(bins - bins.min()).tolist())
