"""Runs chunks of inputs through a decoder, on the paged cache."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ropeway.kernels.interface import Batch
from ropeway.worker.execution.batch import BatchBuilder
from ropeway.worker.execution.cache_memory import CacheMemory
from ropeway.worker.execution.pooling.result import DownloadedVectors
from ropeway.worker.execution.rotary_rows import rotary_rows_for
from ropeway.worker.execution.transfer import upload
from ropeway.worker.models.pooling import PooledDecoder
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.pooling.inputs import Input, PoolingPlan


class ChunkedRunner:
    """Runs the forward pass of a prefill, and then the model's head on the inputs that end."""

    def __init__(self, model: PooledDecoder, limits: Limits) -> None:
        decoder, kernels = model.decoder, model.kernels
        self.limits = limits
        self.most_tokens = limits.max_num_batched_tokens
        self._model = model
        self._batches = BatchBuilder(
            limits, model.max_positions, (), (), kernels.device, rotary_rows_for(decoder, limits)
        )
        caches = CacheMemory(limits.groups, limits, kernels, self._batches.tables).caches
        self._no_last_tokens = torch.zeros(1, dtype=torch.int32, device=kernels.device)  # Only decodes read them.
        width = decoder.config.hidden_size
        last_rows = kernels.allocate((limits.max_num_seqs, width), kernels.dtype)
        self._every_row = kernels.allocate((self.most_tokens, width), kernels.dtype) if model.pools_every_row else None
        # An input's states are pooled all at once, so that the sums do not depend on where its chunks end.
        self._states: WeakKeyDictionary[Input, Tensor] = WeakKeyDictionary()

        def forward(batch: Batch) -> Tensor:
            return decoder.forward(batch, caches, last_rows[: len(batch.sample_rows)], self._every_row)

        self._forward = kernels.compile(forward)

    def launch(self, plan: PoolingPlan) -> DownloadedVectors:
        """Start an iteration. On a GPU it is still running when this returns."""
        batch, _ = self._batches.build(plan, self._no_last_tokens)
        pooled = self._forward(batch)
        if self._every_row is not None:
            self._keep_states(plan, self._every_row)
            if plan.ending:
                pooled = torch.cat([self._pool(each) for each in plan.ending])
        return DownloadedVectors(self._model.head(pooled) if len(pooled) else pooled.float())

    def _keep_states(self, plan: PoolingPlan, every_row: Tensor) -> None:
        rows = every_row[: plan.tokens].split([len(token_ids) for token_ids in plan.token_ids])
        for each, start, own_rows in zip(plan.inputs, plan.starts, rows, strict=True):
            if each not in self._states:
                self._states[each] = every_row.new_empty(len(each.token_ids), every_row.shape[1])
            self._states[each][start : start + len(own_rows)] = own_rows

    def _pool(self, whole: Input) -> Tensor:
        states = self._states.pop(whole)
        starts = upload([0, len(states)], torch.int32, states.device)
        return self._model.pool(states, starts, upload([whole.unpooled_tokens], torch.int32, states.device))
