"""Figures from measured rounds. These field names are keys of the stored JSON: add to them, but change none."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ropeway.loadtest.load import Round


@dataclass(frozen=True)
class Percentiles:
    p50: float | None
    p99: float | None


@dataclass(frozen=True)
class FailureCount:
    kind: str
    count: int
    example: str


@dataclass(frozen=True)
class Figures:
    seconds: float
    completed_requests: int
    failed_requests: int
    output_tokens: int
    output_tokens_per_second: float
    requests_per_second: float
    first_token_seconds: Percentiles
    inter_token_seconds: Percentiles
    failures: list[FailureCount]


def summarize(rounds: Sequence[Round]) -> Figures:
    """Counts are totals, rates are medians of the rounds' rates, and latencies are pooled."""
    completions = [completion for each in rounds for completion in each.completions]
    failures = [failure for each in rounds for failure in each.failures]
    seconds = np.array([each.seconds for each in rounds])
    tokens = np.array([sum(completion.output_tokens for completion in each.completions) for each in rounds])
    requests = np.array([len(each.completions) for each in rounds])
    examples = {failure.kind: failure.detail for failure in reversed(failures)}
    return Figures(
        seconds=float(seconds.sum()),
        completed_requests=len(completions),
        failed_requests=len(failures),
        output_tokens=int(tokens.sum()),
        output_tokens_per_second=float(np.median(tokens / seconds)),
        requests_per_second=float(np.median(requests / seconds)),
        first_token_seconds=_percentiles([each.first_token_seconds for each in completions]),
        inter_token_seconds=_percentiles(np.concatenate([[], *(each.inter_token_seconds for each in completions)])),
        failures=[
            FailureCount(kind, count, examples[kind])
            for kind, count in Counter(failure.kind for failure in failures).most_common()
        ],
    )


def _percentiles(samples: ArrayLike) -> Percentiles:
    """Nearest rank, so that each figure is a latency that was seen."""
    values = np.asarray(samples, dtype=np.float64)
    if not values.size:
        return Percentiles(None, None)
    return Percentiles(*np.percentile(values, [50, 99], method="inverted_cdf").tolist())
