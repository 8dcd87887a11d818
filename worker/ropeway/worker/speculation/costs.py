"""Predicts what drafts add to the time of an iteration, using the worker's own timings."""

import math
from collections import Counter, deque
from collections.abc import Collection
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ropeway.worker.scheduling.cost import CostModel, Timing, Work

_TIMINGS = 512
_REFIT_INTERVAL = 128
_NEIGHBOURS = 6  # On each side of a timing.
_MAX_ERROR = 0.25  # In logarithms. More than this is a stall.
# Rows are nearly free while a batch waits for its weights. From each of these counts on, they may cost more.
_KNEES = (0, 2, 4, 6, 8, 16, 32, 64)
# The drafts may bring an iteration to this many rows more than have been timed, or to this share more.
_UNTIMED_ROWS = 4
_UNTIMED_SHARE = 0.25


class IterationCosts(Protocol):
    """In each method, `work` is that of the iteration without its drafts."""

    def max_drafts(self, work: Work) -> int:
        """Return the most drafts for which the prediction can be trusted."""

    def seconds(self, work: Work, drafts: int = 0, draft_context: int = 0) -> float:
        """Predict the time with so many drafts, which attend to so many keys. It is 0 while there are no timings."""

    def observe(self, work: Work, drafts: int, draft_context: int, seconds: float) -> None: ...


class _RowTiming(NamedTuple):
    rows: int
    context: int
    draft_context: int
    seconds: float


