"""Cases for the products with weights: linear layers, the head, experts and embeddings.

They use the model's own packed weights, so they take no time to make any. A large batch repeats a few hundred rows,
and the reference multiplies those by a few runs of the outputs, which bounds its time and memory. The two launches are
compared in every output.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ropeway.kernels.check.batches import ints
from ropeway.kernels.check.case import Bench, Case, Strides, difference, on_grid, worst
from ropeway.kernels.expert_stack import one_expert
from ropeway.kernels.interface import Activation, Linear, Routing
from ropeway.kernels.weight import as_weight

_RUN_OUTPUTS = 256  # The widest tile.
_RUNS = 4
_DISTINCT_ROWS = 263  # A prime above the tallest tile, so no two tiles are alike.
_EXPERTS = 6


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
        """`out` is the result for `x`, repeated to its length.

        Each output is measured against the size of its own weights and bias, which may be far from the rest.
        """
        bias = self._layer.bias
        bias = self.matrix.new_zeros(len(self.matrix)) if bias is None else bias[self.outputs].float()
        x = x[: len(out)].float()
        expected = repeated(torch.addmm(bias, x, self.matrix.T), len(out))
        sizes = (self.matrix.square() @ x.square().mean(0) + bias.square()).sqrt()
        usable = sizes.isfinite() & (sizes > 0)  # Damaged weights are refused later, by name.
        actual, expected = ((each / sizes).where(usable, 0.0) for each in (out[:, self.outputs], expected))
        return self._bench.error(actual, expected, unit=True)


def repeated(x: Tensor, rows: int) -> Tensor:
    return x[torch.arange(rows, device=x.device) % len(x)]


def _inputs(bench: Bench, layer: Linear, rows: int) -> Tensor:
    """Return the distinct rows of a batch. They are on an 8-bit grid once the layer has ordered and scaled them."""
    x = on_grid(bench.noise(min(rows, _DISTINCT_ROWS), layer.inputs), layer.format)
    if layer.order is not None and layer.input_scales is not None:
        x = (x / layer.input_scales)[:, layer.order.argsort()]
    return x.to(bench.kernels.dtype)


def linear(bench: Bench, strides: Strides, layer: Linear, most_rows: int) -> Iterator[Case]:
    sample, x = _Sample(bench, layer), _inputs(bench, layer, most_rows)

    def case(rows: int) -> Case:
        given = strides.copy_of(repeated(x, rows))
        return Case(f"batch size {rows}", lambda function: [function(given, layer)], lambda o: sample.error(o[0], x))

    return map(case, bench.row_counts(most_rows))


def activated_linear(bench: Bench, strides: Strides, layer: Linear, activation: Activation) -> Iterator[Case]:
    """The back end's own product stands in for the reference's, since it has been checked already."""
    x = _inputs(bench, layer, bench.tokens)

    def case(rows: int) -> Case:
        given = strides.copy_of(repeated(x, rows))

        def error(outs: Sequence[Tensor]) -> Tensor:
            expected = bench.reference.activate(bench.kernels.linear(given, layer).float(), activation)
            return _error_where_finite(bench, outs[0], expected)

        return Case(f"batch size {rows}", lambda function: [function(given, layer, activation)], error)

    return map(case, bench.row_counts(bench.tokens))


def _error_where_finite(bench: Bench, actual: Tensor, expected: Tensor) -> Tensor:
    """Damaged weights are refused later, by name."""
    return bench.error(actual.where(expected.isfinite(), 0.0), expected.nan_to_num(0, 0, 0))


def expert_linear(bench: Bench, strides: Strides, layer: Linear, top_k: int, by_token: bool) -> Iterator[Case]:
    """A few experts share the rows unequally. Each row has a token of its own, to be on its expert's grid."""
    count = len(layer.weight)
    used = sorted({number * (count - 1) // (_EXPERTS - 1) for number in range(_EXPERTS)})
    samples = {number: _Sample(bench, one_expert(layer, number), runs=1) for number in used}
    inputs = {number: _inputs(bench, one_expert(layer, number), bench.tokens * top_k) for number in used}

    def case(tokens: int) -> Case:
        rows = tokens * top_k
        ends = [rows * place**2 // len(used) ** 2 for place in range(len(used) + 1)]
        sizes = {number: end - start for number, (start, end) in zip(used, pairwise(ends), strict=True) if start < end}
        starts = [0, *accumulate(sizes.get(number, 0) for number in range(count))]
        experts = ints((number for number, size in sizes.items() for _ in range(size)), bench.device)
        backwards = torch.arange(rows - 1, -1, -1, dtype=torch.int32, device=bench.device)
        weights = bench.noise(tokens, top_k)
        routing = Routing(weights, backwards.view(tokens, top_k), backwards, experts, ints(starts, bench.device))
        x = torch.cat([repeated(inputs[number], size) for number, size in sizes.items()])
        given = strides.copy_of(x[backwards] if by_token else x)

        def error(outs: Sequence[Tensor]) -> Tensor:
            parts = zip(sizes, outs[0].split(list(sizes.values())), strict=True)
            return worst(*(samples[number].error(part, inputs[number]) for number, part in parts))

        return Case(f"batch size {tokens}", lambda function: [function(given, layer, routing, by_token)], error)

    return map(case, bench.row_counts(bench.tokens))


def embed(bench: Bench, table: Linear) -> Iterator[Case]:
    sample = _Sample(bench, table, runs=1)
    places = ints(range(len(sample.outputs) - 1, -1, -37), bench.device)
    ids, expected = sample.outputs[places], sample.matrix[places]

    def error(outs: Sequence[Tensor]) -> Tensor:
        return _error_where_finite(bench, outs[0], expected)

    yield Case(f"{len(ids)} rows", lambda function: [function(ids, table)], error)


def quantized(bench: Bench, inputs: int) -> Iterator[Case]:
    """The search for int4 levels is exact, so a kernel must find those that torch does."""
    matrix = bench.noise(16, inputs)
    expected = partial(as_weight, matrix, bench.kernels.quantize, bench.device)
    yield Case(
        f"{len(matrix)} rows",
        lambda function: [function(matrix).restore()],
        lambda outs: difference(outs[0], expected().restore()),
    )
