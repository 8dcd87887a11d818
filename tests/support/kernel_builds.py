"""Compile the GPU back end with no GPU: `python kernel_builds.py 90 quick` prints a line of JSON for each kernel.

The back end runs on tensors that hold no data, and each launch goes through Triton's own argument binder, so what is
compiled is what a real launch would compile.
"""

import json
import sys
from dataclasses import replace
from typing import get_args

import torch
import triton
import triton.language as tl
from empty_kernels import META, EmptyKernels, empty_weight
from kernel_facts import describe
from kernel_matrix import GPUS, attention_cases, real_shape_cases
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from ropeway.kernels.cuda.assembler import use_best_assembler
from ropeway.kernels.cuda.backend import CudaKernels
from ropeway.kernels.eight_bit import LIMITS
from ropeway.kernels.interface import (
    BLOCK_TOKENS,
    AttentionOptions,
    Batch,
    Decay,
    KVCache,
    Linear,
    LoraRows,
    Norm,
    PackedBatch,
    PoolingMode,
    RecurrentState,
    Routing,
    RoutingOptions,
    SampleBatch,
)
from ropeway.kernels.lora import TILE_WORDS, Segments
from ropeway.kernels.sampling import SamplingTable, mask_words

VOCAB = 128256
ODD_VOCAB = 50257  # GPT-2's, whose rows of logits are not aligned.
_RARE_FORMATS = ("mxfp4", "nvfp4", "uint8")  # Only the scope "all" builds their every tiling.
KV_DTYPES = {"bf16": torch.bfloat16, "int8": torch.int8, "fp8": torch.float8_e4m3fn}


class AbsentDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


class Compiler:
    """Turns every launch into a build, and prints each kernel once for each case that launches it."""

    def __init__(self, capability):
        self.overrides = {}
        self._launched = {}
        self._reported = set()
        self._facts = {}
        triton.runtime.driver.set_active(AbsentDriver(capability))
        JITFunction.__getitem__ = lambda function, grid: self._launcher(function, grid)

    def report(self, case, stage="warm-up"):
        for key, (kernel, options) in self._launched.items():
            if (case, key) not in self._reported:
                self._reported.add((case, key))
                facts = self._facts[key] = self._facts.get(key) or describe(kernel)
                print(json.dumps({"case": case, "stage": stage, "options": options, **facts}), flush=True)
        self._launched.clear()

    def _launcher(self, function, grid):
        def launch(*args, **options):
            options |= self.overrides
            kernel = function.run(*args, grid=grid, warmup=True, **options)
            self._launched[kernel.hash] = (kernel, options)

        return launch


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def batch_of(decodes, chunks=(), samples=1):
    tokens = decodes + sum(chunks)
    shapes = [(tokens,)] * 3 + [(2,), (decodes + len(chunks) + 1,), (samples,), (256, 8192)]
    return Batch(*(empty(*shape, dtype=torch.int32) for shape in shapes), decodes, max(chunks, default=0))


def with_drafts(batches):
    return [*batches, *(replace(batch, drafts=True) for batch in batches if batch.decodes)]


def warm_up_batches():
    """The least that the runner's warm-up runs: a decode, every power of two of prefill, and a batch with both."""
    return with_drafts([batch_of(1), *(batch_of(0, [2**power]) for power in range(13)), batch_of(1, [1])])


def serving_batches():
    sizes = (1, 2, 15, 16, 17, 48, 129, 256)
    return with_drafts(
        [batch_of(n, chunks, samples) for n in sizes for chunks in ([], [1], [n] * 15) for samples in (0, n)]
    )


def backend(gpu, **options):
    kernels = CudaKernels(META, **options)
    kernels.gpu = gpu
    return kernels


