"""The tables by position that a decoder's attention layers share."""

import torch
from torch import Tensor

from ropeway.worker.models.architecture import ModelConfig
from ropeway.worker.models.multipliers import rotary_gain
from ropeway.worker.models.rope import Rope
from ropeway.worker.models.rotary import query_scales, rotary_table


class RotaryTables:
    """Makes one table on the device for each rope and size of head, since each may take hundreds of megabytes."""

    def __init__(self, config: ModelConfig, positions: int, device: torch.device, spare_rows: int = 0) -> None:
        self._rows = positions + spare_rows
        self._short_positions = config.original_context
        self._device = device
        self._tables: dict[tuple[Rope | None, int], Tensor] = {}
        self.query_scales = None
        if config.rope and config.query_growth:
            self.query_scales = query_scales(config.query_growth, config.rope, positions).to(device)

    def rotary(self, layer: ModelConfig) -> Tensor:
        """Return a layer's table. The rows for LongRoPE's short factors follow those for its long ones."""
        rope, head_dim = layer.rope, layer.head_dim
        if (rope, head_dim) not in self._tables:
            table = rotary_table(rope, self._rows, head_dim)
            if short := self._short_positions:
                table = torch.cat([table, rotary_table(rope and rope.for_context(short), short, head_dim)])
            self._tables[rope, head_dim] = table.mul_(rotary_gain(layer)).to(self._device)
        return self._tables[rope, head_dim]
