"""Keeps each tenant's latest answers for lookup to search, as suffix decoding does."""

from collections import Counter
from typing import NamedTuple

from ropeway.worker.scheduling.sequence import Request, Sequence
from ropeway.worker.speculation.ngrams import NgramIndex

END = -1  # This follows each answer, so that no match or guess runs on into the next.
MAX_OWNERS = 128
MAX_TOKENS = 1 << 16  # An owner that would have more keeps only the latest half of so many.
ORDERS = (3, 6)  # A shorter match with another answer seldom goes on.
_INDEXED_PER_SEARCH = 256  # Each of an owner's sequences searches in every iteration, which all tenants wait for.


class Owner(NamedTuple):
    """Requests share answers only if all of this is the same.

    A cache group does not join its tenants here. A cached prefix can only confirm a text that a caller already has,
    but the speed of drafts would give an answer away token by token.
    """

    tenant: str
    cache_scope: str  # It differs with the request's `cache_salt`.
    adapter: str

    @classmethod
    def of(cls, request: Request) -> "Owner":
        adapter = request.adapter.digest if request.adapter else ""
        return cls(request.scheduling.tenant, request.scheduling.cache_scope, adapter)


class AnswerStore:
    """Each owner has an index of its own, so that no other's text affects even the time of a search."""

    def __init__(self) -> None:
        self._indexes: dict[Owner, NgramIndex] = {}  # The owner whose last answer is the oldest comes first.

    def of(self, owner: Owner) -> NgramIndex | None:
        return self._indexes.get(owner)

    def add(self, sequence: Sequence) -> None:
        """Keep what a sequence has written. Of a request that was preempted, each sequence adds its own part."""
        request = sequence.request
        answer = [*sequence.output[len(request.output) :], END]
        if len(answer) <= ORDERS[0] + 1:
            return  # Nothing would follow a match.
        owner = Owner.of(request)
        index = self._indexes.pop(owner, None) or NgramIndex(_INDEXED_PER_SEARCH)
        if len(index.tokens) + len(answer) > MAX_TOKENS:
            answer = [*index.tokens, *answer][-MAX_TOKENS // 2 :]
            index = NgramIndex(_INDEXED_PER_SEARCH)
        index.tokens.extend(answer)
        self._indexes[owner] = index
        if len(self._indexes) > MAX_OWNERS:
            self._evict()

    def _evict(self) -> None:
        """Drop the stalest owner of the tenants that have the most, so that one with many salts evicts only its own."""
        counts = Counter(owner.tenant for owner in self._indexes)
        del self._indexes[max(self._indexes, key=lambda owner: counts[owner.tenant])]
