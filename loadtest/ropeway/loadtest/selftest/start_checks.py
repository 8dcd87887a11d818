"""What a worker checks as it starts: its kernels, at the large model's shapes, and the collectives of two ranks."""

import time
from collections.abc import Iterator

import torch

from ropeway.kernels.interface import BLOCK_TOKENS
from ropeway.loadtest.selftest import model_checks, rig
from ropeway.loadtest.selftest.findings import Bench, Check, Figure
from ropeway.loadtest.selftest.kernel_checks import STYLES
from ropeway.worker.loading.weights import RandomWeights
from ropeway.worker.models.config import read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.kernel_check import check_kernels
from ropeway.worker.startup.limits import Device, batch_limits


def time_kernel_check(bench: Bench) -> Iterator[Check | Figure]:
    """The first run compiles the kernels. Every layer makes the same calls, so two layers stand for them all."""
    kernels = rig.kernels_of(bench)
    config = read_config(rig.folder_of(bench, bench.scale.large_model | {"num_hidden_layers": 2}))
    model = Decoder(config, RandomWeights(kernels.device), kernels)
    settings = WorkerSettings(max_num_seqs=bench.scale.slots)
    limits = batch_limits(settings, Device(kernels.device.type, BLOCK_TOKENS), config)
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        fallbacks = check_kernels(model, limits)
        seconds.append(time.perf_counter() - began)
        if fallbacks:
            break
    yield Check("kernels that fell back, large model", len(fallbacks))
    yield Figure("the kernel check, large model", seconds[-1], "s", {"first_seconds": seconds[0]})


def check_two_ranks(bench: Bench) -> Iterator[Check]:
    """NCCL, eager and in graphs, and symmetric memory if there is any. A CPU uses gloo, and a lone GPU skips it."""
    device, config = torch.device(bench.device), bench.scale.small_model
    if device.type == "cuda" and torch.cuda.device_count() < device.index + 2:
        return
    requests = rig.requests_of(config, [(150, 20), (1, 30), (40, 10)], *({**s, "top_logprobs": 10} for s in STYLES))
    engine = rig.engine_of(bench, config, tensor_parallel_size=2, **model_checks.SQUEEZED)
    answers = model_checks.run_to_end(engine, requests).answers
    error = model_checks.largest_error(bench, config, requests, answers)
    yield Check("whole model on two ranks", error, model_checks.TOLERANCE[device.type])
