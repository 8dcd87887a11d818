"""Reduces each input's rows to one, in the order of the rows, and scales rows to unit length."""

import math
from typing import get_args

from numba import float32

from ropeway.kernels.cpu.native import Pointer, fma
from ropeway.kernels.cpu.tasks import stretch_of
from ropeway.kernels.cpu.vector import total_of_squares
from ropeway.kernels.interface import MIN_LENGTH, PoolingMode

COLUMNS = 128  # In one task, so that threads share a long input.
NUMBERS = {name: number for number, name in enumerate(get_args(PoolingMode))}
_FIRST, _LAST, _MAX = NUMBERS["first"], NUMBERS["last"], NUMBERS["max"]
_MEAN_SQRT_LENGTH, _WEIGHTED_MEAN = NUMBERS["mean_sqrt_length"], NUMBERS["weighted_mean"]


def pool(
    task: int,
    _: Pointer,
    width: int,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    starts: Pointer,
    skipped: Pointer,
    mode: int,
) -> None:
    number, column, count = stretch_of(task, width, COLUMNS)
    target, source = out + number * out_stride + column, x + starts[number] * x_stride + column
    first, end = skipped[number], starts[number + 1] - starts[number]
    for i in range(count):
        target[i] = 0
    if first >= end:
        return
    if mode in (_FIRST, _LAST, _MAX):
        chosen = source + (end - 1 if mode == _LAST else first) * x_stride
        for i in range(count):
            target[i] = chosen[i]
        for row in range(first + 1, end if mode == _MAX else 0):
            for i in range(count):
                value = source[row * x_stride + i]
                target[i] = value if value > target[i] or math.isnan(value) else target[i]
        return
    weights = 0
    for row in range(first, end):
        weight = row + 1 if mode == _WEIGHTED_MEAN else 1
        weights += weight
        for i in range(count):
            target[i] = fma(source[row * x_stride + i], weight, target[i])
    divisor = float32(math.sqrt(weights) if mode == _MEAN_SQRT_LENGTH else weights)
    for i in range(count):
        target[i] /= divisor


def unit_length(row: int, _: Pointer, width: int, out: Pointer, x: Pointer, x_stride: int) -> None:
    target, source = out + row * width, x + row * x_stride
    length = math.sqrt(total_of_squares(source, width))
    divisor = float32(MIN_LENGTH) if length < MIN_LENGTH else length
    for i in range(width):
        target[i] = source[i] / divisor
