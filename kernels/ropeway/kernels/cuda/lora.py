"""Applies LoRA adapters to the results of linear layers, the embedding and the head. See `kernels.lora`.

For an update, one launch multiplies by A, and a second by B. A has few outputs, so the first splits its inputs among
programs, or a small batch would leave most of the GPU idle. The second launch adds the splits in order. An exact result
splits a large batch in the same way, so that rows are batch-invariant.
"""
# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from ropeway.kernels.interface import LoraRows
from ropeway.kernels.lora import MAX_RANK, PANEL, TILE_ROWS, TILE_WORDS, Entry, Segments, Tile

_OFFSET, _RANK, _FIRST_OUTPUT, _OUTPUTS = (tl.constexpr(int(word)) for word in Entry)
_ADAPTER, _COUNT, _ROWS = (tl.constexpr(int(word)) for word in Tile)
_ENTRY_WORDS, _TILE_WORDS = tl.constexpr(len(Entry)), tl.constexpr(TILE_WORDS)
_PANEL, _MAX_RANK, _TILE_ROWS = tl.constexpr(PANEL), tl.constexpr(MAX_RANK), tl.constexpr(TILE_ROWS)
_INPUTS_PER_STEP = 256
_MAX_SPLITS = 8
_MAX_SPLIT_ROWS = 512  # More rows have enough tiles, and their splits would take hundreds of megabytes.
_OUTPUTS_PER_PROGRAM = 256
_REPLACED_PER_STEP = 64
_REPLACING_INPUTS_PER_STEP = 128
_MAX_REPLACING_PROGRAMS = 512  # For each tile. Only the device knows how many columns its adapter replaces.


