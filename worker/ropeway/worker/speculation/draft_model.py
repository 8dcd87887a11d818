"""The drafter that runs a small model. It draws with the request's seed, so it often draws what the target will."""

import math
from bisect import bisect
from collections.abc import Callable

from ropeway.worker.engine import Runner
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Plan
from ropeway.worker.scheduling.sequence import Sequence
from ropeway.worker.speculation.acceptance import Guess
from ropeway.worker.speculation.budget import DraftBudget
from ropeway.worker.speculation.costs import RowCosts
from ropeway.worker.speculation.draft_cache import DraftCache
from ropeway.worker.speculation.proposal import Proposal

# A guess's prior goes by the probability that the small model gave it.
_LOGPROB_BOUNDS = tuple(map(math.log, (0.15, 0.3, 0.5, 0.7, 0.9)))
_PRIORS = (0.3, 0.45, 0.6, 0.75, 0.85, 0.95)
_FIRST_CHUNK_TOKENS = 16
# After going without a step for the time of so many, half the timings are dropped. In the end a step is tried again.
_IDLE_STEPS = 500


class DraftModel:
    """Runs steps of the small model, each a guess for every sequence, for as long as another is expected to pay."""

    def __init__(
        self,
        runner: Runner,
        limits: Limits,
        vocab_size: int,
        max_positions: int,
        clock: Callable[[], float],
        prefix_cache: bool = True,
    ) -> None:
        self._runner = runner
        self._max_tokens = limits.max_num_batched_tokens
        self._max_positions = max_positions
        self._clock = clock
        self._cache = DraftCache(limits, vocab_size, prefix_cache)
        self._costs = RowCosts()
        self._idle_seconds = 0.0

    def propose(self, proposals: list[Proposal], budget: DraftBudget) -> None:
        sizes = self._first_step(proposals, budget)
        if not sizes:
            return
        growing = self._step(self._cache.plan_chunks(sizes), proposals, budget)
        while stepping := self._worth_a_step(growing, proposals, budget):
            plan = self._cache.plan_decodes({each.sequence: each.guesses[-1].token for each in stepping})
            growing = self._step(plan, stepping, budget)

    def preview(self, proposals: list[Proposal], budget: DraftBudget) -> bool:
        return bool(self._first_step(proposals, budget))

    def forget(self, sequence: Sequence) -> None:
        self._cache.forget(sequence)

    def _first_step(self, proposals: list[Proposal], budget: DraftBudget) -> dict[Sequence, int]:
        """Return the sizes of the chunks that are worth running, and keep count of the time for which none has been."""
        sizes = self._chunk_sizes(self._worth_a_step(proposals, proposals, budget), budget)
        self._idle_seconds = 0.0 if sizes else self._idle_seconds + budget.plain_seconds
        if self._idle_seconds > _IDLE_STEPS * self._costs.seconds(1, 0):
            self._idle_seconds = 0.0
            self._costs.drop_older_half()
        return sizes

    def _worth_a_step(self, growing: list[Proposal], proposals: list[Proposal], budget: DraftBudget) -> list[Proposal]:
        """Return those of the growing proposals that should get one more guess."""
        next_chances = {
            each: chance
            for each in growing
            if not each.full
            and each.position + len(each.guesses) < self._max_positions
            and (chance := each.chance * each.acceptance.rate) >= budget.min_chance
        }
        seconds = self._costs.seconds(len(next_chances), sum(each.position for each in next_chances))
        return list(next_chances) if next_chances and budget.would_gain(proposals, next_chances, seconds) else []

    def _chunk_sizes(self, proposals: list[Proposal], budget: DraftBudget) -> dict[Sequence, int]:
        """Share out the first step's tokens, first to the sequences that lack the fewest.

        One that is far behind catches up over several iterations, and only if it has enough left to write to repay it.
        """
        counts = {each: self._cache.missing_tokens(each.sequence) for each in proposals}
        missing = {each: count for each, count in counts.items() if count is not None}
        context = sum(each.position for each in proposals)
        tokens_left = self._affordable_tokens(len(proposals), context, budget)
        one_row = self._costs.seconds(1, 0)
        sizes = {}
        for proposal in sorted(missing, key=missing.__getitem__):
            saving = budget.seconds_per_token * proposal.tokens_left * proposal.acceptance.rate / 2
            if tokens_left and self._costs.seconds(missing[proposal], 0) - one_row <= saving:
                sizes[proposal.sequence] = min(missing[proposal], tokens_left)
                tokens_left -= sizes[proposal.sequence]
        return sizes

    def _affordable_tokens(self, sequences: int, context: int, budget: DraftBudget) -> int:
        """Return the size of the largest first step that the budget allows, up to twice one that has been timed."""
        tokens = max(1, sequences)
        most = min(self._max_tokens, max(_FIRST_CHUNK_TOKENS, 2 * self._costs.most_rows))
        while 2 * tokens <= most and self._costs.seconds(2 * tokens, context) <= budget.spare_seconds:
            tokens *= 2
        return tokens

    def _step(self, plan: Plan, proposals: list[Proposal], budget: DraftBudget) -> list[Proposal]:
        """Run a plan, and return the proposals that it has added a guess to."""
        if not plan.tokens:
            return []  # The draft model's pool is full.
        began = self._clock()
        result = self._runner.launch(plan)
        tokens = result.tokens()
        seconds = self._clock() - began
        self._costs.observe(plan.tokens, plan.work.context_tokens, 0, seconds)
        budget.drafter_seconds += seconds

        by_id = {each.sequence.id: each for each in proposals}
        grown = []
        for row, (sequence_id, token) in enumerate(zip(plan.sampling, tokens, strict=True)):
            prior = _PRIORS[bisect(_LOGPROB_BOUNDS, result.logprobs(row, 0).logprob)]
            if token >= 0 and by_id[sequence_id].add(Guess(token, prior)):
                grown.append(by_id[sequence_id])
        return grown
