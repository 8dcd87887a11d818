"""Prints, for published models' shapes, the builds that serving launches and the kernel check does not."""

import json
from dataclasses import replace
from itertools import cycle

import triton
from kernel_builds import Compiler, batch_of
from kernel_matrix import GPUS
from real_models import FORMATS, MODELS
from real_shapes import RealShape
from triton.runtime.jit import JITFunction

SIZES = (1, 2, 16, 17, 33, 65, 129, 256)
BATCHES = [batch_of(size, chunks, size) for size in SIZES for chunks in ([], [size] * 15)]
BATCHES.append(replace(batch_of(17, [17], 17), drafts=True))


def main():
    Compiler(90)
    JITFunction.__getitem__ = lambda function, grid: lambda *a, **k: function.run(*a, grid=grid, warmup=True, **k)
    launched = set()
    # A hook that returns True skips the build.
    triton.knobs.runtime.jit_cache_hook = lambda key, fn, **rest: launched.add(f"{fn.name} {key}") or True
    by_model = {}
    for name, format in zip(MODELS, cycle(reversed(FORMATS)), strict=False):
        model = RealShape(GPUS[90], name, format)
        model.check()
        checked = set(launched)
        launched.clear()
        for batch in BATCHES:
            model.serve(batch)
        by_model[f"{name} in {format}"] = {"served": len(launched), "unchecked": sorted(launched - checked)}
        launched.clear()
    print(json.dumps(by_model))


if __name__ == "__main__":
    main()
