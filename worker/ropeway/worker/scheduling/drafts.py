"""Gives drafts their rows and blocks in a plan, and takes back those that the model rejects."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from ropeway.worker.scheduling.cache.coordinator import KVCacheCoordinator
from ropeway.worker.scheduling.cost import Work
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Accepted, Branch, Plan, Span
from ropeway.worker.scheduling.sequence import Sequence

# Plans a drafter's step that uses the model's own cache. The plan carries the changes to it that are still pending.
PlanStep = Callable[[list[Span]], Plan]


class Choice(NamedTuple):
    """A decode's drafts, and those of any second branch. Both follow its first token."""

    drafts: list[int]
    branch: list[int]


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
    ) -> Mapping[Sequence, Choice]:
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
        self.branches: tuple[Branch, ...] = ()  # Those among the last drafts that `add` returned.
        self._limits = limits
        self._cache = cache
        self._accepted: list[Accepted] = []  # The next plan that has any tokens carries them.

    def add(
        self, decodes: list[Sequence], chunk_sizes: Mapping[Sequence, int], in_flight: bool
    ) -> Mapping[Sequence, list[int]]:
        """Return drafts for decodes whose first tokens are planned, and count them as computed.

        The chunks keep at least half of the tokens that the decodes leave. The caller cuts them if drafts need more.
        """
        spare_tokens = self._limits.token_budget - len(decodes)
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
        chosen = self.speculation.choose_drafts(sequences, work, max_drafts, self._allocate, self._plan_step)
        drafts = self._join_branches(decodes, chosen) if chosen else {}
        for sequence in sequences:  # Each may have been given blocks for guesses that are not sent.
            count = len(chosen[sequence].drafts) if sequence in chosen else 0
            self._cache.rewind(sequence, sequence.computed_tokens + count)
        return drafts

    def verify(self, plan: Plan, tokens: list[int], running: Mapping[int, Sequence]) -> set[int]:
        """Rewind each sequence to its last accepted draft, and return the result's rows that are of no use."""
        rejected: set[int] = set()
        branch_numbers = {branch.slot: number for number, branch in enumerate(plan.branches)}
        for row, span in plan.spans_with_drafts:
            sequence = running.get(span.sequence)
            if sequence is None:
                continue
            rows = range(row, row + span.samples)
            inputs = dict(zip(rows, span.token_ids, strict=True))
            number = branch_numbers.get(span.slot)
            branch = range(0) if number is None else plan.branches[number].rows
            in_first = _followed(rows[: len(rows) - len(branch)], inputs, tokens)
            kept = max(in_first, _followed(branch, inputs, tokens), key=len)
            rejected.update(each for each in rows if each not in kept)
            self._cache.rewind(sequence, span.start + len(kept))
            if len(kept) > 1:
                self._accepted.append(
                    Accepted(span.slot, span.start + 1, kept[1:], None if kept is in_first else number)
                )
        return rejected

    def take_accepted(self) -> tuple[Accepted, ...]:
        accepted = tuple(self._accepted)
        self._accepted.clear()
        return accepted

    def _join_branches(self, decodes: list[Sequence], chosen: Mapping[Sequence, Choice]) -> dict[Sequence, list[int]]:
        """Return the tokens that follow each decode's first in its span, and note where the branches are."""
        joined = {}
        branches = []
        end = 0  # The row after those of the decodes so far.
        for sequence in decodes:
            drafts, branch = chosen.get(sequence, ([], []))
            if branch:
                branch = [sequence.output[-1], *branch]
            joined[sequence] = drafts + branch
            end += 1 + len(joined[sequence])
            if branch:
                branches.append(Branch(sequence.slot, sequence.computed_tokens - 1, range(end - len(branch), end)))
        self.branches = tuple(branches)
        return joined

    def _plan_step(self, spans: list[Span]) -> Plan:
        """The step may write to a new block, which may first have to be swapped out for its last holder."""
        new_blocks, copies = self._cache.take_changes()
        return Plan.of(spans, accepted=self.take_accepted(), copies=copies, new_blocks=new_blocks)

    def _allocate(self, sequence: Sequence, tokens: int) -> bool:
        start = sequence.computed_tokens - 1
        return tokens - start <= self._cache.longest_span(sequence, start) and self._cache.allocate(sequence, tokens)


def _followed(rows: range, inputs: Mapping[int, int], sampled: list[int]) -> range:
    """Return the rows up to the first whose input is not what the row before it sampled."""
    wrong = (row for row in rows[1:] if inputs[row] != sampled[row - 1])
    return range(rows.start, next(wrong, rows.stop))
