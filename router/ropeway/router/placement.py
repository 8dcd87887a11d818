"""Which worker gets the next request."""

from collections import deque
from collections.abc import Iterable
from typing import TypeVar


class WorkerLoad:
    """A worker's last report, plus what this router has sent that the report cannot include."""

    def __init__(self, seats: int) -> None:
        self.seats = seats
        self.held = 0  # This router's live requests there.
        self._requests, self._queued_tokens, self._kv_usage = 0, 0, 0.0
        self._unreported: deque[tuple[int, int]] = deque()

    def sent(self, request: int, tokens: int) -> None:
        self._unreported.append((request, tokens))

    def reported(self, received: int, requests: int, queued_tokens: int, kv_usage: float) -> None:
        while self._unreported and self._unreported[0][0] <= received:
            self._unreported.popleft()
        self._requests, self._queued_tokens, self._kv_usage = requests, queued_tokens, kv_usage

    @property
    def has_room(self) -> bool:
        """A few more than its seats, so that a freed one is filled at once. The rest wait here, for any worker."""
        return self.held < self.seats + -(-self.seats // 4)

    def cost(self) -> tuple[bool, float, int]:
        requests = self._requests + len(self._unreported)
        queued_tokens = self._queued_tokens + sum(tokens for _, tokens in self._unreported)
        return requests >= self.seats, requests / self.seats + self._kv_usage, queued_tokens


Worker = TypeVar("Worker", bound=WorkerLoad)


def choose(workers: Iterable[Worker]) -> Worker | None:
    """One with a free seat if there is any; then the least full, in seats and KV cache; then the least prefill."""
    return min((worker for worker in workers if worker.has_room), key=WorkerLoad.cost, default=None)
