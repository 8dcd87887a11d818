"""Adds LoRA adapters' updates to the result of a linear layer. See `kernels.lora` for the layout."""

from ropeway.kernels import lora
from ropeway.kernels.cpu.native import Pointer, inline
from ropeway.kernels.cpu.tile import CACHE_LINE, TILE_ROWS, multiply
from ropeway.kernels.lora import MAX_RANK, PANEL, TILE_WORDS, Entry, Tile

_OFFSET, _RANK, _FIRST_OUTPUT, _OUTPUTS = map(int, Entry)
_ADAPTER, _COUNT, _ROWS = map(int, Tile)
_ENTRY_WORDS = len(Entry)
_PANEL_WORDS = PANEL // 2  # The weights are float16.
_AHEAD = 2048  # Weights are prefetched this far ahead. B follows A, so it is on its way when A ends.


def scratch_floats(inputs: int, widest: int) -> int:
    return lora.TILE_ROWS * (inputs + MAX_RANK + widest + PANEL)


@inline
def _add_product(out: Pointer, panels: int, x: Pointer, depth: int, weights: Pointer, rows: int) -> None:
    """The rows of `out` and of `x` are adjacent."""
    width = panels * PANEL
    for first in range(0, rows, TILE_ROWS):
        sums = out + first * width, width
        matrix = weights, PANEL, depth * PANEL
        height = min(TILE_ROWS, rows - first)
        multiply(
            height, panels, sums, sums, (x + first * depth, depth), matrix, depth, (weights + _AHEAD, CACHE_LINE), None
        )


@inline
def _copy(target: Pointer, source: Pointer, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


def add_lora(
    task: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    inputs: int,
    pool: Pointer,
    pool_words: Pointer,
    tiles: Pointer,
    first_segment: int,
    segments: int,
) -> None:
    """One segment of one tile. Its rows are copied together, so that each weight is read once for them all."""
    tile = tiles + task // segments * TILE_WORDS
    count, rows = tile[_COUNT] + 0, tile + _ROWS
    if not count:
        return
    entry = pool_words + tile[_ADAPTER] * _PANEL_WORDS + (first_segment + task % segments) * _ENTRY_WORDS
    rank, outputs = entry[_RANK] + 0, entry[_OUTPUTS] + 0
    if not rank:
        return
    out = out + entry[_FIRST_OUTPUT]
    width = outputs + -outputs % PANEL
    shrunk = scratch + count * inputs
    expanded = shrunk + count * rank
    for i in range(count * (rank + width)):
        shrunk[i] = 0
    for row in range(count):
        _copy(scratch + row * inputs, x + rows[row] * x_stride, inputs)

    # A loop, because the tile's code is large, and would be compiled once for each call.
    weights, source, depth = pool + (tile[_ADAPTER] + entry[_OFFSET]) * PANEL, scratch, inputs
    for columns in (rank, width):
        target = source + count * depth
        _add_product(target, columns // PANEL, source, depth, weights, count)
        weights, source, depth = weights + columns * depth, target, columns

    for row in range(count):
        target, source = out + rows[row] * out_stride, expanded + row * width
        for i in range(outputs):
            target[i] += source[i]
