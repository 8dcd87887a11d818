"""Predicts what drafts add to the time of an iteration, using the worker's own timings."""

from collections import deque
from typing import Protocol

from ropeway.worker.scheduling.cost import CostModel, Timing, Work

_TIMINGS = 256
_REFIT_INTERVAL = 16
# Rows are nearly free while a batch waits for its weights. From each of these counts on, they may cost more.
_KNEES = (2, 4, 6, 8, 16, 32, 64)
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


class RowCosts:
    """A model of a batch's time, by its rows and by the keys that they attend to.

    Time that the timings cannot attribute counts as fixed. So drafts that have not been timed lately look free, and a
    few are tried.
    """

    def __init__(self) -> None:
        self.most_rows = 0  # Among the timings that the model was fitted to.
        self._timings: deque[Timing] = deque(maxlen=_TIMINGS)
        self._model = CostModel(0.0, ())
        self._rows_seen: set[int] = set()
        self._first_trials: dict[int, Timing] = {}  # By rows.
        self._until_refit = 0

    def seconds(self, rows: int, context: int, draft_context: int = 0) -> float:
        """It is 0 while there are no timings."""
        return self._model.seconds(_amounts(rows, context, draft_context))

    def observe(self, rows: int, context: int, draft_context: int, seconds: float) -> None:
        if rows not in self._rows_seen:  # The first run of a size also records it, which later runs do not.
            self._rows_seen.add(rows)
            return
        timing = Timing(_amounts(rows, context, draft_context), seconds)
        if rows > self.most_rows > 0:  # One stall would make drafts look dear, so a trial is the faster of two.
            first = self._first_trials.pop(rows, None)
            if first is None:
                self._first_trials[rows] = timing
                return
            timing = min(first, timing, key=lambda each: each.seconds)
        self._timings.append(timing)
        self._until_refit -= 1
        if self._until_refit <= 0 or rows > self.most_rows:
            self._refit()

    def drop_older_half(self) -> None:
        for _ in range(-(-len(self._timings) // 2)):
            self._timings.popleft()
        self._refit()

    def _refit(self) -> None:
        self._until_refit = min(_REFIT_INTERVAL, len(self._timings) // 4)
        self._model = CostModel.fit(self._timings) if self._timings else CostModel(0.0, ())
        self.most_rows = max((timing.work[0] for timing in self._timings), default=0)


def _amounts(rows: int, context: int, draft_context: int) -> tuple[int, ...]:
    """A draft's keys have a rate of their own, since it shares the reading of them with its sequence's decode."""
    return rows, context, draft_context, *[max(0, rows - knee) for knee in _KNEES]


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
        self._until_refit = 0

    def max_drafts(self, work: Work) -> int:
        return _tokens(work)

    def seconds(self, work: Work, drafts: int = 0, draft_context: int = 0) -> float:
        return self._model.seconds(work) * (1 + drafts / _tokens(work))

    def observe(self, work: Work, drafts: int, draft_context: int, seconds: float) -> None:
        self._timings.append(Timing(work, seconds / (1 + drafts / _tokens(work))))
        self._until_refit -= 1
        if self._until_refit <= 0:
            self._until_refit = min(_REFIT_INTERVAL, len(self._timings))
            self._model = CostModel.fit(self._timings)


def _tokens(work: Work) -> int:
    """Count a batch's tokens. Each chunk adds one too many, which matters little."""
    return work.sequences + work.prefill_tokens
