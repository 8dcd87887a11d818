"""Pages LoRA adapters onto the device, and tells the kernels which rows of a batch have which."""

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ropeway.kernels.interface import Batch, Kernels, LoraRows, SampleBatch
from ropeway.kernels.lora import TILE_ROWS, TILE_WORDS, tiles_of
from ropeway.worker.execution.transfer import staging, upload, upload_into
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Plan
from ropeway.worker.scheduling.sequence import Adapter


class AdapterPool:
    """The scheduler admits no more adapters at once than fit, so those of a plan can always be paged in.

    A GPU copies in its stream's order, so an adapter may be overwritten while an earlier iteration is in flight.
    """

    def __init__(self, kernels: Kernels, limits: Limits) -> None:
        # By digest, on the host: this rank's part, and then any others. The caller adds and removes them.
        self.weights: dict[str, Sequence[Tensor]] = {}
        self.resident: OrderedDict[str, range] = OrderedDict()  # Their places, the least recently used first.
        self.page_ins = 0
        self._max_loras = limits.max_loras
        self._memory = kernels.allocate((limits.lora_elements,), kernels.lora_dtype)
        # The tiles are those of the tokens, of `sample_rows`, and of the rows that sample with a head of their own.
        shape = 3, self._max_tiles(limits.max_num_batched_tokens), TILE_WORDS
        self._tiles = torch.zeros(shape, dtype=torch.int32, device=kernels.device)
        self._by_slot: list[Adapter | None] = [None] * limits.max_num_seqs
        self._scored_heads: Sequence[Adapter | None] = ()  # For each row that the last batch scores.
        self._warming_up = False
        self._last: tuple[Batch, Batch] | None = None  # The last argument and result of `_view`.

    def attach(self, batch: Batch, samples: SampleBatch, plan: Plan) -> tuple[Batch, SampleBatch]:
        """Return both with their adapters. One that has none is returned as it is, and so costs no more."""
        for slot, request in plan.admitted:
            self._by_slot[slot] = request.adapter
        by_row = [self._by_slot[slot] for slot in plan.sampling_slots[: plan.decode_rows]]
        sampling = list(by_row)
        for chunk in plan.chunks:
            by_row += [self._by_slot[chunk.slot]] * len(chunk.token_ids)
            sampling += [self._by_slot[chunk.slot]] * chunk.samples
        scored = [each for span in plan.scored for each in by_row[span.row : span.row + len(span.token_ids)]]
        self._scored_heads = _with_heads(scored)
        needed = [adapter.digest for adapter in dict.fromkeys(by_row) if adapter]
        if not needed and not self._warming_up:
            return batch, samples

        self._page_in(needed)
        host = staging(self._tiles.shape, torch.int32, self._tiles.device).zero_()
        self._write_tiles(host.numpy()[0], by_row)
        if plan.chunks:  # Otherwise every row samples, and the last layer drops none.
            self._write_tiles(host.numpy()[1], sampling + scored)
        heads = _with_heads(sampling)
        if any(heads) or self._warming_up:
            self._write_tiles(host.numpy()[2], heads)
            samples = replace(samples, lora=self._rows(2, len(samples.slots)))
        self._tiles.copy_(host, non_blocking=True)
        return self._view(batch), samples

    def for_scoring(self, rows: slice) -> LoraRows | None:
        """Return the adapters that change the head for some of the rows that the last batch scores, if any do."""
        heads = self._scored_heads[rows]
        if not any(heads) and not self._warming_up:
            return None
        tiles = np.zeros((self._max_tiles(rows.stop - rows.start), TILE_WORDS), dtype=np.int32)
        self._write_tiles(tiles, heads)
        return LoraRows(self._memory, upload(tiles, torch.int32, self._tiles.device))

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Give every batch the form that it has with adapters, which has kernels and graphs of its own."""
        self._warming_up = True
        try:
            yield
        finally:
            self._warming_up = False

    def _page_in(self, needed: Collection[str]) -> None:
        missing = [digest for digest in needed if digest not in self.resident]
        for digest in needed:
            if digest in self.resident:
                self.resident.move_to_end(digest)
        for digest in missing:
            while (start := self._first_gap(len(self.weights[digest][0]))) is None:
                if next(iter(self.resident)) in needed:  # The free memory lies in pieces between them.
                    self.resident.clear()
                    self._page_in(needed)
                    return
                self.resident.popitem(last=False)
            weights = self.weights[digest][0]
            upload_into(self._memory[start : start + len(weights)], weights)
            self.resident[digest] = range(start, start + len(weights))
            self.page_ins += 1

    def _first_gap(self, size: int) -> int | None:
        start = 0
        for place in sorted(self.resident.values(), key=lambda place: place.start):
            if place.start - start >= size:
                return start
            start = place.stop
        return start if len(self._memory) - start >= size else None

    def _write_tiles(self, tiles: NDArray[np.int32], adapters: Sequence[Adapter | None]) -> None:
        rows_by_adapter = defaultdict(list)
        for row, adapter in enumerate(adapters):
            if adapter:
                rows_by_adapter[adapter.digest].append(row)
        used = (
            tile for digest, rows in rows_by_adapter.items() for tile in tiles_of(self.resident[digest].start, rows)
        )
        for number, tile in enumerate(used):
            tiles[number] = tile

    def _max_tiles(self, rows: int) -> int:
        """It depends only on the batch's shape, so that a recorded step serves any mix of adapters."""
        return min(rows, rows // TILE_ROWS + self._max_loras)

    def _view(self, batch: Batch) -> Batch:
        if self._last is None or self._last[0] is not batch:  # One decode usually follows another of its size.
            lora, sample_lora = self._rows(0, len(batch.token_ids)), self._rows(1, len(batch.sample_rows))
            self._last = batch, replace(batch, lora=lora, sample_lora=sample_lora)
        return self._last[1]

    def _rows(self, kind: int, rows: int) -> LoraRows:
        return LoraRows(self._memory, self._tiles[kind, : self._max_tiles(rows)])


def _with_heads(adapters: Sequence[Adapter | None]) -> list[Adapter | None]:
    """Leave out the adapters that do not change the head."""
    return [adapter if adapter and adapter.changes_head else None for adapter in adapters]
