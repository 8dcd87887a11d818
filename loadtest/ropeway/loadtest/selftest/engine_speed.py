"""The engine's speed on the wall clock, from submit to commit. No router or socket takes part."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from ropeway.kernels.interface import BLOCK_TOKENS, Batch, SampleBatch
from ropeway.kernels.sampling import Sampled
from ropeway.loadtest.selftest import rig
from ropeway.loadtest.selftest.findings import Bench, Figure
from ropeway.loadtest.selftest.scales import SMALL
from ropeway.worker.engine import Engine
from ropeway.worker.execution.buckets import decode_buckets
from ropeway.worker.execution.model_runner import ModelRunner
from ropeway.worker.loading.weights import RandomWeights
from ropeway.worker.models.config import read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.scheduler import Scheduler

_START = """
import logging, pathlib, sys
logging.basicConfig(format="        %(message)s", level=logging.INFO)
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.start import start
start(pathlib.Path(sys.argv[1]), WorkerSettings(sys.argv[2], random_weights=True))
print("ready", flush=True)
"""


def time_large_model(bench: Bench) -> Iterator[Figure]:
    config = bench.scale.large_model
    engine = rig.engine_of(bench, config, max_num_seqs=bench.scale.slots)
    yield Figure("one stream, large model", 1000 * (gap := _one_stream(bench, engine, config)), "ms a token")
    yield Figure("throughput, large model", rate := _throughput(bench, engine, config), "output tokens/s")
    yield _idle("idle between decodes, large model", bench, engine, config)

    del engine
    engine = rig.engine_of(bench, config, max_num_seqs=bench.scale.slots, exact=True)
    exact_gap, exact_rate = _one_stream(bench, engine, config), _throughput(bench, engine, config)
    yield Figure("cost of --exact in one stream", 100 * (1 - gap / exact_gap), "%", {"ms_a_token": 1000 * exact_gap})
    yield Figure("cost of --exact in throughput", 100 * (1 - exact_rate / rate), "%", {"tokens_a_second": exact_rate})


def time_int8_weights(bench: Bench) -> Iterator[Figure]:
    """The first two figures of `time_large_model`, to compare with them."""
    config = bench.scale.large_model
    engine = rig.engine_of(bench, config, max_num_seqs=bench.scale.slots, quantize="int8")
    yield Figure("one stream, large model, int8 weights", 1000 * _one_stream(bench, engine, config), "ms a token")
    yield Figure("throughput, large model, int8 weights", _throughput(bench, engine, config), "output tokens/s")


def time_int4_and_fp8(bench: Bench) -> Iterator[Figure]:
    """Each format where it should gain most, against 16 bits in the same process."""
    config = bench.scale.large_model
    engine = rig.engine_of(bench, config, max_num_seqs=bench.scale.slots)
    gap, rate = _one_stream(bench, engine, config), _throughput(bench, engine, config)
    del engine
    own_gap = _one_stream(bench, rig.engine_of(bench, config, max_num_seqs=1, quantize="int4"), config)
    yield Figure("gain of int4 in one stream", gap / own_gap, "times", {"ms_a_token": 1000 * own_gap})
    engine = rig.engine_of(bench, config, max_num_seqs=bench.scale.slots, quantize="fp8")
    own_rate = _throughput(bench, engine, config)
    yield Figure("gain of fp8 in throughput", own_rate / rate, "times", {"tokens_a_second": own_rate})


def time_small_model(bench: Bench) -> Iterator[Figure]:
    config = bench.scale.small_model
    engine = rig.engine_of(bench, config, max_num_seqs=bench.scale.crowd)
    yield Figure("one stream, small model", 1 / _one_stream(bench, engine, config), "tokens/s")
    gap = _one_stream(bench, engine, config, {"temperature": 1.0, "top_p": 0.9})
    yield Figure("one stream under top-p, small model", 1 / gap, "tokens/s, on flat logits: the sampler's worst case")
    yield _idle("idle between decodes, small model", bench, engine, config)


def time_start(bench: Bench) -> Iterator[Figure]:
    """A new process, from its launch. The first start leaves its kernels in the disk cache for the second."""
    command = [sys.executable, "-P", "-c", _START, str(rig.folder_of(bench, bench.scale.small_model)), bench.device]
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            if "ready\n" not in (process.stdout or ()):
                raise RuntimeError("the worker did not start")
            seconds.append(time.perf_counter() - began)
    yield Figure("start to ready, small model", seconds[1], "s", {"first_start_seconds": seconds[0]})


def time_host(bench: Bench) -> Iterator[Figure]:
    """Planning, batch building and commit, in the GPU's loop, around a model that does nothing."""
    config, slots = SMALL.small_model | {"max_position_embeddings": 131_072}, 256
    kernels = rig.kernels_of(bench)
    model = Decoder(read_config(rig.folder_of(bench, config)), RandomWeights(kernels.device), kernels)
    limits, nothing = Limits(slots, 8192, slots * 64, BLOCK_TOKENS), Sampled.allocate(slots, kernels.device)
    nothing.tokens.zero_()
    runner = ModelRunner(model, limits, decode_buckets(slots))
    runner.forward = lambda batch: None
    runner.sample = lambda samples: nothing
    engine = Engine(Scheduler(limits), runner, time.monotonic, depth=2)
    rig.fill(engine, config, slots, 200, iterations=5 * bench.scale.iterations)
    times = [rig.seconds_to_step(engine, 1) for _ in range(5 * bench.scale.iterations)]
    detail = {"p99_ms": 1000 * statistics.quantiles(times, n=100)[-1]}
    yield Figure("host time for 256 decodes", 1000 * statistics.median(times), "ms an iteration", detail)


