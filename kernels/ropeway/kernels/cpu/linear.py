"""Linear layers, experts and embeddings, on the panels that `packing` makes."""

from ropeway.kernels.cpu.activations import apply
from ropeway.kernels.cpu.arm import INT8_RUN, INT8_STEP
from ropeway.kernels.cpu.native import Pointer, has_groups, inline, is_int8
from ropeway.kernels.cpu.tasks import STRETCH, share, stretch_of
from ropeway.kernels.cpu.tile import CACHE_LINE, TILE_PANELS, TILE_ROWS, multiply, widen
from ropeway.kernels.cpu.vector import LANES

Matrix = tuple[Pointer, int]  # With its row stride.


@inline
def _rectangle(
    out: Matrix,
    x: Matrix,
    x_scales: Pointer,
    layer: tuple[Pointer, Pointer, Pointer, int, int],
    rows: tuple[int, int],
    panels: tuple[int, int],
) -> None:
    """Some rows of some panels. Each group of panels is used by all of the rows while it is in cache."""
    weights, scales, bias, depth, group_step = layer
    step = group_step if has_groups(weights) else 2 * LANES if is_int8(weights) else LANES  # A constant is faster.
    height, panel_size = rows[1] - rows[0], depth * step
    tiles = -(-height // TILE_ROWS)
    for panel in range(panels[0], panels[1], TILE_PANELS):
        count = min(TILE_PANELS, panels[1] - panel)
        w = weights + panel * panel_size
        for tile in range(tiles):
            row, end = rows[0] + height * tile // tiles, rows[0] + height * (tile + 1) // tiles
            # The tiles share out the fetching of the next group, so that memory is busy throughout.
            ahead = w + count * panel_size + count * panel_size * tile // tiles
            multiply(
                end - row,
                count,
                (out[0] + row * out[1] + panel * LANES, out[1]),
                (bias + panel * LANES, 0),
                (x[0] + row * x[1], x[1]),
                (w, step, panel_size),
                depth,
                (ahead, -(-CACHE_LINE // tiles)),
                (x_scales + row, scales + panel * LANES),
            )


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
    panels: int,
    depth: int,
    step: int,
    column_parts: int,
    rows: int,
    row_parts: int,
    starts: Pointer,
    experts: int,
) -> None:
    """One rectangle of the output. With `experts`, a part of the rows is all those of one expert that has any."""
    row_part, column_part = divmod(task, column_parts)
    if experts:
        expert = _used_expert(starts, experts, row_part)
        if expert == experts:
            return
        own_rows = starts[expert] + 0, starts[expert + 1] + 0
        weights, scales = weights + expert * panels * depth * step, scales + expert * panels * LANES
        bias = bias + expert * panels * LANES
    else:
        own_rows = _share_of_rows(rows, row_part, row_parts)
    layer = weights, scales, bias, depth, step
    _rectangle((out, out_stride), (x, x_stride), x_scales, layer, own_rows, share(panels, column_part, column_parts))


def activated_linear(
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
    panels: int,
    depth: int,
    step: int,
    column_parts: int,
    rows: int,
    row_parts: int,
    activation: int,
) -> None:
    """One rectangle of the output, activated while it is in cache."""
    row_part, column_part = divmod(task, column_parts)
    own_rows, (first, end) = _share_of_rows(rows, row_part, row_parts), share(panels, column_part, column_parts)
    _rectangle((out, out_stride), (x, x_stride), x_scales, (weights, scales, bias, depth, step), own_rows, (first, end))
    for row in range(own_rows[0], own_rows[1]):
        apply(out + row * out_stride + first * LANES, (end - first) * LANES, activation)


@inline
def _share_of_rows(rows: int, part: int, parts: int) -> tuple[int, int]:
    tiles = -(-rows // TILE_ROWS)
    first_tile, end_tile = share(tiles, part, parts)
    return rows * first_tile // tiles, rows * end_tile // tiles


@inline
def _used_expert(starts: Pointer, experts: int, number: int) -> int:
    """Return the expert that has this number among those that have rows, or `experts` if they are too few."""
    for expert in range(experts):
        number -= starts[expert + 1] > starts[expert]
        if number < 0:
            return expert
    return experts


def embed(
    task: int,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
    ids: Pointer,
    table: Pointer,
    scales: Pointer,
    width: int,
) -> None:
    token, first, count = stretch_of(task, width, STRETCH)
    panel, lane = divmod(ids[token], LANES)
    if is_int8(table):
        column = table + panel * -(-width // INT8_STEP) * INT8_STEP * LANES + lane * INT8_RUN
        for k in range(first, first + count):
            out[token * out_stride + k] = column[k // INT8_RUN * INT8_RUN * LANES + k % INT8_RUN] * scales[ids[token]]
    else:
        for k in range(first, first + count):
            widen(scratch, table + (panel * width + k) * LANES)
            out[token * out_stride + k] = scratch[lane]
