"""Cases for the products with weights: linear layers, the head, experts, embeddings and adapters.

They use the model's own packed weights, so they take no time to make any. The reference multiplies every row by a few
runs of the outputs, which bounds its time and memory. The two launches are compared in all of them.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ropeway.kernels.check.batches import ints
from ropeway.kernels.check.case import Bench, Case, Function, Strides, difference, on_grid, worst
from ropeway.kernels.expert_stack import one_expert
from ropeway.kernels.interface import Linear, LoraRows, Routing
from ropeway.kernels.lora import TILE_ROWS, TILE_WORDS, Segments, Update, pack_adapter, tiles_of
from ropeway.kernels.weight import as_weight

_RUN_OUTPUTS = 256  # The widest tile.
_RUNS = 4
_EXPERTS = 6
_ADAPTER_RANKS = (8, 40)  # Less than one panel, and several.


class _Sample:
    """Some outputs of one matrix, in float32."""

    def __init__(self, bench: Bench, layer: Linear, runs: int = _RUNS) -> None:
        last = (layer.outputs - 1) // _RUN_OUTPUTS
        numbers = {*range(0, last, -(-last // runs) or 1), max(0, last - 1), last}  # The last run may be short.
        parts = [slice(number * _RUN_OUTPUTS, (number + 1) * _RUN_OUTPUTS) for number in sorted(numbers)]
        self._bench, self._layer = bench, layer
        self.outputs = ints((output for part in parts for output in range(layer.outputs)[part]), bench.device)
        self.matrix = torch.cat([bench.kernels.unpack(layer, part).restore() for part in parts])

    def error(self, out: Tensor, x: Tensor) -> Tensor:
        """Each output is measured against the size of its own weights and bias, which may be far from the rest."""
        bias = self._layer.bias
        bias = self.matrix.new_zeros(len(self.matrix)) if bias is None else bias[self.outputs].float()
        x = x.float()
        expected = torch.addmm(bias, x, self.matrix.T)
        sizes = (self.matrix.square() @ x.square().mean(0) + bias.square()).sqrt()
        usable = sizes.isfinite() & (sizes > 0)  # Damaged weights are refused later, by name.
        actual, expected = ((each / sizes).where(usable, 0.0) for each in (out[:, self.outputs], expected))
        return self._bench.error(actual, expected)


def _inputs(bench: Bench, layer: Linear, rows: int) -> Tensor:
    """Return activations that are on an 8-bit grid once the layer has ordered and scaled them."""
    x = on_grid(bench.noise(rows, layer.inputs), layer.format)
    if layer.order is None or layer.input_scales is None:
        return x
    return (x / layer.input_scales)[:, layer.order.argsort()]


def linear(bench: Bench, strides: Strides, layer: Linear, most_rows: int) -> Iterator[Case]:
    sample, counts = _Sample(bench, layer), bench.row_counts(most_rows)
    inputs = strides.copy_of(_inputs(bench, layer, counts[-1]))

    def case(x: Tensor) -> Case:
        return Case(f"{len(x)} rows", lambda function: [function(x, layer)], lambda outs: sample.error(outs[0], x))

    return (case(inputs[:rows]) for rows in counts)


def expert_linear(bench: Bench, strides: Strides, layer: Linear, top_k: int, by_token: bool) -> Iterator[Case]:
    """A few experts share the rows unequally. Each row has a token of its own, to be on its expert's grid."""
    count = len(layer.weight)
    used = sorted({number * (count - 1) // (_EXPERTS - 1) for number in range(_EXPERTS)})
    samples = {number: _Sample(bench, one_expert(layer, number), runs=1) for number in used}

    def case(tokens: int) -> Case:
        rows = tokens * top_k
        ends = [rows * place**2 // len(used) ** 2 for place in range(len(used) + 1)]
        ranges = {number: range(*ends[place : place + 2]) for place, number in enumerate(used)}
        ranges = {number: own for number, own in ranges.items() if own}
        x = torch.cat([_inputs(bench, one_expert(layer, number), len(own)) for number, own in ranges.items()])
        x = x.to(strides.dtype)
        experts = ints((number for number, own in ranges.items() for _ in own), bench.device)
        starts = [sum(len(own) for number, own in ranges.items() if number < expert) for expert in range(count + 1)]
        backwards = ints(reversed(range(rows)), bench.device)
        weights = bench.noise(tokens, top_k)
        routing = Routing(weights, backwards.view(tokens, top_k), backwards, experts, ints(starts, bench.device))
        given = strides.copy_of(x.flip(0) if by_token else x)

        def error(outs: Sequence[Tensor]) -> Tensor:
            parts = ((samples[number], slice(own.start, own.stop)) for number, own in ranges.items())
            return worst(*(sample.error(outs[0][part], x[part]) for sample, part in parts))

        return Case(f"{tokens} tokens", lambda function: [function(given, layer, routing, by_token)], error)

    return map(case, bench.row_counts(bench.tokens))


def embed(bench: Bench, table: Linear) -> Iterator[Case]:
    sample = _Sample(bench, table, runs=1)
    places = ints(range(len(sample.outputs) - 1, -1, -37), bench.device)
    ids, expected = sample.outputs[places], sample.matrix[places]

    def error(outs: Sequence[Tensor]) -> Tensor:
        return bench.error(outs[0].where(expected.isfinite(), 0.0), expected.nan_to_num(0, 0, 0))

    yield Case(f"{len(ids)} rows", lambda function: [function(ids, table)], error)


def add_lora(bench: Bench, out_strides: Strides, strides: Strides, segments: Segments) -> Iterator[Case]:
    """The rows take two adapters and none in turn. The first segment is the widest, and the rest share what is left."""
    rest = (out_strides.width - segments.widest) // max(1, segments.total - 1)
    widths = [segments.widest, *[rest] * (segments.total - 1)]
    draw = torch.Generator().manual_seed(0)

    def matrix(outputs: int, inputs: int) -> Tensor:
        return torch.randn(outputs, inputs, generator=draw).mul_(inputs**-0.5).bfloat16()

    adapters = [
        [Update(sum(widths[:at]), matrix(rank, strides.width), matrix(width, rank)) for at, width in enumerate(widths)]
        for rank in _ADAPTER_RANKS
    ]
    rows, segments = min(bench.tokens, 3 * TILE_ROWS + 2), segments._replace(first=0)

    def lora_rows(dtype: torch.dtype) -> LoraRows:
        first, second = (pack_adapter(updates, dtype) for updates in adapters)
        tiles = [*tiles_of(len(first), range(0, rows, 3)), [0] * TILE_WORDS, *tiles_of(0, range(1, rows, 3))]
        return LoraRows(torch.cat([first, second]).to(bench.device), ints(tiles, bench.device))

    x, out = bench.noise(rows, strides.width), bench.noise(rows, out_strides.width)
    lora = lora_rows(bench.kernels.lora_dtype)

    def run(function: Function) -> list[Tensor]:
        updated = out_strides.copy_of(out)
        function(updated, strides.copy_of(x), segments, lora)
        return [updated]

    def error(outs: Sequence[Tensor]) -> Tensor:
        expected = out.clone()
        bench.reference.add_lora(expected, x, segments, lora_rows(torch.float32))
        return bench.error(outs[0], expected)

    yield Case(f"{rows} rows", run, error)


def quantized(bench: Bench, inputs: int) -> Iterator[Case]:
    """The search for int4 levels is exact, so a kernel must find those that torch does."""
    matrix = bench.noise(16, inputs)
    expected = partial(as_weight, matrix, bench.kernels.quantize, bench.device)
    yield Case(
        f"{len(matrix)} rows",
        lambda function: [function(matrix).restore()],
        lambda outs: difference(outs[0], expected().restore()),
    )
