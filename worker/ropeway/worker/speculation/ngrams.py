"""Finds earlier places in a text that end as the text now does."""

from array import array
from collections.abc import Iterable

LONGEST_MATCH = 32  # No match is followed back further.
_ORDERS = (1, 3)  # The lengths of the n-grams that are indexed.
_OCCURRENCES = 12  # A search looks at this many of the latest for each order.
_TABLE_BITS = 14


class NgramIndex:
    """Chains each position to the last one that follows an n-gram with the same hash.

    A search takes a fixed number of steps along the chains, however long the text is. Every match is checked against
    the text, so a collision only wastes a step.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._latest = {order: array("I", bytes(4 << _TABLE_BITS)) for order in _ORDERS}  # By hash.
        self._previous = {order: array("I", [0]) for order in _ORDERS}  # By position. 0 ends a chain.

    def extend(self, new_tokens: Iterable[int]) -> None:
        tokens = self.tokens
        first = len(tokens) + 1
        tokens.extend(new_tokens)
        for order in _ORDERS:
            latest, previous = self._latest[order], self._previous[order]
            for position in range(first, len(tokens) + 1):
                place = hash(tuple(tokens[position - order : position])) % len(latest)
                previous.append(latest[place])
                latest[place] = position

    def matches(self, also: int) -> dict[int, int]:
        """Return the length of each match, by the position after it. The position `also` is tried too."""
        positions = {also}
        for previous in self._previous.values():
            position = len(self.tokens)
            for _ in range(_OCCURRENCES):
                position = previous[position]
                positions.add(position)
        return {position: length for position in positions if (length := self._match_length(position))}

    def _match_length(self, position: int) -> int:
        tokens = self.tokens
        limit = min(position, LONGEST_MATCH)
        length = 0
        while length < limit and tokens[position - 1 - length] == tokens[-1 - length]:
            length += 1
        return length
