"""On a CPU, an answer depends on its request and on nothing else. Log-probabilities are compared bit for bit."""

import random
from dataclasses import replace
from functools import cache

import pytest
from checkpoints import smol_folder
from fake_model import run_to_end

from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.worker.engine import Engine
from ropeway.worker.execution.buckets import decode_buckets
from ropeway.worker.execution.runner import Runner
from ropeway.worker.models.config import read_config
from ropeway.worker.models.llama import Llama
from ropeway.worker.models.weights import Safetensors
from ropeway.worker.scheduling.scheduler import Limits, Scheduler
from ropeway.worker.scheduling.sequence import Request, Sampling

STYLES = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "min_p": 0.01},
    {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    {"temperature": 1.3, "frequency_penalty": 1.0, "logit_bias": {7: 3.0, 9: -100.0}},
]


@cache
def model_of(folder, threads):
    return Llama(read_config(folder), Safetensors(folder), CpuKernels(threads))


def run(folder, requests, seats=33, budget=256, blocks=400, threads=2, depth=1, padded=False):
    limits = Limits(min(seats, budget), budget, blocks, 16)
    runner = Runner(model_of(folder, threads), limits, decode_buckets(limits.max_num_seqs) if padded else ())
    for layer in runner.caches:
        layer.keys.fill_(float("nan"))
        layer.values.fill_(float("nan"))
    return run_to_end(Engine(Scheduler(limits), runner, lambda: 0.0, depth), requests)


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

    alone, together = run(tiny, requests, seats=1), run(tiny, requests, **setting)

    assert together.outputs == alone.outputs
    assert together.logprobs == alone.logprobs


@pytest.mark.parametrize("depth", [1, 2])
def test_preemption_changes_nothing(tiny, depth):
    requests = crowd(258, 20, 120)

    alone, squeezed = run(tiny, requests, seats=1), run(tiny, requests, blocks=24, budget=40, depth=depth)

    assert {number % len(STYLES) for number in squeezed.preempted} == set(range(len(STYLES)))
    assert squeezed.outputs == alone.outputs
    assert squeezed.logprobs == alone.logprobs


def test_the_real_model_is_as_steady():
    requests = crowd(49152, 12, 50)

    together, squeezed = run(smol_folder(), requests), run(smol_folder(), requests, budget=37, blocks=30)
    alone = run(smol_folder(), [requests[number] for number in {0, 1, *squeezed.preempted[:3]}], seats=1)

    assert squeezed.preempted
    assert squeezed.outputs == together.outputs
    assert squeezed.logprobs == together.logprobs
    assert alone.logprobs.items() <= together.logprobs.items()
    assert alone.outputs.items() <= together.outputs.items()


def test_a_seat_keeps_nothing_of_its_last_holder(tiny):
    plain = Request((b"", 1), (1, 2, 3), 30, Sampling(258))
    biased = replace(plain, key=(b"", 0), sampling=Sampling(258, logit_bias={5: 100.0}))
    penalised = replace(plain, key=(b"", 2), sampling=Sampling(258, presence_penalty=1e-6))

    history = run(tiny, [biased, plain, penalised], seats=1)

    assert history.outputs[0] == [5] * 30
    assert history.outputs[1] == history.outputs[2] == run(tiny, [plain]).outputs[1]
