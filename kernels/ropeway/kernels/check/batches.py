"""Makes batches and caches by hand, to drive kernels with no scheduler."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ropeway.kernels.eight_bit import LIMITS
from ropeway.kernels.interface import BLOCK_TOKENS, Batch, Kernels, KVCache, PackedBatch


class Span(NamedTuple):
    """The positions of one sequence that an iteration computes."""

    slot: int
    start: int
    end: int


def ints(values: Iterable[object], device: torch.device) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def make_batch(block_tables: Tensor, decodes: Sequence[Span] = (), chunks: Sequence[Span] = ()) -> Batch:
    """If a decode has several rows, the batch has drafts, and a spare sequence for each of them."""
    spans, device = [*decodes, *chunks], block_tables.device
    drafts = sum(span.end - span.start - 1 for span in decodes)
    positions = [position for span in spans for position in range(span.start, span.end)]
    return Batch(
        token_ids=ints([0] * len(positions), device),
        positions=ints(positions, device),
        slots=ints([span.slot for span in spans for _ in range(span.start, span.end)], device),
        counts=ints([len(decodes), len(chunks)], device),
        query_starts=ints(
            [0, *accumulate(span.end - span.start for span in spans), *[len(positions)] * drafts], device
        ),
        sample_rows=ints([], device),
        block_tables=block_tables,
        decodes=len(decodes) + drafts,
        longest_chunk=max((span.end - span.start for span in chunks), default=0),
        drafts=drafts > 0,
    )


def with_images(batch: Batch, images: Iterable[Span]) -> Batch:
    """Return a batch in which the tokens of each span see each other."""
    last_seen = batch.positions
    for slot, start, end in images:
        inside = (batch.slots == slot) & (batch.positions >= start) & (batch.positions < end)
        last_seen = last_seen.masked_fill(inside, end - 1)
    return replace(batch, last_seen=last_seen)


def make_packed(lengths: Sequence[int], device: torch.device, spare_rows: int = 0) -> PackedBatch:
    """The first fifth of each input is left out of its pooling."""
    positions = ints([*(position for length in lengths for position in range(length)), *[0] * spare_rows], device)
    zeros, starts = torch.zeros_like(positions), ints([0, *accumulate(lengths)], device)
    return PackedBatch(zeros, positions, zeros, starts, ints((length // 5 for length in lengths), device), max(lengths))


def poisoned_cache(kernels: Kernels, blocks: int, kv_heads: int, head_dim: int, first_block: int = 0) -> KVCache:
    """Return a cache in which reading an unwritten position spoils the result.

    Blocks below the first are never touched, so on a CPU they take no memory.
    """
    size = blocks, kv_heads, BLOCK_TOKENS, head_dim
    parts = [torch.empty(size, dtype=kernels.kv_dtype, device=kernels.device) for _ in range(2)]
    if kernels.kv_dtype in LIMITS:
        parts += [torch.empty(size[:-1], dtype=torch.float32, device=kernels.device) for _ in range(2)]
    for part in parts:
        part[first_block:].fill_(torch.nan if part.is_floating_point() else -128)
    return KVCache(*parts)
