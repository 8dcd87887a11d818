"""The scheduler that adds drafts to its plans, and commits those that the model itself samples."""

from dataclasses import replace

from ropeway.worker.scheduling.batch_policy import BatchPolicy
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.outputs import Progress, Result
from ropeway.worker.scheduling.plan import Accepted, Draft, Plan
from ropeway.worker.scheduling.scheduler import Scheduler
from ropeway.worker.scheduling.sequence import Sequence
from ropeway.worker.speculation.speculator import Speculator

_NO_SEQUENCE = -1


class SpeculativeScheduler(Scheduler):
    """A draft is accepted only if it is the token that the row before it sampled, so no output depends on the drafts.

    Drafts get the rows and blocks that an ordinary plan leaves, and only in an iteration without prefill.
    """

    def __init__(
        self, limits: Limits, ageing_seconds: float, prefix_cache: bool, policy: BatchPolicy, speculator: Speculator
    ) -> None:
        super().__init__(limits, ageing_seconds, prefix_cache, policy)
        self.speculator = speculator
        self._uncommitted_plans = 0
        self._accepted: list[Accepted] = []  # The next plan that has any tokens carries them.
        self._may_have_drafts = False  # Whether the last plan was one that could be given drafts.

    @property
    def can_plan_ahead(self) -> bool:
        """Guesses follow from the last token, so iterations overlap only while there is no use for any."""
        return not self._may_have_drafts

    def plan(self, now: float) -> Plan:
        plan = super().plan(now)
        if not plan.tokens:
            return plan
        if self._accepted:
            plan = replace(plan, accepted=tuple(self._accepted))
            self._accepted.clear()
        sequences = self._open_to_drafts(plan)
        self._may_have_drafts = bool(sequences)
        if sequences and not self._uncommitted_plans:
            plan = self._with_drafts(plan, sequences)
        self._uncommitted_plans += 1
        return plan

    def commit(self, plan: Plan, result: Result) -> Progress:
        self._uncommitted_plans -= 1
        if not plan.drafts:
            return super().commit(plan, result)

        tokens = result.tokens()
        sampling = list(plan.sampling)
        last_accepted: dict[int, Accepted] = {}  # By sequence id.
        for row, token, spare_slot in plan.drafts:
            sequence = self._running.get(sampling[row])
            if sequence is None:
                continue
            if sampling[row - 1] == sequence.id and tokens[row - 1] == token:
                last_accepted[sequence.id] = Accepted(sequence.slot, spare_slot)
            else:
                # Its keys lie past the sequence's end, where they are overwritten before their block can be cached.
                sampling[row] = _NO_SEQUENCE
                sequence.computed_tokens -= 1
                self._kv_cache.release_unused(sequence)
        progress = super().commit(replace(plan, sampling=tuple(sampling)), result)
        self._accepted = [each for sequence_id, each in last_accepted.items() if sequence_id in self._running]
        keys = progress.outputs.keys
        return replace(progress, accepted_drafts=len(keys) - len(set(keys)))

    def observe(self, plan: Plan, seconds: float) -> None:
        """The policy is told the time without drafts, since they only ever take the time that it leaves."""
        super().observe(plan, self.speculator.observe(plan, seconds))

    def _open_to_drafts(self, plan: Plan) -> list[Sequence]:
        if plan.chunks or len(plan.decode_slots) >= self.limits.max_draft_rows:
            return []
        sequences = [self._running[sequence_id] for sequence_id in plan.sampling]
        return [sequence for sequence in sequences if sequence.request.speculate]

    def _with_drafts(self, plan: Plan, sequences: list[Sequence]) -> Plan:
        """Put each sequence's drafts in the rows after its decode."""
        chosen = self.speculator.choose_drafts(plan, sequences, self._kv_cache.allocate_drafts)
        for sequence, tokens in chosen.items():
            sequence.computed_tokens += len(tokens)
            self._kv_cache.release_unused(sequence)  # It may have been given blocks for guesses that are not sent.
        if not any(chosen.values()):
            return plan

        rows: list[Sequence] = []
        positions: list[int] = []
        drafts = []
        spare_slots = self.limits.spare_slots
        for sequence_id, position in zip(plan.sampling, plan.decode_positions, strict=True):
            sequence = self._running[sequence_id]
            tokens = chosen.get(sequence, [])
            drafts += [Draft(row, token, spare_slots[row]) for row, token in enumerate(tokens, len(rows) + 1)]
            rows += [sequence] * (1 + len(tokens))
            positions += range(position, position + 1 + len(tokens))
        new_blocks, _ = self._kv_cache.take_changes()
        return replace(
            plan,
            new_blocks=plan.new_blocks + new_blocks,
            decode_slots=tuple([sequence.slot for sequence in rows]),
            decode_positions=tuple(positions),
            sampling=tuple([sequence.id for sequence in rows]),
            drafts=tuple(drafts),
        )

    def _retire(self, sequence: Sequence) -> None:
        super()._retire(sequence)
        self.speculator.forget(sequence)
