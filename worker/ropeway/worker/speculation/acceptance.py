"""Learns how often the guesses for one request come true."""

import math
from typing import NamedTuple

_LEARNING_RATE = 0.15
_MAX_SHIFT = 4.0  # In log-odds. It bounds how long a request takes to recover when its text changes character.
_FIRST_RATE = 0.6
_RATE_SMOOTHING = 0.05
_RATE_RECOVERY = 0.002


class Guess(NamedTuple):
    """A token, and its drafter's chance that it is right if the guesses before it are.

    A drafter uses only a few different priors, and guesses with the same one are learned about together.
    """

    token: int
    prior: float


class Acceptance:
    """An online logistic regression. A prior's log-odds are shifted by a term for the request and one for the prior."""

    def __init__(self) -> None:
        self.rate = _FIRST_RATE  # The chance of a guess that has not been made yet.
        self._shift = 0.0
        self._shift_by_prior: dict[float, float] = {}

    def chance(self, prior: float) -> float:
        weight = prior * math.exp(self._shift + self._shift_by_prior.get(prior, 0.0))
        return weight / (weight + 1 - prior)

    def learn(self, guesses: list[Guess], tokens: tuple[int, ...]) -> None:
        """Compare guesses with the tokens that came. A guess need not have been sent as a draft."""
        if not guesses:
            self.rate += _RATE_RECOVERY * (_FIRST_RATE - self.rate)  # So a drafter that has stopped tries again.
        for (guessed, prior), token in zip(guesses, tokens, strict=False):
            right = guessed == token
            step = _LEARNING_RATE * (right - self.chance(prior))
            self._shift = _bounded(self._shift + step)
            self._shift_by_prior[prior] = _bounded(self._shift_by_prior.get(prior, 0.0) + step)
            self.rate += _RATE_SMOOTHING * (right - self.rate)
            if not right:
                break


def _bounded(shift: float) -> float:
    return max(-_MAX_SHIFT, min(shift, _MAX_SHIFT))
