"""Decides how many tokens of each running sequence an iteration computes, and commits the results."""

import math
from collections.abc import Collection, Iterable, Iterator

from ropeway.worker.scheduling.batch_policy import BatchPolicy, split_budget
from ropeway.worker.scheduling.cache.coordinator import KVCacheCoordinator
from ropeway.worker.scheduling.drafts import Drafts, Speculation
from ropeway.worker.scheduling.images.scheduler import ImageScheduler
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.outputs import Load, Logprobs, Outputs, Progress, Result, Scores
from ropeway.worker.scheduling.plan import LAST_TOKEN, Plan, Span, Start, TowerStep
from ropeway.worker.scheduling.running import RunningBatch
from ropeway.worker.scheduling.scoring import commit_span, scored_tokens
from ropeway.worker.scheduling.sequence import Key, Request, Sequence
from ropeway.worker.scheduling.tiers.tiers import Tiers
from ropeway.worker.scheduling.transfers import FinishedTransfers, Transfer
from ropeway.worker.scheduling.waiting import WaitingQueue


class Scheduler:
    """Plans iterations within one token budget, and commits their results.

    Plans must be committed in the order in which they were made, but the next may be made before the last is committed.
    """

    def __init__(
        self,
        limits: Limits,
        ageing_seconds: float = math.inf,
        prefix_cache: bool = True,
        policy: BatchPolicy | None = None,
        speculation: Speculation | None = None,
        paused: set[Key] | None = None,
        finished: FinishedTransfers | None = None,
    ) -> None:
        """With tiers in its limits, it needs `finished`, to which the runner reports their transfers."""
        self.limits = limits
        self.policy = policy or BatchPolicy()
        # The caller fills this set. A paused request is left out of new plans, but may be admitted or preempted.
        self.paused = set() if paused is None else paused
        self._cache = KVCacheCoordinator(limits, prefix_cache)
        self.holdings = self._cache.holdings if prefix_cache else None
        self._drafts = Drafts(limits, self._cache, speculation) if speculation else None
        self._token_budget = limits.token_budget
        self._plans_in_flight = 0
        self._waiting = WaitingQueue(ageing_seconds)
        self._batch = RunningBatch(limits, self._cache, self._waiting, self.policy)
        self._running = self._batch.sequences
        if speculation:
            self._batch.on_retire.append(speculation.forget)
        self.tiers = Tiers(limits, self._cache, finished) if limits.tiers and finished else None
        if self.tiers:
            self._batch.on_admit.append(self.tiers.loader.add)
            self._batch.on_retire.append(self.tiers.retire)
        self.images = ImageScheduler(limits) if limits.images else None
        if self.images:
            self._batch.on_retire.append(self.images.forget)

    def __iter__(self) -> Iterator[Key]:
        """Iterate over a copy of the keys of all requests, so that the caller may cancel as it goes."""
        return iter([*self._batch.by_key, *self._waiting])

    def __len__(self) -> int:
        return len(self._running) + len(self._waiting)

    @property
    def evictions(self) -> int:
        """The number of preemptions for lack of blocks. Those for priority are not counted."""
        return self._batch.evictions

    @property
    def can_plan_ahead(self) -> bool:
        """Whether the next plan may be made before the last is committed. Drafts follow from the last token."""
        if self._drafts and self._drafts.speculation.wants_drafts:
            return False
        return not (self._cache.swaps_only_committed and self._batch.may_preempt(len(self._at_block_end())))

    def load(self) -> Load:
        prefill_left = sum(sequence.prefill_left for sequence in self._batch.prefilling.values())
        queued_tokens = self._waiting.prefill_tokens + prefill_left
        return Load(len(self._running), len(self._waiting), queued_tokens, self._cache.usage)

    def ready_at(self) -> float:
        """Return the time from which there is something to plan, if no other request arrives."""
        ready_at = -math.inf if self._running else self._batch.admits_at()
        return self.tiers.ready_at(ready_at, has_requests=len(self) > 0) if self.tiers else ready_at

    def submit(self, request: Request) -> None:
        assert len(request.prompt) + request.max_tokens <= self.limits.max_sequence_tokens
        self._waiting.push(request, self._cache.initial_state(request), preempted=False)

    def cancel(self, key: Key) -> None:
        """Drop a request and free what it holds. An unknown key is ignored, since the request may just have ended."""
        if key in self._batch.by_key:
            self._batch.retire(self._batch.by_key[key])
        elif key in self._waiting:
            waiting = self._waiting.cancel(key)
            self._cache.discard(waiting.kv_state)

    def plan(self, now: float) -> Plan:
        """Give every decoding sequence its token, then spend the rest of the budget on prefill and drafts.

        The scheduler counts planned tokens as computed, so a plan that has any must be run, as must one that has
        transfers or steps of the tower. Any other need not be: its admissions, copies and new blocks wait for the next.
        """
        if self.tiers:
            self.tiers.collect(now)
        self._cache.begin_plan(self._running.values())
        self._batch.add_blocks(self._at_block_end())
        for sequence in self._batch.prefilling.values():
            self._cache.reuse_cached_blocks(sequence)
        self._batch.admit_waiting(now)
        if self.tiers:
            self.tiers.start_due()

        decodes = self._decoding(self._running.values())
        positions = [sequence.computed_tokens for sequence in decodes]
        for sequence in decodes:
            sequence.computed_tokens += 1
        chunk_sizes = self._chunk_sizes(positions)
        tower_steps = self.images.take_steps() if self.images else ()
        computes = bool(decodes or chunk_sizes or tower_steps)
        in_flight = self._plans_in_flight > 0
        self._plans_in_flight += computes
        transfers = self.tiers.take_transfers(computes) if self.tiers else ()
        if not decodes and not chunk_sizes:
            return self._plan_without_tokens(tower_steps, transfers)

        drafts = self._drafts.add(decodes, chunk_sizes, in_flight) if self._drafts else {}
        inputs: list[tuple[int, ...]] = [(LAST_TOKEN,)] * len(decodes)
        samples = [1] * len(decodes)
        if drafts:
            inputs = [(LAST_TOKEN, *drafts.get(sequence, ())) for sequence in decodes]
            samples = list(map(len, inputs))
        spare_tokens = self._token_budget - sum(samples)
        if sum(chunk_sizes.values()) > spare_tokens:
            chunk_sizes = self._split_budget(spare_tokens, list(chunk_sizes))
        if self.images and chunk_sizes:
            chunk_sizes = self.images.fit_chunks(chunk_sizes, self.limits.max_num_batched_tokens - sum(samples))

        started = [Start(each.request.key, each.computed_tokens) for each in chunk_sizes if not each.started]
        chunks = [self._next_chunk(sequence, size) for sequence, size in chunk_sizes.items()]
        sequences = [*decodes, *chunk_sizes]
        new_blocks, copies = self._cache.take_changes()
        return Plan(
            slots=tuple([sequence.slot for sequence in sequences]),
            starts=(*positions, *[chunk.start for chunk in chunks]),
            token_ids=(*inputs, *[chunk.token_ids for chunk in chunks]),
            samples=(*samples, *[chunk.samples for chunk in chunks]),
            sequences=tuple([sequence.id for sequence in sequences]),
            decodes=len(decodes),
            branches=self._drafts.branches if self._drafts and drafts else (),
            scored=scored_tokens(chunk_sizes, chunks, sum(samples)) if chunks else (),
            started=tuple(started),
            tower_steps=tower_steps,
            image_spans=self.images.spans_in(chunk_sizes, chunks, sum(samples)) if self.images and chunks else (),
            accepted=self._drafts.take_accepted() if self._drafts else (),
            copies=copies,
            admitted=self._batch.take_admitted(),
            new_blocks=new_blocks,
            transfers=transfers,
        )

    def commit(self, plan: Plan, result: Result) -> Progress:
        """Wait for a plan's result, append its tokens, and retire the sequences that finish or fail."""
        keys: list[Key] = []
        indexes: list[int] = []
        token_ids: list[int] = []
        logprobs: list[Logprobs | None] = []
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
                keys.append(request.key)
                indexes.append(index)
                token_ids.append(token)
                logprobs.append(None if top is None else result.logprobs(row, top))
            if token < 0 or index + 1 == request.max_tokens or token in request.stop_token_ids:
                self._batch.retire(sequence)
                ended.append(request.key)
            elif length == sequence.last_position:  # It has passed the original context, which voids its keys.
                self._batch.preempt(sequence, keep_keys=False)

        preempted = self._batch.take_preempted()
        accepted_drafts = len(keys) - len(set(keys)) if plan.drafts else 0
        outputs = Outputs(keys, indexes, token_ids, logprobs)
        return Progress(outputs, plan.started, preempted, tuple(failed), tuple(ended), tuple(scores), accepted_drafts)

    def observe(self, plan: Plan, seconds: float) -> None:
        """Learn from the time that a committed plan took. Drafts only take time that the policy leaves."""
        if self._drafts:
            seconds = self._drafts.speculation.observe(plan, seconds)
        self.policy.observe(plan.work, seconds, plan.decodes)
        if self.tiers:
            self.tiers.rates.observe_iteration(plan, seconds)

    def _plan_without_tokens(self, steps: tuple[TowerStep, ...], transfers: tuple[Transfer, ...]) -> Plan:
        """Transfers may read or overwrite the blocks of pending copies, so those go with them."""
        if not transfers:
            return Plan(tower_steps=steps)
        accepted = self._drafts.take_accepted() if self._drafts else ()
        return Plan(tower_steps=steps, accepted=accepted, copies=self._cache.take_copies(), transfers=transfers)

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
                self._batch.retire(sequence)
            else:
                scores.append(committed)
        return scores, failed

    def _decoding(self, sequences: Collection[Sequence]) -> list[Sequence]:
        """Select the sequences whose whole prefill is planned, that have tokens left to plan, and are not paused."""
        sequences = self._unpaused(sequences)
        return [each for each in sequences if each.prefill_tokens <= each.computed_tokens < each.last_position]

    def _unpaused(self, sequences: Collection[Sequence]) -> Collection[Sequence]:
        return [each for each in sequences if each.request.key not in self.paused] if self.paused else sequences

    def _at_block_end(self) -> list[Sequence]:
        """Select the decoding sequences whose next token needs a new block."""
        block_tokens = self.limits.block_tokens
        return self._decoding([each for each in self._running.values() if each.computed_tokens % block_tokens == 0])

    def _chunk_sizes(self, decode_positions: list[int]) -> dict[Sequence, int]:
        """Divide the tokens that the decodes leave among the sequences that have prefill left."""
        unpaused = self._unpaused(self._batch.prefilling.values())
        if not unpaused:
            return {}
        prefills = self._cache.without_duplicates(list(unpaused))
        spare_tokens = self._token_budget - len(decode_positions)
        budget = self.policy.prefill_budget(spare_tokens, decode_positions, prefills)
        if self.tiers:
            budget = self.tiers.prefill_budget(budget)
        if self.images:
            prefills, budget = self.images.plan_tower(prefills, budget, bool(decode_positions))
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
            del self._batch.prefilling[sequence.id]
        return Span(sequence.slot, start, sequence.prefill[start : start + size], int(ends_prefill), sequence.id)
