"""From settings and a model folder to a warm engine."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import xxhash

from ropeway.kernels import ARITHMETIC_VERSION
from ropeway.kernels.interface import BLOCK_TOKENS, Kernels, UnsupportedError
from ropeway.worker import host
from ropeway.worker.engine import Engine
from ropeway.worker.execution.buckets import decode_buckets
from ropeway.worker.execution.kv_cache import block_bytes
from ropeway.worker.execution.pool_size import pool_blocks
from ropeway.worker.execution.runner import Runner
from ropeway.worker.models.config import ModelConfig, read_config
from ropeway.worker.models.llama import Llama
from ropeway.worker.models.weights import RandomWeights, Safetensors
from ropeway.worker.scheduling.scheduler import Limits, Scheduler
from ropeway.worker.settings import WorkerSettings

_log = logging.getLogger(__name__)
_DEFAULT_CAPS = {"cpu": (64, 256), "cuda": (256, 8192)}  # Sequences and tokens in an iteration.


@dataclass(frozen=True)
class Worker:
    engine: Engine
    vocab_size: int
    fingerprint: str
    exact: bool
    max_context_tokens: int


def start(folder: Path, settings: WorkerSettings) -> Worker:
    config = read_config(folder)
    kernels = choose_kernels(settings)
    on_gpu = kernels.device.type == "cuda"
    with _phase("Loaded the weights"):
        weights = RandomWeights(kernels.device) if settings.random_weights else Safetensors(folder)
        model = Llama(config, weights, kernels)
    with _phase("Prepared the kernels"):
        limits = _caps(settings, kernels)
        buckets = decode_buckets(limits.max_num_seqs) if on_gpu and settings.cuda_graphs else ()
        limits = replace(limits, blocks=pool_blocks(model, limits, buckets, settings))
        runner = Runner(model, limits, buckets)
        if on_gpu:
            runner.rehearse_every_size()
        else:
            runner.rehearse(prefill_tokens=1)  # A CPU kernel serves every size.
    pool_tokens = limits.blocks * BLOCK_TOKENS
    _log.info(
        "%s: up to %d sequences and %d tokens an iteration; a KV cache of %d tokens (%d MiB)",
        *(kernels.device, limits.max_num_seqs, limits.max_num_batched_tokens),
        *(pool_tokens, limits.blocks * block_bytes(config, kernels) >> 20),
    )
    engine = Engine(Scheduler(limits, settings.priority_ageing), runner, time.monotonic, depth=2 if on_gpu else 1)
    fingerprint = _fingerprint(config, weights.digest(), kernels)
    return Worker(engine, config.vocab_size, fingerprint, kernels.exact, min(config.positions, pool_tokens))


def resolve_device(name: str) -> str:
    """The value of --device as "cpu" or "cuda:N"."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return "cpu"
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise UnsupportedError(f"--device is {name}, but torch sees {torch.cuda.device_count()} GPUs")
    return f"cuda:{index}"


def choose_kernels(settings: WorkerSettings) -> Kernels:
    """Each back end is imported only if chosen: one needs numba, the other Triton."""
    device = torch.device(resolve_device(settings.device))
    if device.type == "cpu":
        from ropeway.kernels.cpu.backend import CpuKernels

        torch.set_num_threads(1)  # torch's idle threads spin, on the cores that the kernels need.
        return CpuKernels(settings.threads or host.cores())

    from ropeway.kernels.cuda.backend import CudaKernels

    torch.cuda.set_device(device)
    return CudaKernels(device, exact=settings.exact, graphs=settings.cuda_graphs)


def _caps(settings: WorkerSettings, kernels: Kernels) -> Limits:
    default_seqs, default_tokens = _DEFAULT_CAPS[kernels.device.type]
    seqs = settings.max_num_seqs or default_seqs
    tokens = settings.max_num_batched_tokens or max(default_tokens, seqs)
    return Limits(min(seqs, tokens), tokens, blocks=1, block_tokens=BLOCK_TOKENS)


def _fingerprint(config: ModelConfig, weights: str, kernels: Kernels) -> str:
    """Everything that the tokens depend on."""
    arithmetic = [kernels.name, kernels.exact, ARITHMETIC_VERSION]
    if kernels.device.type == "cuda" and kernels.exact:  # Other workers promise nothing, so their chips may differ.
        import triton

        arithmetic += [torch.cuda.get_device_capability(), triton.__version__]
    return xxhash.xxh3_128_hexdigest(repr((config, weights, arithmetic)).encode())


@contextmanager
def _phase(name: str) -> Iterator[None]:
    began = time.monotonic()
    yield
    _log.info("%s in %.1f s", name, time.monotonic() - began)
