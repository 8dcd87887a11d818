"""The memory of a group of recurrent layers."""

import torch
from torch import Tensor

from ropeway.kernels.interface import Kernels
from ropeway.worker.cache_specs import RecurrentSpec
from ropeway.worker.execution.block_copier import BlockCopier
from ropeway.worker.models.layers.delta_net import DeltaNetCache


class StateMemory:
    """Has a row for each slot, one for padding, and one for each snapshot.

    A row holds every layer's state, so a snapshot is one copy. Nothing reads a row at position 0, so none is
    initialised.
    """

    def __init__(
        self, spec: RecurrentSpec, layers: int, kernels: Kernels, rows: int, host_rows: int = 0, draft_rows: int = 0
    ) -> None:
        self._rows = kernels.allocate((rows, layers, spec.floats), torch.float32)
        self.parts = [self._rows.view(1, rows, -1)]  # To a `BlockCopier`, a row of state is a block.
        self._swap_pool = BlockCopier(self.parts, kernels, host_rows) if host_rows else None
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
        assert self._swap_pool is not None
        self._swap_pool.copy(to_host, rows, host_rows)
