"""Chooses each iteration's drafts, and learns from what became of them."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

from ropeway.worker.scheduling.plan import Plan
from ropeway.worker.scheduling.sequence import Key, Sequence
from ropeway.worker.speculation.acceptance import Acceptance, Guess
from ropeway.worker.speculation.budget import DraftBudget
from ropeway.worker.speculation.costs import RowCosts
from ropeway.worker.speculation.proposal import Proposal

_FORCED_PRIOR = 0.9  # A grammar forces text, which the model may cut into other tokens.
_TARGET_SHARE = 0.85  # Drafts may fill this share of the target for the gap between tokens. The rest is for noise.


class Drafter(Protocol):
    def propose(self, proposals: list[Proposal], budget: DraftBudget) -> None:
        """Add guesses to the proposals. They decide only how fast the output comes, never what it is."""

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
    def __init__(self, drafter: Drafter, max_rows: int, target_seconds: float = math.inf) -> None:
        self.grammars: Grammars | None = None  # It must be set before a masked request is submitted.
        self.drafter = drafter
        self._max_rows = max_rows
        self._max_seconds = _TARGET_SHARE * target_seconds
        self._costs = RowCosts()
        self._acceptance: defaultdict[int, Acceptance] = defaultdict(Acceptance)  # By sequence id.
        self._proposals: list[Proposal] = []  # Those of the plan in flight.
        self._drafter_seconds = 0.0

    def choose_drafts(
        self, plan: Plan, sequences: list[Sequence], allocate: Callable[[Sequence, int], bool]
    ) -> dict[Sequence, list[int]]:
        """Return drafts for these sequences, which are among the plan's decodes. No other plan may be in flight."""
        decodes = len(plan.decode_slots)
        budget = DraftBudget(self._costs, decodes, sum(plan.decode_positions), self._max_rows, self._max_seconds)
        if budget.min_chance >= 1:
            return {}
        proposals = [Proposal(sequence, self._acceptance[sequence.id], allocate) for sequence in sequences]
        self.drafter.propose(proposals, budget)
        for proposal in proposals:
            if proposal.sequence.request.sampling.masked:
                self._apply_grammar(proposal)
        self._proposals = proposals
        self._drafter_seconds = budget.drafter_seconds
        counts = budget.choose(proposals)
        return {proposal.sequence: proposal.tokens[:count] for proposal, count in zip(proposals, counts, strict=True)}

    def observe(self, plan: Plan, seconds: float) -> float:
        """Learn from a committed plan. Return the time that it would have taken without speculation."""
        if plan.chunks:
            return seconds
        for proposal in self._proposals:
            proposal.acceptance.learn(proposal.guesses, proposal.sequence.tokens_from(proposal.position + 1))
        seconds -= self._drafter_seconds
        self._proposals = []
        self._drafter_seconds = 0.0

        rows = len(plan.decode_slots)
        draft_context = plan.draft_context
        context = sum(plan.decode_positions) - draft_context
        self._costs.observe(rows, context, draft_context, seconds)
        if not plan.drafts:
            return seconds
        plain_seconds = self._costs.seconds(rows - len(plan.drafts), context)
        return seconds * plain_seconds / self._costs.seconds(rows, context, draft_context)

    def forget(self, sequence: Sequence) -> None:
        self._acceptance.pop(sequence.id, None)
        self.drafter.forget(sequence)

    def _apply_grammar(self, proposal: Proposal) -> None:
        """Keep the guesses as far as the grammar allows them, and go on with the text that it forces."""
        assert self.grammars is not None
        grammar = self.grammars.look_ahead(proposal.sequence.request.key)
        guesses = iter(proposal.take_guesses())
        while not proposal.full:
            guess = next(guesses, None)
            if guess is None or not grammar.allows(guess.token):
                guess, guesses = None, iter([])
            forced = grammar.forced_token()
            if forced is not None and (guess is None or guess.token == forced):
                guess = Guess(forced, _FORCED_PRIOR)
            if guess is None or not grammar.take(guess.token) or not proposal.add(guess):
                break
