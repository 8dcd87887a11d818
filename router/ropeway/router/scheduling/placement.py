"""Chooses the worker for the next request, by its load and by the prefixes and adapters that it is likely to hold."""

import itertools
import random
from array import array
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import xxhash

from ropeway.fairness.queue import SchedulingInfo
from ropeway.router.workers.worker_load import WorkerLoad

_PREFIX_LENGTHS = (1024, 256, 64)  # A prompt's prefix is the longest of these that it fills.
_PREFERRED_WORKERS = 2
_FULLNESS_MARGIN = 0.25  # A preferred worker may be twice as full as another, and this much more, and still be chosen.
_SKIPS_PER_SLOT = 0.25  # Being skipped this often for each slot in the fleet costs about a quarter of a running time.
_MAX_SKIPS = 512  # This bounds the search for a request that suits a worker.


@dataclass(slots=True)
class Affinity:
    """Where a request's prefix is likely to be cached, and how long the request may wait for those workers."""

    prefix: int | None = None  # A hash, or None if the prompt is too short to have a prefix.
    preferred_workers: tuple[str, ...] = ()  # Their addresses, the best first.
    max_skips: int = 0  # How many later requests of its tenant may still go before it.


class Placeable(Protocol):
    scheduling: SchedulingInfo
    affinity: Affinity


Request = TypeVar("Request", bound=Placeable)
Worker = TypeVar("Worker", bound=WorkerLoad)


class Placement(Protocol):
    def choose(self, waiting: Iterable[Request], workers: Sequence[Worker]) -> tuple[Request, Worker]:
        """Choose one of a tenant's waiting requests, which come oldest first, and one of the workers that have room."""


class RoundRobin:
    """Sends the oldest request to each worker in turn."""

    def __init__(self) -> None:
        self._turns = itertools.count()

    def choose(self, waiting: Iterable[Request], workers: Sequence[Worker]) -> tuple[Request, Worker]:
        first = next(iter(waiting))
        candidates = _prefer_free_slots(workers, first.scheduling)
        return first, candidates[next(self._turns) % len(candidates)]


class CacheAware:
    """Sends a request to a preferred worker, unless the emptier of two random workers is clearly better.

    Choosing from two, and not from all, keeps routers that hold the same reports from rushing one worker.
    """

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng

    def choose(self, waiting: Iterable[Request], workers: Sequence[Worker]) -> tuple[Request, Worker]:
        by_address = {worker.address: worker for worker in workers}
        request = _best_suited(waiting, by_address)
        candidates = _prefer_free_slots(workers, request.scheduling)
        candidates = [worker for worker in candidates if not worker.crowded] or candidates
        pair = self._rng.sample(candidates, min(2, len(candidates)))
        other = min(pair, key=lambda worker: worker.fullness)
        prefix = request.affinity.prefix
        for address in request.affinity.preferred_workers:
            preferred = by_address.get(address)
            if preferred is None:
                continue
            share = 0 if prefix is None else preferred.share_of(prefix)
            # A request gives up a free slot only for a sure cache hit that the free slot would not give.
            worth_a_wait = share > 0 and not other.share_of(prefix)
            # The margin shrinks as the prefix becomes more of the worker's load, so a popular prefix is copied.
            margin = (_FULLNESS_MARGIN + other.fullness) * (1 - share)
            if (worth_a_wait or preferred in candidates) and preferred.fullness <= other.fullness + margin:
                return request, preferred
        return request, other


def affinity_of(
    scheduling: SchedulingInfo, prompt: Sequence[int], fleet: Sequence[WorkerLoad], adapter: str = ""
) -> Affinity:
    """Find a prompt's preferred workers by rendezvous hashing, so routers agree without talking or remembering.

    With the digest of an adapter, the workers that have it on their devices come first.
    """
    length = next((length for length in _PREFIX_LENGTHS if length <= len(prompt)), 0)
    if not length and not adapter:
        return Affinity()
    scope = scheduling.cache_scope if length else ""
    prefix = xxhash.xxh3_64_intdigest(array("I", prompt[:length]).tobytes() + (scope + adapter).encode())

    def rank(worker: WorkerLoad) -> tuple[bool, int]:
        return adapter not in worker.resident_adapters, xxhash.xxh3_64_intdigest(worker.address.encode(), seed=prefix)

    addresses = [worker.address for worker in sorted(fleet, key=rank)]
    if not length:  # Paging an adapter in takes too little time to be worth any wait.
        return Affinity(preferred_workers=tuple(addresses[:_PREFERRED_WORKERS]))
    slots = sum(worker.slots for worker in fleet)
    max_skips = min(_MAX_SKIPS, int(_SKIPS_PER_SLOT * slots))
    return Affinity(prefix, tuple(addresses[:_PREFERRED_WORKERS]), max_skips)


def _prefer_free_slots(workers: Sequence[Worker], scheduling: SchedulingInfo) -> Sequence[Worker]:
    """Return the workers that have a slot for the request, or all of them if none has."""
    return [worker for worker in workers if worker.has_slot_for(scheduling)] or workers


def _best_suited(waiting: Iterable[Request], with_room: Container[str]) -> Request:
    """Return the request that most prefers a worker with room, and count a skip against each one ahead of it.

    In a full fleet only one worker has room at a time, so it is the request that must be chosen to suit the worker.
    """
    seen: list[Request] = []
    best_index = 0
    best_rank = _PREFERRED_WORKERS
    for index, request in enumerate(waiting):
        seen.append(request)
        # Rank 0 means that its first choice has room, or that it has no preference.
        preferred = request.affinity.preferred_workers
        rank = next((rank for rank, address in enumerate(preferred) if address in with_room), len(preferred))
        if rank < best_rank:
            best_index = index
            best_rank = rank
        if rank == 0 or index >= seen[0].affinity.max_skips:
            break
    for skipped in seen[:best_index]:
        skipped.affinity.max_skips -= 1
    return seen[best_index]
