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
from ropeway.worker.execution.kv_cache import block_bytes
from ropeway.worker.execution.runner import Runner
from ropeway.worker.models.config import ModelConfig, read_config
from ropeway.worker.models.llama import Llama
from ropeway.worker.models.weights import Safetensors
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
    with _phase("Loaded the weights"):
        weights = Safetensors(folder)
        model = Llama(config, weights, kernels)
    with _phase("Prepared the kernels"):
        limits = _caps(settings, kernels)
        limits = replace(limits, blocks=_pool_blocks(model, limits, settings))
        runner = Runner(model, limits)
        runner.rehearse(decodes=0, chunks=[1])
        runner.rehearse(decodes=1, chunks=[])
    pool_tokens = limits.blocks * BLOCK_TOKENS
    _log.info(
        "%s: up to %d sequences and %d tokens an iteration; a KV cache of %d tokens (%d MiB)",
        *(kernels.device, limits.max_num_seqs, limits.max_num_batched_tokens),
        *(pool_tokens, limits.blocks * block_bytes(config, kernels) >> 20),
    )
    engine = Engine(Scheduler(limits), runner, time.monotonic)
    fingerprint = _fingerprint(config, weights.digest(), kernels)
    return Worker(engine, config.vocab_size, fingerprint, kernels.exact, min(config.positions, pool_tokens))


def choose_kernels(settings: WorkerSettings) -> Kernels:
    """Each back end is imported only if chosen: one needs numba, the other Triton."""
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        from ropeway.kernels.cpu.backend import CpuKernels

        torch.set_num_threads(1)  # torch's idle threads spin, on the cores that the kernels need.
        return CpuKernels(settings.threads or host.cores())

    index = int(settings.device.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise UnsupportedError(f"--device is {settings.device}, but torch sees {torch.cuda.device_count()} GPUs")
    if torch.cuda.get_device_capability(index) < (8, 0):
        raise UnsupportedError(f"{torch.cuda.get_device_name(index)} has no bfloat16: compute capability 8.0 is needed")
    from ropeway.kernels.cuda.backend import CudaKernels

    torch.cuda.set_device(index)
    return CudaKernels(torch.device("cuda", index), exact=settings.exact)


def _caps(settings: WorkerSettings, kernels: Kernels) -> Limits:
    default_seqs, default_tokens = _DEFAULT_CAPS[kernels.device.type]
    seqs = settings.max_num_seqs or default_seqs
    tokens = settings.max_num_batched_tokens or max(default_tokens, seqs)
    return Limits(min(seqs, tokens), tokens, blocks=1, block_tokens=BLOCK_TOKENS)


def _pool_blocks(model: Llama, limits: Limits, settings: WorkerSettings) -> int:
    size = block_bytes(model.config, model.kernels)
    if model.kernels.device.type == "cuda":
        free, flag = _free_gpu_memory(model, limits), "--gpu-memory-utilization"
        share = free - int(torch.cuda.mem_get_info()[1] * (1 - settings.gpu_memory_utilization))
    else:
        free, flag = host.free_memory(), "--cpu-memory-utilization"
        share = int(free * settings.cpu_memory_utilization)
    if settings.kv_cache_tokens:
        blocks = -(-settings.kv_cache_tokens // BLOCK_TOKENS)
        if blocks * size > free:
            room = max(0, free) // size * BLOCK_TOKENS
            raise UnsupportedError(f"--kv-cache-tokens is {settings.kv_cache_tokens}, but free memory holds {room}")
        return blocks
    if share < size:
        raise UnsupportedError(f"no memory is left for the KV cache: raise {flag}, or lower --max-num-batched-tokens")
    return min(share // size, limits.max_num_seqs * -(-model.config.positions // BLOCK_TOKENS))


def _free_gpu_memory(model: Llama, limits: Limits) -> int:
    """What is free while the largest iteration's memory is held."""
    torch.cuda.empty_cache()
    runner = Runner(model, limits)
    each, extra = divmod(limits.max_num_batched_tokens, limits.max_num_seqs)
    runner.rehearse(0, [min(each + (seat < extra), model.config.positions) for seat in range(limits.max_num_seqs)])
    runner.rehearse(limits.max_num_seqs, [])
    free, _ = torch.cuda.mem_get_info()
    del runner
    torch.cuda.empty_cache()
    return free


def _fingerprint(config: ModelConfig, weights: str, kernels: Kernels) -> str:
    """Everything that the tokens depend on."""
    arithmetic = [kernels.name, kernels.exact, ARITHMETIC_VERSION]
    if kernels.device.type == "cuda":
        import triton

        arithmetic += [torch.cuda.get_device_capability(), triton.__version__]
    return xxhash.xxh3_128_hexdigest(repr((config, weights, arithmetic)).encode())


@contextmanager
def _phase(name: str) -> Iterator[None]:
    began = time.monotonic()
    yield
    _log.info("%s in %.1f s", name, time.monotonic() - began)
