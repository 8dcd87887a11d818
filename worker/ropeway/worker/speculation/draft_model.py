"""The drafter that runs a small model. It draws with the request's seed, so it often draws what the target will."""

from collections.abc import Callable

from ropeway.worker.engine import Runner
from ropeway.worker.scheduling.drafts import PlanStep
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.sequence import Sequence
from ropeway.worker.speculation.budget import DraftBudget
from ropeway.worker.speculation.draft_cache import DraftCache
from ropeway.worker.speculation.proposal import Proposal
from ropeway.worker.speculation.steps import DraftSteps

_FIRST_CHUNK_TOKENS = 16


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
        self._cache = DraftCache(limits, vocab_size, prefix_cache)
        self._steps = DraftSteps(max_positions, clock)
        self._costs = self._steps.costs

    def propose(self, proposals: list[Proposal], budget: DraftBudget, plan_step: PlanStep) -> None:
        sizes = self._first_step(proposals, budget)
        if not sizes:
            return
        growing = self._steps.run(self._runner.launch, self._cache.plan_chunks(sizes), proposals, budget)
        while stepping := self._steps.worth_a_step(growing, proposals, budget):
            plan = self._cache.plan_decodes({each.sequence: each.guesses[-1].token for each in stepping})
            growing = self._steps.run(self._runner.launch, plan, stepping, budget)

    def preview(self, proposals: list[Proposal], budget: DraftBudget) -> bool:
        return bool(self._first_step(proposals, budget))

    def forget(self, sequence: Sequence) -> None:
        self._cache.forget(sequence)

    def _first_step(self, proposals: list[Proposal], budget: DraftBudget) -> dict[Sequence, int]:
        """Return the sizes of the chunks that are worth running."""
        sizes = self._chunk_sizes(self._steps.worth_a_step(proposals, proposals, budget), budget)
        self._steps.note_iteration(bool(sizes), budget)
        return sizes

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
