"""Linear layers, of which a rank holds a part, and which adapters may update.

Each block of a layer begins with a projection that is split by its outputs, so that a rank has some heads, or some of
the MLP's width. The projection that ends the block has one of two forms:

- It is split by its outputs too. The ranks gather its inputs, and then its outputs. No sum crosses ranks, so the bits
  are those of one device.
- Row-parallel: it is split by its inputs, and the ranks add up their results. That is one collective in place of two.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ropeway.kernels.four_bit import sampled_rows
from ropeway.kernels.interface import Batch, Kernels, Linear, LoraRows
from ropeway.kernels.lora import Segments
from ropeway.kernels.weight import Weight
from ropeway.worker.loading.loader import Loader, Matrix, Modules, as_floats
from ropeway.worker.loading.part import Part
from ropeway.worker.ranks import Ranks


class Heads(NamedTuple):
    """Adjacent outputs that the ranks divide. An MLP's are each a head of width 1."""

    number: int
    width: int = 1


class Segment(NamedTuple):
    module: str
    part: Part  # Of that module's matrix.
    outputs: range  # Of the rank's projection.


@dataclass(frozen=True)
class Layout:
    """Says how a projection's matrix is made of the stored ones, and how the ranks divide it."""

    modules: Modules
    sections: tuple[Heads, ...] = ()  # Its outputs. With none, every rank has them all.
    splits_inputs: bool = False
    order: Tensor | None = None  # For each output, its row of the stacked modules, if that is not its own.
    gains: Tensor | None = None  # For each output, a factor.

    def part_of(self, ranks: Ranks) -> Part:
        """Return the part of the projection's matrix that a rank has."""
        if ranks.size == 1:
            return Part()
        columns = ranks.share(self.modules.inputs) if self.splits_inputs else slice(None)
        return Part(own_outputs(self.sections, ranks) if self.sections else None, columns)

    def stored(self, part: Part) -> Part:
        """Return where a part of the projection's matrix lies in the stacked modules."""
        return part if self.order is None else Part(part.of_rows(self.order), part.columns)

    def segments_of(self, ranks: Ranks) -> Iterator[Segment]:
        """Yield each run of a rank's outputs that belong to one module."""
        first = 0
        widths = self.modules.widths
        for at, part in self.stored(self.part_of(ranks)).runs(widths):
            end = first + (widths[at] if part.rows is None else len(part.rows))
            yield Segment(self.modules.names[at], part, range(first, end))
            first = end


def own_outputs(sections: Sequence[Heads], ranks: Ranks) -> Tensor:
    sizes = [heads.number * heads.width for heads in sections]
    outputs = zip(sections, torch.arange(sum(sizes)).split(sizes), strict=True)
    return torch.cat([rows.view(heads)[ranks.share(heads.number)].flatten() for heads, rows in outputs])


@dataclass(frozen=True)
class Projection:
    kernels: Kernels
    linear: Linear
    segments: Segments

    def __call__(self, x: Tensor, lora: LoraRows | None) -> Tensor:
        return self._adapted(self.kernels.linear(x, self.linear), x, lora)

    def logits(self, x: Tensor, lora: LoraRows | None) -> Tensor:
        """Return the result in float32."""
        return self._adapted(self.kernels.logits(x, self.linear), x, lora)

    def _adapted(self, out: Tensor, x: Tensor, lora: LoraRows | None) -> Tensor:
        if lora is not None:
            self.kernels.add_lora(out, x, self.segments, lora)
        return out


class Shard:
    """Loads one rank's part of each projection, and joins its results to the other ranks'."""

    def __init__(self, kernels: Kernels, ranks: Ranks, row_parallel: bool) -> None:
        """With `row_parallel`, a projection that ends a block splits its inputs, and all-reduces its outputs."""
        self.kernels = kernels
        self.ranks = ranks
        self.layouts: list[tuple[str, Layout]] = []  # With their prefixes, in the order of their segments.
        self.segment_shapes: list[tuple[int, int]] = []  # Outputs and inputs. They are the same on every rank.
        self._splits_inputs = row_parallel and ranks.size > 1

    def row_parallel(self, modules: Modules) -> Layout:
        """Return the layout of a projection that ends a block. Use it between `block_inputs` and `block_outputs`.

        Where no sum may cross ranks, the projection is split by its outputs instead.
        """
        if self._splits_inputs:
            return Layout(modules, splits_inputs=True)
        return Layout(modules, (Heads(sum(modules.widths)),))

    def block_inputs(self, x: Tensor) -> Tensor:
        return x if self._splits_inputs else self.gathered(x)

    def block_outputs(self, x: Tensor) -> Tensor:
        return self.summed(x) if self._splits_inputs else self.gathered(x)

    def gathered(self, x: Tensor) -> Tensor:
        if self.ranks.size == 1:
            return x
        return self.kernels.collective(self.ranks.all_gather, x, self.ranks.size * x.shape[1])

    def summed(self, x: Tensor) -> Tensor:
        return x if self.ranks.size == 1 else self.kernels.collective(self.ranks.all_reduce, x)

    def take_from_rank_0(self, x: Tensor) -> None:
        if self.ranks.size > 1:
            self.kernels.collective(self.ranks.broadcast, x)

    def load(self, loader: Loader, layout: Layout, *, quantize: bool = True) -> Projection:
        """Load the rank's part of a projection. A small one whose errors would matter most may decline `quantize`."""
        own = layout.part_of(self.ranks)
        read = partial(_read, loader, layout)
        matrix = self.matrix(layout, read) if quantize else Weight(as_floats(read(own)))
        bias = loader.biases(layout.modules)
        if bias is not None:
            bias = layout.stored(own).of_rows(bias)
            if layout.gains is not None:
                bias = bias * own.of_rows(layout.gains)
            if layout.splits_inputs and self.ranks.rank > 0:  # The sum must have it once.
                bias = None
        linear = self.kernels.pack(matrix, bias)

        widths = [len(segment.outputs) for segment in layout.segments_of(self.ranks)]
        segments = Segments(len(self.segment_shapes), len(widths), max(widths))
        self.layouts.append((loader.prefix, layout))
        self.segment_shapes += [(outputs, linear.inputs) for outputs in widths]
        return Projection(self.kernels, linear, segments)

    def matrix(self, layout: Layout, read: Callable[[Part], Matrix]) -> Matrix:
        """Read the rank's part of a matrix. `--quantize` gives its rows the values that they have on one device."""
        own = layout.part_of(self.ranks)
        matrix = read(own)
        if isinstance(matrix, Weight) or own.rows is None or self.kernels.quantize != "int4":
            return matrix
        outputs = sum(layout.modules.widths)
        sample = read(Part(torch.arange(outputs)[sampled_rows(outputs)]))
        return self.kernels.quantized(matrix, as_floats(sample))


def project_output(shard: Shard, out: Projection, mixed: Tensor, batch: Batch, rows: Tensor | None) -> Tensor:
    """Return a mixer's output for `rows`, which are the batch's `sample_rows`, or for every token if that is None."""
    lora = batch.lora
    if rows is not None:
        mixed = shard.kernels.take(mixed, rows)
        lora = batch.sample_lora
    return shard.block_outputs(out(shard.block_inputs(mixed), lora))


def _read(loader: Loader, layout: Layout, part: Part) -> Matrix:
    matrix = loader.stacked(layout.modules, layout.stored(part))
    if layout.gains is None:
        return matrix
    gains = part.of_rows(layout.gains)[:, None]
    return matrix.times(gains) if isinstance(matrix, Weight) else matrix * gains.to(matrix.dtype)
