"""Applies LoRA adapters to the results of linear layers, the embedding and the head. See `kernels.lora`."""

from ropeway.kernels import lora
from ropeway.kernels.cpu.native import Pointer, inline
from ropeway.kernels.cpu.tasks import aligned_share
from ropeway.kernels.cpu.tile import CACHE_LINE, TILE_ROWS, multiply, widen
from ropeway.kernels.lora import MAX_RANK, PANEL, TILE_WORDS, Entry, Tile

_OFFSET, _RANK, _FIRST_OUTPUT, _OUTPUTS = map(int, Entry)
_ADAPTER, _COUNT, _ROWS = map(int, Tile)
_ENTRY_WORDS = len(Entry)
_PANEL_WORDS = PANEL // 2  # The weights are float16.
_AHEAD = 2048  # Weights are prefetched this far ahead. B follows A, so it is on its way when A ends.
REPLACED_AT_ONCE = 4 * PANEL
SHRUNK_FLOATS = lora.TILE_ROWS * MAX_RANK  # For each segment of each tile.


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


@inline
def _entry(pool_words: Pointer, tile: Pointer, segment: int) -> Pointer:
    return pool_words + tile[_ADAPTER] * _PANEL_WORDS + segment * _ENTRY_WORDS


@inline
def _replacement(pool: Pointer, pool_words: Pointer, tile: Pointer, segment: int) -> tuple[int, Pointer, Pointer]:
    """Return how many rows the tile's adapter replaces, their numbers and their values."""
    entry = _entry(pool_words, tile, segment)
    start, count = tile[_ADAPTER] + entry[_OFFSET], entry[_OUTPUTS] + 0
    return count, pool_words + start * _PANEL_WORDS, pool + start * PANEL + 2 * (count + -count % PANEL)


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
    parts: int,
    shrunk: Pointer,
    expands: int,
) -> None:
    """Some columns of one segment of one tile. Its rows are copied together, so that each weight is read once.

    A first launch multiplies `x` by A into `shrunk`, and one that `expands` adds the product of that and B to `out`.
    One kernel does both because the tile's code is large, and would be compiled for each.
    """
    number, part = divmod(task, parts)
    tile = tiles + number // segments * TILE_WORDS
    count, rows = tile[_COUNT] + 0, tile + _ROWS
    if not count:
        return
    entry = _entry(pool_words, tile, first_segment + number % segments)
    rank = entry[_RANK] + 0
    first, columns = aligned_share(entry[_OUTPUTS] + 0 if expands else rank, part, parts, PANEL)
    if not rank or not columns:
        return
    shrunk, weights = shrunk + number * SHRUNK_FLOATS, pool + (tile[_ADAPTER] + entry[_OFFSET]) * PANEL
    width = columns + -columns % PANEL
    sums = scratch
    for i in range(count * width):
        sums[i] = 0
    if expands:
        source, depth, weights = shrunk, rank, weights + rank * inputs
    else:
        source, depth = sums + count * width, inputs
        for row in range(count):
            _copy(source + row * inputs, x + rows[row] * x_stride, inputs)

    _add_product(sums, width // PANEL, source, depth, weights + first * depth, count)

    for row in range(count):
        if expands:
            target = out + rows[row] * out_stride + entry[_FIRST_OUTPUT] + first
            for i in range(columns):
                target[i] += sums[row * width + i]
        else:
            _copy(shrunk + row * rank + first, sums + row * width, columns)


def replace_logits(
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
    segment: int,
    parts: int,
) -> None:
    """One of the `parts` of the columns that one tile's adapter replaces."""
    tile = tiles + task // parts * TILE_WORDS
    count, rows = tile[_COUNT] + 0, tile + _ROWS
    if not count:
        return
    replaced, numbers, values = _replacement(pool, pool_words, tile, segment)
    share = -(-replaced // (parts * REPLACED_AT_ONCE)) * REPLACED_AT_ONCE
    start = task % parts * share
    if start >= replaced:
        return
    for row in range(count):
        _copy(scratch + row * inputs, x + rows[row] * x_stride, inputs)

    sums = scratch + count * inputs
    for first in range(start, min(start + share, replaced), REPLACED_AT_ONCE):
        columns = min(REPLACED_AT_ONCE, replaced - first)
        width = columns + -columns % PANEL
        for i in range(count * width):
            sums[i] = 0
        _add_product(sums, width // PANEL, scratch, inputs, values + first * inputs, count)
        for row in range(count):
            for i in range(columns):
                out[rows[row] * out_stride + numbers[first + i]] = sums[row * width + i]


@inline
def _place_of(number: int, numbers: Pointer, count: int) -> int:
    """Return the place of a number among ascending ones, or -1."""
    low = 0
    while count > 1:
        half = count // 2
        if numbers[low + half] <= number:
            low += half
        count -= half
    return low if count and numbers[low] == number else -1


@inline
def _read_row(out: Pointer, matrix: Pointer, row: int, width: int, columns: range, lanes: Pointer) -> None:
    """Copy part of a row of a matrix that lies in panels. `lanes` is scratch memory for a row of a panel."""
    for i in columns:
        widen(lanes, matrix + (row // PANEL * width + i) * PANEL)
        out[i] = lanes[row % PANEL]


def adapt_embeddings(
    task: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    width: int,
    ids: Pointer,
    pool: Pointer,
    pool_words: Pointer,
    tiles: Pointer,
    segment: int,
    parts: int,
) -> None:
    """One of the `parts` of one tile's columns."""
    tile = tiles + task // parts * TILE_WORDS
    start, count = aligned_share(width, task % parts, parts, PANEL)
    columns = range(start, start + count)
    if not tile[_COUNT]:
        return
    replaced, numbers, values = _replacement(pool, pool_words, tile, segment)
    entry = _entry(pool_words, tile, segment + 1)
    rank, a = entry[_RANK] + 0, pool + (tile[_ADAPTER] + entry[_OFFSET]) * PANEL
    lanes, factors = scratch, scratch + PANEL
    for at in range(tile[_COUNT]):
        row = tile[_ROWS + at]
        target, token = out + row * out_stride, ids[row] + 0
        place = _place_of(token, numbers, replaced)
        if place >= 0:
            _read_row(target, values, place, width, columns, lanes)
        output = token - entry[_FIRST_OUTPUT]
        if not 0 <= output < entry[_OUTPUTS]:
            continue
        _read_row(factors, a + rank * width, output, rank, range(rank), lanes)
        for first in range(0, rank, PANEL):
            for i in columns:
                widen(lanes, a + first * width + i * PANEL)
                total = target[i]
                for lane in range(PANEL):
                    total += factors[first + lane] * lanes[lane]
                target[i] = total
