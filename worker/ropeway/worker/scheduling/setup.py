"""Builds a scheduler from a worker's settings."""

from ropeway.worker.scheduling.adapter_policy import AdapterPolicy
from ropeway.worker.scheduling.batch_policy import BatchPolicy, WholeBatchPolicy
from ropeway.worker.scheduling.latency_controller import LatencyController
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.scheduler import Scheduler
from ropeway.worker.settings import WorkerSettings

_DEFAULT_CAPS = {"cpu": (64, 256), "cuda": (256, 8192)}  # Sequences and tokens in an iteration.
# A GPU with this much memory has room in its KV pool for twice the sequences, which would otherwise wait for a slot.
_LARGE_GPU_BYTES = 70 << 30
_LARGE_GPU_SEQS = 512


def caps(settings: WorkerSettings, device_type: str, block_tokens: int, gpu_bytes: float = 0) -> Limits:
    """Choose the limits on an iteration. The pool's size depends on them, so the result has one block for now."""
    default_seqs, default_tokens = _DEFAULT_CAPS[device_type]
    if gpu_bytes >= _LARGE_GPU_BYTES:
        default_seqs = _LARGE_GPU_SEQS
    seqs = settings.max_num_seqs or default_seqs
    tokens = settings.max_num_batched_tokens or max(default_tokens, seqs)
    return Limits(min(seqs, tokens), tokens, blocks=1, block_tokens=block_tokens)


def scheduler_for(limits: Limits, settings: WorkerSettings) -> Scheduler:
    return Scheduler(limits, settings.priority_ageing, settings.prefix_cache, policy_within(limits, settings))


def policy_within(limits: Limits, settings: WorkerSettings) -> BatchPolicy:
    policy = batch_policy_for(settings)
    return AdapterPolicy(policy, limits) if limits.max_loras else policy


def batch_policy_for(settings: WorkerSettings) -> BatchPolicy:
    if settings.batching == "static":
        # Static batching runs a partial batch only so that no request waits for ever.
        return WholeBatchPolicy(max_delay=30.0, max_quiet=2.0)
    if settings.batching == "dynamic":
        return WholeBatchPolicy(max_delay=settings.max_batch_delay_ms / 1000)
    if settings.target_itl_ms:
        return LatencyController(settings.target_itl_ms / 1000)
    return BatchPolicy()
