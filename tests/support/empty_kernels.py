"""The GPU back end on tensors that hold no data."""

from dataclasses import replace

import torch

from ropeway.kernels.cuda.backend import CudaKernels
from ropeway.kernels.weight import Weight
from ropeway.loadtest.selftest.noise import random_weight

META = torch.device("meta")


def empty_weight(format, outputs, inputs):
    """Groups of 128 and fp8 are as checkpoints have them, and int4 is as `--quantize` makes it."""

    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device=META)

    if format == "bf16":
        return Weight(empty(outputs, inputs, dtype=torch.bfloat16))
    if format in ("nvfp4", "mxfp4", "uint8"):
        return random_weight(format, outputs, inputs, META)
    group = {"int8": inputs, "int4": 64, "int4 in groups of 32": 32}.get(format, 128)
    scales = empty(outputs, -(-inputs // group))
    if format in ("int8", "fp8"):
        dtype = torch.int8 if format == "int8" else torch.float8_e4m3fn
        return Weight(empty(outputs, inputs, dtype=dtype), scales, group=group)
    input_scales = empty(inputs) if format == "int4" else None
    return Weight(empty(outputs, inputs, dtype=torch.uint8), scales, scales, group, input_scales=input_scales)


class EmptyKernels(CudaKernels):
    """Packs every matrix in one format, with none of the work of quantising it."""

    def __init__(self, gpu, format, **options):
        super().__init__(META, quantize=None if format == "bf16" else format[:4].strip(), **options)
        self.gpu, self._format = gpu, format

    def pack(self, weight, bias=None):
        return super().pack(weight if isinstance(weight, Weight) else empty_weight(self._format, *weight.shape), bias)

    def pack_experts(self, weights, count, biases=None):
        one = self.pack(next(iter(weights)), None if biases is None else biases[0])
        parts = {name: getattr(one, name) for name in ("weight", "scales", "bias", "order", "input_scales")}
        return replace(one, **{name: x.new_empty(count, *x.shape) for name, x in parts.items() if x is not None})
