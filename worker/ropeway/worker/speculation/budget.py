"""Decides how many of an iteration's guesses are worth their rows."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ropeway.worker.scheduling.cost import Work
from ropeway.worker.speculation.costs import IterationCosts
from ropeway.worker.speculation.proposal import Proposal

# The mean of speeds is the power mean with minus this exponent. The higher it is, the more the slowest count.
_POWER = 3


class _Row(NamedTuple):
    gain: float
    proposal: int
    position: int


class DraftBudget:
    """Maximises a mean of the speeds of an iteration's sequences, of which some may take no drafts.

    A sequence's speed is its expected tokens over the iteration's time. The mean leans towards the slowest, or those
    that guess well would gain at the cost of the others.
    """

    def __init__(self, costs: IterationCosts, work: Work, max_drafts: int, max_seconds: float) -> None:
        """`work` is that of the iteration without drafts."""
        self.drafter_seconds = 0.0  # A drafter adds the time that it has taken, if that is worth counting.
        self._costs = costs
        self._work = work
        self._max_seconds = max_seconds
        self._max_drafts = min(max_drafts, costs.max_drafts(work))
        self.plain_seconds = costs.seconds(work)

        # A guess with a lower chance cannot pay for its row. From 1 up, no guess can.
        self.min_chance = 1.0
        if 0 < self.plain_seconds < max_seconds:
            slowdown = costs.seconds(work, 1, work.context_tokens // work.sequences) / self.plain_seconds
            self.min_chance = min(slowdown, 2) ** work.sequences - 1

    @property
    def seconds_per_token(self) -> float:
        """The time of a token without drafts."""
        return self.plain_seconds / (self._work.sequences + self._work.prefill_tokens)

    @property
    def spare_seconds(self) -> float:
        """The most that a drafter may take to catch up. It keeps within the target, and at most doubles the gap."""
        return min(self.plain_seconds, self._max_seconds - self.plain_seconds)

    def choose(self, proposals: list[Proposal]) -> list[int]:
        """Return how many of each proposal's guesses to send as drafts."""
        counts = [0] * len(proposals)
        rows = _by_gain(proposals, {})
        if not rows:
            return counts
        values = self._values(rows, self.drafter_seconds)
        for row in rows[: values.index(max(values))]:
            counts[row.proposal] += 1
        return counts

    def would_gain(self, proposals: list[Proposal], next_chances: Mapping[Proposal, float], seconds: float) -> bool:
        """Return whether one more guess for some of the proposals, with these chances, is worth the time to make it."""
        without = self._values(_by_gain(proposals, {}), self.drafter_seconds)
        return max(self._values(_by_gain(proposals, next_chances), self.drafter_seconds + seconds)) > max(without)

    def seconds(self, drafts: int, draft_context: int, reread: int = 0, overhead: float = 0.0) -> float:
        """Predict the time with these drafts, if so many keys are read twice. It is infinite if they are too many."""
        work = self._work._replace(context_tokens=self._work.context_tokens + reread)
        seconds = self.drafter_seconds + overhead + self._costs.seconds(work, drafts, draft_context)
        return seconds if drafts <= self._max_drafts and seconds <= self._max_seconds else math.inf

    def value(self, gain: float, seconds: float) -> float:
        """Return the logarithm of the mean speed, given the sum of the drafts' gains and the iteration's time."""
        return -math.log1p(-gain / self._work.sequences) / _POWER - math.log(seconds)

    def _values(self, rows: list[_Row], drafter_seconds: float) -> list[float]:
        """Return the value with none of the rows, with one, with two, and so on."""
        values = [self.value(0, self.plain_seconds + drafter_seconds)]
        gain = 0.0
        draft_context = 0
        for count, row in enumerate(rows[: self._max_drafts], 1):
            gain += row.gain
            draft_context += row.position
            seconds = drafter_seconds + self._costs.seconds(self._work, count, draft_context)
            if seconds > self._max_seconds:
                break
            values.append(self.value(gain, seconds))
        return values


def draft_gain(expected_tokens: float, chance: float) -> float:
    """Return what a draft takes off the term in the mean of a sequence that expects so many tokens without it."""
    return float(expected_tokens**-_POWER - (expected_tokens + chance) ** -_POWER)


def _by_gain(proposals: list[Proposal], next_chances: Mapping[Proposal, float]) -> list[_Row]:
    """Return a row for each guess, the best first. A proposal's next guess always gains less."""
    rows = []
    for number, proposal in enumerate(proposals):
        chances = [*proposal.chances, next_chances[proposal]] if proposal in next_chances else proposal.chances
        expected_tokens = 1.0
        for position, chance in enumerate(chances, proposal.position + 1):
            rows.append(_Row(draft_gain(expected_tokens, chance), number, position))
            expected_tokens += chance
    return sorted(rows, reverse=True)
