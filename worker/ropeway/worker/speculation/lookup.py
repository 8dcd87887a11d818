"""The drafter that guesses that a request goes on as its own prompt or output did before."""

from array import array

import numpy as np

from ropeway.worker.scheduling.sequence import Sequence
from ropeway.worker.speculation.acceptance import Guess
from ropeway.worker.speculation.budget import DraftBudget
from ropeway.worker.speculation.proposal import Proposal

_ORDERS = (1, 2, 3, 5, 8)  # The lengths of the n-grams that are indexed.
# The chance that a match goes on, by its length so far. No match is followed back further than this table goes.
_PRIORS = (0.0, 0.2, 0.4, 0.55, 0.65, 0.65, *[0.75] * 4, *[0.85] * 10, *[0.95] * 12, 0.98)
_LONGEST_MATCH = len(_PRIORS) - 1
_MIN_CHANCE = 0.05

_MULTIPLIER = 0x9E3779B1
_WORD = 0xFFFFFFFF
_MAX_TABLE_BITS = 20  # 4 MiB.
_EXPECTED_OUTPUT = 2048  # A longer output shares the table with what came before, and pushes some of that out.
_BULK_TOKENS = 32  # From this many on, numpy indexes tokens faster than a loop does.


class Lookup:
    def __init__(self) -> None:
        self._indexes: dict[int, NgramIndex] = {}  # By sequence id.

    def propose(self, proposals: list[Proposal], budget: DraftBudget) -> None:
        min_chance = max(_MIN_CHANCE, budget.min_chance)
        for proposal in proposals:
            index = self._index_of(proposal.sequence)
            source, length = index.longest_match()
            while length and proposal.chance >= min_chance:
                # A match that reaches the end of the text goes on into its own guesses, as a repetition does.
                past_the_end = source - len(index.tokens)
                token = index.tokens[source] if past_the_end < 0 else proposal.guesses[past_the_end].token
                if not proposal.add(Guess(token, _PRIORS[min(length, _LONGEST_MATCH)])):
                    break
                source += 1
                length += 1

    def forget(self, sequence: Sequence) -> None:
        self._indexes.pop(sequence.id, None)

    def _index_of(self, sequence: Sequence) -> "NgramIndex":
        """An index is built, and brought up to date, only when it is asked. So a full batch pays for none."""
        index = self._indexes.get(sequence.id)
        if index is None:
            expected_tokens = min(sequence.last_position, sequence.prefill_tokens + _EXPECTED_OUTPUT)
            index = self._indexes[sequence.id] = NgramIndex(expected_tokens)
        index.extend(sequence.tokens_from(len(index.tokens)))
        return index


class NgramIndex:
    """A hash table from each n-gram of a text to the position after its latest occurrence.

    A new entry overwrites whatever has its place, and a match is checked against the text. So a collision can only
    lose a match, and neither adding a token nor a search takes longer as the text grows.
    """

    def __init__(self, expected_tokens: int) -> None:
        self.tokens = array("I")
        bits = min(_MAX_TABLE_BITS, (4 * len(_ORDERS) * expected_tokens).bit_length())
        self._shift = 32 - bits
        self._table = np.zeros(1 << bits, dtype=np.uint32)
        self._entries = self._table.data  # The same memory. It is faster for one entry at a time.
        self._places: list[int] = []  # Those of the n-grams that end the text. They are entered once a token follows.
        self._last_source = 0  # Where the last match would have got to, had it gone on.

    def extend(self, tokens: tuple[int, ...]) -> None:
        if self._last_source:
            self._last_source += len(tokens)
        if len(tokens) >= _BULK_TOKENS:
            self._extend_in_bulk(tokens)
            return
        for token in tokens:
            for place in self._places:
                self._entries[place] = len(self.tokens)
            self.tokens.append(token)
            self._places = self._places_at_end()

    def longest_match(self) -> tuple[int, int]:
        """Return the position after an earlier occurrence of the text's ending, and its length, which may be 0."""
        best_source = best_length = 0
        for source in (self._last_source, *(self._entries[place] for place in reversed(self._places))):
            if source != best_source and (length := self._match_length(source)) > best_length:
                best_source = source
                best_length = length
        self._last_source = best_source or self._last_source
        return best_source, best_length

    def _match_length(self, source: int) -> int:
        tokens = self.tokens
        limit = min(source, _LONGEST_MATCH)
        length = 0
        while length < limit and tokens[source - 1 - length] == tokens[-1 - length]:
            length += 1
        return length

    def _places_at_end(self) -> list[int]:
        places = []
        hashed = 0
        for order, token in enumerate(reversed(self.tokens[-_ORDERS[-1] :]), 1):
            hashed = (hashed + token + 1) * _MULTIPLIER & _WORD
            if order in _ORDERS:
                places.append(hashed >> self._shift)
        return places

    def _extend_in_bulk(self, tokens: tuple[int, ...]) -> None:
        """Make the entries that the loop in `extend` would, with the hash of `_places_at_end`."""
        first = max(0, len(self.tokens) - _ORDERS[-1])
        self.tokens.extend(tokens)
        text = np.frombuffer(self.tokens[first:-1], dtype=np.uint32)
        ends = np.arange(first + 1, len(self.tokens), dtype=np.uint32)
        hashes = np.zeros_like(text)  # Of the n-gram that ends with each token, among those that have one.
        for order in range(1, _ORDERS[-1] + 1):
            hashes[order - 1 :] += text[: len(text) - order + 1] + 1
            hashes *= np.uint32(_MULTIPLIER)
            if order in _ORDERS:
                self._table[hashes[order - 1 :] >> self._shift] = ends[order - 1 :]
        self._places = self._places_at_end()
