"""Adds accepted drafts to the caches of the layers that could not have taken a rejected one back."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ropeway.kernels.interface import Batch
from ropeway.worker.execution.transfer import upload_into
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.models.layers.decoder_layer import Cache
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Accepted

_SECTIONS = 5  # The rows of the drafts in their own batch, their positions and slots, `counts` and `query_starts`.


class DraftReplay:
    """Runs a step of its own, on the inputs that those layers kept. Its batch is padded to a power of two."""

    def __init__(self, model: Decoder, caches: Sequence[Cache], limits: Limits, tables: Tensor, graphs: bool) -> None:
        self.eager = False  # Whether the step runs without being compiled.
        self._padding_slot = limits.max_num_seqs
        self._most_rows = _padded(limits.max_draft_rows)
        self._buffer = torch.zeros(_SECTIONS, self._most_rows + 4, dtype=torch.int32, device=model.kernels.device)

        @cache
        def batch_of(size: int) -> Batch:
            rows, positions, slots, counts, query_starts = self._buffer
            return Batch(
                token_ids=rows[:size],  # Nothing reads these.
                positions=positions[:size],
                slots=slots[:size],
                counts=counts[:2],
                query_starts=query_starts[: size + 1],
                sample_rows=rows[:size],
                block_tables=tables,
                decodes=size,
                longest_chunk=0,
                padded=graphs,
            )

        def replay(batch: Batch) -> Tensor:
            model.replay_drafts(batch, caches)
            return batch.counts  # A step that returns nothing may be put off, and the copies of states follow this one.

        self._batch_of = batch_of
        self._eager_step: Callable[[Batch], Tensor] = replay
        self._compiled_step = model.kernels.compile(replay)

    def launch(self, accepted: Sequence[Accepted]) -> None:
        host = np.zeros(self._buffer.shape, dtype=np.int32)
        rows, positions, slots, counts, query_starts = host
        counts[0] = len(accepted)
        end = 0
        for number, (slot, start, own_rows, _) in enumerate(accepted, 1):
            place = slice(end, end + len(own_rows))
            rows[place] = own_rows
            positions[place] = range(start, start + len(own_rows))
            slots[place] = slot
            end = place.stop
            query_starts[number:] = end
        slots[end:] = self._padding_slot
        upload_into(self._buffer, host)
        step = self._eager_step if self.eager else self._compiled_step
        step(self._batch_of(_padded(end)))

    def warm_up(self) -> None:
        """Run every size once, the largest first, in the padding slot."""
        for power in reversed(range(self._most_rows.bit_length())):
            self.launch([Accepted(self._padding_slot, 0, range(1))] * (1 << power))


def _padded(rows: int) -> int:
    return 1 << (rows - 1).bit_length()