def attention_step(gpu, case):
    kernels = backend(gpu, exact=case.exact, kv_dtype=KV_DTYPES[case.kv_format])
    rows = (1000, case.kv_heads, BLOCK_TOKENS)
    scales = [empty(*rows, dtype=torch.float32)] * 2 if kernels.kv_dtype in LIMITS else []
    cache = KVCache(*[empty(*rows, case.head_dim, dtype=kernels.kv_dtype)] * 2, *scales)
    rotary = empty(99, case.head_dim, dtype=torch.float32)
    norms = (Norm(empty(case.head_dim, dtype=torch.float32), 1e-6),) * 2 if case.normed else None
    sinks = empty(case.heads, dtype=torch.float32) if case.sinks else None
    options = AttentionOptions(norms, case.window, sinks, stores=case.stores)

    def step(batch):
        qkv = empty(len(batch.slots), (case.heads + 2 * case.kv_heads * case.stores) * case.head_dim)
        batch = replace(batch, rotary_rows=batch.positions) if case.two_tables else batch
        batch = replace(batch, last_seen=batch.positions) if case.images else batch
        kernels.self_attention(qkv, rotary, cache, batch, options)

    return step


def rest_of_a_llama_step(gpu, hidden=4096):
    kernels = backend(gpu, exact=True)  # Otherwise linear layers go to cuBLAS.
    outputs = gpu.multiprocessors * 16  # At this width, every tiling has its turn.
    table = SamplingTable.allocate(256, VOCAB, META)

    def step(batch):
        x = kernels.embed(batch.token_ids, Linear(empty(VOCAB, hidden), None, VOCAB, hidden))
        norm = Norm(empty(hidden, dtype=torch.float32), 1e-5)
        x = kernels.normalize(x, norm, kernels.normalize(x, norm))
        kernels.gated(*empty(len(x), 7 * hidden).chunk(2, dim=1), "silu")
        kernels.linear(x, Linear(empty(outputs, hidden), None, outputs, hidden))
        samples = len(kernels.take(x, batch.sample_rows))
        kernels.sample(
            empty(samples, VOCAB, dtype=torch.float32), table, SampleBatch(batch.sample_rows, batch.sample_rows)
        )

    return step


def family_options_step(gpu):
    """Gemma 4's value norm and cap, gpt-oss's SwiGLU, GLM's routing, Ministral 3's queries, and an image's rows."""
    kernels, factors = backend(gpu), empty(160, dtype=torch.float32)
    cache, rotary = KVCache(*[empty(9, 8, BLOCK_TOKENS, 128)] * 2), empty(99, 128, dtype=torch.float32)

    def step(batch):
        rows = len(batch.slots)
        x = empty(rows, 6144)
        kernels.replace_rows(x, x, batch.slots)
        kernels.rope_and_store(x, rotary, cache, batch, AttentionOptions(query_scales=factors))
        kernels.normalize_heads(x[:, 4096:], Norm(empty(512, dtype=torch.float32), 1e-6))
        kernels.clamped_swiglu(*empty(rows, 5760).chunk(2, dim=1), 7, 1.702)
        kernels.route(empty(rows, 160, dtype=torch.float32), 8, True, RoutingOptions(factors, 4, 2, factors))
        kernels.soft_cap(empty(len(batch.sample_rows), 262144, dtype=torch.float32), 30)

    return step


def masks_and_scores_step(gpu, vocab):
    kernels, table = backend(gpu), SamplingTable.allocate(256, vocab, META)
    masks = empty(256, mask_words(vocab), dtype=torch.int32)

    def step(batch):
        rows = batch.sample_rows
        logits = empty(len(rows), vocab, dtype=torch.float32)
        kernels.sample(logits, table, SampleBatch(rows, rows))
        kernels.sample(logits, table, SampleBatch(rows, rows, mask_numbers=rows, masks=masks))
        kernels.score(logits, table, rows, rows)

    return step


def int8_step(gpu):
    fast, exact = (backend(gpu, quantize="int8", exact=exact) for exact in (False, True))
    layer = fast.pack(empty(4096, 4096))  # Every tiling has its turn, and short batches split.

    def step(batch):
        for kernels in (fast, exact):
            kernels.linear(kernels.embed(batch.token_ids, layer), layer)

    return step


