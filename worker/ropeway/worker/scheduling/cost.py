"""An iteration's work, and its time as a linear function of that."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import mul
from typing import NamedTuple, Self

import numpy as np

_RIDGE = 1e-3  # What the timings cannot tell apart goes to the fixed cost.


class Work(NamedTuple):
    sequences: int
    prefill_tokens: int
    context_tokens: int  # Keys read, once for each sequence.
    prefill_pairs: int  # Of a prefill token and a key that it sees.

    @classmethod
    def of(cls, decodes: int, decode_context: int, chunks: Iterable[tuple[int, int]] = ()) -> Self:
        """A chunk is its first position and its length."""
        sequences, tokens, context, pairs = decodes, 0, decode_context, 0
        for start, length in chunks:
            sequences, tokens, context = sequences + 1, tokens + length, context + start
            pairs += length * start + length * (length + 1) // 2
        return cls(sequences, tokens, context, pairs)


@dataclass(slots=True)
class Totals:
    """Sums over a worker's iterations since it started, as in inference.proto."""

    iterations: int = 0
    busy_seconds: float = 0.0
    sequences: int = 0
    prefill_tokens: int = 0
    context_tokens: int = 0
    prefill_pairs: int = 0
    preemptions: int = 0

    def add(self, work: Work, seconds: float, preemptions: int) -> None:
        self.iterations += 1
        self.busy_seconds += seconds
        self.sequences += work.sequences
        self.prefill_tokens += work.prefill_tokens
        self.context_tokens += work.context_tokens
        self.prefill_pairs += work.prefill_pairs
        self.preemptions += preemptions


class CostModel(NamedTuple):
    fixed: float
    rates: tuple[float, ...]  # Seconds for a unit of each kind of work.

    def seconds(self, work: Work) -> float:
        return self.fixed + float(sum(map(mul, self.rates, work)))

    @classmethod
    def fit(cls, timings: Sequence[tuple[Work, float]]) -> Self:
        """Least squares on relative error, so that a stall counts for little, and with no negative cost."""
        rows = np.array([(1.0, *work, max(seconds, 1e-9)) for work, seconds in timings])
        rows = rows[:, :-1] / rows[:, -1:]
        units = np.maximum(np.linalg.norm(rows, axis=0), 1e-30)
        rows /= units
        gram, target = rows.T @ rows + np.diag([0.0] + [_RIDGE] * len(Work._fields)), rows.sum(axis=0)
        costs, kept = np.zeros(len(units)), list(range(len(units)))
        while (found := np.linalg.solve(gram[np.ix_(kept, kept)], target[kept])).min() < 0:
            del kept[found.argmin()]
        costs[kept] = found
        fixed, *rates = (costs / units).tolist()
        return cls(fixed, tuple(rates))
