"""Gives each draft a copy of its sequence's sampling state, so that the sampling kernels need not know of drafts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ropeway.kernels.sampling import ONCE_IN_OUTPUT, SamplingTable
from ropeway.worker.execution.sampler import is_adjusted
from ropeway.worker.execution.transfer import upload
from ropeway.worker.scheduling.plan import Accepted, Plan


class DraftSlots:
    """A draft samples in the spare slot of its row, so that a rejected one leaves nothing in its sequence's slot.

    The spare slot holds what the sequence's would, had it sampled the drafts up to this one.
    """

    def __init__(self, table: SamplingTable, spare_slots: range) -> None:
        self._table = table
        self._spare_slots = spare_slots
        self._device = table.last_tokens.device
        # On a CPU these are NumPy's views. Indexing through torch would take 3% of a small model's iteration.
        small: list[Any] = [table.int_params, table.float_params, table.last_tokens]
        if self._device.type == "cpu":
            small = [each.numpy() for each in small]
        self._int_params, self._float_params, self._last_tokens = small
        self._adjusted: dict[int, bool] = {}  # By slot. Only these need the rows that are as wide as the vocabulary.

    def prepare(self, plan: Plan) -> None:
        """Call this before the plan's admissions are loaded. A sequence has no drafts in the plan that admits it."""
        if plan.accepted:
            self._copy_back(plan.accepted)
        for slot, request in plan.admitted:
            self._adjusted[slot] = is_adjusted(request)
        if plan.drafts:
            self._copy_out(plan)

    def _columns(self, rows: Sequence[tuple[int, ...]]) -> Any:
        columns = list(zip(*rows, strict=True))
        return np.array(columns) if self._device.type == "cpu" else upload(columns, torch.int32, self._device)

    def _copy_back(self, accepted: tuple[Accepted, ...]) -> None:
        table = self._table
        pairs = [(each.slot, self._spare_slots[each.rows[-1]]) for each in accepted]
        slots, spare_slots = self._columns(pairs)
        self._last_tokens[slots] = self._last_tokens[spare_slots]
        for slot, spare_slot in pairs:
            if self._adjusted.get(slot):
                table.token_stats[slot].copy_(table.token_stats[spare_slot])

    def _copy_out(self, plan: Plan) -> None:
        table = self._table
        drafts = [
            (span.slot, self._spare_slots[row], token)
            for first_row, span in plan.spans_with_drafts
            for row, token in enumerate(span.token_ids[1:], first_row + 1)
        ]
        slots, spare_slots, tokens = self._columns(drafts)
        self._int_params[spare_slots] = self._int_params[slots]
        self._float_params[spare_slots] = self._float_params[slots]
        self._last_tokens[spare_slots] = tokens

        latest: dict[int, int] = {}  # By slot, the spare slot of its latest draft.
        restarts = {self._spare_slots[branch.rows.start] for branch in plan.branches}
        for slot, spare_slot, token in drafts:
            if self._adjusted.get(slot):
                previous = slot if spare_slot in restarts else latest.get(slot, slot)
                table.bias[spare_slot].copy_(table.bias[previous])
                table.token_stats[spare_slot].copy_(table.token_stats[previous])
                if spare_slot not in restarts:  # A branch's first token has been sampled, and so counted.
                    table.token_stats[spare_slot, token].add_(ONCE_IN_OUTPUT)
                latest[slot] = spare_slot
