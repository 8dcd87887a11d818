"""The batch policy that keeps the gap between tokens under a target, using the worker's own timings."""

import math
from bisect import bisect_right
from collections import OrderedDict, deque
from itertools import chain

from ropeway.worker.scheduling.batch_policy import BatchPolicy, split_budget
from ropeway.worker.scheduling.cost import CostModel, Timing, Work
from ropeway.worker.scheduling.sequence import Request, Sequence

_PREFILL_SHARE = 0.2  # Prefill gets this share of the target even when the decodes take all of it.
_LEAST_SHARE = 0.1  # Reading a long prompt's keys may take that whole share. Its tokens then get this much more.
_CHEAP_BATCH = 1.25  # A batch that costs at most this many times a lone decode is allowed, even over the target.
_GROWTH_TOKENS = 256  # A batch cannot shrink later, so it is judged with its sequences this much longer.

# The cost model is trusted only up to these multiples of the largest amounts that have been timed.
_MAX_SEQUENCES_STEP = 1.25
_MAX_TOKENS_STEP = 2
_MIN_TRUSTED = Work(sequences=1, prefill_tokens=4, context_tokens=0, prefill_pairs=0)

# Now and then a prefill budget is cut. If all were alike, the fit could not tell a token's cost from its context's.
_PROBE_INTERVAL = 20
_PROBE_DIVISOR = 3

_RECENT_TIMINGS = 32
_MAX_BUCKETS = 96
_TIMINGS_PER_BUCKET = 3
_MAX_BUCKET_AGE = 1024  # In iterations. An older timing may be from a period when the machine was slower.


