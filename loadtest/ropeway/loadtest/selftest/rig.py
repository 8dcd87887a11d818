"""What the steps share: real workers on random weights, requests for them, and a clock that follows the device."""

import gc
import json
import random
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from ropeway.kernels.interface import BLOCK_TOKENS, Kernels
from ropeway.loadtest.selftest.findings import Bench
from ropeway.worker.engine import Engine
from ropeway.worker.execution.model_runner import ModelRunner
from ropeway.worker.scheduling.sequence import Key, Request, Sampling
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.backends import choose_kernels
from ropeway.worker.startup.start import start

Mark = Any


def kernels_of(bench: Bench, **settings: Any) -> Kernels:
    return choose_kernels(WorkerSettings(device=bench.device, **settings))


def eight_bit_caches(bench: Bench) -> list[str]:
    """The values of `--kv-dtype` that this device has, besides its own."""
    has_fp8 = bench.device != "cpu" and torch.cuda.get_device_capability(bench.device) >= (8, 9)
    return ["int8", "fp8"] if has_fp8 else ["int8"]


def folder_of(bench: Bench, config: dict[str, Any]) -> Path:
    (bench.scratch / "config.json").write_text(json.dumps(config))
    return bench.scratch


def engine_of(bench: Bench, config: dict[str, Any], **settings: Any) -> Engine:
    """Started just as `ropeway worker` starts it. A fallback fails the step, which would otherwise test that."""
    gc.collect()  # The last one may hold most of the GPU, and new weights must not be carved out of its pool.
    torch.cuda.empty_cache()
    settings.setdefault("kv_host_gib", 0)  # Pinning a GPU's default tier would take seconds in every step.
    worker = start(folder_of(bench, config), WorkerSettings(bench.device, random_weights=True, **settings))
    if worker.fallbacks:
        raise RuntimeError(f"these failed their check at the start: {', '.join(worker.fallbacks)}")
    return worker.engine


def runner_of(engine: Engine) -> ModelRunner:
    assert isinstance(engine.runner, ModelRunner)
    return engine.runner


def requests_of(config: dict[str, Any], lengths: Iterable[tuple[int, int]], *styles: dict[str, Any]) -> list[Request]:
    """Random prompts, for pairs of prompt and output lengths. Styles of sampling are dealt in turn."""
    draw, vocab = random.Random(0), config["vocab_size"]
    return [
        Request(
            key=Key(b"", number),
            prompt=tuple(draw.choices(range(vocab), k=prompt)),
            max_tokens=output,
            sampling=Sampling(vocab, seed=number, **(styles[number % len(styles)] if styles else {})),
        )
        for number, (prompt, output) in enumerate(lengths)
    ]


def uniform_lengths(mean: int, requests: int) -> list[tuple[int, int]]:
    """Return prompt and output lengths that are uniform from half the mean to one and a half times it."""
    draw = random.Random(0)
    return [(draw.randint(mean // 2, mean * 3 // 2), draw.randint(mean // 2, mean * 3 // 2)) for _ in range(requests)]


def clear(engine: Engine) -> None:
    for key in engine.scheduler:
        engine.scheduler.cancel(key)


def fill(
    engine: Engine, config: dict[str, Any], sequences: int, prompt: int, iterations: int, *styles: dict[str, Any]
) -> None:
    """Leave that many sequences decoding, able to go on for `iterations`. Their blocks fill at different times."""
    clear(engine)
    for request in requests_of(
        config, [(prompt + n % BLOCK_TOKENS, iterations + 50) for n in range(sequences)], *styles
    ):
        engine.scheduler.submit(request)
    while engine.scheduler.load().queued_tokens:
        engine.step()
    seconds_to_step(engine, 3)


def seconds_to_step(engine: Engine, iterations: int) -> float:
    began = time.perf_counter()
    for _ in range(iterations):
        engine.step()
    return time.perf_counter() - began


def mark(device: str) -> Mark:
    """The moment at which the device gets to this point."""
    if device == "cpu":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def seconds_between(first: Mark, second: Mark) -> float:
    if isinstance(first, float):
        return float(second - first)
    second.synchronize()
    return float(first.elapsed_time(second)) / 1000


def median_seconds(bench: Bench, work: Callable[[], object], rounds: int = 5) -> float:
    """For one call. Each round's first call is untimed, and gives the host a head start on the device."""
    device, calls, times = bench.device, bench.scale.calls, []
    for _ in range(rounds):
        work()
        began = mark(device)
        for _ in range(calls):
            work()
        times.append(seconds_between(began, mark(device)) / calls)
    return statistics.median(times)