def _one_stream(bench: Bench, engine: Engine, config: dict[str, Any], *styles: dict[str, Any]) -> float:
    rig.fill(engine, config, 1, bench.scale.mean_length, 3 * bench.scale.iterations, *styles)
    return (
        statistics.median(rig.seconds_to_step(engine, bench.scale.iterations) for _ in range(3))
        / bench.scale.iterations
    )


def _throughput(bench: Bench, engine: Engine, config: dict[str, Any]) -> float:
    """All requests arrive at once."""
    lengths = rig.uniform_lengths(bench.scale.mean_length, bench.scale.requests)
    requests, tokens = rig.requests_of(config, lengths), 0
    rig.clear(engine)
    began = time.perf_counter()
    for request in requests:
        engine.scheduler.submit(request)
    while not engine.idle:
        if report := engine.step():
            tokens += len(report.progress.outputs.token_ids)
    if tokens != sum(output for _, output in lengths):
        raise RuntimeError("some requests failed")
    return tokens / (time.perf_counter() - began)


def _idle(name: str, bench: Bench, engine: Engine, config: dict[str, Any]) -> Figure:
    """The share of the device's time outside the model's step. Copies in and out count as idle.

    A wait for the step's own launch would hide inside it, so the last one is also timed back to back, to compare.
    """
    rig.fill(engine, config, bench.scale.crowd, bench.scale.mean_length, bench.scale.iterations)
    runner = rig.runner_of(engine)
    forward, sample = runner.forward, runner.sample
    starts, ends, batches, sample_batches = [], [], [], []

    def marked_forward(batch: Batch) -> None:
        batches.append(batch)
        starts.append(rig.mark(bench.device))
        forward(batch)

    def marked_sample(samples: SampleBatch) -> Sampled:
        sampled = sample(samples)
        ends.append(rig.mark(bench.device))
        sample_batches.append(samples)
        return sampled

    def last_step() -> None:
        forward(batches[-1])
        sample(sample_batches[-1])

    runner.forward, runner.sample = marked_forward, marked_sample
    rig.seconds_to_step(engine, bench.scale.iterations)
    runner.forward, runner.sample = forward, sample
    busy = [rig.seconds_between(start, end) for start, end in zip(starts, ends, strict=True)]
    whole = rig.seconds_between(starts[0], ends[-1])
    alone = rig.median_seconds(bench, last_step)
    return Figure(
        name, 100 * (1 - sum(busy) / whole), "%", {"last_step_seconds": busy[-1], "back_to_back_seconds": alone}
    )