def group_format_step(gpu, format):
    """Exact builds differ only in splitting no sum, so they are those of the longer batches."""
    kernels = EmptyKernels(gpu, format)
    layer = kernels.pack(empty(4096, 4096))

    def step(batch):
        kernels.linear(empty(len(batch.slots), 4096), layer)

    return step


def experts_step(gpu, format):
    """Qwen3-30B-A3B's sizes."""
    kernels, hidden, experts = EmptyKernels(gpu, format), 2048, 128
    layer = kernels.pack_experts([empty(1536, hidden)], experts)

    def step(batch):
        x, logits = empty(len(batch.slots), hidden), empty(len(batch.slots), experts + 1)
        routing = kernels.route(logits[:, :experts], 8, renormalize=True)
        kernels.combine(kernels.expert_linear(x, layer, routing, by_token=True), routing, x, logits[:, experts:])

    return step


def delta_net_step(gpu):
    """Qwen3.5-27B's sizes."""
    fast, exact, channels, heads = backend(gpu), backend(gpu, exact=True), 10240, 48
    state = RecurrentState(empty(9, 3, channels, dtype=torch.float32), empty(9, heads, 128, 128, dtype=torch.float32))
    weight, decay = empty(4, channels, dtype=torch.float32), Decay(*[empty(heads, dtype=torch.float32)] * 2)

    def step(batch):
        qkv = fast.convolve(empty(len(batch.slots), channels), weight, state, batch)
        for kernels in (fast, exact):
            kernels.delta_rule(qkv, empty(len(qkv), 2 * heads), decay, state, batch)

    return step


def lora_step(gpu):
    kernels, pool, tiles = backend(gpu), empty(1 << 20), empty(2, 99, TILE_WORDS, dtype=torch.int32)

    def step(batch):
        rows = len(batch.slots)
        segments = Segments(first=rows, total=3, widest=4096)
        x, lora = empty(rows, 4096), LoraRows(pool, tiles[rows % 2, :rows])
        kernels.add_lora(empty(rows, 6144), x, segments, lora)
        kernels.adapt_embeddings(x, batch.token_ids, rows, lora)
        kernels.replace_logits(empty(rows, VOCAB, dtype=torch.float32), x, rows, lora)

    return step


def encoder_step(gpu, head_dim, reach):
    """Each sequence stands for an input. With a reach it has ModernBERT's rotation and gate, and otherwise BERT's.

    Heads of 72 are a vision tower's, which rotates too.
    """
    kernels, heads = backend(gpu), 12
    rotary = None if reach is None and head_dim != 72 else empty(99, head_dim, dtype=torch.float32)

    def step(batch):
        starts = batch.query_starts
        packed = PackedBatch(*[batch.positions] * 3, starts, starts[1:], batch.longest_chunk)
        x = kernels.encoder_attention(empty(len(batch.slots), 3 * heads * head_dim), heads, packed, rotary, reach)
        kernels.activate(x, "gelu_erf") if reach is None else kernels.gated(x, x, "gelu_erf")

    return step


def pooling_step(gpu):
    kernels = backend(gpu)

    def step(batch):
        starts = batch.query_starts
        pooled = kernels.pool(empty(len(batch.slots), 768), starts, starts[1:], get_args(PoolingMode))
        kernels.unit_length(kernels.activate(kernels.activate(pooled[:, :768], "relu"), "tanh"))

    return step


