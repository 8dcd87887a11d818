"""The products with 4-bit floats alone, against the same products in 16 bits."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import repeat

import torch
from torch import Tensor

from ropeway.kernels.interface import Kernels
from ropeway.loadtest.selftest.findings import Bench, Figure
from ropeway.loadtest.selftest.noise import random_weight
from ropeway.loadtest.selftest.rig import kernels_of, median_seconds

_COPIES = 4  # Of a matrix. They take turns, so that a GPU's cache does not hold the one that is timed.
_TOP_K = 4


def time_fp4(bench: Bench) -> Iterator[Figure]:
    kernels = kernels_of(bench)
    yield from _time_product(bench, kernels)
    yield from _time_experts(bench, kernels)


def _time_product(bench: Bench, kernels: Kernels) -> Iterator[Figure]:
    """The matrix is the large model's gate and up."""
    model = bench.scale.large_model
    weight = random_weight("nvfp4", 2 * model["intermediate_size"], model["hidden_size"], kernels.device)
    both = [[kernels.pack(each) for _ in range(_COPIES)] for each in (weight, weight.restore().bfloat16())]
    for rows in (1, 64):
        x = torch.randn(rows, model["hidden_size"]).to(kernels.device, kernels.dtype)
        seconds = [_seconds(bench, [partial(kernels.linear, x, layer) for layer in layers]) for layers in both]
        yield _figure(f"NVFP4 product, batch of {rows}", *seconds)


def _time_experts(bench: Bench, kernels: Kernels) -> Iterator[Figure]:
    count, width = bench.scale.mxfp4_experts
    weight, biases = random_weight("mxfp4", 2 * width, width, kernels.device), torch.randn(count, 2 * width)
    both = [kernels.pack_experts(repeat(each, count), count, biases) for each in (weight, weight.restore().bfloat16())]
    for tokens in (1, 64, bench.scale.context // 2):
        x = torch.randn(tokens, width).to(kernels.device, kernels.dtype)
        logits = torch.randn(_COPIES, tokens, count).to(kernels.device, kernels.dtype)
        routings = [kernels.route(each, _TOP_K, renormalize=True) for each in logits]
        calls = [[partial(kernels.expert_linear, x, layer, each, True) for each in routings] for layer in both]
        seconds = [_seconds(bench, each) for each in calls]
        yield _figure(f"MXFP4 experts, batch of {tokens}", *seconds)


def _seconds(bench: Bench, calls: Sequence[Callable[..., Tensor]]) -> float:
    """Return the mean time of the calls. A GPU replays them, since the host takes longer to launch one."""

    def work() -> None:
        for call in calls:
            call()

    if bench.device == "cpu":
        return median_seconds(bench, work) / len(calls)
    work()  # Nothing may compile during a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return median_seconds(bench, graph.replay) / len(calls)


def _figure(name: str, seconds: float, bf16_seconds: float) -> Figure:
    return Figure(name, bf16_seconds / seconds, "times as fast as bf16", {"seconds": seconds})
