"""What is compared. Each is started once, and then runs a list of lengths whenever its turn comes."""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ropeway.loadtest.launch import llama_cpp_served, served
from ropeway.loadtest.target import TargetError

Rows = Sequence[tuple[int, int]]  # Prompt and output tokens.


@dataclass(frozen=True)
class Score:
    tokens_per_second: float
    gap_p99: float | None


Contender = Callable[[Rows, int], Score]


@contextmanager
def ropeway(model: str, flags: Sequence[str]) -> Iterator[Contender]:
    with served(model, flags) as address:
        yield lambda rows, clients: _load_test(address, rows, clients)


@contextmanager
def llama_cpp(program: Path, gguf: Path, flags: Sequence[str]) -> Iterator[Contender]:
    with llama_cpp_served(program, gguf, flags) as address:
        yield lambda rows, clients: _load_test(f"http://{address}", rows, clients)


@contextmanager
def openvino(gguf: Path, threads: int) -> Iterator[Contender]:
    """A library, so no server's cost is in its figure."""
    import openvino_genai as genai
    from openvino import Tensor

    scheduling = genai.SchedulerConfig()
    scheduling.cache_size, scheduling.enable_prefix_caching = 2, False
    pipeline = genai.ContinuousBatchingPipeline(str(gguf), scheduling, "CPU", {"INFERENCE_NUM_THREADS": threads})

    def run(rows: Rows, clients: int) -> Score:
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
        return Score(sum(map(len, times)) / (time.perf_counter() - began), float(np.percentile(gaps, 99)))

    run([(32, 8)] * 4, 4)
    yield run


@contextmanager
def transformers(model: str, threads: int) -> Iterator[Contender]:
    """`generate` in float32, on padded batches. Only the tokens that were asked for count."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    network: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def run(rows: Rows, clients: int) -> Score:
        began = time.perf_counter()
        for first in range(0, len(rows), clients):
            prompts, outputs = zip(*rows[first : first + clients], strict=True)
            ids = torch.tensor([[0] * (max(prompts) - length) + _prompt(length) for length in prompts])
            length = {"min_new_tokens": max(outputs), "max_new_tokens": max(outputs)}
            network.generate(ids, attention_mask=(ids > 0).long(), do_sample=False, pad_token_id=0, **length)
        return Score(sum(output for _, output in rows) / (time.perf_counter() - began), None)

    run([(32, 4)], 1)
    yield run


def _prompt(tokens: int) -> list[int]:
    return random.choices(range(1000, 30_000), k=tokens)


def _load_test(target: str, rows: Rows, clients: int) -> Score:
    with tempfile.TemporaryDirectory() as folder:
        lengths, results = Path(folder, "lengths.csv"), Path(folder, "results.json")
        lengths.write_text("prompt_tokens,output_tokens\n" + "".join(f"{p},{o}\n" for p, o in rows))
        command = [sys.executable, "-P", "-m", "ropeway.cli", "loadtest", f"--target={target}", "--repeats=1"]
        command += [f"--workload={lengths}", f"--clients={clients}", f"--json={results}", "--timeout=3600"]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise TargetError(f"the load test of {target} failed:\n{done.stdout}{done.stderr}")
        summary = json.loads(results.read_text())["targets"][0]["summary"]
    return Score(summary["output_tokens_per_second"], summary["inter_token_seconds"]["p99"])
