"""Makes spans of inputs: whole ones for an encoder, and chunks on the paged cache for a decoder."""

import itertools
from dataclasses import replace
from typing import Protocol

from ropeway.fairness.queue import Account
from ropeway.worker.scheduling.cache.coordinator import KVCacheCoordinator
from ropeway.worker.scheduling.cache.holdings import Holdings
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Admission, Span, Start
from ropeway.worker.scheduling.pooling.inputs import Input, PoolingPlan
from ropeway.worker.scheduling.sequence import Key, Sequence


class SpanMaker(Protocol):
    limits: Limits
    holdings: Holdings | None

    @property
    def kv_usage(self) -> float: ...

    def next_span(self, wanted: Input, account: Account[Key], room: int) -> Span | None:
        """Plan the input's next tokens, given the `room` left in the budget. Return None if it must wait."""

    def end_plan(self, spans: list[tuple[Input, Span]], started: tuple[Start, ...]) -> PoolingPlan:
        """Return the plan of all the spans that were made since the last call."""

    def drop(self, unwanted: Input) -> None:
        """Free whatever an input holds."""


class WholeInputs:
    """An encoder's tokens attend to later ones too, so its input runs in one span, and keeps nothing."""

    holdings: Holdings | None = None
    kv_usage = 0.0

    def __init__(self, limits: Limits) -> None:
        self.limits = limits

    def next_span(self, wanted: Input, account: Account[Key], room: int) -> Span | None:
        runs_alone = room == self.limits.max_num_batched_tokens
        return Span(0, 0, wanted.token_ids) if len(wanted.token_ids) <= room or runs_alone else None

    def end_plan(self, spans: list[tuple[Input, Span]], started: tuple[Start, ...]) -> PoolingPlan:
        return PoolingPlan.of_inputs(spans, started=started)

    def drop(self, unwanted: Input) -> None:
        """It holds nothing."""


class ChunkedInputs:
    """A decoder's input is a sequence that has only a prefill.

    It has reserved all the blocks that it needs from its first chunk on, so it is never preempted.
    """

    def __init__(self, limits: Limits, prefix_cache: bool, padding_id: int | None = None) -> None:
        """With `padding_id`, an input's result is that of its last token which is not padding.

        A model with recurrent state must have no `prefix_cache`, since no chunk here stops for a snapshot.
        """
        self.limits = limits
        self._cache = KVCacheCoordinator(limits, prefix_cache)
        self.holdings = self._cache.holdings if prefix_cache else None
        self._padding_id = padding_id
        self._sequences: dict[Input, Sequence] = {}
        self._sequence_ids = itertools.count()
        self._free_slots = list(reversed(range(limits.max_num_seqs)))
        self._admitted: list[Admission] = []

    @property
    def kv_usage(self) -> float:
        return self._cache.usage

    def next_span(self, wanted: Input, account: Account[Key], room: int) -> Span | None:
        sequence = self._sequences.get(wanted) or self._admit(wanted, account)
        if sequence is None:
            return None
        start = sequence.computed_tokens
        token_ids = sequence.prefill[start : start + min(room, self._cache.longest_span(sequence, start))]
        if not token_ids:  # It has had a span in this plan, and its window frees no block before the next.
            return None
        sequence.computed_tokens += len(token_ids)
        self._cache.allocate(sequence, sequence.computed_tokens)
        return Span(sequence.slot, start, token_ids, int(not sequence.prefill_left), sequence.id)

    def end_plan(self, spans: list[tuple[Input, Span]], started: tuple[Start, ...]) -> PoolingPlan:
        """Blocks are shared and freed only now, since the spans of one iteration run at the same time."""
        new_blocks, _ = self._cache.take_changes()  # Only swaps and snapshots make copies.
        admitted = tuple(self._admitted)
        self._admitted.clear()
        for each, span in spans:
            sequence = self._sequences[each]
            self._cache.cache_full_blocks(sequence, sequence.computed_tokens)
            if span.samples:
                self.drop(each)
        self._cache.begin_plan(self._sequences.values())
        return PoolingPlan.of_inputs(spans, started=started, admitted=admitted, new_blocks=new_blocks)

    def drop(self, unwanted: Input) -> None:
        if sequence := self._sequences.pop(unwanted, None):
            self._cache.free(sequence)
            self._free_slots.append(sequence.slot)

    def _admit(self, wanted: Input, account: Account[Key]) -> Sequence | None:
        if not self._free_slots:
            return None
        request = replace(wanted.request, prompt=self._without_padding(wanted.token_ids), max_tokens=1, pooling=None)
        kv_state = self._cache.initial_state(request)
        if not self._cache.can_allocate(request, kv_state, staying=[], victims=[]):
            return None
        sequence = Sequence(next(self._sequence_ids), request, account, self._free_slots.pop(), protected=False)
        self._cache.admit(sequence, kv_state)
        self._sequences[wanted] = sequence
        self._admitted.append(Admission(sequence.slot, request))
        return sequence

    def _without_padding(self, token_ids: tuple[int, ...]) -> tuple[int, ...]:
        end = len(token_ids)
        while end > 1 and token_ids[end - 1] == self._padding_id:
            end -= 1
        return token_ids[:end]
