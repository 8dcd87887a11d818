"""Gives a sequence a second branch of drafts, where that promises more for its rows than a longer first one."""

import math
from collections.abc import Iterator, Mapping
from itertools import accumulate, islice
from typing import NamedTuple

from ropeway.worker.scheduling.cost import Work
from ropeway.worker.scheduling.drafts import Choice
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.sequence import Sequence
from ropeway.worker.speculation.budget import DraftBudget, draft_gain
from ropeway.worker.speculation.proposal import Proposal

_MIN_CHANCE = 0.03
_MAX_ROW_COST = 0.15  # Few branches are worth it if a row must add this share to its sequence's expected tokens.
_MARGIN = 0.02  # Branches must promise this much more speed, since the best of many predictions is often too hopeful.
_LEARNING_RATE = 0.15
_MAX_ERROR = 0.25  # A timing counts as being off by at most this share, since a stall says nothing of branches.
_DECAY = 0.9995  # The overhead fades, so that branches which it has ruled out are tried again.


class _Candidate(NamedTuple):
    """A guess of either branch."""

    rank: float  # The share that each of its rows adds to its sequence's expected tokens.
    chance: float
    proposal: Proposal
    in_branch: bool
    depth: int  # The number of guesses before it in its branch.


class _Outcome(NamedTuple):
    """What is predicted for an iteration with the first few candidates."""

    value: float  # The logarithm of the budget's mean of the speeds.
    candidates: int
    rows: int
    draft_context: int
    seconds: float


class Branches:
    """Weighs the guesses of both branches by the budget's measure, and sends a second branch only if that does better.

    A branch runs its sequence's last token again, and reads its keys again. It also has a block copied, so an iteration
    with branches has an overhead, which is measured here.
    """

    def __init__(self, limits: Limits) -> None:
        self._max_branches = len(limits.branch_slots)
        self._block_tokens = limits.block_tokens
        self._overhead = 0.0  # In seconds.
        # These are about the plan in flight.
        self._offered: dict[Proposal, Proposal] = {}  # The branch of each proposal, whether it was sent or not.
        self._predicted_seconds = 0.0  # It is 0 if no branch was sent.
        self._seconds_of_rows = 0.0  # The part of that which is neither overhead nor a second reading of keys.

    def choose(self, counts: Mapping[Proposal, int], work: Work, budget: DraftBudget) -> dict[Sequence, Choice]:
        """Return a choice with branches that beats so many drafts for each proposal, or nothing."""
        if work.prefill_tokens or budget.min_chance > _MAX_ROW_COST:
            return {}
        self._overhead *= _DECAY
        branches = ((each, self._branch_of(each)) for each in counts)
        self._offered = dict(islice((pair for pair in branches if pair[1].guesses), self._max_branches))
        if not self._offered:
            return {}

        candidates = sorted(self._candidates(counts), key=lambda each: -each.rank)
        plain = [each for each in candidates if not each.in_branch and each.depth < counts[each.proposal]]
        to_beat = max(self._outcomes(plain, budget), default=None)
        best = max(self._outcomes(candidates, budget), default=None)
        if not (best and to_beat) or best.value <= to_beat.value + _MARGIN:
            return {}
        taken = candidates[: best.candidates]
        if not any(each.in_branch for each in taken):
            return {}

        self._predicted_seconds = best.seconds
        self._seconds_of_rows = budget.seconds(best.rows, best.draft_context)
        chosen = {each.proposal.sequence: Choice([], []) for each in taken}
        for _, _, proposal, in_branch, depth in taken:
            if in_branch:
                chosen[proposal.sequence].branch.append(self._offered[proposal].guesses[depth].token)
            else:
                chosen[proposal.sequence].drafts.append(proposal.guesses[depth].token)
        return chosen

    def observe(self, seconds: float) -> float:
        """Learn from a committed plan. Return the time that it would have taken had its branches been plain drafts."""
        for proposal, branch in self._offered.items():
            if not proposal.began_right:
                branch.learn()
        self._offered = {}
        predicted = self._predicted_seconds
        if not predicted:
            return seconds
        self._predicted_seconds = 0.0
        error = max(-_MAX_ERROR, min(seconds / predicted - 1, _MAX_ERROR))
        self._overhead = max(0.0, self._overhead + _LEARNING_RATE * error * predicted)
        return seconds * self._seconds_of_rows / predicted

    def _branch_of(self, proposal: Proposal) -> Proposal:
        """Take the runner-up's guesses to the end of the block. Their chances suppose that the first guess is wrong."""
        branch = proposal.alternative(proposal.acceptance)
        if proposal.sequence.request.sampling.masked:
            return branch  # A grammar's masks follow only the first branch.
        for guess in islice(proposal.runner_up, -(proposal.position + 1) % self._block_tokens):
            if not branch.add(guess) or branch.chance * (1 - proposal.chances[0]) < _MIN_CHANCE:
                break
        return branch

    def _candidates(self, counts: Mapping[Proposal, int]) -> Iterator[_Candidate]:
        """No guess ranks above the one before it. The first few of a branch share the row of the last token."""
        for proposal, count in counts.items():
            expected = 1 + sum(proposal.chances[:count])
            for depth, chance in enumerate(proposal.chances):
                yield _Candidate(chance / expected, chance, proposal, False, depth)
            if branch := self._offered.get(proposal):
                chances = [(1 - proposal.chances[0]) * chance for chance in branch.chances]
                per_row = max(tokens / rows for rows, tokens in enumerate(accumulate(chances), 2))
                for depth, chance in enumerate(chances):
                    yield _Candidate(min(per_row, chance) / expected, chance, proposal, True, depth)

    def _outcomes(self, candidates: list[_Candidate], budget: DraftBudget) -> Iterator[_Outcome]:
        """Yield the outcome of the first candidate, of the first two, and so on, while the budget allows them."""
        expected = {each.proposal: 1.0 for each in candidates}
        gain = overhead = 0.0
        rows = context = reread = 0
        for count, (_, chance, proposal, in_branch, depth) in enumerate(candidates, 1):
            if in_branch and not depth:
                rows += 1
                context += proposal.position
                reread += proposal.position
                overhead = self._overhead
            rows += 1
            context += proposal.position + 1 + depth
            gain += draft_gain(expected[proposal], chance)
            expected[proposal] += chance
            seconds = budget.seconds(rows, context, reread, overhead)
            if seconds == math.inf:
                return
            yield _Outcome(budget.value(gain, seconds), count, rows, context, seconds)
