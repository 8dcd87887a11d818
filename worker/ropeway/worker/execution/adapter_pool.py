"""Pages LoRA adapters onto the device, and tells the kernels which rows of a batch have which."""

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ropeway.kernels.interface import Batch, Kernels, LoraRows
from ropeway.kernels.lora import TILE_ROWS, TILE_WORDS, tiles_of
from ropeway.worker.execution.transfer import staging, upload_into
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Plan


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
        shape = 2, self._max_tiles(limits.max_num_batched_tokens), TILE_WORDS  # Of the tokens, and of `sample_rows`.
        self._tiles = torch.zeros(shape, dtype=torch.int32, device=kernels.device)
        self._by_slot: list[str | None] = [None] * limits.max_num_seqs
        self._warming_up = False
        self._last: tuple[Batch, Batch] | None = None  # The last argument and result of `_view`.

    def attach(self, batch: Batch, plan: Plan) -> Batch:
        """Return the batch with its adapters. If it has none it is returned as it is, and so costs no more."""
        for slot, request in plan.admitted:
            self._by_slot[slot] = request.adapter.digest if request.adapter else None
        digests = [self._by_slot[slot] for slot in plan.decode_slots]
        sampled = list(digests)
        for chunk in plan.chunks:
            digests += [self._by_slot[chunk.slot]] * len(chunk.token_ids)
            sampled += [self._by_slot[chunk.slot]] * chunk.samples
        for span in plan.scored:
            sampled += digests[span.row : span.row + len(span.token_ids)]
        needed = [digest for digest in dict.fromkeys(digests) if digest]
        if not needed and not self._warming_up:
            return batch

        self._page_in(needed)
        host = staging(self._tiles.shape, torch.int32, self._tiles.device).zero_()
        self._write_tiles(host.numpy()[0], digests)
        if plan.chunks:  # Otherwise every row samples, and the last layer drops none.
            self._write_tiles(host.numpy()[1], sampled)
        self._tiles.copy_(host, non_blocking=True)
        return self._view(batch)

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

    def _write_tiles(self, tiles: NDArray[np.int32], digests: list[str | None]) -> None:
        rows_by_adapter = defaultdict(list)
        for row, digest in enumerate(digests):
            if digest:
                rows_by_adapter[digest].append(row)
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
            lora = LoraRows(self._memory, self._tiles[0, : self._max_tiles(len(batch.token_ids))])
            sample_lora = LoraRows(self._memory, self._tiles[1, : self._max_tiles(len(batch.sample_rows))])
            self._last = batch, replace(batch, lora=lora, sample_lora=sample_lora)
        return self._last[1]