def run_other_layers(gpu):
    """Biases, and sizes that are no multiple of a tile."""
    for quantize in (None, "int8"):
        kernels = backend(gpu, exact=True, quantize=quantize)
        layer = kernels.pack(empty(4016, 576), empty(4016))
        for rows in (32, 2048):
            kernels.linear(empty(rows, 576), layer)
    for format in ("int4 in groups of 32", "int4"):
        kernels.linear(empty(16, 4096), kernels.pack(empty_weight(format, 4096, 4096)))
    routing = Routing(*(empty(*shape, dtype=torch.int32) for shape in [(1024, 4), (1024, 4), (4096,), (4096,), (33,)]))
    for format in _RARE_FORMATS:  # These are gpt-oss-20b's sizes, and the tallest tile, which needs the most room.
        kernels = EmptyKernels(gpu, format)
        layer = kernels.pack_experts([empty(5760, 2880)], 32, empty(32, 5760))
        kernels.expert_linear(empty(1024, 2880), layer, routing, by_token=True)
    layer_norm = Norm(empty(768, dtype=torch.float32), 1e-5, empty(768, dtype=torch.float32))
    kernels.normalize(empty(2, 768), layer_norm, empty(2, 768))
    kernels.activate(empty(2, 3072), "gelu")


@triton.jit
def _two_products_in_one_sum(out, x, weight):
    cells = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    sums = tl.zeros((64, 64), tl.float32)
    for step in range(0, 1 << 16, 8192):
        sums = tl.dot(tl.load(x + step + cells), tl.load(weight + step + cells), sums)
        sums += tl.dot(tl.load(x + step + 4096 + cells), tl.load(weight + step + 4096 + cells))
    tl.store(out + cells, sums)


def plant_faults(compiler, gpu):
    _two_products_in_one_sum[(1,)](empty(1), empty(1), empty(1))
    compiler.report("two products", "planted fault")
    kernels = backend(gpu, quantize="int8", exact=True)
    compiler.overrides = {"WAIT": False}
    kernels.linear(empty(16, 4096), kernels.pack(empty(4096, 4096)))
    compiler.report("no wait", "planted fault")


def synthetic_steps(gpu, scope, capability):
    steps = {str(case): attention_step(gpu, case) for case in attention_cases(scope, capability)}
    steps |= {"llama": rest_of_a_llama_step(gpu), "int8 weights": int8_step(gpu)}
    formats = ["int4 in groups of 128", "fp8"] + ([] if scope == "quick" else ["int4"])
    formats += _RARE_FORMATS if scope == "all" else []
    steps |= {f"{format} weights": group_format_step(gpu, format) for format in formats}
    expert_formats = ["int4 in groups of 128"] if scope == "quick" else ["bf16", "int8", *formats]
    steps |= {f"{format} experts": experts_step(gpu, format) for format in expert_formats}
    steps |= {"delta net": delta_net_step(gpu), "lora": lora_step(gpu), "family options": family_options_step(gpu)}
    encoders = [(32, None), (64, 64)] + ([] if scope == "quick" else [(72, None)])
    steps |= {f"encoder heads of {dim}, reach {reach}": encoder_step(gpu, dim, reach) for dim, reach in encoders}
    steps |= {"pooling": pooling_step(gpu)}
    vocabs = [VOCAB, ODD_VOCAB] if scope == "all" else [VOCAB]
    return steps | {f"masks and scores of {vocab}": masks_and_scores_step(gpu, vocab) for vocab in vocabs}


def main(capability, scope):
    compiler, gpu = Compiler(capability), GPUS[capability]
    assert use_best_assembler(gpu.capability).sound
    stages = {"warm-up": warm_up_batches(), "serving": serving_batches()}
    for case, step in synthetic_steps(gpu, scope, capability).items():
        for stage, batches in stages.items():
            for batch in batches:
                step(batch)
            compiler.report(case, stage)
    for name, format in real_shape_cases(scope, capability):
        from real_shapes import RealShape  # The quick scope runs without the worker's dependencies.

        RealShape(gpu, name, format).check()
        compiler.report(f"{name} in {format}")
    run_other_layers(gpu)
    compiler.report("other layers")
    if gpu.wgmma:
        plant_faults(compiler, gpu)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
