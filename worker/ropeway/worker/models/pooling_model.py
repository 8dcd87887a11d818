"""What the engine asks of a model that embeds or scores.

`pooling_config.read_pooling_config(folder)` describes such a model, or gives None for one that generates.
`pooling.load_pooling_model(config, open_weights, kernels, max_positions)` loads it, where `open_weights(folder)` gives
the `Weights` of the model's folder or of a module's. `fingerprint.pooling_fingerprint(model)` is its fingerprint.
"""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ropeway.kernels.interface import Kernels, PackedBatch
from ropeway.protos.pipeline import Pipeline


class PoolingModel(Protocol):
    """It takes whole inputs, and keeps nothing from one batch to the next."""

    kernels: Kernels
    pipeline: Pipeline  # It has the task, and in `head.width` the floats of one result.
    vocab_size: int
    token_types: int  # With 1, every token must be given type 0.
    max_positions: int  # The most tokens of one input.
    recordable: bool  # Whether `forward` may go through `Kernels.compile`. If not, it takes no padded batch either.

    def positions(self, token_ids: NDArray[np.int32], starts: NDArray[np.int32]) -> NDArray[np.int32]:
        """Return `PackedBatch.positions` for those two of its fields, without any spare rows."""

    def forward(self, batch: PackedBatch) -> Tensor:
        """Return `[inputs, width]` in float32, on the device."""
