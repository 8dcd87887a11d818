"""Linear layers and embeddings, on weights packed into panels, in the checkpoint's format or as int8."""

import torch
from torch import Tensor
from torch.nn import functional

from ropeway.kernels.cpu.native import Pointer, is_int8
from ropeway.kernels.cpu.tile import CACHE_LINE, TILE_PANELS, TILE_ROWS, multiply, widen
from ropeway.kernels.cpu.vector import LANES
from ropeway.kernels.eight_bit import quantize

_QUANTIZED_AT_ONCE = 1 << 17  # Weights. Their float32 copy stays in the second-level cache.


def pack_panels(weight: Tensor, out: Tensor) -> None:
    """[outputs, inputs] -> [panels, inputs, LANES], so that a tile reads its weights in one straight run."""
    outputs, inputs = weight.shape
    if outputs % LANES:
        weight = functional.pad(weight, (0, 0, 0, -outputs % LANES))
    halves = 2 if weight.dtype == torch.bfloat16 else 1  # Columns j and j + 8 share a word: see the tile.
    out.view(-1, inputs, LANES // halves, halves).copy_(
        weight.reshape(-1, halves, LANES // halves, inputs).transpose(1, 3)
    )


def pack_pairs(weight: Tensor, out: Tensor, scales: Tensor) -> None:
    """Quantise [outputs, inputs] into [panels, pairs of inputs, 2 * LANES], where a column's pair is adjacent."""
    outputs, inputs = weight.shape
    panels = max(1, _QUANTIZED_AT_ONCE // (LANES * inputs))
    parts = weight.split(panels * LANES), out.split(panels), scales[:outputs].split(panels * LANES)
    for rows, target, target_scales in zip(*parts, strict=True):
        values, target_scales[:] = quantize(rows)
        pairs = (functional.pad(values, (0, 1)) if inputs % 2 else values).flatten().view(torch.int16)
        pack_panels(pairs.view(len(rows), -1), target.view(torch.int16))


def linear(
    task: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    x_scales: Pointer,
    weights: Pointer,
    scales: Pointer,
    bias: Pointer,
    rows: int,
    depth: int,
    panels: int,
    row_parts: int,
    column_parts: int,
) -> None:
    """One rectangle of the output. Each group of panels is used by all of the rectangle's rows while it is in cache."""
    row_part, column_part = divmod(task, column_parts)
    all_tiles = -(-rows // TILE_ROWS)
    first_tile, end_tile = all_tiles * row_part // row_parts, all_tiles * (row_part + 1) // row_parts
    first_panel, end_panel = panels * column_part // column_parts, panels * (column_part + 1) // column_parts
    step = 2 * LANES if is_int8(weights) else LANES
    tiles, panel_size = end_tile - first_tile, depth * step
    for panel in range(first_panel, end_panel, TILE_PANELS):
        count = min(TILE_PANELS, end_panel - panel)
        w = weights + panel * panel_size
        for tile in range(first_tile, end_tile):
            row, end = rows * tile // all_tiles, rows * (tile + 1) // all_tiles
            # The tiles share out the fetching of the next group, so that memory is busy throughout.
            ahead = w + count * panel_size + count * panel_size * (tile - first_tile) // tiles
            multiply(
                end - row,
                count,
                (out + row * out_stride + panel * LANES, out_stride),
                (bias + panel * LANES, 0),
                (x + row * x_stride, x_stride),
                (w, step, panel_size),
                depth,
                (ahead, -(-CACHE_LINE // tiles)),
                (x_scales + row, scales + panel * LANES),
            )


def embed(
    token: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    ids: Pointer,
    table: Pointer,
    scales: Pointer,
    width: int,
) -> None:
    panel, lane = divmod(ids[token], LANES)
    if is_int8(table):
        column = table + (panel * -(-width // 2) * LANES + lane) * 2
        for k in range(width):
            out[token * out_stride + k] = column[k // 2 * 2 * LANES + k % 2] * scales[ids[token]]
    else:
        for k in range(width):
            widen(scratch, table + (panel * width + k) * LANES)
            out[token * out_stride + k] = scratch[lane]
