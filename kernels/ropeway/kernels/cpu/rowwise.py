"""Kernels that treat each token alone. A task is a row, or a stretch of one where no sum runs along it."""

import math

from numba import float32

from ropeway.kernels.cpu.arm import INT8_RUN
from ropeway.kernels.cpu.native import Float, Pointer, from_bits, inline, is_int8, to_float16
from ropeway.kernels.cpu.rounding import INT8_LIMIT, nearest, round_to_groups, round_to_pairs, scale_of
from ropeway.kernels.cpu.tasks import STRETCH, stretch_of
from ropeway.kernels.cpu.vector import LANES, rotate, total, total_of_squares
from ropeway.kernels.interface import BLOCK_TOKENS, NO_ROW


@inline
def _normalise(out: Pointer, x: Pointer, weight: Pointer, width: int, eps: Float) -> None:
    scale = float32(1) / math.sqrt(total_of_squares(x, width) / float32(width) + eps)
    for i in range(width):
        out[i] = x[i] * scale * weight[i]


def take(
    task: int, _: Pointer, width: int, out: Pointer, out_stride: int, x: Pointer, x_stride: int, at: Pointer
) -> None:
    row, first, count = stretch_of(task, width, STRETCH)
    target, source = out + row * out_stride + first, x + at[row] * x_stride + first
    for i in range(count):
        target[i] = source[i]


def replace_rows(
    task: int, _: Pointer, width: int, out: Pointer, out_stride: int, x: Pointer, x_stride: int, at: Pointer
) -> None:
    row, first, count = stretch_of(task, width, STRETCH)
    target, source = out + row * out_stride + first, x + at[row] * x_stride + first
    for i in range(0 if at[row] == NO_ROW else count):
        target[i] = source[i]


def scale_by_position(
    task: int, _: Pointer, width: int, x: Pointer, x_stride: int, factors: Pointer, positions: Pointer
) -> None:
    row, first, count = stretch_of(task, width, STRETCH)
    target, factor = x + row * x_stride + first, factors[positions[row]]
    for i in range(count):
        target[i] *= factor


def scale_rows(task: int, _: Pointer, width: int, out: Pointer, x: Pointer, x_stride: int, factor: int) -> None:
    row, first, count = stretch_of(task, width, STRETCH)
    target, source = out + row * width + first, x + row * x_stride + first
    for i in range(count):
        target[i] = source[i] * from_bits(factor)


def add_rows(
    task: int, _: Pointer, width: int, out: Pointer, x: Pointer, x_stride: int, other: Pointer, other_stride: int
) -> None:
    row, first, count = stretch_of(task, width, STRETCH)
    target, left, right = out + row * width + first, x + row * x_stride + first, other + row * other_stride + first
    for i in range(count):
        target[i] = left[i] + right[i]


def round_rows(
    row: int,
    _: Pointer,
    width: int,
    out: Pointer,
    out_stride: int,
    scales: Pointer,
    x: Pointer,
    x_stride: int,
) -> None:
    scales[row] = round_to_pairs(out + row * out_stride, x + row * x_stride, width)


def round_groups(
    task: int, _: Pointer, width: int, out: Pointer, out_stride: int, x: Pointer, x_stride: int, group: int, length: int
) -> None:
    """`length` is that of a stretch, which holds whole groups."""
    row, first, count = stretch_of(task, width, length)
    target = out + row * out_stride + first // group * (2 + group // 4)
    round_to_groups(target, x + row * x_stride + first, count, group)


def pad(task: int, _: Pointer, width: int, out: Pointer, x: Pointer, x_stride: int, x_width: int) -> None:
    row, first, count = stretch_of(task, width, STRETCH)
    target, source = out + row * width + first, x + row * x_stride + first
    for i in range(count):
        target[i] = source[i] if first + i < x_width else float32(0)


