"""The requests that wait for a slot, in fair order."""

from collections.abc import Iterator
from dataclasses import dataclass

from ropeway.fairness.queue import Account, FairQueue
from ropeway.worker.scheduling.cache.coordinator import WaitingKVState
from ropeway.worker.scheduling.sequence import Key, Request


@dataclass(frozen=True, slots=True)
class WaitingRequest:
    request: Request
    account: Account[Key]
    kv_state: WaitingKVState
    uncharged_tokens: int  # A tenant is charged for a prefill only once, so this is 0 after a preemption.


class WaitingQueue:
    """Keeps each waiting request's state beside its place in the fair queue."""

    def __init__(self, ageing_seconds: float) -> None:
        self.prefill_tokens = 0  # The sum over all waiting requests.
        self._requests: dict[Key, WaitingRequest] = {}
        self._fair_queue: FairQueue[Key] = FairQueue(ageing_seconds)

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Key]:
        return iter(self._requests)

    def __contains__(self, key: Key) -> bool:
        return key in self._requests

    def requests(self) -> Iterator[WaitingRequest]:
        return iter(self._requests.values())

    def arrival_times(self) -> list[float]:
        return [waiting.request.scheduling.since for waiting in self._requests.values()]

    def top(self) -> WaitingRequest:
        """Return the next request of the highest priority class. The queue must not be empty."""
        key = self._fair_queue.top()
        assert key is not None
        return self._requests[key]

    def due(self, now: float) -> WaitingRequest:
        """Return the request whose turn it is. That is `top`, unless a lower class has waited long enough."""
        key = self._fair_queue.due(now)
        assert key is not None
        return self._requests[key]

    def push(self, request: Request, kv_state: WaitingKVState, *, preempted: bool) -> None:
        """Queue a request behind the others of its tenant, or in front of them if it was preempted."""
        account = self._fair_queue.open(request.scheduling)
        uncharged_tokens = 0 if preempted else request.prefill_tokens
        self._requests[request.key] = WaitingRequest(request, account, kv_state, uncharged_tokens)
        self._fair_queue.push(account, request.key, request.scheduling.since, front=preempted)
        self.prefill_tokens += request.prefill_tokens

    def take(self, key: Key) -> None:
        """Remove a request that is admitted, and charge its tenant. Its account stays open until `close`."""
        waiting = self._pop(key)
        self._fair_queue.take(waiting.account, key)
        waiting.account.charge(waiting.uncharged_tokens)

    def close(self, account: Account[Key]) -> None:
        """Record that a request which was taken has left the batch."""
        self._fair_queue.close(account)

    def cancel(self, key: Key) -> WaitingRequest:
        """Remove a request without charging its tenant."""
        waiting = self._pop(key)
        self._fair_queue.remove(waiting.account, key)
        self._fair_queue.close(waiting.account)
        return waiting

    def _pop(self, key: Key) -> WaitingRequest:
        waiting = self._requests.pop(key)
        self.prefill_tokens -= waiting.request.prefill_tokens
        return waiting
