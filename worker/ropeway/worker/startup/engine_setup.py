"""Builds an engine, whole, for the server, the simulator and the tests. It needs no torch."""

import math
import time
from collections.abc import Callable

from ropeway.worker.engine import Engine, Runner
from ropeway.worker.grammars.masks import GrammarMasks
from ropeway.worker.scheduling.adapter_policy import AdapterPolicy
from ropeway.worker.scheduling.batch_policy import BatchPolicy, WholeBatchPolicy
from ropeway.worker.scheduling.latency_controller import LatencyController
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.scheduler import Scheduler
from ropeway.worker.scheduling.transfers import FinishedTransfers
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.speculation.branches import Branches
from ropeway.worker.speculation.lookup import Lookup
from ropeway.worker.speculation.pacing import SearchPacing
from ropeway.worker.speculation.speculator import Drafter, Speculator


def build_engine(
    limits: Limits,
    settings: WorkerSettings,
    runner: Runner,
    clock: Callable[[], float] = time.monotonic,
    depth: int = 1,
    drafter: Drafter | None = None,
    masks: GrammarMasks | None = None,
    policy: BatchPolicy | None = None,
    finished: FinishedTransfers | None = None,
) -> Engine:
    """Without a `drafter`, any guesses come from lookup. Without a `policy`, the settings choose one."""
    speculator = None
    if limits.max_draft_rows:
        target_seconds = settings.target_itl_ms / 1000 if settings.target_itl_ms else math.inf
        branches = Branches(limits) if limits.branch_slots else None
        pacing = None if drafter else SearchPacing()  # A drafter with a model weighs its own time.
        drafter = drafter or Lookup(keep_answers=settings.prefix_cache)
        speculator = Speculator(drafter, masks, target_seconds, branches, pacing)
    policy = policy or batch_policy_for(settings)
    if limits.max_loras:
        policy = AdapterPolicy(policy, limits)
    paused = None if masks is None else masks.paused
    scheduler = Scheduler(limits, settings.priority_ageing, settings.prefix_cache, policy, speculator, paused, finished)
    return Engine(scheduler, runner, clock, depth, masks)


def batch_policy_for(settings: WorkerSettings) -> BatchPolicy:
    if settings.batching == "static":
        # Static batching runs a partial batch only so that no request waits for ever.
        return WholeBatchPolicy(max_delay=30.0, max_quiet=2.0)
    if settings.batching == "dynamic":
        return WholeBatchPolicy(max_delay=settings.max_batch_delay_ms / 1000)
    if settings.target_itl_ms:
        return LatencyController(settings.target_itl_ms / 1000)
    return BatchPolicy()
