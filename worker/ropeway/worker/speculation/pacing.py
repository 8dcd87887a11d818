"""Spaces out lookup's searches where the host's time for them would be felt."""

from ropeway.worker.scheduling.sequence import Sequence
from ropeway.worker.speculation.proposal import Proposal

_SEARCH_SECONDS = 60e-6  # For a sequence, with the choice of drafts. The model's weights have emptied the caches.
_SEARCH_SHARE = 0.0025  # Searches that follow no right guess may take this share of the time, at temperature 1.
_MAX_INTERVAL = 8
_DRY_ITERATIONS = 8
_FEW_SEQUENCES = 2  # So few have free rows, which repay every search.


class SearchPacing:
    """Searches a sequence in every iteration while its guesses come true, and otherwise in every few.

    Every sequence waits for every search, and one that samples freely may never be repaid by drafts of its own.
    Sequences of one temperature are searched in the same iterations, so the others cost nothing at all.
    """

    def __init__(self) -> None:
        self._iterations = 0
        self._since_drafts = 0  # The iterations since the last that had any.
        self._seconds = 0.0  # Those of the last iteration.
        self._guessed_right: set[Sequence] = set()  # In the last iteration.

    def select(self, sequences: list[Sequence]) -> list[Sequence]:
        """Return the sequences to guess for now. A grammar may force text at any time, which takes no search."""
        if len(sequences) <= _FEW_SEQUENCES or not self._seconds:
            return sequences
        interval = min(_MAX_INTERVAL, len(sequences) * _SEARCH_SECONDS / (_SEARCH_SHARE * self._seconds))
        return [each for each in sequences if self._is_due(each, interval) or each.request.sampling.masked]

    def observe(self, proposals: list[Proposal], drafts: int, seconds: float) -> None:
        self._iterations += 1
        self._since_drafts = 0 if drafts else self._since_drafts + 1
        self._seconds = seconds
        self._guessed_right = {each.sequence for each in proposals if each.began_right}

    def _is_due(self, sequence: Sequence, interval: float) -> bool:
        """While rows are too dear for any guess to be sent, it does not matter how good a sequence's are."""
        if self._since_drafts < _DRY_ITERATIONS:
            if sequence in self._guessed_right:
                return True
            interval *= min(sequence.request.sampling.temperature, 1)
        return self._iterations % max(1, int(interval)) == 0
