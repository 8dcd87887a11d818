"""The chips that the GPU kernels are built for, and the forms of attention that are built for each.

There are three scopes, and each includes the one before. KERNEL_BUILDS names the one that the tests use.
"""

from itertools import product
from typing import NamedTuple

from real_models import FORMATS, MODELS

from ropeway.kernels.cuda.gpu import Gpu

KIB = 1024
# Shared memory is the most for one thread block, from NVIDIA's tuning guides.
GPUS = {
    80: Gpu(multiprocessors=108, shared_bytes=163 * KIB, capability=(8, 0)),  # A100
    86: Gpu(multiprocessors=84, shared_bytes=99 * KIB, capability=(8, 6)),  # A40
    89: Gpu(multiprocessors=142, shared_bytes=99 * KIB, capability=(8, 9)),  # L40S
    90: Gpu(multiprocessors=132, shared_bytes=227 * KIB, capability=(9, 0)),  # H100
    100: Gpu(multiprocessors=148, shared_bytes=227 * KIB, capability=(10, 0)),  # B200
    120: Gpu(multiprocessors=170, shared_bytes=99 * KIB, capability=(12, 0)),  # RTX 5090
}
TENSOR_MEMORY_COLUMNS = 512
CHIPS = {"quick": (90, 89), "matrix": tuple(GPUS), "all": tuple(GPUS)}
_REAL_SHAPES = {
    80: [("gemma-3-1b", "int8")],
    86: [],  # It has the shared memory and the 16-bit products of sm_89.
    89: [("Qwen3-32B", "fp8"), ("gemma-4-E2B", "int4")],
    90: [("Qwen3.5-35B-A3B", "int4 in groups of 128"), ("gpt-oss-20b", "mxfp4")],
    100: [("Llama-3.1-70B", "int4 in groups of 128"), ("phi-4", "bf16")],
    120: [("Qwen3.5-27B", "int4")],
}


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    exact: bool
    kv_format: str = "bf16"
    window: int | None = None
    normed: bool = False
    two_tables: bool = False
    sinks: bool = False
    images: bool = False
    stores: bool = True

    def __str__(self):
        words = [f"{self.heads}/{self.kv_heads}x{self.head_dim}", "exact" if self.exact else "fast", self.kv_format]
        words += ["window"] * bool(self.window) + ["norms"] * self.normed + ["two rotary tables"] * self.two_tables
        words += ["sinks"] * self.sinks + ["images"] * self.images + ["another's cache"] * (not self.stores)
        return " ".join(words)


def attention_cases(scope, capability):
    """From "matrix" on, every choice of tiles is built. Only "all" crosses them with every format and window."""
    eight_bit = ["int8", "fp8"] if capability >= 89 else ["int8"]
    cases = []
    for exact in (False, True):
        kv_format = eight_bit[0] if exact else eight_bit[-1]
        cases += [
            Attention(32, 8, 128, exact),
            Attention(32, 8, 128, exact, kv_format),
            Attention(16, 8, 256, exact, normed=True),
        ]
        if scope != "quick":
            cases += [
                Attention(16, 8, 256, exact, kv_format, window=1024, normed=True),
                Attention(28, 4, 128, exact, window=4096, normed=True, images=True),
                Attention(64, 8, 64, exact, sinks=True),
                Attention(32, 4, 512, exact, normed=True),
                Attention(32, 1, 80, exact, two_tables=True),
            ]
        if scope == "all":
            for kv_format, window in product(["bf16", *eight_bit], (None, 1024)):
                cases.append(Attention(32, 8, 128, exact, kv_format, window, normed=bool(window)))
                cases.append(Attention(16, 8, 256, exact, kv_format, window, normed=True))
                cases.append(Attention(8, 1, 512, exact, kv_format, normed=True, stores=False))
            cases += [Attention(32, 8, 64, exact), Attention(8, 8, 16, exact), Attention(48, 1, 192, exact)]
    return list(dict.fromkeys(cases))


def real_shape_cases(scope, capability):
    """Return pairs of a model and a format. "matrix" spreads a few over the chips, and only "all" crosses them."""
    if scope == "all":
        return list(product(MODELS, FORMATS))
    return _REAL_SHAPES[capability] if scope == "matrix" else []


# The most bytes that a thread spills, by Triton's version, the chip, and a pattern of kernel and case.
# No other kernel may spill. The list is complete for the scope "matrix".
# `_weigh` is held to 128 registers, since the 168 that it wants would halve its occupancy.
KNOWN_SPILLS = {
    ("3.7", 80): {"_packed_linear for *": 16},
    ("3.7", 86): {"_packed_linear for fp8 *": 16},
    ("3.7", 89): {"_weigh for * 50257": 16, "_packed_linear for * in *": 32, "_linear for Qwen3.5-35B-A3B *": 8},
    ("3.7", 90): {"_weigh for * 50257": 8},
    ("3.7", 100): {"_weigh for * 50257": 8},
    ("3.7", 120): {"_weigh for * 50257": 24, "_linear for *": 16, "_packed_linear for *": 16, "_invert_tiles *": 32},
    ("3.6", 80): {"_weigh for *": 16, "_packed_linear for *": 16, "_attend_splits for * fast bf16*": 16},
    ("3.6", 86): {"_weigh for *": 16, "_invert_tiles *": 48},
    ("3.6", 89): {"_weigh for *": 24, "_invert_tiles *": 48},
    ("3.6", 90): {
        "_weigh for *": 16,
        "_choose_experts for Qwen3.5-35B-A3B *": 24,
        "_attend_prefixes for *x256 fast fp8 window*": 8,
    },
    ("3.6", 100): {"_weigh for *": 16, "_invert_tiles *": 8},
    ("3.6", 120): {"_weigh for *": 32},
}
