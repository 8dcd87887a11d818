"""Decides which sequences run in each iteration, and how many of their tokens."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator

from ropeway.worker.scheduling.batch_policy import BatchPolicy, split_budget
from ropeway.worker.scheduling.cache.coordinator import KVCacheCoordinator
from ropeway.worker.scheduling.drafts import Drafts, Speculation
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.outputs import Load, Outputs, Progress, Result, Scores
from ropeway.worker.scheduling.plan import LAST_TOKEN, Admission, Plan, Span, Start
from ropeway.worker.scheduling.scoring import commit_span, scored_tokens
from ropeway.worker.scheduling.sequence import Key, Request, Sequence
from ropeway.worker.scheduling.waiting import WaitingQueue, WaitingRequest


class Scheduler:
    """Plans iterations within one token budget, and commits their results.

    Plans must be committed in the order in which they were made, but the next may be made before the last is committed.
    Every request finishes, because any request fits the empty pool and a preemption always lets another one advance.
    """

    def __init__(
        self,
        limits: Limits,
        ageing_seconds: float = math.inf,
        prefix_cache: bool = True,
        policy: BatchPolicy | None = None,
        speculation: Speculation | None = None,
        paused: set[Key] | None = None,
    ) -> None:
        self.limits = limits
        self.policy = policy or BatchPolicy()
        self.evictions = 0  # It counts the preemptions for lack of blocks, and not those for priority.
        # These are left out of new plans, but may be admitted or preempted. The caller adds and removes them.
        self.paused = set() if paused is None else paused
        self._cache = KVCacheCoordinator(limits, prefix_cache)
        self._drafts = Drafts(limits, self._cache, speculation) if speculation else None
        self._plans_in_flight = 0
        self._free_slots = list(reversed(range(limits.max_num_seqs)))
        self._waiting = WaitingQueue(ageing_seconds)
        self._running: dict[int, Sequence] = {}  # By sequence id, oldest first.
        self._running_by_key: dict[Key, Sequence] = {}
        self._prefilling: dict[int, Sequence] = {}  # The running sequences that have prefill left.
        self._sequence_ids = itertools.count()
        self._admitted: dict[int, Admission] = {}  # By slot. The next plan that has any tokens carries them.
        self._preempted: list[Key] = []  # The next commit reports them.

    def __iter__(self) -> Iterator[Key]:
        """Iterate over a copy of the keys of all requests, so that the caller may cancel as it goes."""
        return iter([*self._running_by_key, *self._waiting])

    def __len__(self) -> int:
        return len(self._running) + len(self._waiting)

    @property
    def can_plan_ahead(self) -> bool:
        """Whether the next plan may be made before the last is committed. Drafts follow from the last token."""
        if self._drafts and self._drafts.speculation.wants_drafts:
            return False
        return not (self._cache.swaps_only_committed and self._may_preempt())

    def load(self) -> Load:
        prefill_left = sum(sequence.prefill_left for sequence in self._prefilling.values())
        queued_tokens = self._waiting.prefill_tokens + prefill_left
        return Load(len(self._running), len(self._waiting), queued_tokens, self._cache.usage)

    def ready_at(self) -> float:
        """Return the time from which there is something to plan, if no other request arrives."""
        return -math.inf if self._running else self._admits_at()

    def submit(self, request: Request) -> None:
        assert len(request.prompt) + request.max_tokens <= self.limits.pool_tokens
        self._waiting.push(request, self._cache.initial_state(request), preempted=False)

    def cancel(self, key: Key) -> None:
        """Drop a request and free what it holds. An unknown key is ignored, since the request may just have ended."""
        if key in self._running_by_key:
            self._retire(self._running_by_key[key])
        elif key in self._waiting:
            waiting = self._waiting.cancel(key)
            self._cache.discard(waiting.kv_state)

    def plan(self, now: float) -> Plan:
        """Give every decoding sequence its token, then spend the rest of the budget on prefill and drafts.

        The scheduler counts planned tokens as computed, so a plan that has any must be run. One that has none is
        `Plan()`, and need not be.
        """
        self._cache.begin_plan(self._running.values())
        self._allocate_decode_blocks()
        for sequence in self._prefilling.values():
            self._cache.reuse_cached_blocks(sequence)
        self._admit_waiting(now)

        decodes = self._decoding(self._running.values())
        positions = [sequence.computed_tokens for sequence in decodes]
        for sequence in decodes:
            sequence.computed_tokens += 1
        chunk_sizes = self._chunk_sizes(positions)
        if not decodes and not chunk_sizes:
            return Plan()

        drafts = self._drafts.add(decodes, chunk_sizes, self._plans_in_flight > 0) if self._drafts else {}
        inputs: list[tuple[int, ...]] = [(LAST_TOKEN,)] * len(decodes)
        if drafts:
            inputs = [(LAST_TOKEN, *drafts.get(sequence, ())) for sequence in decodes]
        samples = list(map(len, inputs))
        spare_tokens = self.limits.max_num_batched_tokens - sum(samples)
        if sum(chunk_sizes.values()) > spare_tokens:
            chunk_sizes = self._split_budget(spare_tokens, list(chunk_sizes))

        started = [Start(each.request.key, each.computed_tokens) for each in chunk_sizes if not each.started]
        chunks = [self._next_chunk(sequence, size) for sequence, size in chunk_sizes.items()]
        sequences = [*decodes, *chunk_sizes]
        new_blocks, copies = self._cache.take_changes()
        admitted = tuple(self._admitted.values())
        self._admitted.clear()
        self._plans_in_flight += 1
        return Plan(
            slots=tuple([sequence.slot for sequence in sequences]),
            starts=(*positions, *[chunk.start for chunk in chunks]),
            token_ids=(*inputs, *[chunk.token_ids for chunk in chunks]),
            samples=(*samples, *[chunk.samples for chunk in chunks]),
            sequences=tuple([sequence.id for sequence in sequences]),
            decodes=len(decodes),
            scored=scored_tokens(chunk_sizes, chunks, sum(samples)) if chunks else (),
            started=tuple(started),
            accepted=self._drafts.take_accepted() if self._drafts else (),
            copies=copies,
            admitted=admitted,
            new_blocks=new_blocks,
        )

    def commit(self, plan: Plan, result: Result) -> Progress:
        """Wait for a plan's result, append its tokens, and retire the sequences that finish or fail."""
        outputs = Outputs(keys=[], indexes=[], token_ids=[], logprobs=[])
        tokens = result.tokens()
        self._plans_in_flight -= 1
        scores, failed = self._commit_scores(plan, result)
        ended = list(failed)
        block_tokens = self.limits.block_tokens
        for row, (sequence_id, token) in self._verified_rows(plan, tokens):
            sequence = self._running.get(sequence_id)
            if sequence is None:
                continue  # It has finished, been cancelled or been preempted since the plan was made.
            request = sequence.request
            index = len(sequence.output)
            length = len(request.prompt) + index
            if length % block_tokens == 0:
                self._cache.cache_full_blocks(sequence, length)

            if token < 0:
                failed.append(request.key)
            else:
                sequence.output.append(token)
                sequence.account.charge(1)
                top = request.sampling.top_logprobs
                outputs.keys.append(request.key)
                outputs.indexes.append(index)
                outputs.token_ids.append(token)
                outputs.logprobs.append(None if top is None else result.logprobs(row, top))
            if token < 0 or index + 1 == request.max_tokens or token in request.stop_token_ids:
                self._retire(sequence)
                ended.append(request.key)
            elif length == sequence.last_position:  # It has passed the original context, which voids its keys.
                self._preempt(sequence, keep_keys=False)

        preempted = tuple(self._preempted)
        self._preempted.clear()
        accepted_drafts = len(outputs.keys) - len(set(outputs.keys)) if plan.drafts else 0
        return Progress(outputs, plan.started, preempted, tuple(failed), tuple(ended), tuple(scores), accepted_drafts)

    def observe(self, plan: Plan, seconds: float) -> None:
        """Learn from the time that a committed plan took. Drafts only take time that the policy leaves."""
        if self._drafts:
            seconds = self._drafts.speculation.observe(plan, seconds)
        self.policy.observe(plan.work, seconds, plan.decodes)

    def _verified_rows(self, plan: Plan, tokens: list[int]) -> Iterable[tuple[int, tuple[int, int]]]:
        """Number the result's pairs of a sequence's id and a token, and leave out those after a rejected draft."""
        rows = enumerate(zip(plan.sampling, tokens, strict=True))
        if not (self._drafts and plan.drafts):
            return rows
        rejected = self._drafts.verify(plan, tokens, self._running)
        return [(row, pair) for row, pair in rows if row not in rejected]

    def _commit_scores(self, plan: Plan, result: Result) -> tuple[list[Scores], list[Key]]:
        """Return the scores of the sequences that still run, and the keys of those that fail for lack of any."""
        scores = []
        failed = []
        for number, span in enumerate(plan.scored):
            sequence = self._running.get(span.sequence)
            if sequence is None:
                continue
            committed = commit_span(sequence, span, result, number)
            if committed is None:
                failed.append(sequence.request.key)
                self._retire(sequence)
            else:
                scores.append(committed)
        return scores, failed

    def _decoding(self, sequences: Collection[Sequence]) -> list[Sequence]:
        """Select the sequences whose whole prefill is planned, that have tokens left to plan, and are not paused."""
        sequences = self._unpaused(sequences)
        return [each for each in sequences if each.prefill_tokens <= each.computed_tokens < each.last_position]

    def _unpaused(self, sequences: Collection[Sequence]) -> Collection[Sequence]:
        return [each for each in sequences if each.request.key not in self.paused] if self.paused else sequences

    def _allocate_decode_blocks(self) -> None:
        """Give a new block to each decoding sequence that has filled its last one, preempting if none is free."""
        for sequence in self._at_block_end():
            # The victim may be this sequence, or one that comes later in the list.
            while sequence.id in self._running and not self._cache.allocate(sequence, sequence.computed_tokens + 1):
                youngest_first = reversed(self._running.values())
                self._preempt(min(youngest_first, key=_preemption_order))
                self.evictions += 1

    def _at_block_end(self) -> list[Sequence]:
        block_tokens = self.limits.block_tokens
        return self._decoding([each for each in self._running.values() if each.computed_tokens % block_tokens == 0])

    def _may_preempt(self) -> bool:
        """Return whether the next plan might preempt a sequence, for blocks or for a higher class."""
        if not self._cache.has_room(len(self._at_block_end())):
            return True
        if not self._waiting:
            return False
        priority = self._waiting.top().account.priority
        return any(each.account.priority < priority and not each.protected for each in self._running.values())

    def _admits_at(self) -> float:
        if not self._waiting:
            return math.inf
        return self.policy.ready_at(self._waiting, len(self._running), self.limits.max_num_seqs)

    def _admit_waiting(self, now: float) -> None:
        """Admit requests in fair order while they fit. Only the highest waiting class may preempt to make room."""
        if now < self._admits_at():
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
                    self._preempt(victim)
                candidate = top
            self._admit(candidate, protected=candidate is not top)

    def _admit_overtaking(self, blocked: WaitingRequest) -> None:
        while waiting := self.policy.next_that_may_overtake(blocked.request, self._waiting, self._running.values()):
            if not self._fits(waiting, victims=[]):
                return
            self._admit(waiting, protected=False)

    def _admit(self, waiting: WaitingRequest, protected: bool) -> None:
        request = waiting.request
        self._waiting.take(request.key)
        slot = self._free_slots.pop()
        sequence = Sequence(next(self._sequence_ids), request, waiting.account, slot, protected)
        if self.limits.original_context:
            self.limits.original_context.confine(sequence)
        self._cache.admit(sequence, waiting.kv_state)
        self._running[sequence.id] = sequence
        self._running_by_key[request.key] = sequence
        self._prefilling[sequence.id] = sequence
        self._admitted[slot] = Admission(slot, request)

    def _fits(self, waiting: WaitingRequest, victims: list[Sequence]) -> bool:
        """Return whether the request could be admitted if the victims were preempted."""
        if not self._free_slots and not victims:
            return False
        leaving = set(victims)
        staying = [sequence for sequence in self._running.values() if sequence not in leaving]
        if not self.policy.can_admit(waiting.request, staying):
            return False
        return self._cache.can_allocate(waiting.request, waiting.kv_state, staying, victims)

    def _victims_for(self, waiting: WaitingRequest) -> list[Sequence] | None:
        """Return the fewest sequences of lower classes that must be preempted for the request to fit.

        Return None if no running sequence is of a lower class, or if preempting them would not be enough.
        """
        youngest_first = reversed(self._running.values())
        lower = [sequence for sequence in youngest_first if sequence.account.priority < waiting.account.priority]
        victims = sorted((sequence for sequence in lower if not sequence.protected), key=_preemption_order)
        if not lower or not self._fits(waiting, victims):
            return None
        needed = bisect_left(range(len(victims)), True, key=lambda count: self._fits(waiting, victims[:count]))
        return victims[:needed]

    def _chunk_sizes(self, decode_positions: list[int]) -> dict[Sequence, int]:
        """Divide the tokens that the decodes leave among the sequences that have prefill left."""
        unpaused = self._unpaused(self._prefilling.values())
        if not unpaused:
            return {}
        prefills = self._cache.without_duplicates(list(unpaused))
        spare_tokens = self.limits.max_num_batched_tokens - len(decode_positions)
        budget = self.policy.prefill_budget(spare_tokens, decode_positions, prefills)
        return self._split_budget(budget, prefills)

    def _split_budget(self, budget: int, prefills: list[Sequence]) -> dict[Sequence, int]:
        sizes = split_budget(budget, prefills)
        return {each: min(size, self._cache.longest_span(each, each.computed_tokens)) for each, size in sizes.items()}

    def _next_chunk(self, sequence: Sequence, size: int) -> Span:
        start = sequence.computed_tokens
        sequence.started = True
        sequence.computed_tokens += size
        self._cache.allocate(sequence, sequence.computed_tokens)  # Its blocks were reserved when it was admitted.
        self._cache.cache_full_blocks(sequence, sequence.computed_tokens)
        ends_prefill = not sequence.prefill_left
        if ends_prefill:
            del self._prefilling[sequence.id]
        return Span(sequence.slot, start, sequence.prefill[start : start + size], int(ends_prefill), sequence.id)

    def _preempt(self, sequence: Sequence, keep_keys: bool = True) -> None:
        """Queue the request again with its output so far, to be swapped in or recomputed later."""
        request = sequence.remainder()
        kv_state = self._cache.swap_out(sequence, request) if keep_keys else self._cache.initial_state(request)
        # It is queued before it is retired, so that its tenant's account stays open and keeps its counter.
        self._waiting.push(request, kv_state, preempted=True)
        self._retire(sequence)
        self._preempted.append(request.key)

    def _retire(self, sequence: Sequence) -> None:
        """Free a sequence's slot and blocks. They can be reused at once, because the device runs plans in order."""
        del self._running[sequence.id]
        del self._running_by_key[sequence.request.key]
        self._prefilling.pop(sequence.id, None)
        self._admitted.pop(sequence.slot, None)
        self._waiting.close(sequence.account)
        self._cache.free(sequence)
        if self._drafts:
            self._drafts.speculation.forget(sequence)
        self._free_slots.append(sequence.slot)


def _preemption_order(sequence: Sequence) -> tuple[bool, int, float]:
    """Sort unprotected sequences first, then by lowest class, then by the tenant that has been served most.

    Callers list the youngest first, so that it goes first in a tie.
    """
    return sequence.protected, sequence.account.priority, -sequence.account.served
