"""The drafter that asks the model's own multi-token head, unless lookup already has a likelier guess."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Protocol

from ropeway.worker.scheduling.drafts import PlanStep
from ropeway.worker.scheduling.outputs import Result
from ropeway.worker.scheduling.plan import Plan, Span
from ropeway.worker.scheduling.sequence import Sequence
from ropeway.worker.speculation.acceptance import Acceptance
from ropeway.worker.speculation.budget import DraftBudget
from ropeway.worker.speculation.lookup import Lookup
from ropeway.worker.speculation.proposal import Proposal
from ropeway.worker.speculation.steps import DraftSteps

_COPYING_CHANCE = 0.8  # From here on lookup's guesses are kept however good the head is, since they take no time.


class Guesser(Protocol):
    def launch_guess(self, plan: Plan, first: bool) -> Result:
        """Start on a guess for each decode. Its span starts two positions before the token that is guessed."""


class HeadDrafter:
    """Gives each sequence the head's guesses or lookup's, whichever promise more tokens.

    The two are right at different rates, so each has an `Acceptance` of its own, which learns even when it loses.
    """

    def __init__(
        self, runner: Guesser, max_positions: int, clock: Callable[[], float], keep_answers: bool = True
    ) -> None:
        self._runner = runner
        self._lookup = Lookup(keep_answers)
        self._steps = DraftSteps(max_positions, clock)
        # These are by sequence id.
        self._acceptance: defaultdict[int, Acceptance] = defaultdict(Acceptance)
        self._losers: dict[int, Proposal] = {}

    def propose(self, proposals: list[Proposal], budget: DraftBudget, plan_step: PlanStep) -> None:
        self._learn_from_losers()
        self._lookup.propose(proposals, budget)
        rivals = self._rivals(proposals)
        hopeful = {each: own for each, own in rivals.items() if own.acceptance.rate > _first_chance(each)}
        candidates = [hopeful.get(each, each) for each in proposals]
        stepping = self._first_step(list(hopeful.values()), candidates, budget)
        first = True
        while stepping:
            spans = [Span(each.sequence.slot, _start(each), sequence=each.sequence.id) for each in stepping]
            launch = partial(self._runner.launch_guess, first=first)
            growing = self._steps.run(launch, plan_step(spans), stepping, budget)
            stepping = self._steps.worth_a_step(growing, candidates, budget)
            first = False

        for number, of_lookup in enumerate(proposals):
            if of_head := rivals.get(of_lookup):
                loser, winner = sorted([of_head, of_lookup], key=lambda each: sum(each.chances))
                proposals[number] = winner
                self._losers[loser.sequence.id] = loser

    def preview(self, proposals: list[Proposal], budget: DraftBudget) -> bool:
        self._learn_from_losers()
        if self._lookup.preview(proposals, budget):
            return True
        own = [self._empty_beside(each) for each in proposals]
        self._losers = {each.sequence.id: each for each in own}  # With no guesses, their rates recover.
        return bool(self._first_step(own, own, budget))

    def forget(self, sequence: Sequence) -> None:
        self._lookup.forget(sequence)
        self._acceptance.pop(sequence.id, None)
        self._losers.pop(sequence.id, None)

    def _learn_from_losers(self) -> None:
        """The speculator does the same for the winners."""
        for proposal in self._losers.values():
            proposal.learn()
        self._losers.clear()

    def _rivals(self, proposals: list[Proposal]) -> dict[Proposal, Proposal]:
        """Return an empty proposal for the head beside each of lookup's that does not look like copying."""
        return {each: self._empty_beside(each) for each in proposals if _first_chance(each) < _COPYING_CHANCE}

    def _empty_beside(self, proposal: Proposal) -> Proposal:
        return proposal.alternative(self._acceptance[proposal.sequence.id])

    def _first_step(self, own: list[Proposal], candidates: list[Proposal], budget: DraftBudget) -> list[Proposal]:
        stepping = self._steps.worth_a_step(own, candidates, budget)
        self._steps.note_iteration(bool(stepping), budget)
        return stepping


def _first_chance(proposal: Proposal) -> float:
    return proposal.chances[0] if proposal.chances else 0.0


def _start(proposal: Proposal) -> int:
    """Return the position of the head's row that reads the last guess, or before any, the last committed token."""
    return proposal.position + len(proposal.guesses) - 1
