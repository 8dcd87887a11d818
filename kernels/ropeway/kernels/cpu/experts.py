"""Routes tokens to experts, and adds up what the experts return. See `Routing`."""

import math

from numba import float32

from ropeway.kernels.cpu.native import Float, Pointer, fma, inline
from ropeway.kernels.cpu.tasks import STRETCH, stretch_of
from ropeway.kernels.cpu.vector import exp, times_sigmoid, total
from ropeway.kernels.interface import MIN_SCORE_TOTAL


@inline
def _take_best(scores: Pointer, taken: Pointer, count: int) -> int:
    """Mark the first of the highest scores that are not yet taken, and return its number. NaN cannot prevent that."""
    best, best_score = -1, float32(-math.inf)
    for number in range(count):
        if not taken[number] and (best < 0 or scores[number] > best_score):
            best, best_score = number, scores[number]
    taken[best] = 1
    return best


@inline
def _sum_of_best_two(scores: Pointer, count: int) -> Float:
    best = second = float32(-math.inf)
    for i in range(count):
        second = max(second, min(best, scores[i]))
        best = max(best, scores[i])
    return best + second


def choose(
    token: int,
    scratch: Pointer,
    chosen: Pointer,
    weights: Pointer,
    logits: Pointer,
    logits_stride: int,
    experts: int,
    top_k: int,
    renormalize: int,
) -> None:
    """Whatever the logits are, the experts are distinct. `scratch` holds two values for each expert."""
    row, shares, taken = logits + token * logits_stride, scratch, scratch + experts
    chosen, weights = chosen + token * top_k, weights + token * top_k
    for expert in range(experts):
        taken[expert] = 0
    for rank in range(top_k):
        chosen[rank] = _take_best(row, taken, experts)
    for expert in range(experts):
        shares[expert] = exp(row[expert] - row[chosen[0]]) * (taken[expert] if renormalize else float32(1))
    whole = total(shares, experts)
    for rank in range(top_k):
        weights[rank] = shares[chosen[rank]] / whole


def choose_by_sigmoid(
    token: int,
    scratch: Pointer,
    chosen: Pointer,
    weights: Pointer,
    logits: Pointer,
    logits_stride: int,
    experts: int,
    top_k: int,
    renormalize: int,
    bias: Pointer,
    groups: int,
    top_groups: int,
) -> None:
    """See `RoutingOptions`. `scratch` holds two values for each expert and each group."""
    row, scores, taken = logits + token * logits_stride, scratch, scratch + experts
    group_scores, kept, size = taken + experts, taken + experts + groups, experts // groups
    chosen, weights = chosen + token * top_k, weights + token * top_k
    for expert in range(experts):
        scores[expert] = times_sigmoid(float32(1), row[expert]) + bias[expert]
    for group in range(groups):
        group_scores[group], kept[group] = _sum_of_best_two(scores + group * size, size), 0
    for _ in range(top_groups):
        _take_best(group_scores, kept, groups)
    for expert in range(experts):
        taken[expert] = 0
        if not kept[expert // size]:
            scores[expert] = -math.inf
    for rank in range(top_k):
        chosen[rank] = _take_best(scores, taken, experts)
        weights[rank] = times_sigmoid(float32(1), row[chosen[rank]])
    whole = total(weights, top_k) + float32(MIN_SCORE_TOTAL)
    for rank in range(top_k if renormalize else 0):
        weights[rank] /= whole


def scale_weights(task: int, _: Pointer, weights: Pointer, chosen: Pointer, pairs: int, scales: Pointer) -> None:
    for pair in range(pairs):
        weights[pair] *= scales[chosen[pair]]


def sort(
    task: int,
    _: Pointer,
    rows: Pointer,
    tokens: Pointer,
    row_experts: Pointer,
    starts: Pointer,
    chosen: Pointer,
    pairs: int,
    experts: int,
    top_k: int,
) -> None:
    """A counting sort, in one task. It fills each expert's rows from the end, which leaves `starts` at the first."""
    for expert in range(experts + 1):
        starts[expert] = 0
    for pair in range(pairs):
        starts[chosen[pair]] += 1
    for expert in range(experts):
        starts[expert + 1] += starts[expert]
    for pair in range(pairs - 1, -1, -1):
        expert = chosen[pair]
        starts[expert] -= 1
        row = rows[pair] = starts[expert]
        tokens[row], row_experts[row] = pair // top_k, expert


def combine(
    task: int,
    _: Pointer,
    out: Pointer,
    width: int,
    x: Pointer,
    x_stride: int,
    rows: Pointer,
    weights: Pointer,
    top_k: int,
    shared: Pointer,
    shared_stride: int,
    has_shared: int,
    gate: Pointer,
    gate_stride: int,
    has_gate: int,
) -> None:
    token, first, count = stretch_of(task, width, STRETCH)
    target = out + token * width + first
    share = times_sigmoid(float32(1), gate[token * gate_stride]) if has_gate else float32(1)
    for i in range(count):
        target[i] = shared[token * shared_stride + first + i] * share if has_shared else float32(0)
    for pair in range(token * top_k, (token + 1) * top_k):
        source, weight = x + rows[pair] * x_stride + first, weights[pair]
        for i in range(count):
            target[i] = fma(source[i], weight, target[i])
