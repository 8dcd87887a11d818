"""What the drafters that run a model share: each step makes one guess for every sequence, if that is likely to pay."""

import math
from bisect import bisect
from collections.abc import Callable

from ropeway.worker.scheduling.outputs import Result
from ropeway.worker.scheduling.plan import Plan
from ropeway.worker.speculation.acceptance import Guess
from ropeway.worker.speculation.budget import DraftBudget
from ropeway.worker.speculation.costs import RowCosts
from ropeway.worker.speculation.proposal import Proposal

# A guess's prior goes by the probability that the drafter's model gave it.
_LOGPROB_BOUNDS = tuple(map(math.log, (0.15, 0.3, 0.5, 0.7, 0.9)))
_PRIORS = (0.3, 0.45, 0.6, 0.75, 0.85, 0.95)
# After going without a step for the time of so many, half the timings are dropped. In the end a step is tried again.
_IDLE_STEPS = 500


class DraftSteps:
    """Runs and times a drafter's steps, and predicts from those timings whether the next is worth its time."""

    def __init__(self, max_positions: int, clock: Callable[[], float]) -> None:
        self.costs = RowCosts()
        self._max_positions = max_positions
        self._clock = clock
        self._idle_seconds = 0.0

    def worth_a_step(self, growing: list[Proposal], proposals: list[Proposal], budget: DraftBudget) -> list[Proposal]:
        """Return those of the growing proposals that should get one more guess."""
        next_chances = {
            each: chance
            for each in growing
            if not each.full
            and each.position + len(each.guesses) < self._max_positions
            and (chance := each.chance * each.acceptance.rate) >= budget.min_chance
        }
        seconds = self.costs.seconds(len(next_chances), sum(each.position for each in next_chances))
        return list(next_chances) if next_chances and budget.would_gain(proposals, next_chances, seconds) else []

    def note_iteration(self, has_steps: bool, budget: DraftBudget) -> None:
        """Keep count of the time for which no step has been worth running."""
        self._idle_seconds = 0.0 if has_steps else self._idle_seconds + budget.plain_seconds
        if self._idle_seconds > _IDLE_STEPS * self.costs.seconds(1, 0):
            self._idle_seconds = 0.0
            self.costs.drop_older_half()

    def run(
        self, launch: Callable[[Plan], Result], plan: Plan, proposals: list[Proposal], budget: DraftBudget
    ) -> list[Proposal]:
        """Run a plan, and return the proposals that it has added a guess to."""
        if not plan.tokens:
            return []  # The drafter's pool is full.
        began = self._clock()
        result = launch(plan)
        tokens = result.tokens()
        seconds = self._clock() - began
        self.costs.observe(plan.tokens, plan.work.context_tokens, 0, seconds)
        budget.drafter_seconds += seconds

        by_id = {each.sequence.id: each for each in proposals}
        grown = []
        for row, (sequence_id, token) in enumerate(zip(plan.sampling, tokens, strict=True)):
            prior = _PRIORS[bisect(_LOGPROB_BOUNDS, result.logprobs(row, 0).logprob)]
            if token >= 0 and by_id[sequence_id].add(Guess(token, prior)):
                grown.append(by_id[sequence_id])
        return grown
