"""Routes tokens to experts, and adds up what the experts return. See `Routing`."""

import math

from numba import float32

from ropeway.kernels.cpu.native import Pointer, fma
from ropeway.kernels.cpu.tasks import STRETCH, stretch_of
from ropeway.kernels.cpu.vector import exp, times_sigmoid, total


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
        best, best_logit = -1, float32(-math.inf)
        for expert in range(experts):
            if not taken[expert] and (best < 0 or row[expert] > best_logit):
                best, best_logit = expert, row[expert]
        chosen[rank], taken[best] = best, 1
    for expert in range(experts):
        shares[expert] = exp(row[expert] - row[chosen[0]]) * (taken[expert] if renormalize else float32(1))
    whole = total(shares, experts)
    for rank in range(top_k):
        weights[rank] = shares[chosen[rank]] / whole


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
