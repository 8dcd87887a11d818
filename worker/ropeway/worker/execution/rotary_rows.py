"""Gives each token of a batch its row in a rotary table that has both of LongRoPE's sets of factors."""

from dataclasses import replace

import torch

from ropeway.kernels.interface import Batch
from ropeway.worker.execution.transfer import upload
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Plan


def chooses_factors(model: Decoder, limits: Limits) -> bool:
    """A draft model whose original context is not its target's keeps to its long factors."""
    return limits.original_context is not None and limits.original_context.tokens == model.config.original_context


class RotaryRows:
    """The rows are written to one buffer before each step, so a recorded step serves any mix of sequences."""

    def __init__(self, model: Decoder, limits: Limits) -> None:
        assert limits.original_context is not None
        self._original_context = limits.original_context
        self._first_short_row = model.max_positions
        self._device = model.kernels.device
        self._first_rows = torch.zeros(limits.branch_slots.stop, dtype=torch.int32, device=self._device)  # By slot.
        self._branch_slots = limits.branch_slots
        self._rows = torch.zeros(limits.max_num_batched_tokens, dtype=torch.int32, device=self._device)
        self._last: tuple[Batch, Batch] | None = None

    def attach(self, batch: Batch, plan: Plan) -> Batch:
        if plan.admitted:
            slots = [slot for slot, _ in plan.admitted]
            firsts = [self._first_short_row * self._original_context.holds(request) for _, request in plan.admitted]
            uploaded = upload([slots, firsts], torch.int32, self._device)
            self._first_rows[uploaded[0]] = uploaded[1]
        for branch, slot in zip(plan.branches, self._branch_slots, strict=False):
            self._first_rows[slot].copy_(self._first_rows[branch.slot])
        rows = self._rows[: len(batch.slots)]
        torch.index_select(self._first_rows, 0, batch.slots, out=rows)
        rows += batch.positions
        if self._last is None or self._last[0] is not batch:  # One decode usually follows another of its size.
            self._last = batch, replace(batch, rotary_rows=rows)
        return self._last[1]
