"""Runs a vision tower's steps, keeps its outputs, and puts them into batches."""

from collections.abc import Generator, Iterable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ropeway.kernels.interface import BLOCK_TOKENS, NO_ROW, Batch, ImageRows
from ropeway.worker.execution.transfer import staging, upload, upload_into
from ropeway.worker.models.vision.tower import Tower
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Plan, TowerStep


class TowerRunner:
    """Owns the pool of embeddings. A batch reads its images' rows straight from there."""

    def __init__(self, tower: Tower, limits: Limits) -> None:
        assert limits.images is not None
        kernels = tower.kernels
        self._tower = tower
        self._device = kernels.device
        self._lanes: dict[int, Generator[None, None, Tensor]] = {}
        rows = limits.images.blocks(BLOCK_TOKENS) * BLOCK_TOKENS
        self._embeddings = kernels.allocate((rows, tower.config.out_size), kernels.dtype)
        # These have an entry for each of a batch's tokens. Their addresses are fixed, so that a step can be replayed.
        self._rows = torch.zeros(limits.max_num_batched_tokens, dtype=torch.int32, device=self._device)
        self._last_seen = torch.zeros_like(self._rows)

    def launch(self, steps: Iterable[TowerStep]) -> None:
        """A crop that begins in a lane takes the place of any that was left unfinished there."""
        for lane, _, pixels, blocks in steps:
            if pixels is not None:
                staged = staging(pixels.shape, torch.uint8, self._device)
                staged.numpy()[:] = pixels
                self._lanes[lane] = self._tower.encode(staged)
            try:
                next(self._lanes[lane])
            except StopIteration as end:
                rows = upload(_rows_of(blocks)[: len(end.value)], torch.int64, self._device)
                self._embeddings.index_copy_(0, rows, end.value)

    def attach(self, batch: Batch, plan: Plan) -> Batch:
        """Return the batch with its images. It must have no padding."""
        rows = np.full(plan.tokens, NO_ROW, np.int32)
        for row, _, tokens, blocks in plan.image_spans:
            rows[row : row + len(tokens)] = _rows_of(blocks)[tokens.start : tokens.stop]
        images = ImageRows(self._embeddings, self._rows[: plan.tokens])
        upload_into(images.rows, rows)
        if not self._tower.config.bidirectional:
            return replace(batch, images=images)

        last_seen = self._last_seen[: plan.tokens].copy_(batch.positions)
        for row, start, tokens, _ in plan.image_spans:
            last_seen[row : row + len(tokens)].fill_(start + len(tokens) - 1)
        return replace(batch, images=images, last_seen=last_seen)


def _rows_of(blocks: tuple[int, ...]) -> NDArray[np.int64]:
    return (BLOCK_TOKENS * np.array(blocks, np.int64)[:, None] + np.arange(BLOCK_TOKENS)).ravel()
