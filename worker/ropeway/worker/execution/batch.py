"""Lays a plan out as the flat tensors of a `Batch` and a `SampleBatch`."""

from bisect import bisect_left
from functools import lru_cache
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ropeway.kernels.interface import BLOCK_TOKENS, Batch, SampleBatch
from ropeway.worker.execution.buckets import MAX_PADDED_CHUNKS, PrefillBucket
from ropeway.worker.execution.cache_memory import padding_blocks
from ropeway.worker.execution.rotary_rows import RotaryRows
from ropeway.worker.execution.transfer import staging, upload
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Plan

_T = TypeVar("_T")
_CACHED_VIEWS = 64


class _Sections(NamedTuple, Generic[_T]):
    """The parts of the buffer. The last two list the block tables' new entries."""

    token_ids: _T
    positions: _T
    slots: _T
    rotary_rows: _T
    counts: _T
    query_starts: _T
    sample_rows: _T
    sample_numbers: _T
    sample_slots: _T
    sample_positions: _T
    table_cells: _T
    new_blocks: _T


class _Shape(NamedTuple):
    """A batch's sizes, with any padding."""

    tokens: int
    decodes: int
    chunks: int
    longest_chunk: int
    samples: int
    padded: bool
    drafts: bool = False


class BatchBuilder:
    """Every batch is a view of one buffer, filled by one copy. Fixed addresses are what let a step be replayed."""

    def __init__(
        self,
        limits: Limits,
        positions: int,
        decode_buckets: tuple[int, ...],
        prefill_buckets: tuple[PrefillBucket, ...],
        device: torch.device,
        rotary_rows: RotaryRows | None = None,
        numbers_samples: bool = False,
    ) -> None:
        """With `numbers_samples`, each batch that has chunks gets its `sample_numbers`."""
        slots, tokens = limits.max_num_seqs, limits.max_num_batched_tokens
        self._decode_buckets = decode_buckets
        self._prefill_buckets = prefill_buckets
        self._rotary_rows = rotary_rows
        self._numbers_samples = numbers_samples
        self._padding_slot = slots
        self._spare_slots = np.array(limits.spare_slots)
        self._branch_slots = limits.branch_slots
        self._row_numbers = np.arange(limits.max_samples + 1, dtype=np.int32)
        paddings = padding_blocks(limits)
        table_shape = len(paddings), limits.branch_slots.stop, -(-positions // BLOCK_TOKENS)
        self.tables = torch.empty(table_shape, dtype=torch.int32, device=device)
        for table, padding_block in zip(self.tables, paddings, strict=True):
            table.fill_(padding_block)
        self._usual_blocks = len(paddings) * (tokens // BLOCK_TOKENS + 2 * slots)
        samples = limits.max_samples
        sizes = _Sections(
            token_ids=tokens,
            positions=tokens,
            slots=tokens,
            rotary_rows=tokens if rotary_rows else 0,
            counts=2,
            query_starts=samples + MAX_PADDED_CHUNKS + 1,
            sample_rows=max(slots, tokens),
            sample_numbers=tokens if numbers_samples else 0,
            sample_slots=samples,
            sample_positions=samples,
            table_cells=self._usual_blocks,
            new_blocks=self._usual_blocks,
        )
        aligned = [size + -size % 4 for size in sizes]  # Each section starts on 16 bytes.
        self._starts = [0, *accumulate(aligned)][:-1]
        self._buffer = torch.zeros(sum(aligned), dtype=torch.int32, device=device)
        self._sections = _Sections(*self._buffer.split(aligned))
        self._cached_views = lru_cache(_CACHED_VIEWS)(self._views)  # Decodes keep returning to a few sizes.

    def build(self, plan: Plan, last_tokens: Tensor) -> tuple[Batch, SampleBatch]:
        shape = self._shape_of(plan)
        host = staging(self._buffer.shape, torch.int32, self._buffer.device)
        flat = host.numpy()
        on_host = _Sections(*(flat[start:] for start in self._starts))
        self._write_sequences(on_host, plan, shape)
        samples = self._write_samples(on_host, plan, shape)
        if plan.branches:
            _write_branches(on_host, plan, self._branch_slots)
        if plan.scored:
            _write_scored_rows(on_host, plan)
        if self._numbers_samples and shape.chunks:
            _write_sample_numbers(on_host, plan, shape)
        if self._rotary_rows:
            used = slice(shape.tokens)
            self._rotary_rows.write(on_host.rotary_rows[used], plan, on_host.slots[used], on_host.positions[used])
        new_entries = self._write_new_blocks(on_host, plan) if plan.new_blocks else None

        self._buffer.copy_(host, non_blocking=True)
        if new_entries is not None:
            cells, blocks = new_entries
            self.tables.view(-1)[cells] = blocks
        rows = plan.decode_rows
        sections = self._sections
        torch.index_select(last_tokens, 0, sections.sample_slots[:rows], out=sections.token_ids[:rows])
        return self._cached_views(shape, samples)

    def _views(self, shape: _Shape, samples: int) -> tuple[Batch, SampleBatch]:
        sections = self._sections
        numbered = self._numbers_samples and shape.chunks
        batch = Batch(
            token_ids=sections.token_ids[: shape.tokens],
            positions=sections.positions[: shape.tokens],
            slots=sections.slots[: shape.tokens],
            counts=sections.counts[:2],
            query_starts=sections.query_starts[: shape.decodes + shape.chunks + 1],
            sample_rows=sections.sample_rows[: shape.samples],
            block_tables=self.tables[0],
            decodes=shape.decodes,
            longest_chunk=shape.longest_chunk,
            padded=shape.padded,
            drafts=shape.drafts,
            rotary_rows=sections.rotary_rows[: shape.tokens] if self._rotary_rows else None,
            sample_numbers=sections.sample_numbers[: shape.tokens] if numbered else None,
        )
        padded = bool(self._decode_buckets)
        return batch, SampleBatch(sections.sample_slots[:samples], sections.sample_positions[:samples], padded)

    def _shape_of(self, plan: Plan) -> _Shape:
        """The decodes' rows stand for their number, so that one recorded step serves any mix of drafts."""
        decodes = plan.decode_rows
        chunks = len(plan.chunks)
        drafts = plan.drafts > 0
        if not chunks:
            padded = bool(self._decode_buckets)
            rows = self._next_decode_bucket(decodes) if padded else decodes
            return _Shape(rows, rows, chunks=0, longest_chunk=0, samples=rows, padded=padded, drafts=drafts)
        scored = sum(len(span.token_ids) for span in plan.scored)
        for bucket in () if scored or plan.image_spans else self._prefill_buckets:  # No graph has room for those.
            if bucket.holds(plan.tokens, decodes, chunks):
                rows = bucket.sequences
                drafts = len(self._spare_slots) > 0  # One graph then serves batches with drafts and without.
                return _Shape(bucket.tokens, rows, bucket.chunks, bucket.tokens, rows, padded=True, drafts=drafts)
        longest_chunk = max(len(chunk.token_ids) for chunk in plan.chunks)
        samples = sum(plan.samples) + scored
        return _Shape(plan.tokens, decodes, chunks, longest_chunk, samples, padded=False, drafts=drafts)

    def _write_sequences(self, host: _Sections[NDArray[np.int32]], plan: Plan, shape: _Shape) -> None:
        host.counts[:2] = plan.decodes, len(plan.chunks)
        plain = 0 if plan.drafts else plan.decodes  # These have one row each, so they are written all at once.
        host.slots[:plain] = plan.slots[:plain]
        host.positions[:plain] = plan.starts[:plain]
        host.query_starts[: plain + 1] = self._row_numbers[: plain + 1]

        tokens = plain
        for sequence, span in enumerate(plan.spans() if plan.drafts else plan.chunks, plain):
            rows = slice(tokens, tokens + len(span.token_ids))
            host.token_ids[rows] = span.token_ids
            host.slots[rows] = span.slot
            host.positions[rows] = np.arange(span.start, span.start + len(span.token_ids))
            tokens = rows.stop
            host.query_starts[sequence + 1] = tokens
        host.query_starts[len(plan.slots) : shape.decodes + shape.chunks + 1] = tokens

        padding = slice(tokens, shape.tokens)
        host.token_ids[padding] = 0
        host.positions[padding] = 0
        host.slots[padding] = self._padding_slot

    def _write_samples(self, host: _Sections[NDArray[np.int32]], plan: Plan, shape: _Shape) -> int:
        """Every row of a decode samples, and so does the last of a prefill. Return their number, with any padding."""
        count = plan.decode_rows
        host.sample_rows[:count] = self._row_numbers[:count]
        for sequence, chunk in enumerate(plan.chunks, plan.decodes):
            if chunk.samples:
                host.sample_rows[count] = host.query_starts[sequence + 1] - 1
                count += 1
        rows = host.sample_rows[:count]
        host.sample_slots[:count] = host.slots[rows]
        host.sample_positions[:count] = host.positions[rows]
        for row, span in plan.spans_with_drafts:
            drafts = slice(row + 1, row + span.samples)
            host.sample_slots[drafts] = self._spare_slots[drafts]
        if not self._decode_buckets:
            return count

        padded_count = self._next_decode_bucket(count)
        host.sample_rows[count : shape.samples] = 0
        host.sample_slots[count:padded_count] = self._padding_slot
        host.sample_positions[count:padded_count] = 0
        return padded_count

    def _next_decode_bucket(self, rows: int) -> int:
        return self._decode_buckets[bisect_left(self._decode_buckets, rows)]

    def _write_new_blocks(self, host: _Sections[NDArray[np.int32]], plan: Plan) -> tuple[Tensor, Tensor]:
        """Return the cells of the block tables that change, and their blocks, as they will be on the device."""
        count = len(plan.new_blocks)
        _, slots, width = self.tables.shape
        cells = [(group * slots + slot) * width + index for group, slot, index, _ in plan.new_blocks]
        blocks = [each.block for each in plan.new_blocks]
        if count > self._usual_blocks:  # Cache hits and swaps bring any number at once.
            uploaded = upload([cells, blocks], torch.int32, self._buffer.device)
            return uploaded[0], uploaded[1]
        host.table_cells[:count] = cells
        host.new_blocks[:count] = blocks
        return self._sections.table_cells[:count], self._sections.new_blocks[:count]


def _write_branches(host: _Sections[NDArray[np.int32]], plan: Plan, branch_slots: range) -> None:
    """Cut each branch off its decode, so that the kernels see one more decode, which has a block table of its own."""
    for (_, start, rows), slot in zip(plan.branches, branch_slots, strict=False):
        host.slots[rows] = slot
        host.positions[rows] = np.arange(start, start + len(rows))
        host.sample_positions[rows] = host.positions[rows]
    starts = [*host.query_starts[: len(plan.slots) + 1], *(branch.rows.start for branch in plan.branches)]
    host.query_starts[: len(starts)] = sorted(starts)
    host.counts[0] += len(plan.branches)


def _write_sample_numbers(host: _Sections[NDArray[np.int32]], plan: Plan, shape: _Shape) -> None:
    count = sum(plan.samples) + sum(len(span.token_ids) for span in plan.scored)
    host.sample_numbers[: shape.tokens] = 0
    host.sample_numbers[host.sample_rows[:count]] = np.arange(count)


def _write_scored_rows(host: _Sections[NDArray[np.int32]], plan: Plan) -> None:
    """List the rows that score after those that sample. No row does both."""
    count = sum(plan.samples)
    for span in plan.scored:
        length = len(span.token_ids)
        host.sample_rows[count : count + length] = np.arange(span.row, span.row + length)
        count += length
