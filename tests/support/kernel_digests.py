"""Prints the CPU tile's shape, and a digest of each kernel's results. numba's variables choose the processor."""

import json
from functools import partial
from hashlib import sha256

import torch

from ropeway.kernels.check.batches import Span, ints, make_batch
from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.cpu.tile import TILE_PANELS, TILE_ROWS
from ropeway.kernels.interface import Decay, RecurrentState
from ropeway.loadtest.selftest.attention_layer import Layer, Shape

ROWS = 19  # Every height of tile has its turn, after none, one and two full tiles.
INPUTS = 601  # An int8 sum moves to float32 after 512. The last pair and the last group are short.
FORMATS = {"bf16": None, "int8": "int8", "int4": "int4", "fp8": "fp8"}


def linear(format):
    kernels, x = CpuKernels(2, quantize=format), torch.randn(ROWS, INPUTS)
    layer = kernels.pack(torch.randn(200, INPUTS).bfloat16(), torch.randn(200))
    return [kernels.linear(x[:rows], layer) for rows in range(1, ROWS + 1)]


def experts(format):
    kernels, x, logits = CpuKernels(2, quantize=format), torch.randn(ROWS, INPUTS), torch.randn(ROWS, 22)
    layer = kernels.pack_experts(torch.randn(21, 40, INPUTS).bfloat16(), 21)
    shared = torch.randn(ROWS, 40)
    results = []
    for renormalize in (False, True):
        routing = kernels.route(logits[:, :21], 5, renormalize)
        products = kernels.expert_linear(x, layer, routing, by_token=True)
        results.append(kernels.combine(products, routing, shared, logits[:, 21:]))
    return results


def attention(kv_dtype):
    layer = Layer(CpuKernels(2, kv_dtype=kv_dtype), Shape(6, 2, 64), [40, 40], dtype=torch.float32)
    return [layer.run(decodes=[Span(0, 39, 40)], chunks=[Span(1, 3, 40)])]


def delta_net():
    kernels, heads, key_dim, value_dim = CpuKernels(2), 4, 40, 48
    channels = heads * (key_dim + value_dim)  # Two value heads share each key head.
    state = RecurrentState(torch.randn(2, 3, channels), torch.randn(2, heads, key_dim, value_dim))
    batch = make_batch(ints([[0], [0]], kernels.device), [Span(0, 7, 8)], [Span(1, 3, 2 + ROWS)])
    qkv = kernels.convolve(torch.randn(ROWS, channels), torch.randn(4, channels), state, batch)
    out = kernels.delta_rule(qkv, torch.randn(ROWS, 2 * heads), Decay(*torch.rand(2, heads)), state, batch)
    return [qkv, out, state.memories]


CASES = {
    **{f"{name} linear": partial(linear, format) for name, format in FORMATS.items()},
    **{f"{name} experts": partial(experts, format) for name, format in FORMATS.items()},
    "attention": partial(attention, torch.float16),
    "int8 attention": partial(attention, torch.int8),
    "DeltaNet": delta_net,
}


def digest(name):
    torch.manual_seed(0)
    results = torch.cat([each.flatten() for each in CASES[name]()])
    assert results.isfinite().all(), name
    return sha256(results.numpy().tobytes()).hexdigest()


def digests():
    return {name: digest(name) for name in CASES}


if __name__ == "__main__":
    print(json.dumps([[TILE_ROWS, TILE_PANELS], digests()]))
