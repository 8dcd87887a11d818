"""The drafter that guesses that a request goes on as its own text, or an earlier answer to its tenant, did before."""

from collections.abc import Iterator, MutableSequence
from typing import NamedTuple

from ropeway.worker.scheduling.drafts import PlanStep
from ropeway.worker.scheduling.sequence import Sequence
from ropeway.worker.speculation.acceptance import Guess
from ropeway.worker.speculation.answers import END, ORDERS, AnswerStore, Owner
from ropeway.worker.speculation.budget import DraftBudget
from ropeway.worker.speculation.ngrams import LONGEST_MATCH, NgramIndex
from ropeway.worker.speculation.proposal import Proposal

# The chance that a match goes on, by its length so far, if no other match says otherwise.
_PRIORS = (0.05, 0.3, 0.6, 0.7, 0.72, 0.75, *[0.8] * 4, *[0.87] * 10, *[0.93] * 12, 0.98)
_ANSWER_PRIORS = (0.0, 0.0, 0.0, 0.45, 0.62, 0.68, *[0.78] * 4, *[0.86] * 10, *[0.94] * 12, 0.97)
assert len(_PRIORS) == len(_ANSWER_PRIORS) == LONGEST_MATCH + 1
_ALL_ORDERS = (1, 3)
_LONG_ORDERS = (2, 4)
# Unlikely guesses are the many, so they repay the host's time only while rows are nearly free and sequences few. That
# is while the chance that pays for a row, times the number of sequences, is below this.
_FREE_ROWS = 0.2
_MIN_LIKELY_CHANCE = 0.3
_VOTE_GROWTH = 3.0  # A match's vote is multiplied by this for each token of its length.
_NEARBY_TOKENS = 24
_NEARBY_VOTES = 4.0
_CLEAR_MAJORITY = 0.8
_CONTESTED_SHARE = 0.55  # A guess that wins without a clear majority has this share of its prior.
_RUNNER_UP_SHARE = 0.5  # Matches that lost the vote are right only so often, even when the winners are wrong.
_MIN_CHANCE = 0.03
_MIN_PREVIEW_CHANCE = 0.2  # A less likely draft does not make up for the host's time, which overlap would have hidden.


class Lookup:
    def __init__(self, keep_answers: bool = True) -> None:
        self._texts: dict[int, _Text] = {}  # By sequence id.
        self._answers = AnswerStore()
        self._keep_answers = keep_answers

    def propose(self, proposals: list[Proposal], budget: DraftBudget, plan_step: PlanStep | None = None) -> None:
        """A text is indexed only when it is searched, so a full batch pays for none."""
        rows_are_free = budget.min_chance * len(proposals) < _FREE_ROWS
        orders = _ALL_ORDERS if rows_are_free else _LONG_ORDERS
        min_chance = max(budget.min_chance, _MIN_CHANCE if rows_are_free else _MIN_LIKELY_CHANCE)
        for proposal in proposals:
            sequence = proposal.sequence
            if sequence.id not in self._texts:
                self._texts[sequence.id] = _Text(sequence, self._answers)
            matches = self._texts[sequence.id].matches(orders)
            if not matches:
                continue
            for guess in _guesses(matches):
                if not proposal.add(guess) or proposal.chance < min_chance:
                    break
            if proposal.guesses and len(matches) > 1:
                proposal.runner_up = _runner_up(matches, proposal.guesses[0].token)

    def preview(self, proposals: list[Proposal], budget: DraftBudget) -> bool:
        """The first guess is for the token in flight, so only a second could have been a draft."""
        self.propose(proposals, budget)
        min_chance = max(_MIN_PREVIEW_CHANCE, budget.min_chance)
        return any(len(each.chances) > 1 and each.chances[1] >= min_chance for each in proposals)

    def forget(self, sequence: Sequence) -> None:
        self._texts.pop(sequence.id, None)
        if self._keep_answers and sequence.request.speculate:
            self._answers.add(sequence)


class _Match(NamedTuple):
    """A place in a text that ends as the sequence now does."""

    text: MutableSequence[int]
    position: int  # That of the token after it.
    length: int
    votes: float
    priors: tuple[float, ...]

    def token_after(self, guessed: list[int]) -> int:
        """A match that reaches the end of the sequence's own text goes on into the guesses, as a repetition does."""
        source = self.position + len(guessed)
        return self.text[source] if source < len(self.text) else guessed[source - len(self.text)]


class _Text:
    """A sequence's tokens, and the place in them that its output last copied from.

    An output that has changed a word tends to go on from that place, or from soon after it.
    """

    def __init__(self, sequence: Sequence, answers: AnswerStore) -> None:
        self._sequence = sequence
        self._answers = answers
        self._owner = Owner.of(sequence.request)
        self._index = NgramIndex()
        self._source = 0  # The position after the last match of several tokens.
        self._copy_distance = 0  # How far that was behind the end of the text.

    def matches(self, orders: tuple[int, ...]) -> list[_Match]:
        tokens = self._index.tokens
        tokens.extend(self._sequence.tokens_from(len(tokens)))
        matches = self._own_matches(orders)
        if answers := self._answers.of(self._owner):
            for position, length in answers.matches(tokens, ORDERS).items():
                matches.append(_Match(answers.tokens, position, length, _VOTE_GROWTH**length, _ANSWER_PRIORS))
        return matches

    def _own_matches(self, orders: tuple[int, ...]) -> list[_Match]:
        tokens = self._index.tokens
        in_step = len(tokens) - self._copy_distance if self._copy_distance else 0
        lengths = self._index.matches(tokens, orders, also=in_step)
        if not lengths:
            return [_Match(tokens, in_step, 0, 1.0, _PRIORS)] if in_step and orders == _ALL_ORDERS else []
        matches = [_Match(tokens, at, length, self._votes(at, length), _PRIORS) for at, length in lengths.items()]
        leader = max(matches, key=lambda match: match.votes)
        if leader.length > 1:
            self._source = leader.position
            self._copy_distance = len(tokens) - leader.position
        return matches

    def _votes(self, position: int, length: int) -> float:
        nearby = 0 <= position - self._source < _NEARBY_TOKENS
        return _VOTE_GROWTH**length * (_NEARBY_VOTES if nearby else 1)


def _guesses(matches: list[_Match]) -> Iterator[Guess]:
    """Let the matches vote on each token. Those that lose drop out."""
    guessed: list[int] = []
    while matches:
        tokens = [match.token_after(guessed) for match in matches]
        token = tokens[0]
        certainty = 1.0
        if tokens.count(token) < len(tokens):
            votes = dict.fromkeys(tokens, 0.0)
            for match, own in zip(matches, tokens, strict=True):
                votes[own] += match.votes
            token = max(votes, key=votes.__getitem__)
            matches = [match for match, own in zip(matches, tokens, strict=True) if own == token]
            if votes[token] <= _CLEAR_MAJORITY * sum(votes.values()):
                certainty = _CONTESTED_SHARE
        if token == END:
            return
        prior = max([match.priors[min(match.length + len(guessed), LONGEST_MATCH)] for match in matches])
        yield Guess(token, certainty * prior)
        guessed.append(token)


def _runner_up(matches: list[_Match], token: int) -> Iterator[Guess]:
    """Guess again, without the matches that go on with this token."""
    others = [match for match in matches if match.text[match.position] != token]
    for number, guess in enumerate(_guesses(others)):
        yield guess if number else Guess(guess.token, _RUNNER_UP_SHARE * guess.prior)
