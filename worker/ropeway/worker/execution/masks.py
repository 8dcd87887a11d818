"""Sends an iteration's masks to the device. A mask has a bit for each token, which is set if the token is allowed."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from ropeway.kernels.interface import SampleBatch
from ropeway.kernels.sampling import NO_MASK, mask_words
from ropeway.worker.execution.transfer import staging


class MaskBuffer:
    """Holds each row's mask number and then the masks, so that one copy carries what is in use and no more."""

    def __init__(self, rows: int, vocab: int, device: torch.device) -> None:
        self._words = mask_words(vocab)
        self._start = rows + -rows % 4  # The masks start on 16 bytes.
        self._buffer = torch.zeros(self._start + rows * self._words, dtype=torch.int32, device=device)
        self._masks = self._buffer[self._start :].view(rows, self._words)
        self._last: tuple[SampleBatch, SampleBatch] | None = None  # The last argument and result of `_view`.

    def attach(self, samples: SampleBatch, masks: Mapping[int, bytes]) -> SampleBatch:
        """Upload the masks, which are given by row, and return the batch with them."""
        used = self._buffer[: self._start + len(masks) * self._words]
        host = staging(used.shape, used.dtype, used.device)
        words = host.numpy()
        words[: self._start] = NO_MASK
        words[list(masks)] = range(len(masks))
        size = self._words * words.itemsize  # The model's vocabulary may differ in size from the tokenizer's.
        words[self._start :].data.cast("B")[:] = b"".join([mask[:size].ljust(size, b"\0") for mask in masks.values()])
        used.copy_(host, non_blocking=True)
        return self._view(samples)

    def _view(self, samples: SampleBatch) -> SampleBatch:
        if self._last is None or self._last[0] is not samples:  # One decode usually follows another of its size.
            numbers = self._buffer[: len(samples.slots)]
            self._last = samples, replace(samples, mask_numbers=numbers, masks=self._masks)
        return self._last[1]
