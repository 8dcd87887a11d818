"""The drafter that guesses that a request goes on as its own prompt or output did before."""

from collections import defaultdict
from collections.abc import Iterator

from ropeway.worker.scheduling.drafts import PlanStep
from ropeway.worker.scheduling.sequence import Sequence
from ropeway.worker.speculation.acceptance import Guess
from ropeway.worker.speculation.budget import DraftBudget
from ropeway.worker.speculation.ngrams import LONGEST_MATCH, NgramIndex
from ropeway.worker.speculation.proposal import Proposal

# The chance that a match goes on, by its length so far, if no other match says otherwise.
_PRIORS = (0.1, 0.3, 0.5, 0.65, 0.7, 0.75, *[0.8] * 4, *[0.85] * 10, *[0.95] * 12, 0.98)
assert len(_PRIORS) == LONGEST_MATCH + 1
_VOTE_GROWTH = 3.0  # A match's vote is multiplied by this for each token of its length.
_NEARBY_TOKENS = 24
_NEARBY_VOTES = 4.0
_RUNNER_UP_SHARE = 0.5  # Matches that lost the vote are right only so often, even when the winners are wrong.
_MIN_CHANCE = 0.03
_MIN_PREVIEW_CHANCE = 0.2  # A less likely draft does not make up for the host's time, which overlap would have hidden.
_MAX_NEW_TOKENS = 2048  # A longer prompt is indexed over several iterations, and has no guesses until then.


class Lookup:
    def __init__(self) -> None:
        self._texts: defaultdict[int, _Text] = defaultdict(_Text)  # By sequence id.

    def propose(self, proposals: list[Proposal], budget: DraftBudget, plan_step: PlanStep | None = None) -> None:
        """A text is indexed only when it is searched, so a full batch pays for none."""
        min_chance = max(_MIN_CHANCE, budget.min_chance)
        for proposal in proposals:
            text = self._texts[proposal.sequence.id]
            for guess in text.guesses(proposal.sequence):
                if not proposal.add(guess) or proposal.chance < min_chance:
                    break
            if proposal.guesses:
                proposal.runner_up = text.runner_up(proposal.guesses[0].token)

    def preview(self, proposals: list[Proposal], budget: DraftBudget) -> bool:
        """The first guess is for the token in flight, so only a second could have been a draft."""
        self.propose(proposals, budget)
        min_chance = max(_MIN_PREVIEW_CHANCE, budget.min_chance)
        return any(len(each.chances) > 1 and each.chances[1] >= min_chance for each in proposals)

    def forget(self, sequence: Sequence) -> None:
        self._texts.pop(sequence.id, None)


class _Text:
    """A sequence's tokens, and the place in them that its output last copied from.

    An output that has changed a word tends to go on from that place, or from soon after it.
    """

    def __init__(self) -> None:
        self._index = NgramIndex()
        self._source = 0  # The position after the last match of several tokens.
        self._copy_distance = 0  # How far that was behind the end of the text.
        self._lengths: dict[int, int] = {}  # Those of the last search's matches, by the position after each.

    def guesses(self, sequence: Sequence) -> Iterator[Guess]:
        tokens = self._index.tokens
        new_tokens = sequence.tokens_between(len(tokens), len(tokens) + _MAX_NEW_TOKENS)
        self._index.extend(new_tokens)
        if len(new_tokens) == _MAX_NEW_TOKENS:
            return
        in_step = len(tokens) - self._copy_distance if self._copy_distance else 0
        lengths = self._index.matches(also=in_step) or {in_step: 0}
        self._lengths = lengths
        votes = {position: self._votes(position, length) for position, length in lengths.items()}
        leader = max(votes, key=votes.__getitem__)
        if lengths[leader] > 1:
            self._source = leader
            self._copy_distance = len(tokens) - leader
        yield from self._vote(votes)

    def runner_up(self, token: int) -> Iterator[Guess]:
        """Guess again from the last search's matches, without those that go on with this token."""
        tokens = self._index.tokens
        votes = {at: self._votes(at, length) for at, length in self._lengths.items() if tokens[at] != token}
        if votes:
            guesses = self._vote(votes)
            first = next(guesses)
            yield Guess(first.token, _RUNNER_UP_SHARE * first.prior)
            yield from guesses

    def _vote(self, votes: dict[int, float]) -> Iterator[Guess]:
        """Let the matches vote on each token. Those that lose drop out."""
        tokens, lengths = self._index.tokens, self._lengths
        guessed: list[int] = []
        while True:
            ballots: defaultdict[int, dict[int, float]] = defaultdict(dict)
            for position, weight in votes.items():
                # A match that reaches the end of the text goes on into the guesses, as a repetition does.
                source = position + len(guessed)
                token = tokens[source] if source < len(tokens) else guessed[source - len(tokens)]
                ballots[token][position] = weight
            total = sum(votes.values())
            token, votes = max(ballots.items(), key=lambda ballot: sum(ballot[1].values()))
            length = max(map(lengths.__getitem__, votes)) + len(guessed)
            yield Guess(token, _prior(length, share=sum(votes.values()) / total))
            guessed.append(token)

    def _votes(self, position: int, length: int) -> float:
        nearby = 0 <= position - self._source < _NEARBY_TOKENS
        return _VOTE_GROWTH**length * (_NEARBY_VOTES if nearby else 1)


def _prior(length: int, share: float) -> float:
    prior = _PRIORS[min(length, LONGEST_MATCH)]
    return prior if share > 0.8 else 0.7 * prior
