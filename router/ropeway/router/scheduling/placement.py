"""Chooses the worker for the next request, by its load and by the blocks and adapters that it holds."""

import itertools
import random
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Protocol, TypeVar

from ropeway.fairness.queue import SchedulingInfo
from ropeway.router.scheduling.affinity import Affinity
from ropeway.router.workers.worker_load import WorkerLoad

# Times are counted in tokens of prefill. These are roughly those of an 8B model on an H100.
_KEY_TIME = 1 / 400  # For one decode to read one token's keys and values.
_DECODE_TIME = 0.25  # For the rest of one decode.
_ITERATION_TIME = 300  # For an iteration to read the weights.
_ITERATION_SHARE = 1 / 16  # Of a worker's token budget, if that is less. A small budget means slow prefill.
_PAGE_IN_TIME = 1024  # For an adapter to reach the device, and for the one that it evicts to come back.
_OUTPUT_TOKENS = 128  # Every answer is taken to have so many, since `max_tokens` says little.

# A request waits for a worker only to save this many more tokens, and this share of its prefill.
_MIN_AWAITED_TOKENS = 64
_MIN_AWAITED_SHARE = 0.1
_SKIPS_PER_SLOT = 0.25  # Being skipped this often for each slot in the fleet costs about a quarter of a running time.
_MAX_SKIPS = 512  # This bounds the search for a request that suits a worker.

_Savings = Mapping[WorkerLoad, float]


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
    """Sends a request to the worker where it adds the least delay, to itself and to the requests that are there."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng

    def choose(self, waiting: Iterable[Request], workers: Sequence[Worker]) -> tuple[Request, Worker]:
        first = next(iter(waiting))
        if len(workers) == 1 == len(first.affinity.fleet):
            return first, workers[0]
        request, savings = _best_suited(waiting, workers)
        free = _prefer_free_slots(workers, request.scheduling)
        free = [worker for worker in free if not worker.crowded] or free
        # A request gives up a free slot only for a hit that no free slot would give.
        most_if_free = max(savings[worker] for worker in free)
        candidates = [*free, *(worker for worker in workers if savings[worker] > most_if_free)]
        self._rng.shuffle(candidates)  # Routers that hold the same reports must not break ties alike.
        return request, _least_delay(request.affinity, candidates, savings)


def _least_delay(request: Affinity, workers: Sequence[Worker], savings: _Savings) -> Worker:
    """Weigh the work that each worker has against the prefill that the request would add to it.

    A prefill delays every request beside it. So a hit counts for little in an idle fleet, where a popular prefix is
    soon copied, and for much in a busy one.
    """
    delayed = 1 + fmean([worker.requests for worker in workers])
    most_slots = max(worker.slots for worker in workers)
    reports = sorted(worker.reported_at for worker in workers)

    def delay(worker: WorkerLoad) -> float:
        prefill = request.tokens - savings[worker]
        if request.adapter and request.adapter not in worker.resident_adapters:
            prefill += _PAGE_IN_TIME
        iteration = worker.requests * _DECODE_TIME + (worker.kv_tokens + worker.queued_tokens) * _KEY_TIME
        work = worker.queued_tokens + _OUTPUT_TOKENS * iteration
        work *= most_slots / worker.slots  # A worker with fewer slots is taken to be slower.
        iterations = _OUTPUT_TOKENS * max(0, worker.requests + 1 - worker.slots) / worker.slots  # Until it has a slot.
        if worker.requests:  # It reads frames between iterations, so the one that reported last will read them last.
            iterations += bisect_left(reports, worker.reported_at) / len(reports)
        wait = iterations * min(_ITERATION_TIME, _ITERATION_SHARE * worker.token_budget)
        # The work counts twice, since it delays the request as much as the request delays it.
        return delayed * prefill + 2 * work + wait

    return min(workers, key=delay)


def _prefer_free_slots(workers: Sequence[Worker], scheduling: SchedulingInfo) -> Sequence[Worker]:
    """Return the workers that have a slot for the request, or all of them if none has."""
    return [worker for worker in workers if worker.has_slot_for(scheduling)] or workers


def _best_suited(waiting: Iterable[Request], with_room: Sequence[WorkerLoad]) -> tuple[Request, _Savings]:
    """Return the first request that prefers a worker with room, and count a skip against each one ahead of it.

    In a full fleet only one worker has room at a time, so it is the request that must be chosen to suit the worker.
    A request that was found to prefer other workers is passed without a new search of what they hold.
    """
    first = next(iter(waiting))
    slots = sum(worker.slots for worker in first.affinity.fleet)
    skips_left = min(_MAX_SKIPS, int(_SKIPS_PER_SLOT * slots)) - first.affinity.skips
    passed: list[Affinity] = []
    for request in itertools.islice(waiting, skips_left + 1 if skips_left > 0 else 0):
        affinity = request.affinity
        if not affinity.preferred_workers or not affinity.preferred_workers.isdisjoint(with_room):
            savings = affinity.savings(with_room)
            enough = max(savings.values()) - max(_MIN_AWAITED_TOKENS, _MIN_AWAITED_SHARE * affinity.tokens)
            affinity.preferred_workers = frozenset(worker for worker, saving in savings.items() if saving > enough)
            if not affinity.preferred_workers.isdisjoint(with_room):
                for each in passed:
                    each.skips += 1
                return request, savings
        passed.append(affinity)
    return first, first.affinity.savings(with_room)
