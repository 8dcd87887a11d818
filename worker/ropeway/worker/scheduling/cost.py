"""Measures the work in an iteration, and models its time as a linear function of that work."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import mul
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

_RIDGE = 1e-3  # Only the rates are penalised, so time that the timings cannot attribute goes to the fixed cost.


class Work(NamedTuple):
    """The amounts that an iteration's time depends on."""

    sequences: int
    prefill_tokens: int
    context_tokens: int  # The keys read from the cache, counted once for each sequence.
    prefill_pairs: int  # The pairs of a prefill token and a key that it attends to.

    @classmethod
    def of(cls, decodes: int, decode_context: int, chunks: Iterable[tuple[int, int]] = ()) -> Self:
        """Add up a batch. Each chunk is given as its first position and its length."""
        sequences = decodes
        prefill_tokens = 0
        context_tokens = decode_context
        prefill_pairs = 0
        for start, length in chunks:
            sequences += 1
            prefill_tokens += length
            context_tokens += start
            prefill_pairs += length * start + length * (length + 1) // 2
        return cls(sequences, prefill_tokens, context_tokens, prefill_pairs)


class Timing(NamedTuple):
    work: tuple[int, ...]  # A `Work`, or any other amounts that the time is linear in.
    seconds: float


@dataclass
class Totals:
    """Sums over a worker's iterations since it started, as in inference.proto."""

    iterations: int = 0
    busy_seconds: float = 0.0
    sequences: int = 0
    prefill_tokens: int = 0
    context_tokens: int = 0
    prefill_pairs: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    def add(self, work: Work, seconds: float, preemptions: int) -> None:
        self.iterations += 1
        self.busy_seconds += seconds
        self.sequences += work.sequences
        self.prefill_tokens += work.prefill_tokens
        self.context_tokens += work.context_tokens
        self.prefill_pairs += work.prefill_pairs
        self.preemptions += preemptions


class CostModel(NamedTuple):
    """Predicts an iteration's time as a fixed cost plus a rate for each amount of work."""

    fixed: float
    rates: tuple[float, ...]  # In seconds for each unit.

    def seconds(self, work: tuple[int, ...]) -> float:
        return self.fixed + float(sum(map(mul, self.rates, work)))

    @classmethod
    def fit(cls, timings: Sequence[Timing]) -> Self:
        table = np.array([(*work, seconds) for work, seconds in timings])
        return cls.fit_table(table[:, :-1], table[:, -1])

    @classmethod
    def fit_table(cls, amounts: NDArray[np.float64], seconds: NDArray[np.float64]) -> Self:
        """Fit by least squares on the relative error, so that a stall counts for little. No cost is negative."""
        rows = np.column_stack([np.ones(len(seconds)), amounts])
        rows /= np.maximum(seconds, 1e-9)[:, None]  # Each row is divided by its time, so that it should predict 1.
        scales = np.maximum(np.linalg.norm(rows, axis=0), 1e-30)
        rows /= scales
        gram = rows.T @ rows + np.diag([0.0] + [_RIDGE] * (len(scales) - 1))
        target = rows.sum(axis=0)

        # Drop the most negative term and solve again, until none is negative.
        terms = list(range(len(scales)))
        while True:
            solution = np.linalg.solve(gram[np.ix_(terms, terms)], target[terms])
            if not (solution < 0).any():
                break
            del terms[solution.argmin()]
        costs = np.zeros(len(scales))
        costs[terms] = solution
        fixed, *rates = (costs / scales).tolist()
        return cls(fixed, tuple(rates))
