"""Prints the CPU tile's shape, and a digest of its results at every height. numba's variables choose the processor."""

import json
import sys
from hashlib import sha256

import torch

from ropeway.kernels.check.batches import Span
from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.cpu.tile import TILE_PANELS, TILE_ROWS
from ropeway.kernels.weight import as_weight
from ropeway.loadtest.selftest.attention_layer import Layer, Shape


def digests(*names):
    """Without names, of every kernel."""
    generator, kernels = torch.Generator().manual_seed(0), CpuKernels(2)
    x, weight = torch.randn(19, 77, generator=generator), torch.randn(200, 77, generator=generator)
    packed = kernels.pack(weight.bfloat16())
    wide, int4 = x.repeat(1, 4), kernels.pack(as_weight(weight.repeat(1, 4), "int4", kernels.device))
    layer = Layer(kernels, Shape(6, 2, 64), [40, 40], dtype=torch.float32)
    results = {
        "linear": lambda: torch.cat([kernels.linear(x[:rows], packed) for rows in range(1, len(x) + 1)]),
        "int4": lambda: torch.cat([kernels.linear(wide[:rows], int4) for rows in range(1, len(x) + 1)]),
        "attention": lambda: layer.run(decodes=[Span(0, 39, 40)], chunks=[Span(1, 3, 40)]),
    }
    return {name: sha256(results[name]().numpy().tobytes()).hexdigest() for name in names or results}


if __name__ == "__main__":
    print(json.dumps([[TILE_ROWS, TILE_PANELS], digests(*sys.argv[1:])]))
