"""Gives each token of a batch its row in the rotary table, for the models in which that is not its position."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from numpy.typing import NDArray

from ropeway.worker.execution.transfer import upload
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.models.vision.architecture import TowerConfig
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.original_context import OriginalContext
from ropeway.worker.scheduling.plan import Plan
from ropeway.worker.scheduling.sequence import Request

_AXES = 3


class RotaryRows(ABC):
    """A token's row is its position plus its sequence's offset. A recorded step serves any mix of sequences."""

    def __init__(self, limits: Limits) -> None:
        self._branch_slots = limits.branch_slots
        self._offsets = np.zeros(limits.branch_slots.stop, np.int32)  # By slot.

    def write(
        self, rows: NDArray[np.int32], plan: Plan, slots: NDArray[np.int32], positions: NDArray[np.int32]
    ) -> None:
        """Fill `rows`. Each array has an entry for each of the batch's tokens."""
        for slot, request in plan.admitted:
            self._offsets[slot] = self._admit(slot, request)
        for branch, slot in zip(plan.branches, self._branch_slots, strict=False):
            self._offsets[slot] = self._offsets[branch.slot]
        np.add(positions, self._offsets[slots], out=rows)

    @abstractmethod
    def _admit(self, slot: int, request: Request) -> int:
        """Return the offset of a request that takes over a slot."""


class _FactorRows(RotaryRows):
    """The rows for LongRoPE's short factors follow those for its long ones."""

    def __init__(self, model: Decoder, limits: Limits, original_context: OriginalContext) -> None:
        super().__init__(limits)
        self._original_context = original_context
        self._first_short_row = model.max_positions

    def _admit(self, slot: int, request: Request) -> int:
        return self._first_short_row * self._original_context.holds(request)


class _AxisRows(RotaryRows):
    """Each pair of a head's channels turns by one of three positions: a token's time, its row and its column.

    They are all equal for text. An image advances them only by its longer side, which leaves an offset for later text.
    The rows of a prompt that has images are pieced together from the table's, in spare rows at its end.
    """

    def __init__(self, model: Decoder, limits: Limits, tower: TowerConfig) -> None:
        super().__init__(limits)
        assert tower.position_axes is not None
        assert model.spare_rotary is not None
        self._tower = tower
        self._table = model.spare_rotary
        self._first_spare_row = len(self._table) - limits.max_num_batched_tokens
        assert self._first_spare_row >= model.max_positions
        unrotated = (0,) * (self._table.shape[1] // 2 - len(tower.position_axes))
        self._column_axes = torch.tensor(2 * (tower.position_axes + unrotated), device=self._table.device)
        self._positions: dict[int, NDArray[np.int32]] = {}  # By slot: [tokens to the last image's end, axes].

    def write(
        self, rows: NDArray[np.int32], plan: Plan, slots: NDArray[np.int32], positions: NDArray[np.int32]
    ) -> None:
        super().write(rows, plan, slots, positions)
        if not self._positions:
            return
        row = plan.decode_rows
        for chunk in plan.chunks:
            own = self._positions.get(chunk.slot)
            if own is not None and chunk.start < len(own):
                self._piece_together(rows, row, own[chunk.start : chunk.start + len(chunk.token_ids)])
            if chunk.samples:
                self._positions.pop(chunk.slot, None)
            row += len(chunk.token_ids)

    def _piece_together(self, rows: NDArray[np.int32], first_row: int, positions: NDArray[np.int32]) -> None:
        start = self._first_spare_row + first_row
        end = start + len(positions)
        rows[first_row : first_row + len(positions)] = np.arange(start, end)
        sources = upload(positions, torch.int64, self._table.device).index_select(1, self._column_axes)
        self._table[start:end] = self._table.gather(0, sources)

    def _admit(self, slot: int, request: Request) -> int:
        self._positions.pop(slot, None)
        if not request.crops:
            return 0
        positions = np.empty((request.crops[-1].end, _AXES), np.int32)
        offset = 0
        text_start = 0
        for crop in request.crops:
            positions[text_start : crop.start] = np.arange(text_start, crop.start)[:, None] + offset
            grid = self._tower.grid(crop.height, crop.width)
            positions[crop.start : crop.end] = np.indices((1, *grid)).reshape(_AXES, -1).T + crop.start + offset
            offset += max(grid) - crop.tokens
            text_start = crop.end
        self._positions[slot] = positions
        return offset


def rotary_rows_for(model: Decoder, limits: Limits, tower: TowerConfig | None = None) -> RotaryRows | None:
    """A draft model whose original context is not its target's keeps to its long factors."""
    if limits.original_context and limits.original_context.tokens == model.config.original_context:
        return _FactorRows(model, limits, limits.original_context)
    if tower and tower.position_axes:
        return _AxisRows(model, limits, tower)
    return None