def add_lora(out: Tensor, x: Tensor, segments: Segments, rows: LoraRows, *, exact: bool) -> None:
    inputs = x.shape[1]
    splits = min(triton.cdiv(inputs, _INPUTS_PER_STEP), _MAX_SPLITS) if exact or len(x) <= _MAX_SPLIT_ROWS else 1
    shrunk = x.new_empty(len(x), segments.total, MAX_RANK // PANEL, splits, PANEL, dtype=torch.float32)
    grid = len(rows.tiles), segments.total
    shared = shrunk, rows.pool, rows.pool.view(torch.int32), rows.tiles, segments.first, inputs, splits
    _shrink[(*grid, splits)](x, x.stride(0), *shared, _INPUTS_PER_STEP, num_stages=4, enable_fp_fusion=False)
    _expand[(*grid, triton.cdiv(segments.widest, _OUTPUTS_PER_PROGRAM))](
        out, out.stride(0), *shared, _OUTPUTS_PER_PROGRAM, num_warps=8, num_stages=1, enable_fp_fusion=False
    )


def adapt_embeddings(out: Tensor, ids: Tensor, segment: int, rows: LoraRows) -> None:
    width = out.shape[1]
    adapters = rows.pool, rows.pool.view(torch.int32), rows.tiles, segment
    _adapt_embeddings[len(rows.tiles), triton.cdiv(width, _OUTPUTS_PER_PROGRAM)](
        out, out.stride(0), ids, *adapters, width, _OUTPUTS_PER_PROGRAM, num_warps=8, num_stages=1
    )


def replace_logits(out: Tensor, x: Tensor, segment: int, rows: LoraRows) -> None:
    programs = min(triton.cdiv(out.shape[1], _REPLACED_PER_STEP), _MAX_REPLACING_PROGRAMS)
    adapters = rows.pool, rows.pool.view(torch.int32), rows.tiles, segment
    _replace_logits[len(rows.tiles), programs](
        out, out.stride(0), x, x.stride(0), *adapters, x.shape[1], _REPLACED_PER_STEP, _REPLACING_INPUTS_PER_STEP
    )


@triton.jit
def _locate(pool: tl.tensor, pool_words: tl.tensor, tile: tl.tensor, segment: tl.tensor) -> tl.tuple:
    """Return the segment's entry, what that leads to, the tile's rows, and which of those are real."""
    adapter = tl.load(tile + _ADAPTER).to(tl.int64) * _PANEL
    elements_per_word: tl.constexpr = 32 // pool.dtype.element_ty.primitive_bitwidth
    entry = pool_words + adapter // elements_per_word + segment * _ENTRY_WORDS
    a = pool + adapter + tl.load(entry + _OFFSET).to(tl.int64) * _PANEL
    places = tl.arange(0, _TILE_ROWS)[:, None]
    real = places < tl.load(tile + _COUNT)
    return entry, a, tl.load(tile + _ROWS + places, real, 0).to(tl.int64), real


@triton.jit(do_not_specialize=["tiles", "first_segment"])
def _shrink(
    x: tl.tensor,
    x_stride: tl.tensor,
    shrunk: tl.tensor,
    pool: tl.tensor,
    pool_words: tl.tensor,
    tiles: tl.tensor,
    first_segment: tl.tensor,
    INPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    tile = tiles + tl.program_id(0) * _TILE_WORDS
    if tl.load(tile + _COUNT) == 0:
        return
    entry, a, rows, real = _locate(pool, pool_words, tile, first_segment + tl.program_id(1))
    shrunk += (rows * tl.num_programs(1) + tl.program_id(1)) * (_MAX_RANK * SPLITS)
    split, lanes, inputs = tl.program_id(2), tl.arange(0, _PANEL)[None, :], tl.arange(0, STEP)
    for panel in range(tl.load(entry + _RANK) // _PANEL):
        sums = tl.zeros((_TILE_ROWS, _PANEL), tl.float32)
        for step in range(split, (INPUTS + STEP - 1) // STEP, SPLITS):
            start = step * STEP
            inside = (inputs < INPUTS - start) | (INPUTS % STEP == 0)
            left = tl.load(x + rows * x_stride + start + inputs[None, :], real & inside[None, :], 0.0)
            right = tl.load(a + (panel * INPUTS + start + inputs[:, None]) * _PANEL + lanes, inside[:, None], 0.0)
            sums = tl.dot(left, right, sums)
        tl.store(shrunk + (panel * SPLITS + split) * _PANEL + lanes, sums, real)


@triton.jit(do_not_specialize=["tiles", "first_segment"])
def _expand(
    out: tl.tensor,
    out_stride: tl.tensor,
    shrunk: tl.tensor,
    pool: tl.tensor,
    pool_words: tl.tensor,
    tiles: tl.tensor,
    first_segment: tl.tensor,
    INPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile = tiles + tl.program_id(0) * _TILE_WORDS
    if tl.load(tile + _COUNT) == 0:
        return
    entry, a, rows, real = _locate(pool, pool_words, tile, first_segment + tl.program_id(1))
    rank, outputs = tl.load(entry + _RANK) // _PANEL * _PANEL, tl.load(entry + _OUTPUTS)
    if tl.program_id(2) * COLUMNS >= outputs:  # An entry that has no rank has no outputs either.
        return
    shrunk += (rows * tl.num_programs(1) + tl.program_id(1)) * (_MAX_RANK * SPLITS)
    columns, depths = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, _PANEL)
    b = a + rank * INPUTS + (columns // _PANEL * rank + depths[:, None]) * _PANEL + columns % _PANEL
    in_a_panel = columns < tl.cdiv(outputs, _PANEL) * _PANEL
    sums = tl.zeros((_TILE_ROWS, COLUMNS), tl.float32)
    for start in range(0, rank, _PANEL):
        left = tl.zeros((_TILE_ROWS, _PANEL), tl.float32)
        for split in tl.static_range(SPLITS):
            left += tl.load(shrunk + start * SPLITS + split * _PANEL + depths[None, :], real, 0.0)
        right = tl.load(b + start * _PANEL, in_a_panel, 0.0)
        sums = tl.dot(left.to(right.dtype), right, sums)
    targets, inside = out + rows * out_stride + tl.load(entry + _FIRST_OUTPUT) + columns, real & (columns < outputs)
    tl.store(targets, tl.load(targets, inside).to(tl.float32) + sums, inside)


@triton.jit
def _replacement(entry: tl.tensor, start: tl.tensor) -> tl.tuple:
    """Return how many rows an entry replaces, their numbers and their values."""
    count = tl.load(entry + _OUTPUTS)
    elements_per_word: tl.constexpr = 32 // start.dtype.element_ty.primitive_bitwidth
    return count, start.to(tl.pointer_type(tl.int32)), start + tl.cdiv(count, _PANEL) * (_PANEL * elements_per_word)


@triton.jit
def _cells(matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Return pointers into a matrix that lies in panels."""
    return matrix + ((rows // _PANEL).to(tl.int64) * width + columns) * _PANEL + rows % _PANEL


@triton.jit(do_not_specialize=["tiles", "segment"], do_not_specialize_on_alignment=["ids"])
def _adapt_embeddings(
    out: tl.tensor,
    out_stride: tl.tensor,
    ids: tl.tensor,
    pool: tl.tensor,
    pool_words: tl.tensor,
    tiles: tl.tensor,
    segment: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile = tiles + tl.program_id(0) * _TILE_WORDS
    if tl.load(tile + _COUNT) == 0:
        return
    entry, start, rows, real = _locate(pool, pool_words, tile, segment)
    count, numbers, values = _replacement(entry, start)
    tokens = tl.load(ids + rows, real, 0)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = columns < WIDTH

    places, span = tl.zeros((_TILE_ROWS, 1), tl.int32), count
    while span > 1:  # A binary search for each row's token.
        half = span // 2
        places = tl.where(tl.load(numbers + places + half) <= tokens, places + half, places)
        span -= half
    replaced = real & (tl.load(numbers + places, places < count, -1) == tokens)

    entry, a, rows, real = _locate(pool, pool_words, tile, segment + 1)
    rank, depths = tl.load(entry + _RANK), tl.arange(0, _PANEL)
    outputs = tokens - tl.load(entry + _FIRST_OUTPUT)
    updated = real & (outputs >= 0) & (outputs < tl.load(entry + _OUTPUTS))
    sums = tl.zeros((_TILE_ROWS, COLUMNS), tl.float32)
    for first in range(0, rank, _PANEL):
        left = tl.load(_cells(a + rank * WIDTH, outputs, first + depths[None, :], rank), updated, 0.0)
        right = tl.load(a + first * WIDTH + columns * _PANEL + depths[:, None], inside, 0.0)
        sums = tl.dot(left, right, sums)

    targets, changed = out + rows * out_stride + columns, (replaced | updated) & inside
    own = tl.load(_cells(values, places, columns, WIDTH), replaced & inside)
    tl.store(targets, tl.where(replaced, own, tl.load(targets, changed)).to(tl.float32) + sums, changed)


@triton.jit(do_not_specialize=["tiles", "segment"])
def _replace_logits(
    out: tl.tensor,
    out_stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    pool: tl.tensor,
    pool_words: tl.tensor,
    tiles: tl.tensor,
    segment: tl.tensor,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    tile = tiles + tl.program_id(0) * _TILE_WORDS
    if tl.load(tile + _COUNT) == 0:
        return
    entry, start, rows, real = _locate(pool, pool_words, tile, segment)
    count, numbers, values = _replacement(entry, start)
    inputs = tl.arange(0, STEP)
    for run in range(tl.program_id(1), tl.cdiv(count, COLUMNS), tl.num_programs(1)):
        places = run * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        in_a_panel = places < tl.cdiv(count, _PANEL) * _PANEL
        sums = tl.zeros((_TILE_ROWS, COLUMNS), tl.float32)
        for first in range(0, INPUTS, STEP):
            inside = (inputs < INPUTS - first) | (INPUTS % STEP == 0)
            left = tl.load(x + rows * x_stride + first + inputs[None, :], real & inside[None, :], 0.0)
            right = tl.load(_cells(values, places, first + inputs[:, None], INPUTS), in_a_panel & inside[:, None], 0.0)
            sums = tl.dot(left, right, sums)
        columns = tl.load(numbers + places, places < count, 0)
        tl.store(out + rows * out_stride + columns, sums, real & (places < count))
