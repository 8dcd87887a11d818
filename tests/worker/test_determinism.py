"""On a CPU, an answer depends on its request and on nothing else. Log-probabilities are compared bit for bit."""

import itertools
import random
from dataclasses import replace
from functools import cache

import pytest
import torch
from checkpoints import smol_folder
from fake_model import run_to_end

from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.worker.engine import Engine
from ropeway.worker.execution.buckets import decode_buckets
from ropeway.worker.execution.model_runner import ModelRunner
from ropeway.worker.loading.weights import Safetensors
from ropeway.worker.models.config import read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.scheduling.latency_controller import LatencyController
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.scheduler import Scheduler
from ropeway.worker.scheduling.sequence import Request, Sampling

STYLES = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "min_p": 0.01},
    {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    {"temperature": 1.3, "frequency_penalty": 1.0, "logit_bias": {7: 3.0, 9: -100.0}},
]


@cache
def model_of(folder, threads, eight_bit):
    formats = {"kv_dtype": torch.int8, "quantize": "int8"} if eight_bit else {}
    return Decoder(read_config(folder), Safetensors(folder), CpuKernels(threads, **formats))


def run(
    folder,
    requests,
    slots=33,
    budget=256,
    blocks=400,
    threads=2,
    depth=1,
    padded=False,
    swap=0,
    eight_bit=False,
    **policies,
):
    limits = Limits(min(slots, budget), budget, blocks, 16, swap, headroom_tokens=16)
    runner = ModelRunner(
        model_of(folder, threads, eight_bit), limits, decode_buckets(limits.max_num_seqs) if padded else ()
    )
    for layer in runner.caches:
        for part in vars(layer).values():
            if part is not None and part.is_floating_point():
                part.fill_(float("nan"))
    return run_to_end(Engine(Scheduler(limits, **policies), runner, itertools.count().__next__, depth), requests)


def crowd(vocab, longest_prompt, longest_output):
    draw = random.Random(0)
    return [
        Request(
            (b"", number),
            tuple(draw.randrange(vocab) for _ in range(draw.randint(1, longest_prompt))),
            draw.randint(longest_output // 2, longest_output),
            Sampling(vocab, seed=number, top_logprobs=5, **STYLES[number % len(STYLES)]),
        )
        for number in range(33)
    ]


@pytest.mark.parametrize(
    "setting",
    [{}, {"budget": 1}, {"budget": 7}, {"budget": 50}, {"threads": 1}, {"threads": 5}, {"depth": 2, "padded": True}],
    ids=str,
)
def test_company_chunks_and_threads_change_nothing(tiny, setting):
    requests = crowd(258, 90, 40)

    alone, together = run(tiny, requests, slots=1), run(tiny, requests, **setting)

    assert together.outputs == alone.outputs
    assert together.logprobs == alone.logprobs


@pytest.mark.parametrize("eight_bit", [False, True])
@pytest.mark.parametrize(
    "setting",
    [{}, {"budget": 40, "depth": 2}, {"policy": LatencyController(3)}],
    ids=lambda each: ",".join(each),
)
def test_cache_hits_and_a_latency_target_change_nothing(tiny, setting, eight_bit):
    common = tuple(range(200))
    requests = [replace(each, prompt=common[: 6 * n] + each.prompt) for n, each in enumerate(crowd(258, 20, 20))]

    alone = run(tiny, requests, slots=1, prefix_cache=False, eight_bit=eight_bit)
    shared = run(tiny, requests, eight_bit=eight_bit, **setting)

    assert (max(alone.cached.values()), max(shared.cached.values())) == (0, 176)
    assert shared.outputs == alone.outputs
    assert shared.logprobs == alone.logprobs


@pytest.mark.parametrize(
    "setting",
    [
        {},
        {"depth": 2},
        {"swap": 100},
        {"swap": 5, "depth": 2, "prefix_cache": False},
        {"swap": 100, "eight_bit": True},
    ],
    ids=str,
)
def test_preemption_changes_nothing(tiny, setting):
    requests = crowd(258, 20, 120)

    alone = run(tiny, requests, slots=1, eight_bit=setting.get("eight_bit", False))
    squeezed = run(tiny, requests, blocks=24, budget=40, **setting)

    assert {number % len(STYLES) for number in squeezed.preempted} == set(range(len(STYLES)))
    assert squeezed.outputs == alone.outputs
    assert squeezed.logprobs == alone.logprobs


def test_the_real_model_is_as_steady():
    requests = crowd(49152, 12, 50)[:9]

    together, squeezed = run(smol_folder(), requests), run(smol_folder(), requests, budget=37, blocks=14, swap=3)
    alone = run(smol_folder(), [requests[number] for number in {0, *squeezed.preempted[:1]}], slots=1)

    assert squeezed.preempted
    assert squeezed.outputs == together.outputs
    assert squeezed.logprobs == together.logprobs
    assert alone.logprobs.items() <= together.logprobs.items()
    assert alone.outputs.items() <= together.outputs.items()


def test_a_slot_keeps_nothing_of_its_last_holder(tiny):
    plain = Request((b"", 1), (1, 2, 3), 30, Sampling(258))
    biased = replace(plain, key=(b"", 0), sampling=Sampling(258, logit_bias={5: 100.0}))
    penalised = replace(plain, key=(b"", 2), sampling=Sampling(258, presence_penalty=1e-6))

    history = run(tiny, [biased, plain, penalised], slots=1)

    assert history.outputs[0] == [5] * 30
    assert history.outputs[1] == history.outputs[2] == run(tiny, [plain]).outputs[1]
