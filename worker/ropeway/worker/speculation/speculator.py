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


class Grammars(Protocol):
    """The grammars of the masked requests, each as it stands after the request's committed tokens."""

    def forced_tokens(self, key: Key) -> list[int]:
        """Return tokens for the only text that can come next."""

    def count_allowed(self, key: Key, tokens: list[int]) -> int:
        """Return how many of the first tokens can come next."""

    def prepare_drafts(self, key: Key, tokens: list[int]) -> int:
        """Compute the masks that follow each of these drafts, for the next plan. Return how many have one."""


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

        drafts = {}
        for proposal, count in zip(proposals, budget.choose(proposals), strict=True):
            request = proposal.sequence.request
            if count and request.sampling.masked:
                assert self.grammars is not None
                count = self.grammars.prepare_drafts(request.key, proposal.tokens[:count])
            drafts[proposal.sequence] = proposal.tokens[:count]
        return drafts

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
        """Drop the guesses that the grammar rules out. Guess the text that it forces, if that promises more."""
        assert self.grammars is not None
        key = proposal.sequence.request.key
        if proposal.guesses:
            proposal.truncate(self.grammars.count_allowed(key, proposal.tokens))
        forced = self.grammars.forced_tokens(key)
        if not forced:
            return
        if proposal.tokens[: len(forced)] == forced:  # The drafter agrees, and may know what comes after.
            later = proposal.guesses[len(forced) :]
        elif sum(proposal.chances) < len(forced):
            later = []
        else:
            return
        proposal.truncate(0)
        for guess in [*(Guess(token, _FORCED_PRIOR) for token in forced), *later]:
            if not proposal.add(guess):
                break
