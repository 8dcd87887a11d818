"""Lays a plan out as the flat tensors of a `Batch`."""

from bisect import bisect_left
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ropeway.kernels.interface import BLOCK_TOKENS, Batch
from ropeway.worker.execution.transfer import staging, upload
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Plan


class BatchBuilder:
    """Every batch is a view of one buffer, filled by one copy. Fixed addresses are what let a step be replayed."""

    def __init__(self, limits: Limits, positions: int, buckets: tuple[int, ...], device: torch.device) -> None:
        seats, max_tokens = limits.max_num_seqs, limits.max_num_batched_tokens
        self._buckets, self._padding_seat, padding_block = buckets, seats, limits.blocks
        shape = seats + 1, -(-positions // BLOCK_TOKENS)
        self._tables = torch.full(shape, padding_block, dtype=torch.int32, device=device)
        self._usual_blocks = new_blocks = max_tokens // BLOCK_TOKENS + 2 * seats
        sizes = [max_tokens] * 3 + [seats + 1, seats] + [new_blocks] * 2
        self._sizes = [size + -size % 4 for size in sizes]  # Each section starts on 16 bytes.
        self._starts = [0, *accumulate(self._sizes)][:-1]
        self._buffer = torch.zeros(sum(self._sizes), dtype=torch.int32, device=device)
        self._sections = self._buffer.split(self._sizes)

    def build(self, plan: Plan, last_tokens: Tensor) -> Batch:
        host = staging(self._buffer.shape, torch.int32, self._buffer.device)
        flat = host.numpy()
        ids, positions, seats, query_starts, sample_rows, cells, blocks = (flat[start:] for start in self._starts)

        real = decodes = len(plan.decode_seats)
        if self._buckets and not plan.chunks:
            decodes = self._buckets[bisect_left(self._buckets, real)]
        tokens = samples = decodes
        seats[:real], positions[:real] = plan.decode_seats, plan.decode_positions
        seats[real:decodes], positions[real:decodes] = self._padding_seat, 0
        query_starts[: decodes + 1] = np.arange(decodes + 1)
        sample_rows[:decodes] = query_starts[:decodes]
        for sequence, chunk in enumerate(plan.chunks, decodes + 1):
            rows = slice(tokens, tokens + len(chunk.token_ids))
            ids[rows], seats[rows] = chunk.token_ids, chunk.seat
            positions[rows] = np.arange(chunk.start, chunk.start + len(chunk.token_ids))
            query_starts[sequence] = tokens = rows.stop
            if chunk.samples:
                sample_rows[samples] = tokens - 1
                samples += 1
        new, width = len(plan.new_blocks), self._tables.shape[1]
        entries = (
            [seat * width + index for seat, index, _ in plan.new_blocks],
            [block for _, _, block in plan.new_blocks],
        )
        if new <= self._usual_blocks:
            cells[:new], blocks[:new] = entries
            where, what = (section[:new] for section in self._sections[-2:])
        else:  # Cache hits and swaps bring any number at once.
            where, what = upload(entries, torch.int32, self._buffer.device)

        self._buffer.copy_(host, non_blocking=True)
        if new:
            self._tables.view(-1)[where] = what
        return self._on_device(plan, decodes, tokens, samples, last_tokens)

    def _on_device(self, plan: Plan, decodes: int, tokens: int, samples: int, last_tokens: Tensor) -> Batch:
        ids, positions, seats, query_starts, sample_rows, _, _ = self._sections
        torch.index_select(last_tokens, 0, seats[:decodes], out=ids[:decodes])
        return Batch(
            token_ids=ids[:tokens],
            positions=positions[:tokens],
            seats=seats[:tokens],
            query_starts=query_starts[: decodes + len(plan.chunks) + 1],
            sample_rows=sample_rows[:samples],
            block_tables=self._tables,
            decodes=decodes,
            longest_chunk=max((len(chunk.token_ids) for chunk in plan.chunks), default=0),
        )
