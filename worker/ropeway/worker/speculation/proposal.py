"""The guesses for one sequence's next tokens, as a drafter builds them up."""

from collections.abc import Callable, Iterable

from ropeway.worker.scheduling.plan import MAX_DRAFTS
from ropeway.worker.scheduling.sequence import Sequence
from ropeway.worker.speculation.acceptance import Acceptance, Guess


class Proposal:
    """Collects the guesses that follow a sequence's last committed token."""

    def __init__(self, sequence: Sequence, acceptance: Acceptance, allocate: Callable[[Sequence, int], bool]) -> None:
        """`allocate` gives a sequence blocks for a number of tokens, or returns False."""
        self.sequence = sequence
        self.acceptance = acceptance
        self.position = sequence.committed_tokens - 1  # The position of that token.
        self.tokens_left = sequence.last_position - sequence.committed_tokens  # Those that may follow the next one.
        self.guesses: list[Guess] = []
        self.chances: list[float] = []  # For each guess, the chance that it and all before it are right.
        # Guesses for the case that the first is wrong. They are read only if a second branch might pay.
        self.runner_up: Iterable[Guess] = ()
        self._allocate = allocate

    @property
    def tokens(self) -> list[int]:
        return [guess.token for guess in self.guesses]

    @property
    def chance(self) -> float:
        """The chance that every guess so far is right."""
        return self.chances[-1] if self.chances else 1.0

    @property
    def full(self) -> bool:
        return len(self.guesses) >= min(MAX_DRAFTS, self.tokens_left)

    @property
    def began_right(self) -> bool:
        """Whether the first guess has come true."""
        return bool(self.guesses) and self.sequence.tokens_from(self.position + 1)[:1] == (self.guesses[0].token,)

    def add(self, guess: Guess) -> bool:
        """Append a guess. Return False if it cannot be a draft: nothing would follow it, or it has no block."""
        length = self.position + len(self.guesses) + 2
        if self.full or guess.token in self.sequence.request.stop_token_ids:
            return False
        if not self._allocate(self.sequence, length):
            return False
        self.chances.append(self.chance * self.acceptance.chance(guess.prior))
        self.guesses.append(guess)
        return True

    def alternative(self, acceptance: Acceptance) -> "Proposal":
        """Return an empty proposal for the same tokens, whose guesses have another source."""
        return Proposal(self.sequence, acceptance, self._allocate)

    def learn(self) -> None:
        """Compare the guesses with the tokens that have been committed since they were made."""
        self.acceptance.learn(self.guesses, self.sequence.tokens_from(self.position + 1) if self.guesses else ())

    def take_guesses(self) -> list[Guess]:
        """Remove the guesses, and return them."""
        guesses, self.guesses, self.chances = self.guesses, [], []
        return guesses
