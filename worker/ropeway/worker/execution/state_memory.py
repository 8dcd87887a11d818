"""The memory of a model's recurrent layers: a row for each slot, one for padding, and one for each snapshot."""

import torch

from ropeway.kernels.interface import Kernels, RecurrentState
from ropeway.worker.models.architecture import DeltaNet


class StateMemory:
    """A row holds every layer's state, so a snapshot is one copy. Position 0 reads none, so it is not initialised."""

    def __init__(self, shape: DeltaNet, kernels: Kernels, rows: int) -> None:
        self._rows = kernels.allocate((rows, len(shape.layers), shape.state_floats), torch.float32)
        memory_shape = shape.value_heads, shape.key_dim, shape.value_dim
        inputs_floats = (shape.taps - 1) * shape.channels
        self.layers = {
            layer: RecurrentState(
                inputs=state[:, :inputs_floats].unflatten(1, (-1, shape.channels)),
                memories=state[:, inputs_floats:].unflatten(1, memory_shape),
            )
            for layer, state in zip(shape.layers, self._rows.unbind(1), strict=True)
        }

    def copy(self, source: int, target: int) -> None:
        """A GPU copies in its stream's order, after the iterations launched so far."""
        self._rows[target].copy_(self._rows[source])
