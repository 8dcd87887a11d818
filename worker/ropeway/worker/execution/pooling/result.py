"""Brings an iteration's vectors to the host."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ropeway.worker.execution.transfer import download


class DownloadedVectors:
    """A `PoolingResult`. It is a copy, since the next iteration may overwrite the device's."""

    def __init__(self, vectors: Tensor) -> None:
        self._host = download(vectors)
        self._arrived = torch.cuda.current_stream().record_event() if vectors.is_cuda else None

    def vectors(self) -> NDArray[np.float32]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._host.numpy()
