"""Chooses the size of the host tier, which --kv-host-gib sets for a whole worker. It needs no torch."""

from collections.abc import Iterable

from ropeway.kernels.errors import UnsupportedError
from ropeway.worker.settings import GIB, WorkerSettings

_DEFAULT_SHARE = 0.25  # Of the container's limit, for all its GPUs. Pinned memory can never be reclaimed.
_MAX_DEFAULT_BYTES = 32 * GIB  # Workers in containers with no limit cannot see each other, so each takes no more.


def machine_conflict(workers: Iterable[WorkerSettings], free_bytes: int) -> str | None:
    """Say if the tiers of a machine's workers do not fit together. Workers that start at once cannot tell."""
    asked = sum(each.kv_host_gib or 0 for each in workers)
    if asked * GIB <= max(0, free_bytes):
        return None
    return f"--kv-host-gib comes to {asked:g} over all the workers, but {_room(free_bytes)}"


def asked_tier_bytes(settings: WorkerSettings, free_bytes: int) -> int:
    """Return each rank's part of --kv-host-gib, or 0 without it. `free_bytes` is a rank's part of the free memory."""
    ranks = settings.tensor_parallel_size
    asked = int((settings.kv_host_gib or 0) * GIB) // ranks
    if asked > max(0, free_bytes):
        raise UnsupportedError(f"--kv-host-gib is {settings.kv_host_gib:g}, but {_room(free_bytes * ranks)}")
    return asked


def default_tier_bytes(free_bytes: int, limit_bytes: int, gpus: int) -> int:
    """Return the tier of a rank on a GPU. Each GPU of the machine gets a part, whichever worker comes to use it."""
    return max(0, min(int(limit_bytes * _DEFAULT_SHARE) // gpus, free_bytes // 2, _MAX_DEFAULT_BYTES))


def _room(free_bytes: int) -> str:
    return f"only {max(0, free_bytes) / GIB:.1f} GiB of host memory is free on the machine or in its container"
