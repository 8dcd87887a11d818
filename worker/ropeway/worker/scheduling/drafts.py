"""Gives drafts their rows and blocks in a plan, and takes back those that the model rejects."""

import math
from collections.abc import Callable, Mapping
from typing import Protocol

from ropeway.worker.scheduling.cache.coordinator import KVCacheCoordinator
from ropeway.worker.scheduling.cost import Work
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Accepted, Plan, Span
from ropeway.worker.scheduling.sequence import Sequence

# Plans a drafter's step that uses the model's own cache. The plan carries the changes to it that are still pending.
PlanStep = Callable[[list[Span]], Plan]


class Speculation(Protocol):
    """Chooses the drafts. They decide only how fast an output comes, never what it is."""

    wants_drafts: bool  # Whether the last plan had drafts, or the next should have some.

    def choose_drafts(
        self,
        sequences: list[Sequence],
        work: Work,
        max_drafts: int,
        allocate: Callable[[Sequence, int], bool],
        plan_step: PlanStep,
    ) -> Mapping[Sequence, list[int]]:
        """Return drafts for some of these decodes. `allocate` gives a sequence room for so many tokens, if it can."""

    def preview(self, sequences: list[Sequence], work: Work, max_drafts: int) -> None:
        """Set `wants_drafts` without knowing the sequences' last tokens, which a plan in flight is sampling."""

    def observe(self, plan: Plan, seconds: float) -> float:
        """Learn from a committed plan. Return the time that it would have taken without speculation."""

    def forget(self, sequence: Sequence) -> None:
        """Drop what is kept for a sequence that has left the batch."""


class Drafts:
    """Adds drafts to a plan's decodes, and verifies them when it is committed.

    A draft is accepted only if it is the token that the row before it sampled, so no output depends on drafts.
    """

    def __init__(self, limits: Limits, cache: KVCacheCoordinator, speculation: Speculation) -> None:
        self.speculation = speculation
        self._limits = limits
        self._cache = cache
        self._accepted: list[Accepted] = []  # The next plan that has any tokens carries them.

    def add(
        self, decodes: list[Sequence], chunk_sizes: Mapping[Sequence, int], in_flight: bool
    ) -> Mapping[Sequence, list[int]]:
        """Return drafts for decodes whose first tokens are planned, and count them as computed.

        The chunks keep at least half of the tokens that the decodes leave. The caller cuts them if drafts need more.
        """
        spare_tokens = self._limits.max_num_batched_tokens - len(decodes)
        prefill_tokens = min(sum(chunk_sizes.values()), math.ceil(spare_tokens / 2))
        spare_rows = self._limits.max_draft_rows - len(decodes) - len(chunk_sizes)
        max_drafts = min(spare_rows, spare_tokens - prefill_tokens)
        sequences = [each for each in decodes if each.request.speculate] if max_drafts > 0 else []
        if not sequences:
            self.speculation.wants_drafts = False
            return {}

        chunks = ((sequence.computed_tokens, size) for sequence, size in chunk_sizes.items())
        work = Work.of(len(decodes), sum(each.computed_tokens - 1 for each in decodes), chunks)
        if in_flight:
            self.speculation.preview(sequences, work, max_drafts)
            return {}
        drafts = self.speculation.choose_drafts(sequences, work, max_drafts, self._allocate, self._plan_step)
        for sequence in sequences:  # Each may have been given blocks for guesses that are not sent.
            self._cache.rewind(sequence, sequence.computed_tokens + len(drafts.get(sequence, ())))
        return drafts

    def verify(self, plan: Plan, tokens: list[int], running: Mapping[int, Sequence]) -> set[int]:
        """Rewind each sequence to its last accepted draft, and return the result's rows that follow a rejected one."""
        rejected: set[int] = set()
        for row, span in plan.spans_with_drafts:
            sequence = running.get(span.sequence)
            if sequence is None:
                continue
            kept = 1
            while kept < span.samples and span.token_ids[kept] == tokens[row + kept - 1]:
                kept += 1
            rejected.update(range(row + kept, row + span.samples))
            self._cache.rewind(sequence, span.start + kept)
            if kept > 1:
                self._accepted.append(Accepted(span.slot, span.start + 1, range(row + 1, row + kept)))
        return rejected

    def take_accepted(self) -> tuple[Accepted, ...]:
        accepted = tuple(self._accepted)
        self._accepted.clear()
        return accepted

    def _plan_step(self, spans: list[Span]) -> Plan:
        """The step may write to a new block, which may first have to be swapped out for its last holder."""
        new_blocks, copies = self._cache.take_changes()
        return Plan.of(spans, accepted=self.take_accepted(), copies=copies, new_blocks=new_blocks)

    def _allocate(self, sequence: Sequence, tokens: int) -> bool:
        start = sequence.computed_tokens - 1
        return tokens - start <= self._cache.longest_span(sequence, start) and self._cache.allocate(sequence, tokens)
