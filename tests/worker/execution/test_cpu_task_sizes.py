"""One stream keeps 64 threads busy: no launch that has the work has fewer tasks than that.

A launch has the work if its tasks would each touch over 64 KiB, which takes a core about 5 microseconds. That is about
what 64 threads take to meet after a launch, so a finer cut would gain nothing. And no cut may fall inside a sum, whose
order is fixed. The launches are recorded at published models' shapes and never run, so no memory is touched.
"""

import inspect
from dataclasses import dataclass, replace
from functools import cache

import pytest
import torch
from real_models import MODELS

from ropeway.kernels.check.batches import Span, make_batch
from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.cpu.tile import TILE_ROWS
from ropeway.kernels.interface import BLOCK_TOKENS, LoraRows, SampleBatch
from ropeway.kernels.lora import TILE_WORDS
from ropeway.kernels.sampling import SamplingTable
from ropeway.kernels.weight import Weight
from ropeway.worker.execution.cache_memory import plain_caches
from ropeway.worker.loading.weights import RandomWeights
from ropeway.worker.models.config import parse_config
from ropeway.worker.models.decoder import Decoder

THREADS, TASK_BYTES, CONTEXT = 64, 64 << 10, 4096
SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
SHAPES = MODELS | {"SmolLM2-135M": MODELS["Llama-3.1-70B"] | SMOL | {"head_dim": 64, "vocab_size": 49152}}
STEPS = {
    "decode": ([Span(0, CONTEXT - 1, CONTEXT)], []),
    "decode with drafts": ([Span(0, CONTEXT - 8, CONTEXT)], []),
    **{f"prefill of {rows}": ([], [Span(0, CONTEXT - rows, CONTEXT)]) for rows in (20, 64, 256)},
}


@dataclass
class Launch:
    kernel: str
    tasks: int
    stages: dict  # For a kernel that has stages, whether each can share a row out.
    operands: dict  # By the kernel's names for them.

    @property
    def bytes(self):
        """All of each operand counts, but for those that the kernel only looks things up in."""
        given = self.operands
        if self.kernel == "embed":  # It reads the whole of the panel that holds its row.
            return given["out"].numel() * given["table"][0, 0].nbytes
        if self.kernel in ("take", "map_inputs"):
            return 4 * given["out"].nbytes
        skipped = ("rotary", "keys", "values") if self.kernel == "rope_and_store" else ()
        tensors = {id(x): x for name, x in given.items() if torch.is_tensor(x) and name not in skipped}
        return sum(x.nbytes for x in tensors.values())

    @property
    def most_tasks(self):
        """Return how many tasks there can be, if that is few. Every output of a tile is one chain of multiply-adds."""
        given = self.operands
        if self.kernel == "linear":
            return given["panels"] * -(-given["rows"] // TILE_ROWS)
        if self.kernel in ("rms_norm", "layer_norm", "round_rows"):  # A row's scale depends on all of it.
            return len(given["x"])
        if "stages" in given and not self.stages.get(given["stages"], True):  # It merges a row's parts.
            return len(given["logits"])
        return THREADS


class Recorder(CpuKernels):
    """Notes launches in place of running them, and packs weights that hold no data."""

    def __init__(self, format):
        super().__init__(THREADS)
        self.launches, self._format = [], format
        self._launcher.launch = self._note

    def pack(self, weight, bias=None):
        if isinstance(weight, Weight):  # The loader keeps this one from being quantised.
            return packed("bf16", *weight.values.shape)
        return packed(self._format, *weight.shape)

    def pack_experts(self, weights, count, biases=None):
        one = self.pack(next(iter(weights)))
        parts = {name: getattr(one, name) for name in ("weight", "scales", "bias", "order", "input_scales")}
        return replace(one, **{name: x.expand(count, *x.shape) for name, x in parts.items() if x is not None})

    def _note(self, kernel, tasks, *arguments, scratch_floats=0):
        names = list(inspect.signature(kernel).parameters)[2:]
        stages = kernel.__globals__.get("STAGES", {})
        self.launches.append(Launch(kernel.__name__, tasks, stages, dict(zip(names, arguments, strict=True))))


class EmptyWeights(RandomWeights):
    def read(self, name, *shape, dtypes=()):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta") if len(shape) == 2 else torch.ones(shape)


@cache
def packed(format, outputs, inputs):
    """Pack one panel, and repeat it without copying."""
    one = CpuKernels(1, quantize=None if format == "bf16" else format).pack(torch.ones(16, inputs).bfloat16())
    panels = -(-outputs // 16)
    scales = None if one.scales is None else torch.empty(16 * panels)
    weight = one.weight.expand(panels, -1, -1)
    return replace(one, weight=weight, bias=torch.empty(16 * panels), scales=scales, outputs=outputs)


def recorded_steps(name, format):
    kernels = Recorder(format)
    model = Decoder(parse_config(SHAPES[name]), EmptyWeights(torch.device("cpu")), kernels, CONTEXT)
    caches = plain_caches(model.config, kernels, blocks=CONTEXT // BLOCK_TOKENS)
    table = SamplingTable.allocate(1, model.config.vocab_size + 16, kernels.device)
    for step, (decodes, chunks) in STEPS.items():
        batch = make_batch(torch.arange(CONTEXT // BLOCK_TOKENS, dtype=torch.int32)[None], decodes, chunks)
        rows = torch.zeros(1 if chunks else len(batch.slots), dtype=torch.int32)
        # The pool is the size of an adapter of rank 16.
        pool = torch.empty(16 * 2 * model.config.hidden_size, dtype=torch.float16)
        lora = LoraRows(pool, torch.zeros(1, TILE_WORDS, dtype=torch.int32))
        kernels.launches = []
        hidden_states = model.forward(replace(batch, sample_rows=rows, lora=lora, sample_lora=lora), caches)
        logits = model.logits(hidden_states, lora, added_tokens=16)
        kernels.sample(logits, table, SampleBatch(rows, rows))
        yield step, kernels.launches


@pytest.mark.parametrize(
    ("name", "format"), [*((name, "bf16") for name in SHAPES), ("Qwen3-32B", "int8"), ("Qwen3.5-35B-A3B", "int4")]
)
def test_every_launch_of_one_stream_that_has_the_work_has_a_task_for_each_of_64_threads(name, format):
    short = set()
    for step, launches in recorded_steps(name, format):
        assert len(launches) > 20
        for launch in launches:
            if launch.tasks < min(THREADS, launch.most_tasks) and launch.bytes > launch.tasks * TASK_BYTES:
                short.add(
                    f"{step}: {launch.kernel} has {launch.tasks} tasks of {launch.bytes // launch.tasks >> 10} KiB"
                )

    assert not short, "\n".join(sorted(short))
