"""Chooses each iteration's drafts, and learns from what became of them."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

from ropeway.worker.scheduling.cost import Work
from ropeway.worker.scheduling.drafts import Choice, PlanStep
from ropeway.worker.scheduling.plan import Plan
from ropeway.worker.scheduling.sequence import Key, Request, Sequence
from ropeway.worker.speculation.acceptance import Acceptance, Guess
from ropeway.worker.speculation.branches import Branches
from ropeway.worker.speculation.budget import DraftBudget
from ropeway.worker.speculation.costs import DecodeCosts, IterationCosts, PrefillCosts
from ropeway.worker.speculation.pacing import SearchPacing
from ropeway.worker.speculation.proposal import Proposal

_FORCED_PRIOR = 0.9  # A grammar forces text, which the model may cut into other tokens.
_TARGET_SHARE = 0.85  # Drafts may fill this share of the target for the gap between tokens. The rest is for noise.


class Drafter(Protocol):
    def propose(self, proposals: list[Proposal], budget: DraftBudget, plan_step: PlanStep) -> None:
        """Add guesses to the proposals, or replace a proposal with its `alternative`. No output depends on them."""

    def preview(self, proposals: list[Proposal], budget: DraftBudget) -> bool:
        """Return whether guesses would probably pay once the token in flight is known. No model may be run for this."""

    def forget(self, sequence: Sequence) -> None:
        """Drop what is kept for a sequence that has left the batch."""


class Lookahead(Protocol):
    """A request's grammar, as it stands after the committed tokens and those that have been taken."""

    def allows(self, token: int) -> bool: ...

    def forced_token(self) -> int | None:
        """Return the longest token of the only text that can come next, if there is such a text."""

    def take(self, token: int) -> bool:
        """Compute the mask that follows a token. Return False if it cannot be a draft, and then take no more."""


class Grammars(Protocol):
    def look_ahead(self, key: Key) -> Lookahead:
        """Start on the masks for a masked request's drafts in the next plan."""


class Speculator:
    """The scheduler's `Speculation`. It needs `grammars` only for masked requests."""

    def __init__(
        self,
        drafter: Drafter,
        grammars: Grammars | None = None,
        target_seconds: float = math.inf,
        branches: Branches | None = None,
        pacing: SearchPacing | None = None,
    ) -> None:
        self.wants_drafts = False
        self._drafter = drafter
        self._grammars = grammars
        self._branches = branches
        self._pacing = pacing
        self._max_seconds = _TARGET_SHARE * target_seconds
        self._decode_costs = DecodeCosts()
        self._prefill_costs = PrefillCosts()
        self._acceptance: defaultdict[int, Acceptance] = defaultdict(Acceptance)  # By sequence id.
        self._proposals: list[Proposal] = []  # Their first guesses are for the tokens of the oldest plan in flight.
        self._drafter_seconds = 0.0

    def choose_drafts(
        self,
        sequences: list[Sequence],
        work: Work,
        max_drafts: int,
        allocate: Callable[[Sequence, int], bool],
        plan_step: PlanStep,
    ) -> dict[Sequence, Choice]:
        self.wants_drafts = False
        if self._pacing:
            sequences = self._pacing.select(sequences)
        if not sequences:
            return {}
        budget = DraftBudget(self._costs_for(work), work, max_drafts, self._max_seconds)
        if budget.min_chance >= 1:
            return {}
        proposals = [Proposal(sequence, self._acceptance[sequence.id], allocate) for sequence in sequences]
        self._drafter.propose(proposals, budget, plan_step)
        for proposal in proposals:
            if proposal.sequence.request.sampling.masked:
                self._apply_grammar(proposal)
        self._proposals = proposals
        self._drafter_seconds = budget.drafter_seconds
        counts = budget.choose(proposals)
        self.wants_drafts = any(counts)
        drafts = {each: count for each, count in zip(proposals, counts, strict=True) if count}
        if drafts and self._branches and (chosen := self._branches.choose(drafts, work, budget)):
            return chosen
        return {each.sequence: Choice(each.tokens[:count], []) for each, count in drafts.items()}

    def preview(self, sequences: list[Sequence], work: Work, max_drafts: int) -> None:
        self.wants_drafts = False
        budget = DraftBudget(self._costs_for(work), work, max_drafts, self._max_seconds)
        if self._proposals or budget.min_chance >= 1:
            return  # Any proposals are for this same text, and were not worth sending.
        self._proposals = [Proposal(each, self._acceptance[each.id], lambda *_: True) for each in sequences]
        self.wants_drafts = self._drafter.preview(self._proposals, budget) or any(map(self._has_forced_text, sequences))

    def observe(self, plan: Plan, seconds: float) -> float:
        for proposal in self._proposals:
            proposal.learn()
        if self._pacing:
            self._pacing.observe(self._proposals, plan.drafts, seconds)
        if self._branches:
            seconds = self._branches.observe(seconds)
        seconds -= self._drafter_seconds
        self._proposals = []
        self._drafter_seconds = 0.0
        if not plan.decodes:
            return seconds

        costs = self._costs_for(plan.work)
        draft_context = plan.draft_context
        costs.observe(plan.work, plan.drafts, draft_context, seconds)
        if not plan.drafts:
            return seconds
        return seconds * costs.seconds(plan.work) / costs.seconds(plan.work, plan.drafts, draft_context)

    def forget(self, sequence: Sequence) -> None:
        self._acceptance.pop(sequence.id, None)
        self._drafter.forget(sequence)

    def _costs_for(self, work: Work) -> IterationCosts:
        return self._prefill_costs if work.prefill_tokens else self._decode_costs

    def _look_ahead(self, request: Request) -> Lookahead:
        assert self._grammars is not None
        return self._grammars.look_ahead(request.key)

    def _has_forced_text(self, sequence: Sequence) -> bool:
        return sequence.request.sampling.masked and self._look_ahead(sequence.request).forced_token() is not None

    def _apply_grammar(self, proposal: Proposal) -> None:
        """Keep the guesses as far as the grammar allows them, and go on with the text that it forces."""
        grammar = self._look_ahead(proposal.sequence.request)
        guesses = iter(proposal.take_guesses())
        while not proposal.full:
            guess = next(guesses, None)
            if guess is None or not grammar.allows(guess.token):
                guess = None
                guesses = iter([])
            forced = grammar.forced_token()
            if forced is not None and (guess is None or guess.token == forced):
                guess = Guess(forced, _FORCED_PRIOR)
            if guess is None or not grammar.take(guess.token) or not proposal.add(guess):
                break
