"""Starts a worker: its ranks, and the engine that serves them."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import torch

from ropeway.kernels.interface import BLOCK_TOKENS, Kernels, UnsupportedError
from ropeway.telemetry.logs import phase
from ropeway.worker import host
from ropeway.worker.adapters.sources import FOLDERS_ONLY, Finder
from ropeway.worker.engine import Engine
from ropeway.worker.grammars.masks import GrammarMasks, grammar_threads
from ropeway.worker.models.config import read_config
from ropeway.worker.models.pooling_config import read_pooling_config
from ropeway.worker.models.split import check_size
from ropeway.worker.parallel.followers import Assignment, Followers
from ropeway.worker.parallel.steps import BroadcastingRunner
from ropeway.worker.scheduling.transfers import FinishedTransfers
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.speculation.draft_model import DraftModel
from ropeway.worker.speculation.head_drafter import Guesser, HeadDrafter
from ropeway.worker.speculation.speculator import Drafter
from ropeway.worker.startup import process_group
from ropeway.worker.startup.engine_setup import build_engine
from ropeway.worker.startup.fingerprint import pooling_fingerprint
from ropeway.worker.startup.pooling import PreparedPooling, prepare_pooling
from ropeway.worker.startup.preparation import Prepared, prepare
from ropeway.worker.startup.tier_setup import start_mover

if TYPE_CHECKING:
    from ropeway.worker.adapters.registry import Registry

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Worker:
    engine: Engine
    masks: GrammarMasks  # The engine's. The transport adds each request's matcher to them.
    vocab_size: int
    fingerprint: str
    exact: bool
    max_context_tokens: int
    memory: Callable[[], tuple[int, int]] = host.memory  # Bytes in use on its device, and the limit.
    adapters: "Registry | None" = None
    fallbacks: Mapping[str, str] = field(default_factory=dict)  # What replaces each kernel that failed its check.
    task: Literal["generate", "embed", "score"] = "generate"
    width: int = 0  # The floats in the result of one input, if the model embeds or scores.


def start(folder: Path, settings: WorkerSettings, finder: Finder = FOLDERS_ONLY) -> Worker:
    """With tensor parallelism this process becomes rank 0, and ends if any other rank does."""
    if conflict := settings.conflict():
        raise UnsupportedError(conflict)
    if pooling_config := read_pooling_config(folder):
        return _pooling_worker(prepare_pooling(pooling_config, settings))
    if settings.tensor_parallel_size == 1:
        return worker_of(prepare(folder, settings, finder=finder))

    check_size(read_config(folder), settings.tensor_parallel_size)
    own, *others = process_group.settings_by_rank(settings)
    with phase(f"Started {settings.tensor_parallel_size} ranks"):
        store = process_group.serve_store()
        assignments = [Assignment(rank, folder, each, store.port) for rank, each in enumerate(others, 1)]
        followers = Followers(assignments, settings.stall_timeout)
        ranks = process_group.join(store, 0, own, followers.deadline)
    worker = worker_of(prepare(folder, own, ranks, finder), followers.connections, followers.finished)
    return replace(worker, memory=partial(_with_followers, followers)) if own.device == "cpu" else worker


def worker_of(
    prepared: Prepared, followers: Sequence[Connection] = (), finished: FinishedTransfers | None = None
) -> Worker:
    """With followers, `finished` is where their transfers are reported."""
    runner, settings, model = prepared.runner, prepared.settings, prepared.model
    limits, kernels = runner.limits, model.kernels
    _log_sizes(prepared)
    adapters = None
    if prepared.adapters and runner.adapters:
        from ropeway.worker.adapters.registry import Registry  # The self-test runs where its imports are missing.

        adapters = Registry(prepared.adapters, runner.adapters)
        prepared.adapters.start()
    launcher = BroadcastingRunner(runner, followers) if followers else runner
    depth = _depth(kernels)
    masks = GrammarMasks(grammar_threads())
    finished = finished or FinishedTransfers()
    folder_name = start_mover(prepared, finished.add)
    drafter = drafter_of(prepared, launcher)
    engine = build_engine(limits, settings, launcher, time.monotonic, depth, drafter, masks, finished=finished)
    if holdings := engine.scheduler.holdings:
        holdings.folder = folder_name
    return Worker(
        engine,
        masks,
        model.config.vocab_size,
        prepared.fingerprint,
        kernels.exact,
        prepared.max_context_tokens,
        _memory_reader(kernels),
        adapters,
        prepared.fallbacks,
    )


def _pooling_worker(prepared: PreparedPooling) -> Worker:
    model, kernels = prepared.model, prepared.model.kernels
    return Worker(
        Engine(prepared.scheduler, prepared.runner, time.monotonic, _depth(kernels)),
        GrammarMasks(grammar_threads()),  # No request is let in that would need them.
        model.vocab_size,
        pooling_fingerprint(model),
        kernels.exact,
        prepared.max_context_tokens,
        _memory_reader(kernels),
        fallbacks=prepared.fallbacks,
        task=model.pipeline.task,
        width=model.pipeline.head.width,
    )


def _depth(kernels: Kernels) -> int:
    return 2 if kernels.device.type == "cuda" else 1


def _memory_reader(kernels: Kernels) -> Callable[[], tuple[int, int]]:
    return partial(_gpu_memory, kernels.device) if kernels.device.type == "cuda" else host.memory


def drafter_of(prepared: Prepared, launcher: Guesser, clock: Callable[[], float] = time.monotonic) -> Drafter | None:
    """Return the drafter that runs a model, if the worker has one. `launcher` reaches every rank."""
    prefix_cache = prepared.settings.prefix_cache
    if prepared.model.head:
        return HeadDrafter(launcher, prepared.model.max_positions, clock, keep_answers=prefix_cache)
    if prepared.draft is None:
        return None
    model, runner = prepared.draft
    return DraftModel(runner, runner.limits, model.config.vocab_size, model.max_positions, clock, prefix_cache)


def _log_sizes(prepared: Prepared) -> None:
    limits, kernels = prepared.runner.limits, prepared.model.kernels
    _log.info(
        "%s: up to %d sequences and %d tokens an iteration; a KV cache of %d tokens (%d MiB)",
        kernels.device,
        limits.max_num_seqs,
        limits.token_budget,
        limits.pool_tokens,
        limits.blocks * limits.block_bytes(kernels.kv_dtype.itemsize) >> 20,
    )
    if limits.snapshots:
        _log.info("There is room for %d snapshots of recurrent state", limits.snapshots)
    if prepared.settings.preemption == "swap":
        _log.info("The host's pool holds %d swapped tokens", limits.swap_blocks * BLOCK_TOKENS)
    if limits.tiers and limits.tiers.keeps_evicted:
        groups = sum(group.pool == 0 for group in limits.groups)
        _log.info("The host keeps %d evicted tokens", limits.tiers.host_blocks[0] // groups * BLOCK_TOKENS)
    if limits.max_loras:
        _log.info("The device has %.1f MiB for adapters", limits.lora_elements * kernels.lora_dtype.itemsize / 2**20)


def _with_followers(followers: Followers) -> tuple[int, int]:
    used, limit = host.memory()
    return used + followers.resident_bytes(), limit


def _gpu_memory(device: torch.device) -> tuple[int, int]:
    free, total = torch.cuda.mem_get_info(device)
    return total - free, total
