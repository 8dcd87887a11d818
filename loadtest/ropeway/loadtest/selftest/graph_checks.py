"""Checks that batches which are replayed from graphs give the same answers as eager runs."""

import random
import time
from collections.abc import Iterator, Sequence

from torch import Tensor

from ropeway.kernels.interface import BLOCK_TOKENS, Batch
from ropeway.loadtest.selftest import rig
from ropeway.loadtest.selftest.findings import Bench, Check
from ropeway.loadtest.selftest.kernel_checks import STYLES
from ropeway.loadtest.selftest.model_checks import run_to_end
from ropeway.worker.engine import Engine
from ropeway.worker.execution.buckets import decode_buckets
from ropeway.worker.execution.model_runner import ModelRunner
from ropeway.worker.execution.warm_up import warm_up_every_size
from ropeway.worker.loading.weights import RandomWeights
from ropeway.worker.models.config import read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.models.layers.decoder_layer import Cache
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.scheduler import Scheduler

# Requests outnumber the slots, so prefills of many sizes run beside decodes. Nothing is preempted.
_LIMITS = Limits(max_num_seqs=72, max_num_batched_tokens=192, blocks=72 * 12, block_tokens=BLOCK_TOKENS)
_REQUESTS = 120


def check_graphs(bench: Bench) -> Iterator[Check]:
    """Tokens and log-probabilities must be equal bit for bit.

    Without --exact, padding changes the order of sums, so there the eager run is padded too.
    """
    draw = random.Random(0)
    lengths = [(draw.randint(1, 40), draw.randint(1, 30)) for _ in range(_REQUESTS)]
    requests = rig.requests_of(bench.scale.small_model, lengths, *({**style, "top_logprobs": 2} for style in STYLES))
    for mode in ("exact",) if bench.device == "cpu" else ("fast", "exact"):
        exact = mode == "exact"
        replaying, model = _engine(bench, exact=exact, graphs=True, padded=True)
        warm_up_every_size(rig.runner_of(replaying))
        layouts = _watch_prefill_replays(rig.runner_of(replaying), model)
        replayed = run_to_end(replaying, requests).answers
        eager_engine, _ = _engine(bench, exact=exact, graphs=False, padded=not exact)
        eager = run_to_end(eager_engine, requests).answers

        yield Check(f"several graphs with prefill were replayed, {mode}", len(layouts) < 2)
        agreeing = [
            request
            for request in requests
            if replayed[request.key] == eager[request.key] and len(eager[request.key]) == request.max_tokens
        ]
        yield Check(f"graphs give the answers of eager runs, {mode}", len(requests) - len(agreeing))


class _CountingDecoder(Decoder):
    """Counts its forward passes in Python, of which a replay makes none."""

    passes = 0

    def forward(
        self, batch: Batch, caches: Sequence[Cache], out: Tensor | None = None, every_row: Tensor | None = None
    ) -> Tensor:
        self.passes += 1
        return super().forward(batch, caches, out, every_row)


def _engine(bench: Bench, *, exact: bool, graphs: bool, padded: bool) -> tuple[Engine, _CountingDecoder]:
    """This bypasses `start`, which pads only on a GPU and only for graphs."""
    kernels = rig.kernels_of(bench, exact=exact, cuda_graphs=graphs)
    config = read_config(rig.folder_of(bench, bench.scale.small_model))
    model = _CountingDecoder(config, RandomWeights(kernels.device), kernels)
    runner = ModelRunner(model, _LIMITS, decode_buckets(_LIMITS.max_num_seqs) if padded else ())
    return Engine(Scheduler(_LIMITS), runner, time.monotonic, depth=2), model


def _watch_prefill_replays(runner: ModelRunner, model: _CountingDecoder) -> set[object]:
    """Collect the layouts of the batches with prefill that the runner replays from now on."""
    layouts: set[object] = set()
    forward = runner.forward

    def watched(batch: Batch) -> None:
        passes = model.passes
        forward(batch)
        if batch.longest_chunk and model.passes == passes:
            layouts.add(batch.layout())

    runner.forward = watched
    return layouts
