"""The memory of a group of recurrent layers."""

import torch
from torch import Tensor

from ropeway.kernels.interface import Kernels
from ropeway.worker.cache_specs import RecurrentSpec
from ropeway.worker.execution.transfer import staging
from ropeway.worker.models.layers.delta_net import DeltaNetCache

_PIECE_FLOATS = 1 << 20  # torch rounds pinned memory up to a power of two, so the host keeps a row in pieces of one.


class StateMemory:
    """Has a row for each slot, one for padding, and one for each snapshot.

    A row holds every layer's state, so a snapshot is one copy. Nothing reads a row at position 0, so none is
    initialised.
    """

    def __init__(
        self, spec: RecurrentSpec, layers: int, kernels: Kernels, rows: int, host_rows: int = 0, draft_rows: int = 0
    ) -> None:
        self._rows = kernels.allocate((rows, layers, spec.floats), torch.float32)
        shapes = [piece.shape for piece in self._pieces(0)]
        self._host_rows = [[staging(each, torch.float32, kernels.device) for each in shapes] for _ in range(host_rows)]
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
            for on_device, on_host in zip(self._pieces(row), self._host_rows[host_row], strict=True):
                if to_host:
                    on_host.copy_(on_device, non_blocking=True)
                else:
                    on_device.copy_(on_host, non_blocking=True)

    def _pieces(self, row: int) -> list[Tensor]:
        return list(self._rows[row].view(-1).split(_PIECE_FLOATS))
