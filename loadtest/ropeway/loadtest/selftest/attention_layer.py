"""One attention layer with its paged cache, driven through the kernel interface alone."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ropeway.kernels.check.batches import Span, make_batch, poisoned_cache
from ropeway.kernels.interface import BLOCK_TOKENS, AttentionOptions, Batch, Kernels, Norm
from ropeway.kernels.reference.backend import ReferenceKernels

STALE_BLOCK = 2**30  # Far outside any pool, for table entries that mean nothing.
Layout = Callable[[Tensor], Tensor]  # Gives a matrix other strides.


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim


class Layer:
    """Layers built with the same arguments hold the same sequences, whatever their back end."""

    def __init__(
        self,
        kernels: Kernels,
        shape: Shape,
        lengths: Sequence[int],
        *,
        dtype: torch.dtype,
        window: int | None = None,
        normed: bool = False,
        sinks: bool = False,
        first_block: int = 0,
    ) -> None:
        generator, device = torch.Generator().manual_seed(0), kernels.device
        self.kernels = kernels
        self.qkv = [torch.randn(length, shape.qkv_width, generator=generator).to(dtype) for length in lengths]

        angles = torch.outer(torch.arange(max(lengths)), 1e4 ** -torch.linspace(0, 1, shape.head_dim // 2))
        self.rotary = torch.cat([angles.cos(), angles.sin()], dim=1).to(device)
        gains = [(0.5 + torch.rand(shape.head_dim, generator=generator)).to(device) for _ in range(2)]
        norms = (Norm(gains[0], 1e-6), Norm(gains[1], 0.5)) if normed else None
        sink_scores = torch.linspace(6, -2, shape.heads).round().to(device) if sinks else None
        self.options = AttentionOptions(norms, window, sink_scores)

        needs = [-(-length // BLOCK_TOKENS) for length in lengths]
        shuffled = first_block + 1 + torch.randperm(sum(needs), generator=generator)
        tables = torch.full((len(lengths), max(needs) + 2), STALE_BLOCK, dtype=torch.int32)
        for slot, blocks in enumerate(shuffled.split(needs)):
            tables[slot, : len(blocks)] = blocks
        self.block_tables = tables.to(device)

        self.cache = poisoned_cache(kernels, first_block + 1 + sum(needs), shape.kv_heads, shape.head_dim, first_block)

    def share(self, source: int, slots: Iterable[int], tokens: int) -> None:
        """Give the slots the first tokens of another, and the whole blocks among them, as a prefix cache does."""
        blocks = tokens // BLOCK_TOKENS
        for slot in slots:
            self.qkv[slot][:tokens] = self.qkv[source][:tokens]
            self.block_tables[slot, :blocks] = self.block_tables[source, :blocks]

    def store(
        self, decodes: Sequence[Span] = (), chunks: Sequence[Span] = (), layout: Layout = Tensor.contiguous
    ) -> tuple[Tensor, Batch]:
        """Put the spans in the cache, and return their queries with their batch."""
        batch = make_batch(self.block_tables, decodes, chunks)
        qkv = layout(self.rows([*decodes, *chunks]))
        return self.kernels.rope_and_store(qkv, self.rotary, self.cache, batch, self.options), batch

    def remember(self, spans: Sequence[Span]) -> None:
        """Put earlier positions in the cache."""
        kernels = self.kernels
        if (kernels.name, kernels.device.type) == ("cuda", "cpu"):
            # Interpreting thousands of tokens takes minutes, and the reference lays out a block in the same way.
            self.kernels = ReferenceKernels()
        self.store(chunks=spans)
        self.kernels = kernels

    def run(
        self, decodes: Sequence[Span] = (), chunks: Sequence[Span] = (), layout: Layout = Tensor.contiguous
    ) -> Tensor:
        """One iteration: store what precedes each span, then the spans, and attend."""
        if earlier := [Span(slot, 0, start) for slot, start, _ in [*decodes, *chunks] if start]:
            self.remember(earlier)
        return self.step(decodes, chunks, layout)

    def step(
        self, decodes: Sequence[Span] = (), chunks: Sequence[Span] = (), layout: Layout = Tensor.contiguous
    ) -> Tensor:
        queries, batch = self.store(decodes, chunks, layout)
        return self.kernels.attention(layout(queries), self.cache, batch, self.options).clone()

    def run_decodes(self, decodes: Sequence[Span]) -> Tensor:
        """Do what `run` does through the one call that a model makes, for which a GPU has a fused kernel."""
        self.remember([Span(slot, 0, start) for slot, start, _ in decodes if start])
        return self.step_decodes(decodes)

    def step_decodes(self, decodes: Sequence[Span]) -> Tensor:
        batch = make_batch(self.block_tables, decodes)
        qkv = self.rows(decodes)
        return self.kernels.self_attention(qkv, self.rotary, self.cache, batch, self.options).clone()

    def rows(self, spans: Sequence[Span]) -> Tensor:
        qkv = torch.cat([self.qkv[slot][start:end] for slot, start, end in spans])
        return qkv.to(self.kernels.device, self.kernels.dtype)