class RowCosts:
    """A model of a batch's time, by its rows and by the keys that they attend to.

    Time that the timings cannot attribute counts as fixed. So drafts that have not been timed lately look free, and a
    few are tried. The model is fitted only when it is asked for a prediction.
    """

    def __init__(self) -> None:
        self._timings: deque[_RowTiming] = deque(maxlen=_TIMINGS)
        self._fit = _RowFit([])
        self._rows_seen: set[int] = set()
        self._first_trials: dict[int, _RowTiming] = {}  # By rows.
        self._until_refit = 1
        self._unfitted_drafts: Counter[int] = Counter()  # By rows, the timings with drafts since the last fit.
        self.most_rows = 0  # The most that have been timed lately.

    def seconds(self, rows: int, context: int, draft_context: int = 0) -> float:
        """It is 0 while there are no timings."""
        if self._until_refit <= 0:
            self._refit()
        return self._fit.seconds(rows, context, draft_context)

    def observe(self, rows: int, context: int, draft_context: int, seconds: float) -> None:
        if rows not in self._rows_seen:  # The first run of a size also records it, which later runs do not.
            self._rows_seen.add(rows)
            return
        timing = _RowTiming(rows, context, draft_context, seconds)
        if rows > self.most_rows > 0:  # One stall would make drafts look dear, so a trial is the faster of two.
            first = self._first_trials.pop(rows, None)
            if first is None:
                self._first_trials[rows] = timing
                return
            timing = min(first, timing, key=lambda each: each.seconds)
        self._timings.append(timing)
        self._until_refit -= 1
        if rows > self.most_rows:
            self.most_rows = rows
            self._until_refit = 0
        if draft_context:  # A size that the fit knows little of may be chosen only because it looks too cheap.
            self._unfitted_drafts[rows] += 1
            if self._unfitted_drafts[rows] > self._fit.timings_by_rows.get(rows, 0) + 1:
                self._until_refit = 0

    def drop_older_half(self) -> None:
        for _ in range(-(-len(self._timings) // 2)):
            self._timings.popleft()
        self._refit()

    def _refit(self) -> None:
        self._until_refit = min(_REFIT_INTERVAL, 1 + len(self._timings) // 4)
        self._unfitted_drafts.clear()
        self._fit = _RowFit(self._timings)
        self.most_rows = max(self._fit.timings_by_rows, default=0)


class _RowFit:
    """A linear model, and a factor for each number of rows, since a kernel's time rises in steps with its tiles."""

    def __init__(self, timings: Collection[_RowTiming]) -> None:
        self.timings_by_rows: dict[int, int] = {}
        self._factors: dict[int, float] = {}
        self._seconds_by_rows: dict[int, float] = {}  # Without any keys. It is filled on demand.
        self._model = CostModel(0.0, (0.0, 0.0))
        if not timings:
            return
        table = np.fromiter(chain.from_iterable(timings), float).reshape(len(timings), -1)
        rows, keys, seconds = table[:, 0].astype(int), table[:, 1:3], np.maximum(table[:, 3], 1e-9)
        amounts = np.hstack([keys, np.maximum(0, rows[:, None] - np.array(_KNEES))])
        self._model = CostModel.fit_table(amounts, seconds)

        # The machine's speed drifts, so each timing's error is taken relative to those of its neighbours.
        errors = np.log(seconds / (self._model.fixed + amounts @ self._model.rates))
        padded = np.pad(errors, _NEIGHBOURS, "reflect")
        errors -= np.median(sliding_window_view(padded, 2 * _NEIGHBOURS + 1), axis=1)
        counts = np.bincount(rows)
        means = np.bincount(rows, errors.clip(-_MAX_ERROR, _MAX_ERROR)) / (counts + 1)
        for size in np.flatnonzero(counts).tolist():
            self.timings_by_rows[size] = int(counts[size])
            self._factors[size] = math.exp(means[size])

    def seconds(self, rows: int, context: int, draft_context: int) -> float:
        """A draft's keys have a rate of their own, since it shares the reading of them with its sequence's decode."""
        if rows not in self._seconds_by_rows:
            self._seconds_by_rows[rows] = self._model.seconds((0, 0, *[max(0, rows - knee) for knee in _KNEES]))
        rates = self._model.rates
        seconds = self._seconds_by_rows[rows] + rates[0] * context + rates[1] * draft_context
        return seconds * self._factors.get(rows, 1.0)


class DecodeCosts:
    """The `IterationCosts` of iterations that have no prefill."""

    def __init__(self) -> None:
        self._rows = RowCosts()

    def max_drafts(self, work: Work) -> int:
        timed_rows = max(work.sequences, self._rows.most_rows)
        return timed_rows + max(_UNTIMED_ROWS, int(_UNTIMED_SHARE * timed_rows)) - work.sequences

    def seconds(self, work: Work, drafts: int = 0, draft_context: int = 0) -> float:
        return self._rows.seconds(work.sequences + drafts, work.context_tokens, draft_context)

    def observe(self, work: Work, drafts: int, draft_context: int, seconds: float) -> None:
        self._rows.observe(work.sequences + drafts, work.context_tokens, draft_context, seconds)


class PrefillCosts:
    """The `IterationCosts` of iterations that have prefill, where a draft is taken to cost as much as the mean token.

    A fit could not learn that cost: beside a full chunk, a draft adds no time but takes the place of a prompt's token.
    """

    def __init__(self) -> None:
        self._timings: deque[Timing] = deque(maxlen=_TIMINGS)
        self._model = CostModel(0.0, ())
        self._until_refit = 1

    def max_drafts(self, work: Work) -> int:
        return _tokens(work)

    def seconds(self, work: Work, drafts: int = 0, draft_context: int = 0) -> float:
        if self._until_refit <= 0:
            self._until_refit = min(_REFIT_INTERVAL, len(self._timings))
            self._model = CostModel.fit(self._timings)
        return self._model.seconds(work) * (1 + drafts / _tokens(work))

    def observe(self, work: Work, drafts: int, draft_context: int, seconds: float) -> None:
        self._timings.append(Timing(work, seconds / (1 + drafts / _tokens(work))))
        self._until_refit -= 1


def _tokens(work: Work) -> int:
    """Count a batch's tokens. Each chunk adds one too many, which matters little."""
    return work.sequences + work.prefill_tokens
