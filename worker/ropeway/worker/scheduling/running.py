"""Decides which requests hold a slot and blocks: it admits, preempts and retires them."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Callable

from ropeway.worker.scheduling.batch_policy import BatchPolicy
from ropeway.worker.scheduling.cache.coordinator import KVCacheCoordinator
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Admission
from ropeway.worker.scheduling.sequence import Key, Sequence
from ropeway.worker.scheduling.waiting import WaitingQueue, WaitingRequest


class RunningBatch:
    """Holds the running sequences, and moves requests between them and the waiting queue.

    Every request finishes, because any request fits the empty pool and a preemption always lets another one advance.
    """

    def __init__(
        self,
        limits: Limits,
        cache: KVCacheCoordinator,
        waiting: WaitingQueue,
        policy: BatchPolicy,
    ) -> None:
        self.sequences: dict[int, Sequence] = {}  # By sequence id, oldest first.
        self.by_key: dict[Key, Sequence] = {}
        self.prefilling: dict[int, Sequence] = {}  # The scheduler removes a sequence when it plans its last chunk.
        self.evictions = 0
        self.on_admit: list[Callable[[Sequence], None]] = []
        self.on_retire: list[Callable[[Sequence], None]] = []
        self._limits = limits
        self._cache = cache
        self._waiting = waiting
        self._policy = policy
        self._free_slots = list(reversed(range(limits.max_num_seqs)))
        self._sequence_ids = itertools.count()
        self._admitted: dict[int, Admission] = {}  # By slot.
        self._preempted: list[Key] = []

    def take_admitted(self) -> tuple[Admission, ...]:
        """Return the admissions since the last call, of the sequences that still run."""
        admitted = tuple(self._admitted.values())
        self._admitted.clear()
        return admitted

    def take_preempted(self) -> tuple[Key, ...]:
        """Return the keys of the requests that were preempted since the last call."""
        preempted = tuple(self._preempted)
        self._preempted.clear()
        return preempted

    def admits_at(self) -> float:
        """Return the time from which the policy lets a waiting request be admitted."""
        if not self._waiting:
            return math.inf
        return self._policy.ready_at(self._waiting, len(self.sequences), self._limits.max_num_seqs)

    def admit_waiting(self, now: float) -> None:
        """Admit requests in fair order while they fit. Only the highest waiting class may preempt to make room."""
        if now < self.admits_at():
            return
        while self._waiting:
            candidate = self._waiting.due(now)
            top = self._waiting.top()
            if not self._fits(candidate, victims=[]):
                victims = self._victims_for(top)
                if victims is None:
                    self._admit_overtaking(candidate)
                    break
                for victim in victims:
                    self.preempt(victim)
                candidate = top
            self._admit(candidate, protected=candidate is not top)

    def add_blocks(self, full: list[Sequence]) -> None:
        """Give a new block to each of these sequences, which have filled their last one. Preempt if none is free."""
        for sequence in full:
            # The victim may be this sequence, or one that comes later in the list.
            while sequence.id in self.sequences and not self._cache.allocate(sequence, sequence.computed_tokens + 1):
                youngest_first = reversed(self.sequences.values())
                self.preempt(min(youngest_first, key=_preemption_order))
                self.evictions += 1

    def may_preempt(self, new_blocks: int) -> bool:
        """Return whether a plan that needs so many blocks might preempt a sequence, for them or for a higher class."""
        if not self._cache.has_room(new_blocks):
            return True
        if not self._waiting:
            return False
        priority = self._waiting.top().account.priority
        return any(each.account.priority < priority and not each.protected for each in self.sequences.values())

    def preempt(self, sequence: Sequence, keep_keys: bool = True) -> None:
        """Queue the request again with its output so far, to be swapped in or recomputed later."""
        request = sequence.remainder()
        kv_state = self._cache.swap_out(sequence, request) if keep_keys else self._cache.initial_state(request)
        # The request is queued before its sequence is retired, so that its tenant's account keeps its counter.
        self._waiting.push(request, kv_state, preempted=True)
        self.retire(sequence)
        self._preempted.append(request.key)

    def retire(self, sequence: Sequence) -> None:
        """Free a sequence's slot and blocks. They can be reused at once, because the device runs plans in order."""
        del self.sequences[sequence.id]
        del self.by_key[sequence.request.key]
        self.prefilling.pop(sequence.id, None)
        self._admitted.pop(sequence.slot, None)
        self._waiting.close(sequence.account)
        self._cache.free(sequence)
        for listener in self.on_retire:
            listener(sequence)
        self._free_slots.append(sequence.slot)

    def _admit_overtaking(self, blocked: WaitingRequest) -> None:
        """Admit the requests that the policy lets pass one that does not fit."""
        while waiting := self._policy.next_that_may_overtake(blocked.request, self._waiting, self.sequences.values()):
            if not self._fits(waiting, victims=[]):
                return
            self._admit(waiting, protected=False)

    def _admit(self, waiting: WaitingRequest, protected: bool) -> None:
        request = waiting.request
        self._waiting.take(request.key)
        slot = self._free_slots.pop()
        sequence = Sequence(next(self._sequence_ids), request, waiting.account, slot, protected)
        if self._limits.original_context:
            self._limits.original_context.confine(sequence)
        self._cache.admit(sequence, waiting.kv_state)
        self.sequences[sequence.id] = sequence
        self.by_key[request.key] = sequence
        self.prefilling[sequence.id] = sequence
        self._admitted[slot] = Admission(slot, request.without_pixels())
        for listener in self.on_admit:
            listener(sequence)

    def _fits(self, waiting: WaitingRequest, victims: list[Sequence]) -> bool:
        """Return whether the request could be admitted if the victims were preempted."""
        if not self._free_slots and not victims:
            return False
        leaving = set(victims)
        staying = [sequence for sequence in self.sequences.values() if sequence not in leaving]
        if not self._policy.can_admit(waiting.request, staying):
            return False
        return self._cache.can_allocate(waiting.request, waiting.kv_state, staying, victims)

    def _victims_for(self, waiting: WaitingRequest) -> list[Sequence] | None:
        """Return the fewest sequences of lower classes that must be preempted for the request to fit.

        Return None if no running sequence is of a lower class, or if preempting them would not be enough.
        """
        youngest_first = reversed(self.sequences.values())
        lower = [sequence for sequence in youngest_first if sequence.account.priority < waiting.account.priority]
        victims = sorted((sequence for sequence in lower if not sequence.protected), key=_preemption_order)
        if not lower or not self._fits(waiting, victims):
            return None
        needed = bisect_left(range(len(victims)), True, key=lambda count: self._fits(waiting, victims[:count]))
        return victims[:needed]


def _preemption_order(sequence: Sequence) -> tuple[bool, int, float]:
    """Sort unprotected sequences first, then by lowest class, then by the tenant that has been served most.

    Callers list the youngest first, so that it goes first in a tie.
    """
    return sequence.protected, sequence.account.priority, -sequence.account.served
