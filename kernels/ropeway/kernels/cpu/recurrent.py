"""The convolution and the recurrence of Gated DeltaNet. Prefill and decode take the same steps, a token at a time.

`drafted[0]` is the number of sequences, at the batch's start, whose rows after the first must leave no state.
"""

import math

from numba import float32

from ropeway.kernels.cpu.native import Pointer, fma
from ropeway.kernels.cpu.tasks import aligned_share
from ropeway.kernels.cpu.vector import LANES, exp, times_sigmoid, total_of_squares
from ropeway.kernels.interface import DELTA_NORM_EPS

MOST_CHANNELS_PER_TASK = 256


def convolve(
    task: int,
    _: Pointer,
    out: Pointer,
    x: Pointer,
    x_stride: int,
    weight: Pointer,
    history: Pointer,
    history_stride: int,
    channels: int,
    taps: int,
    parts: int,
    starts: Pointer,
    positions: Pointer,
    slots: Pointer,
    drafted: Pointer,
) -> None:
    """Some channels of one sequence."""
    sequence, part = divmod(task, parts)
    first, count = aligned_share(channels, part, parts, LANES)
    kept = taps - 1
    for row in range(starts[sequence], starts[sequence + 1]):
        target, source = out + row * channels + first, x + row * x_stride + first
        own, position = history + slots[row] * history_stride + first, positions[row]
        for i in range(count):
            target[i] = source[i] * weight[kept * channels + first + i]
        for back in range(1, min(kept, position) + 1):
            in_batch = row - back >= starts[sequence]
            earlier = source + -back * x_stride if in_batch else own + (position - back) % kept * channels
            factors = weight + (kept - back) * channels + first
            for i in range(count):
                target[i] = fma(earlier[i], factors[i], target[i])
        for i in range(count):
            target[i] = times_sigmoid(target[i], target[i])
        if row == starts[sequence] or sequence >= drafted[0]:
            newest = own + position % kept * channels
            for i in range(count):
                newest[i] = source[i]


def delta_rule(
    task: int,
    scratch: Pointer,
    out: Pointer,
    qkv: Pointer,
    qkv_stride: int,
    gates: Pointer,
    gates_stride: int,
    decay_rate: Pointer,
    decay_bias: Pointer,
    memories: Pointer,
    memories_stride: int,
    key_heads: int,
    heads: int,
    key_dim: int,
    value_dim: int,
    parts: int,
    starts: Pointer,
    positions: Pointer,
    slots: Pointer,
    drafted: Pointer,
) -> None:
    """Some columns of one value head of one sequence. No column of a head's memory depends on another."""
    sequence, head = divmod(task // parts, heads)
    first, count = aligned_share(value_dim, task % parts, parts, LANES)
    if starts[sequence] == starts[sequence + 1]:
        return
    memory = memories + slots[starts[sequence]] * memories_stride + head * key_dim * value_dim + first
    for k in range(key_dim if positions[starts[sequence]] == 0 else 0):
        for v in range(count):
            memory[k * value_dim + v] = 0
    for row in range(starts[sequence], starts[sequence + 1]):
        if row == starts[sequence] + 1 and sequence < drafted[0]:
            copy = scratch + value_dim
            for k in range(key_dim):
                for v in range(count):
                    copy[k * value_dim + v] = memory[k * value_dim + v]
            memory = copy
        query = qkv + row * qkv_stride + head // (heads // key_heads) * key_dim
        key = query + key_heads * key_dim
        value = qkv + row * qkv_stride + 2 * key_heads * key_dim + head * value_dim + first
        query_scale = float32(1) / math.sqrt((total_of_squares(query, key_dim) + float32(DELTA_NORM_EPS)) * key_dim)
        key_scale = float32(1) / math.sqrt(total_of_squares(key, key_dim) + float32(DELTA_NORM_EPS))
        beta = times_sigmoid(float32(1), gates[row * gates_stride + head])
        step = gates[row * gates_stride + heads + head] + decay_bias[head]
        softplus = float32(max(step, 0.0) + math.log1p(float(exp(-abs(step))) + 0.0))
        decay = exp(-decay_rate[head] * softplus)

        update, target = scratch, out + (row * heads + head) * value_dim + first
        for v in range(count):
            update[v] = target[v] = 0
        for k in range(key_dim):
            line, factor = memory + k * value_dim, key[k] * key_scale
            for v in range(count):
                update[v] = fma(line[v], factor, update[v])
        for v in range(count):
            update[v] = (value[v] - update[v] * decay) * beta
        for k in range(key_dim):
            line, factor, weight = memory + k * value_dim, key[k] * key_scale, float32(query[k] * query_scale)
            for v in range(count):
                new = line[v] = fma(update[v], factor, line[v] * decay)
                target[v] = fma(new, weight, target[v])
