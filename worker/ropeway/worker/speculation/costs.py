"""Predicts the time of a small batch from its rows, using the worker's own timings."""

from collections import deque

from ropeway.worker.scheduling.cost import CostModel, Timing

_TIMINGS = 256
_REFIT_INTERVAL = 16
# Rows are nearly free while a batch waits for its weights. From each of these counts on, they may cost more.
_KNEES = (2, 4, 6, 8, 16, 32, 64)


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
