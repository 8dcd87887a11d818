"""Gives each draft a copy of its sequence's sampling state, so that the sampling kernels need not know of drafts."""

import torch

from ropeway.kernels.sampling import ONCE_IN_OUTPUT, SamplingTable
from ropeway.worker.execution.sampler import is_adjusted
from ropeway.worker.execution.transfer import upload
from ropeway.worker.scheduling.plan import Accepted, Plan


class DraftSlots:
    """A draft's spare slot holds what its sequence's slot would, had it sampled the drafts up to this one."""

    def __init__(self, table: SamplingTable) -> None:
        self._table = table
        self._device = table.last_tokens.device
        self._adjusted: dict[int, bool] = {}  # By slot. Only these need the rows that are as wide as the vocabulary.

    def prepare(self, plan: Plan) -> None:
        """Call this before the plan's admissions are loaded. A sequence has no drafts in the plan that admits it."""
        if plan.accepted:
            self._copy_back(plan.accepted)
        for slot, request in plan.admitted:
            self._adjusted[slot] = is_adjusted(request)
        if plan.drafts:
            self._copy_out(plan)

    def _copy_back(self, accepted: tuple[Accepted, ...]) -> None:
        table = self._table
        slots, spare_slots = upload(list(zip(*accepted, strict=True)), torch.int64, self._device)
        table.last_tokens[slots] = table.last_tokens[spare_slots]
        for slot, spare_slot in accepted:
            if self._adjusted.get(slot):
                table.token_stats[slot].copy_(table.token_stats[spare_slot])

    def _copy_out(self, plan: Plan) -> None:
        table = self._table
        rows = [(plan.decode_slots[draft.row], draft.spare_slot, draft.token) for draft in plan.drafts]
        slots, spare_slots, tokens = upload(list(zip(*rows, strict=True)), torch.int64, self._device)
        table.int_params[spare_slots] = table.int_params[slots]
        table.float_params[spare_slots] = table.float_params[slots]
        table.last_tokens[spare_slots] = tokens.int()

        sampling_slots = plan.sampling_slots
        for row, token, spare_slot in plan.drafts:
            if self._adjusted.get(plan.decode_slots[row]):
                previous = sampling_slots[row - 1]
                table.bias[spare_slot].copy_(table.bias[previous])
                table.token_stats[spare_slot].copy_(table.token_stats[previous])
                table.token_stats[spare_slot, token].add_(ONCE_IN_OUTPUT)