def map_inputs(
    task: int,
    _: Pointer,
    width: int,
    out: Pointer,
    x: Pointer,
    x_stride: int,
    orders: Pointer,
    scales: Pointer,
    experts: Pointer,
    has_experts: int,
) -> None:
    row, first, count = stretch_of(task, width, STRETCH)
    at = (experts[row] if has_experts else 0) * width + first
    for i in range(count):
        out[row * width + first + i] = x[row * x_stride + orders[at + i]] * scales[at + i]


def rms_norm(
    row: int,
    _: Pointer,
    width: int,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    add: Pointer,
    add_stride: int,
    adds: int,
    weight: Pointer,
    eps: int,
) -> None:
    residual, update = x + row * x_stride, add + row * add_stride
    for i in range(width if adds else 0):
        residual[i] += update[i]
    _normalise(out + row * out_stride, residual, weight, width, from_bits(eps))


def layer_norm(
    row: int,
    _: Pointer,
    width: int,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    add: Pointer,
    add_stride: int,
    adds: int,
    weight: Pointer,
    eps: int,
    bias: Pointer,
) -> None:
    target, residual, update = out + row * out_stride, x + row * x_stride, add + row * add_stride
    for i in range(width if adds else 0):
        residual[i] += update[i]
    mean = total(residual, width) / float32(width)
    for i in range(width):
        target[i] = residual[i] - mean
    _normalise(target, target, weight, width, from_bits(eps))
    for i in range(width):
        target[i] += bias[i]


def norm_heads(
    row: int, _: Pointer, heads: int, head_dim: int, x: Pointer, x_stride: int, weight: Pointer, eps: int
) -> None:
    for head in range(heads):
        values = x + row * x_stride + head * head_dim
        _normalise(values, values, weight, head_dim, from_bits(eps))


def rope_and_store(
    row: int,
    scratch: Pointer,
    heads: int,
    kv_heads: int,
    head_dim: int,
    qkv: Pointer,
    qkv_stride: int,
    rotary: Pointer,
    rotary_rows: Pointer,
    keys: Pointer,
    values: Pointer,
    key_scales: Pointer,
    value_scales: Pointer,
    positions: Pointer,
    slots: Pointer,
    tables: Pointer,
    table_stride: int,
) -> None:
    """Queries rotate in place. A block holds values as panels: [head_dim / 16, tokens, 16].

    It holds keys as one panel: [head_dim, tokens], or in int8 [head_dim / INT8_RUN, tokens, INT8_RUN].
    """
    x = qkv + row * qkv_stride
    rotate(x, heads + kv_heads, head_dim, rotary + rotary_rows[row] * head_dim)
    index, offset = divmod(positions[row], BLOCK_TOKENS)
    block = tables[slots[row] * table_stride + index]
    for head in range(kv_heads):
        at = (block * kv_heads + head) * BLOCK_TOKENS * head_dim
        key, value = x + (heads + head) * head_dim, x + (heads + kv_heads + head) * head_dim
        if is_int8(keys):
            cache_offset = (block * kv_heads + head) * BLOCK_TOKENS + offset
            scale = key_scales[cache_offset] = scale_of(key, head_dim, INT8_LIMIT)
            for i in range(head_dim):
                key[i] /= scale  # Apart from the scattered stores, so that it vectorises.
            for i in range(head_dim // 2):
                run, place = divmod(i, INT8_RUN // 2)
                pair = keys + at + (run * BLOCK_TOKENS + offset) * INT8_RUN + 2 * place
                pair[0], pair[1] = nearest(key[2 * i]), nearest(key[2 * i + 1])
            scale = value_scales[cache_offset] = scale_of(value, head_dim, INT8_LIMIT)
            for first in range(0, head_dim, LANES):
                for i in range(LANES):
                    values[at + first * BLOCK_TOKENS + offset * LANES + i] = nearest(value[first + i] / scale)
        else:
            for i in range(head_dim):
                keys[at + i * BLOCK_TOKENS + offset] = to_float16(key[i])
            for first in range(0, head_dim, LANES):
                for i in range(LANES):
                    values[at + first * BLOCK_TOKENS + offset * LANES + i] = to_float16(value[first + i])
