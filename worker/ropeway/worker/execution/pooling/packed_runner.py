"""Runs whole inputs, end to end, through an encoder."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch

from ropeway.kernels.interface import PackedBatch
from ropeway.worker.execution.pooling.result import DownloadedVectors
from ropeway.worker.execution.transfer import staging
from ropeway.worker.models.pooling import PooledEncoder
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.pooling.inputs import Input, PoolingPlan


class PackedRunner:
    """Every batch is a view of one buffer, filled by one copy. Fixed addresses are what let a step be replayed."""

    def __init__(self, model: PooledEncoder, limits: Limits) -> None:
        self.limits = limits
        self._model = model
        self.most_tokens = max(limits.max_num_batched_tokens, model.max_positions)  # A longer input runs alone.
        sizes = [self.most_tokens] * 3 + [limits.max_num_seqs + 1] * 2  # In the order of `PackedBatch`'s tensors.
        self._sizes = [size + -size % 4 for size in sizes]  # Each section starts on 16 bytes.
        self._buffer = torch.zeros(sum(self._sizes), dtype=torch.int32, device=model.kernels.device)
        self._sections = self._buffer.split(self._sizes)
        self._forward = model.kernels.compile(model.forward)

    def launch(self, plan: PoolingPlan) -> DownloadedVectors:
        """Start an iteration. On a GPU it is still running when this returns."""
        return DownloadedVectors(self._forward(self.pack(plan.inputs)))

    def pack(self, inputs: Sequence[Input]) -> PackedBatch:
        lengths = [len(each.token_ids) for each in inputs]
        starts = np.cumsum([0, *lengths], dtype=np.int32)
        token_ids = np.fromiter(chain.from_iterable(each.token_ids for each in inputs), np.int32, starts[-1])
        token_types = np.zeros_like(token_ids)
        if self._model.token_types > 1:
            second_starts = starts[:-1] + [each.first_segment for each in inputs]
            token_types[np.arange(len(token_ids)) >= np.repeat(second_starts, lengths)] = 1
        skipped = np.array([each.unpooled_tokens for each in inputs], np.int32)
        columns = token_ids, self._model.positions(token_ids, starts), token_types, starts, skipped

        host = staging(self._buffer.shape, torch.int32, self._buffer.device)
        for section, column in zip(host.split(self._sizes), columns, strict=True):
            section.numpy()[: len(column)] = column
        self._buffer.copy_(host, non_blocking=True)
        ids, positions, types, rows, skips = (
            section[: len(column)] for section, column in zip(self._sections, columns, strict=True)
        )
        return PackedBatch(ids, positions, types, rows, skips, longest=max(lengths))