class LatencyController(BatchPolicy):
    """Limits admissions and prefill so that each iteration is predicted to take no longer than the target.

    The prediction is a cost model, fitted to a few timings of every size of iteration that has run lately. It is then
    scaled by its error on the most recent iterations, which covers noise and drift.
    """

    def __init__(self, target_seconds: float) -> None:
        self._target = target_seconds
        self._model = CostModel(0.0, ())
        self._history = _TimingHistory()
        self._max_timed = _MIN_TRUSTED
        self._decode_correction = _Correction()  # For iterations that have only decodes.
        self._mixed_correction = _Correction()  # For those that have prefill as well.
        self._gaps: deque[float] = deque(maxlen=_RECENT_TIMINGS)
        self._budgets_given = 0

    def can_admit(self, request: Request, running: list[Sequence]) -> bool:
        """Return whether the running sequences leave time for a prefill, and the request could then decode too."""
        if not running:
            return True
        count = len(running)
        # A refusal would make a request of a higher class preempt, and a lack of timings is no reason for that.
        outranks = any(sequence.account.priority < request.scheduling.priority for sequence in running)
        if count > _MAX_SEQUENCES_STEP * self._max_timed.sequences and not outranks:
            return False

        context = sum(sequence.length_after(_GROWTH_TOKENS) for sequence in running)
        with_request = self._decode_seconds(count + 1, context + request.prefill_tokens)
        if with_request <= _CHEAP_BATCH * self._decode_seconds(1, context // count):
            return True
        limit = self._target / self._decode_correction.factor
        return with_request <= limit and self._decode_seconds(count, context) <= limit * (1 - _PREFILL_SHARE)

    def prefill_budget(self, budget: int, decode_positions: list[int], prefills: list[Sequence]) -> int:
        """Return the most prefill tokens with which the iteration meets the target."""
        if not decode_positions:
            return budget  # With no decodes, there is no gap to keep short.
        context = sum(decode_positions)

        def seconds_with(tokens: int) -> float:
            chunks = ((sequence.computed_tokens, size) for sequence, size in split_budget(tokens, prefills).items())
            return self._model.seconds(Work.of(len(decode_positions), context, chunks))

        limit = max(
            self._target / self._mixed_correction.factor,
            seconds_with(0) + _PREFILL_SHARE * self._target,
            seconds_with(1) + _LEAST_SHARE * self._target,
        )
        max_tokens = min(budget, _MAX_TOKENS_STEP * self._max_timed.prefill_tokens)
        tokens = 1 + bisect_right(range(2, max_tokens + 1), limit, key=seconds_with)

        self._budgets_given += 1
        if self._budgets_given % _PROBE_INTERVAL == 0:
            tokens = math.ceil(tokens / _PROBE_DIVISOR)
        if len(prefills) > 1:
            tokens = max(tokens, 2)  # A single token would go to the oldest prompt, and no other could pass it.
        return min(tokens, budget)

    def observe(self, work: Work, seconds: float, decodes: int) -> None:
        self._history.add(work, seconds)
        timings = self._history.timings()
        self._max_timed = Work(*map(max, _MIN_TRUSTED, *(each.work for each in timings)))
        if decodes:
            self._gaps.append(seconds)
            correction = self._mixed_correction if work.prefill_tokens else self._decode_correction
            correction.recent.append(Timing(work, seconds))

        self._model = CostModel.fit([*timings, *self._decode_correction.recent, *self._mixed_correction.recent])
        self._decode_correction.update(self._model)
        self._mixed_correction.update(self._model)

    def warning(self) -> str | None:
        if len(self._gaps) < _RECENT_TIMINGS:
            return None
        median_gap = sorted(self._gaps)[_RECENT_TIMINGS // 2]
        if median_gap <= self._target:
            return None
        return (
            f"--target-itl-ms is {1000 * self._target:g}, but it cannot be met: "
            f"iterations take {1000 * median_gap:.3g} ms"
        )

    def _decode_seconds(self, sequences: int, context_tokens: int) -> float:
        """Predict the time of a batch of decodes.

        The context is capped, because timings of short contexts say too little about long ones to refuse a request.
        """
        context_tokens = min(context_tokens, _MAX_TOKENS_STEP * self._max_timed.context_tokens)
        return self._model.seconds(Work.of(sequences, context_tokens))


class _TimingHistory:
    """Keeps the last few timings of each size of iteration, so that a common size does not crowd out the others.

    A bucket holds the iterations whose sequences, prefill tokens and context tokens round to the same powers of two.
    """

    def __init__(self) -> None:
        self._iterations = 0
        self._buckets: OrderedDict[tuple[int, ...], deque[Timing]] = OrderedDict()  # Least recently used first.
        self._last_used: dict[tuple[int, ...], int] = {}

    def add(self, work: Work, seconds: float) -> None:
        bucket = (work.sequences.bit_length(), work.prefill_tokens.bit_length(), work.context_tokens.bit_length())
        self._buckets.setdefault(bucket, deque(maxlen=_TIMINGS_PER_BUCKET)).append(Timing(work, seconds))
        self._buckets.move_to_end(bucket)
        self._iterations += 1
        self._last_used[bucket] = self._iterations
        self._forget_old_buckets()

    def timings(self) -> list[Timing]:
        return list(chain.from_iterable(self._buckets.values()))

    def _forget_old_buckets(self) -> None:
        while True:
            oldest = next(iter(self._buckets))
            age = self._iterations - self._last_used[oldest]
            if len(self._buckets) <= _MAX_BUCKETS and age <= _MAX_BUCKET_AGE:
                return
            del self._buckets[oldest]
            del self._last_used[oldest]


class _Correction:
    """Tracks how many times longer recent iterations took than the cost model predicts, at the 75th percentile."""

    def __init__(self) -> None:
        self.recent: deque[Timing] = deque(maxlen=_RECENT_TIMINGS)
        self.factor = 1.0

    def update(self, model: CostModel) -> None:
        ratios = sorted(seconds / model.seconds(work) for work, seconds in self.recent)
        if ratios:
            self.factor = ratios[(len(ratios) - 1) * 3 // 4]
