"""Fits a worker's limits to a model that has sliding windows or recurrent layers. It needs no torch."""

from dataclasses import replace

from ropeway.kernels.errors import UnsupportedError
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.settings import WorkerSettings

_STATE_SHARE = 0.4  # Of the memory that the weights leave. The KV cache and the activations need the rest.
_SNAPSHOTS_PER_SLOT = 4  # At most.


def frees_windows(settings: WorkerSettings) -> bool:
    """Swap and a draft model's cache know only one block table, so with either, windowed layers keep their blocks."""
    return settings.preemption != "swap" and not settings.draft_model


def for_recurrent_layers(settings: WorkerSettings) -> WorkerSettings:
    if settings.preemption == "swap":
        raise UnsupportedError("--preemption swap cannot move the state of recurrent layers; use recompute")
    if settings.speculation in ("lookup", "draft") or settings.draft_model:
        raise UnsupportedError("recurrent layers cannot take back a wrong draft; use --speculation off")
    return replace(settings, speculation="off")


def with_state_rows(limits: Limits, state_bytes: int, memory_bytes: float, settings: WorkerSettings) -> Limits:
    """Share the rows of state that fit between slots and snapshots. A `--max-num-seqs` that was given is kept."""
    rows = int(_STATE_SHARE * memory_bytes) // state_bytes - 1
    slots = limits.max_num_seqs if settings.max_num_seqs else max(1, min(limits.max_num_seqs, 2 * rows // 3))
    snapshots = max(1, min(rows - slots, _SNAPSHOTS_PER_SLOT * slots) if settings.prefix_cache else 1)
    if (slots + 1 + snapshots) * state_bytes > memory_bytes:
        raise UnsupportedError(
            f"the recurrent state of a sequence takes {state_bytes / 2**20:,.0f} MiB, and memory does not hold that of "
            f"{slots}: lower --max-num-seqs, or use --quantize"
        )
    return replace(limits, max_num_seqs=slots, snapshots=snapshots)
