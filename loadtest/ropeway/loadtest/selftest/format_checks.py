"""The kernels for weights in groups, and for experts, against `reference` on the same weights."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ropeway.kernels.interface import Kernels
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.kernels.weight import Weight, as_weight
from ropeway.loadtest.selftest.findings import Bench, Check
from ropeway.loadtest.selftest.kernel_checks import close_by_row, equal, modes, sixteen_bits
from ropeway.loadtest.selftest.noise import random_weight, unrounded_noise

_CPU = torch.device("cpu")
_GPTQ = "int4 in groups of 128"  # As nearly every GPTQ and AWQ checkpoint has it.
_EXPERTS, _TOP_K = 12, 3


def check_int4_and_fp8(bench: Bench) -> Iterator[Check]:
    hidden = bench.scale.small_model["hidden_size"]
    int4 = _weight("int4", hidden * 3 // 2, hidden)
    fp8 = _weight("fp8", hidden * 3 // 2, hidden)
    assert fp8.scales is not None
    factors = torch.randint(-2, 3, [hidden]).exp2()
    weights = {
        "int4": int4,
        "int4 with ordered and scaled inputs": replace(int4, order=torch.randperm(hidden).int(), input_scales=factors),
        _GPTQ: _weight(_GPTQ, hidden * 3 // 2, hidden),
        "fp8": fp8,
        "fp8 in blocks": replace(fp8, scales=fp8.scales * (0.5 + torch.rand_like(fp8.scales)), scaled_by_row=False),
    }
    return _check_linear(bench, weights)


def check_fp4_and_uint8(bench: Bench) -> Iterator[Check]:
    """MXFP4's inputs are no multiple of 128, as gpt-oss's are not."""
    hidden = bench.scale.small_model["hidden_size"]
    inputs = {"nvfp4": hidden, "mxfp4": hidden + 64, "uint8": hidden}
    return _check_linear(bench, {name: random_weight(name, hidden * 3 // 2, inputs[name]) for name in inputs})


def _check_linear(bench: Bench, weights: dict[str, Weight]) -> Iterator[Check]:
    for name, weight in weights.items():
        x = unrounded_noise(weight.format, 1500, weight.values.shape[1])
        if weight.order is not None and weight.input_scales is not None:
            x = (x / weight.input_scales)[:, weight.order.argsort()]
        expected = x @ weight.restore().T
        for kernels, mode in modes(bench):
            layer, inputs = kernels.pack(weight), x.to(kernels.device, kernels.dtype)
            parts = [kernels.linear(inputs[:rows], layer) for rows in (1500, 300, 130, 17, 1)]
            wanted = torch.cat([expected[: len(part)] for part in parts])
            yield close_by_row(f"linear, {name}, {mode}", torch.cat(parts), wanted, sixteen_bits(kernels))
            if kernels.exact:
                together = torch.cat([parts[0][: len(part)] for part in parts])
                yield equal(f"linear is the same in any batch, {name}", torch.cat(parts), together)


def check_experts(bench: Bench) -> Iterator[Check]:
    hidden, kernels = bench.scale.small_model["hidden_size"], modes(bench)[-1][0]
    logits = torch.randn(300, _EXPERTS).mul(4).round().div(4)  # Many of them tie.
    for format in (None, "int8", "int4", _GPTQ, "fp8", "mxfp4", "nvfp4"):
        weights = [_weight(format, hidden // 2, hidden) for _ in range(_EXPERTS)]
        x = unrounded_noise(weights[0].format, len(logits), hidden)
        biases = torch.randn(_EXPERTS, hidden // 2).bfloat16() if format == "mxfp4" else None
        (expected,) = _mixtures(ReferenceKernels(), weights, biases, x, logits, (len(x),))
        whole, *parts = _mixtures(kernels, weights, biases, x, logits, (len(x), 40, 1))
        name = f"{format or 'float'} weights"
        yield close_by_row(f"experts, {name}", whole, expected, sixteen_bits(kernels))
        together = torch.cat([whole[: len(part)] for part in parts])
        yield equal(f"experts are the same in any batch, {name}", torch.cat(parts), together)


def _mixtures(
    kernels: Kernels, weights: list[Weight], biases: Tensor | None, x: Tensor, logits: Tensor, sizes: tuple[int, ...]
) -> Iterator[Tensor]:
    layer = kernels.pack_experts(weights, len(weights), biases)
    x, logits = x.to(kernels.device, kernels.dtype), logits.to(kernels.device, kernels.dtype)
    for tokens in sizes:
        routing = kernels.route(logits[:tokens], _TOP_K, renormalize=True)
        yield kernels.combine(kernels.expert_linear(x, layer, routing, True), routing)


def _weight(format: str | None, outputs: int, inputs: int) -> Weight:
    if format in ("mxfp4", "nvfp4"):
        return random_weight(format, outputs, inputs)
    if format == _GPTQ:
        scales = ((0.5 + torch.rand(outputs, inputs // 128)) * inputs**-0.5 / 8).half().float()
        values = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
        return Weight(values, scales, torch.randint(16, scales.shape).float(), 128)
    weight = as_weight((torch.randn(outputs, inputs) * inputs**-0.5).bfloat16(), format, _CPU)
    return replace(weight, input_scales=None)  # They would make the noise round.
