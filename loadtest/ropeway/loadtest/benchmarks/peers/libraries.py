"""The contenders that are libraries, so that no server's cost is in their figures."""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ropeway.loadtest.benchmarks.peers.work import Lengths, Run, Score
from ropeway.loadtest.target import TargetError


@contextmanager
def openvino(gguf: Path, threads: int) -> Iterator[Run]:
    import openvino_genai as genai
    from openvino import Tensor

    scheduling = genai.SchedulerConfig()
    scheduling.cache_size, scheduling.enable_prefix_caching = 2, False
    pipeline = genai.ContinuousBatchingPipeline(str(gguf), scheduling, "CPU", {"INFERENCE_NUM_THREADS": threads})

    def run(work: Lengths) -> Score:
        rows, clients = work.rows, work.clients
        waiting = list(enumerate(rows))[::-1]
        live: dict[int, Any] = {}
        times: list[list[float]] = [[] for _ in rows]
        began = time.perf_counter()
        while waiting or live:
            while waiting and len(live) < clients:
                number, (prompt, output) = waiting.pop()
                config = genai.GenerationConfig(max_new_tokens=output, ignore_eos=True)
                live[number] = pipeline.add_request(number, Tensor(np.array([_prompt(prompt)])), config)
            pipeline.step()
            for number, handle in list(live.items()):
                while handle.can_read():
                    times[number] += [
                        time.perf_counter() for each in handle.read().values() for _ in each.generated_ids
                    ]
                if handle.get_status() != genai.GenerationStatus.RUNNING:
                    del live[number]
        if [len(each) for each in times] != [output for _, output in rows]:
            raise TargetError("OpenVINO gave answers of other lengths than it was asked for")
        gaps = [later - earlier for each in times for earlier, later in pairwise(each)]
        return Score(work.output_tokens, time.perf_counter() - began, float(np.percentile(gaps, 99)))

    run(Lengths([(32, 8)] * 4, 4))
    yield run


@contextmanager
def transformers(model: str, threads: int) -> Iterator[Run]:
    """`generate` in float32, on padded batches. Only the tokens that were asked for count."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    network: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def run(work: Lengths) -> Score:
        rows, clients = work.rows, work.clients
        began = time.perf_counter()
        for first in range(0, len(rows), clients):
            prompts, outputs = zip(*rows[first : first + clients], strict=True)
            ids = torch.tensor([[0] * (max(prompts) - length) + _prompt(length) for length in prompts])
            length = {"min_new_tokens": max(outputs), "max_new_tokens": max(outputs)}
            network.generate(ids, attention_mask=(ids > 0).long(), do_sample=False, pad_token_id=0, **length)
        return Score(work.output_tokens, time.perf_counter() - began, None)

    run(Lengths([(32, 4)], 1))
    yield run


def _prompt(tokens: int) -> list[int]:
    return random.choices(range(1000, 30_000), k=tokens)
