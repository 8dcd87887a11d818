"""Cases for the kernels that apply LoRA adapters. In each, the last rows take two adapters and none in turn."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ropeway.kernels.check.batches import ints
from ropeway.kernels.check.case import Bench, Case, Function, Strides, difference
from ropeway.kernels.check.products import repeated
from ropeway.kernels.interface import LoraRows
from ropeway.kernels.lora import TILE_ROWS, TILE_WORDS, Replacement, Segments, Update, pack_adapter, tiles_of

_ROWS = 3 * TILE_ROWS + 2
_MANY_ROWS = 513  # A GPU splits no sum of so many.
_RANKS = (8, 40)  # Less than one panel, and several.
_REPLACED = (3, 300)  # Less than one panel, and the work of several programs.


class _Adapters:
    """Two adapters, for the back end and in float32 for the reference."""

    def __init__(self, bench: Bench, adapters: Sequence[Sequence[Update | Replacement]]) -> None:
        self._bench = bench
        self._pools = {
            dtype: [pack_adapter(changes, dtype).to(bench.device) for changes in adapters]
            for dtype in (bench.kernels.lora_dtype, torch.float32)
        }

    def case(self, reference: Function, rows: int, out_strides: Strides, x: Tensor, segments: Segments | int) -> Case:
        """`x` is the kernel's second argument."""
        bench = self._bench
        out = repeated(bench.noise(_ROWS, out_strides.width).to(out_strides.dtype), rows)
        last_rows = range(rows)[-_ROWS:]

        def run(function: Function) -> list[Tensor]:
            updated = out_strides.copy_of(out)
            function(updated, x, segments, self._lora_rows(bench.kernels.lora_dtype, last_rows))
            return [updated[last_rows.start :]]

        def error(outs: Sequence[Tensor]) -> Tensor:
            expected = out.to(torch.float32, copy=True)
            given = x.float() if x.is_floating_point() else x
            reference(expected, given, segments, self._lora_rows(torch.float32, last_rows))
            return bench.error(outs[0], expected[last_rows.start :])

        return Case(f"batch size {rows}", run, error)

    def _lora_rows(self, dtype: torch.dtype, rows: range) -> LoraRows:
        first, second = self._pools[dtype]
        tiles = [*tiles_of(len(first), rows[::3]), [0] * TILE_WORDS, *tiles_of(0, rows[1::3])]
        return LoraRows(torch.cat([first, second]), ints(tiles, self._bench.device))


def add_lora(bench: Bench, out_strides: Strides, strides: Strides, segments: Segments) -> Iterator[Case]:
    """The first segment is the widest, and the rest are equal."""
    rest = (out_strides.width - segments.widest) // max(1, segments.total - 1)
    widths = [segments.widest, *[rest] * (segments.total - 1)]
    matrix = _random_matrices()
    updates = [
        [Update(sum(widths[:at]), matrix(rank, strides.width), matrix(width, rank)) for at, width in enumerate(widths)]
        for rank in _RANKS
    ]
    adapters = _Adapters(bench, updates)
    for rows in sorted({min(bench.tokens, rows) for rows in (_ROWS, _MANY_ROWS if bench.on_gpu else 1)}):
        yield adapters.case(bench.reference.add_lora, rows, out_strides, _inputs(bench, strides, rows), segments)


def adapt_embeddings(bench: Bench, strides: Strides) -> Iterator[Case]:
    """Some tokens are replaced, some updated, some both and some neither."""
    matrix, width = _random_matrices(), strides.width
    changes = [
        (
            Replacement(2 * torch.arange(count), matrix(count, width) * 32),
            Update(4, matrix(rank, width) * 32, matrix(30, rank)),
        )
        for rank, count in zip(_RANKS, _REPLACED, strict=True)
    ]
    rows = min(bench.tokens, _ROWS)
    ids = ints(range(rows), bench.device)
    yield _Adapters(bench, changes).case(bench.reference.adapt_embeddings, rows, strides, ids, 0)


def replace_logits(bench: Bench, out_strides: Strides, strides: Strides) -> Iterator[Case]:
    """The replaced columns are spread over the whole width."""
    matrix, width = _random_matrices(), out_strides.width
    numbers = [torch.linspace(0, width - 1, count).int().unique() for count in _REPLACED]
    adapters = _Adapters(bench, [[Replacement(each, matrix(len(each), strides.width))] for each in numbers])
    rows = min(bench.samples, _ROWS)
    yield adapters.case(bench.reference.replace_logits, rows, out_strides, _inputs(bench, strides, rows), 0)


def pad(bench: Bench, strides: Strides, columns: int) -> Iterator[Case]:
    x = _inputs(bench, strides, 3)
    yield Case("3 rows", lambda function: [function(x, columns)[:, : strides.width]], lambda o: difference(o[0], x))


def _inputs(bench: Bench, strides: Strides, rows: int) -> Tensor:
    return strides.copy_of(repeated(bench.noise(min(rows, _ROWS), strides.width), rows))


def _random_matrices() -> Callable[[int, int], Tensor]:
    draw = torch.Generator().manual_seed(0)
    return lambda outputs, inputs: torch.randn(outputs, inputs, generator=draw).mul_(inputs**-0.5).bfloat16()
