"""Which worker gets the next request."""

import itertools
import random
from array import array
from collections import Counter, deque
from collections.abc import Sequence
from typing import Protocol, TypeVar

import xxhash

from ropeway.fairness.queue import PRIORITIES, Claim

_PREFIX_LENGTHS = (1024, 256, 64)
_QUEUED_TOKENS_WHEN_FULL = 16_384
_AFFINITY = 0.25  # How much fuller than another worker a prefix's owner may be, and still get the request.


class WorkerLoad:
    """A worker's last report, plus what this router has sent that the report cannot include."""

    def __init__(self, address: str, seats: int) -> None:
        self.address, self.seats = address, seats
        self.held = [0 for _ in PRIORITIES]  # This router's live requests there, by class.
        self._unstarted: Counter[tuple[str, int]] = Counter()  # Of those, by tenant and class.
        self._requests, self._queued_tokens, self._kv_usage = 0, 0, 0.0
        self._unreported: deque[tuple[int, int]] = deque()

    def sent(self, request: int, tokens: int) -> None:
        self._unreported.append((request, tokens))
        self._requests += 1
        self._queued_tokens += tokens

    def reported(self, received: int, requests: int, queued_tokens: int, kv_usage: float) -> list[int]:
        """Returns the requests that this report is the first to include."""
        arrived = []
        while self._unreported and self._unreported[0][0] <= received:
            arrived.append(self._unreported.popleft()[0])
        self._requests = requests + len(self._unreported)
        self._queued_tokens = queued_tokens + sum(tokens for _, tokens in self._unreported)
        self._kv_usage = kv_usage
        return arrived

    def hold(self, claim: Claim) -> None:
        self.held[claim.priority] += 1
        self._unstarted[claim.tenant, claim.priority] += 1

    def start(self, claim: Claim) -> None:
        self._unstarted[key := (claim.tenant, claim.priority)] -= 1
        if not self._unstarted[key]:
            del self._unstarted[key]

    def release(self, claim: Claim, started: bool) -> None:
        self.held[claim.priority] -= 1
        if not started:
            self.start(claim)

    def has_seat_for(self, claim: Claim) -> bool:
        """Counting only this router's requests, and not those that the claim can preempt."""
        return sum(self.held[claim.priority :]) < self.seats

    def has_room_for(self, claim: Claim) -> bool:
        """A few more than its seats, so that a freed one is filled at once. The rest wait here, for any worker.

        A tenant with nothing waiting there gets one in beyond that, or it would lose the next seat to those few.
        """
        window = self.seats + -(-self.seats // 4)
        return sum(self.held[claim.priority :]) < window * (1 if self._unstarted[claim.tenant, claim.priority] else 2)

    @property
    def crowded(self) -> bool:
        return self._requests >= self.seats

    @property
    def fullness(self) -> float:
        return self._requests / self.seats + self._kv_usage + self._queued_tokens / _QUEUED_TOKENS_WHEN_FULL


Worker = TypeVar("Worker", bound=WorkerLoad)


class Placement(Protocol):
    def choose(self, workers: Sequence[Worker], prefix: int | None) -> Worker:
        """One of `workers`, of which there is at least one."""


class RoundRobin:
    def __init__(self) -> None:
        self._turns = itertools.count()

    def choose(self, workers: Sequence[Worker], prefix: int | None) -> Worker:
        return workers[next(self._turns) % len(workers)]


class CacheAware:
    """The prefix's owner, unless the emptier of two random workers is clearly better.

    Owners come from rendezvous hashing, so routers agree without talking. Choosing from two, and not from all, keeps
    routers that hold the same reports from rushing one worker.
    """

    def __init__(self, chance: random.Random) -> None:
        self._chance = chance

    def choose(self, workers: Sequence[Worker], prefix: int | None) -> Worker:
        workers = [worker for worker in workers if not worker.crowded] or workers
        other = min(self._chance.sample(workers, min(2, len(workers))), key=lambda worker: worker.fullness)
        if prefix is None:
            return other
        owner = max(workers, key=lambda worker: xxhash.xxh3_64_intdigest(worker.address.encode(), seed=prefix))
        return owner if owner.fullness <= other.fullness + _AFFINITY else other


def prefix_of(scope: str, prompt: Sequence[int]) -> int | None:
    """A hash of how a prompt begins, if it is long enough to be worth keeping together with its like."""
    length = next((length for length in _PREFIX_LENGTHS if length <= len(prompt)), None)
    return length and xxhash.xxh3_64_intdigest(array("I", prompt[:length]).tobytes() + scope.encode())
