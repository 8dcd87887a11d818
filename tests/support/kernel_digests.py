"""Prints the CPU tile's shape, and a digest of each kernel's results. numba's variables choose the processor."""

import json
from functools import partial
from hashlib import sha256

import torch
from kernel_sampling import Row, sample

from ropeway.kernels.check.batches import Span, ints, make_batch
from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.cpu.tile import TILE_PANELS, TILE_ROWS
from ropeway.kernels.interface import AttentionOptions, Decay, Norm, PackedBatch, RecurrentState, RoutingOptions
from ropeway.kernels.weight import Weight
from ropeway.loadtest.selftest.attention_layer import Layer, Shape
from ropeway.loadtest.selftest.noise import random_weight

ROWS = 19  # Every height of tile has its turn, after none, one and two full tiles.
INPUTS = 601  # An int8 sum moves to float32 after 512. The last pair and the last group are short.
FORMATS = {"bf16": None, "int8": "int8", "int4": "int4", "fp8": "fp8"}


def linear(format):
    kernels, x = CpuKernels(2, quantize=format), torch.randn(ROWS, INPUTS)
    layer = kernels.pack(torch.randn(200, INPUTS).bfloat16(), torch.randn(200))
    return [kernels.linear(x[:rows], layer) for rows in range(1, ROWS + 1)]


def int4_groups(group):
    """Checkpoints have other groups than the quantiser makes."""
    kernels, x = CpuKernels(2), torch.randn(11, INPUTS)
    scales = torch.rand(40, -(-INPUTS // group)).half().float()
    weight = Weight(torch.randint(16, (40, INPUTS), dtype=torch.uint8), scales, (scales * 15).round(), group)
    layer = kernels.pack(weight)
    return [kernels.linear(x, layer), kernels.unpack(layer, slice(16, 40)).restore()]


def fp4(format):
    kernels, x = CpuKernels(2), torch.randn(11, INPUTS)
    layer = kernels.pack(random_weight(format, 40, INPUTS))
    return [kernels.linear(x, layer), kernels.linear(x[:1], layer), kernels.unpack(layer, slice(16, 40)).restore()]


def largest_int8_sums():
    kernels, signs = CpuKernels(2, quantize="int8"), torch.tensor([[1.0], [-1.0]]).repeat(1, 2 * INPUTS)
    return [kernels.linear(signs, kernels.pack(signs))]


def int16_linear():
    kernels = CpuKernels(2)
    layer = kernels.pack_for_many_rows(torch.randn(260, INPUTS), torch.randn(260))
    return [kernels.activated_linear(torch.randn(ROWS, INPUTS), layer, "gelu")]


def int8_rows():
    kernels = CpuKernels(2, quantize="int8")
    table = kernels.pack(torch.randn(40, INPUTS))
    return [kernels.embed(ints(range(40), kernels.device), table), kernels.unpack(table, slice(16, 40)).restore()]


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
    layer = Layer(CpuKernels(2, kv_dtype=kv_dtype), Shape(2, 2, 80), [600, 300], dtype=torch.float32)
    first = layer.run(decodes=[Span(0, 599, 600)], chunks=[Span(1, 240, 300)])
    layer.options = AttentionOptions(sinks=torch.tensor([1.0, 6.0]))
    return [first, *(layer.step(chunks=[Span(1, 300 - rows, 300)]) for rows in range(2, 6))]


def delta_net():
    kernels, heads, key_dim, value_dim = CpuKernels(2), 4, 40, 48
    channels = heads * (key_dim + value_dim)  # Two value heads share each key head.
    state = RecurrentState(torch.randn(2, 3, channels), torch.randn(2, heads, key_dim, value_dim))
    batch = make_batch(ints([[0], [0]], kernels.device), [Span(0, 7, 8)], [Span(1, 3, 2 + ROWS)])
    qkv = kernels.convolve(torch.randn(ROWS, channels), torch.randn(4, channels), state, batch)
    out = kernels.delta_rule(qkv, torch.randn(ROWS, 2 * heads), Decay(*torch.rand(2, heads)), state, batch)
    return [qkv, out, state.memories]


def norm_and_gate():
    kernels, x = CpuKernels(2), torch.randn(ROWS, INPUTS)
    normed = kernels.normalize(x, Norm(torch.rand(INPUTS), 1e-6))
    return [normed, kernels.gated(x, normed, "silu"), kernels.gated(x, normed, "gelu")]


def caps_and_sigmoid_routing():
    kernels, x = CpuKernels(2), torch.randn(ROWS, INPUTS)
    kernels.soft_cap(x, 3.0)
    routing = kernels.route(x[:, :24], 5, True, RoutingOptions(torch.rand(24), 4, 2, torch.rand(24)))
    return [x, kernels.clamped_swiglu(x, x.flip(1), 1.5, 1.702), routing.weights]


def encoder():
    kernels, rows = CpuKernels(2), ints(range(170), "cpu")
    batch = PackedBatch(rows, rows, rows, ints([0, 3, 20, 170], "cpu"), ints([0, 2, 0], "cpu"), 150)
    attended = kernels.encoder_attention(torch.randn(170, 3 * 80), 2, batch, torch.rand(170, 40), reach=140)
    pooled = kernels.pool(kernels.activate(attended, "gelu_erf"), batch.starts, batch.skipped, ("max", "weighted_mean"))
    return [attended, kernels.unit_length(kernels.activate(pooled, "tanh"))]


def sampling():
    rows = [Row(temperature=0.8, top_p=0.9, top_k=10 * seed, top_logprobs=0, seed=seed) for seed in range(ROWS)]
    sampled, _ = sample(CpuKernels(2), torch.randn(ROWS, INPUTS), rows)
    return [sampled.tokens, sampled.logprobs]


CASES = {
    **{f"{name} linear": partial(linear, format) for name, format in FORMATS.items()},
    **{f"int4 groups of {group}": partial(int4_groups, group) for group in (32, 128)},
    **{format: partial(fp4, format) for format in ("nvfp4", "mxfp4")},
    "largest int8 sums": largest_int8_sums,
    "int16 linear": int16_linear,
    "int8 rows": int8_rows,
    **{f"{name} experts": partial(experts, format) for name, format in FORMATS.items()},
    "attention": partial(attention, torch.float16),
    "int8 attention": partial(attention, torch.int8),
    "DeltaNet": delta_net,
    "norm and gate": norm_and_gate,
    "caps and sigmoid routing": caps_and_sigmoid_routing,
    "encoder": encoder,
    "sampling": sampling,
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
