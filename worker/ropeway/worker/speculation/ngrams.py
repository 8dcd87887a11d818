"""Finds the places in a text that end as some tokens do."""

from array import array
from collections.abc import Sequence

LONGEST_MATCH = 32  # No match is followed back further.
_OCCURRENCES = 12  # A search looks at this many of the latest for each order.
_TABLE_SIZE = 1 << 15


class NgramIndex:
    """Chains each position to the last one that follows an n-gram with the same hash.

    A search takes a fixed number of steps along the chains, however long the text is. Every match is checked against
    the text, so a collision only wastes a step. N-grams of a length, or order, are indexed only when they are searched.
    """

    def __init__(self, per_search: int = 2048) -> None:
        self._per_search = per_search  # A search first indexes up to so many more tokens, so a long text takes several.
        self.tokens = array("i")  # The owner appends to it.
        # Each order has the latest position by hash, and the previous one by position. 0 ends a chain.
        self._chains: dict[int, tuple[array[int], array[int]]] = {}

    def matches(self, text: Sequence[int], orders: tuple[int, ...], also: int = 0) -> dict[int, int]:
        """Return the length of each match with the end of `text`, by the position after it.

        No match is shorter than the first order. The next order is searched only if the n-gram is too common for all
        its places to be tried. The position `also` is tried too.
        """
        positions = {also} if also else set()
        for order in orders:
            latest, previous = self._updated_chains(order)
            position = latest[hash(tuple(text[-order:])) % _TABLE_SIZE]
            steps = _OCCURRENCES
            while position and steps:
                positions.add(position)
                position = previous[position]
                steps -= 1
            if not position:
                break
        return {each: length for each in positions if (length := self._match_length(each, text)) >= orders[0]}

    def _updated_chains(self, order: int) -> tuple["array[int]", "array[int]"]:
        """The text's end is not indexed until a token follows it."""
        if order not in self._chains:
            self._chains[order] = array("I", bytes(4 * _TABLE_SIZE)), array("I", [0])
        latest, previous = self._chains[order]
        tokens = self.tokens
        for position in range(len(previous), min(len(tokens), len(previous) + self._per_search)):
            place = hash(tuple(tokens[position - order : position])) % _TABLE_SIZE
            previous.append(latest[place])
            latest[place] = position
        return latest, previous

    def _match_length(self, position: int, text: Sequence[int]) -> int:
        tokens = self.tokens
        limit = min(position, len(text), LONGEST_MATCH)
        length = 0
        while length < limit and tokens[position - 1 - length] == text[-1 - length]:
            length += 1
        return length
