"""The memory of a group of recurrent layers."""

import torch
from torch import Tensor

from ropeway.kernels.interface import Kernels
from ropeway.worker.cache_specs import RecurrentSpec
from ropeway.worker.execution.transfer import staging
from ropeway.worker.models.layers.delta_net import DeltaNetCache


class StateMemory:
    """Has a row for each slot, one for padding, and one for each snapshot.

    A row holds every layer's state, so a snapshot or a swap is one copy. Nothing reads it at position 0, so it is not
    initialised.
    """

    def __init__(
        self, spec: RecurrentSpec, layers: int, kernels: Kernels, rows: int, host_rows: int = 0, draft_rows: int = 0
    ) -> None:
        self._rows = kernels.allocate((rows, layers, spec.floats), torch.float32)
        self._host_rows = [staging((layers, spec.floats), torch.float32, kernels.device) for _ in range(host_rows)]
        inputs_floats = spec.kept_inputs * spec.channels
        row_numbers = torch.arange(draft_rows, dtype=torch.int32, device=kernels.device)

        def for_drafts(width: int) -> Tensor:
            return torch.zeros(draft_rows, width, dtype=kernels.dtype, device=kernels.device)

        self.caches = [
            DeltaNetCache(
                inputs=state[:, :inputs_floats].unflatten(1, (spec.kept_inputs, spec.channels)),
                memories=state[:, inputs_floats:].unflatten(1, (spec.heads, spec.key_dim, spec.value_dim)),
                draft_qkv=for_drafts(spec.channels),
                draft_gates=for_drafts(2 * spec.heads),
                row_numbers=row_numbers,
            )
            for state in self._rows.unbind(1)
        ]

    def copy(self, source: int, target: int) -> None:
        self._rows[target].copy_(self._rows[source])

    def swap(self, to_host: bool, rows: tuple[int, ...], host_rows: tuple[int, ...]) -> None:
        for row, host_row in zip(rows, host_rows, strict=True):
            if to_host:
                self._host_rows[host_row].copy_(self._rows[row], non_blocking=True)
            else:
                self._rows[row].copy_(self._host_rows[host_row], non_blocking=True)
