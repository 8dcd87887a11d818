"""The processors and memory that this process may use: the container's share, where there is one."""

import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def cores(cgroup: Path = _CGROUP) -> int:
    """Physical cores: a second thread on one only competes for its vector unit."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = min(allowed, psutil.cpu_count(logical=False) or allowed)
    match _numbers(cgroup, "cpu.max") or _numbers(cgroup, "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        case [quota, period]:
            return max(1, min(count, quota // period))
    return count


def memory(cgroup: Path = _CGROUP) -> tuple[int, int]:
    """What this process holds, and the most that it may.

    The cgroup's own count of use includes the page cache, which a checkpoint has just filled.
    """
    limit = _numbers(cgroup, "memory.max") or _numbers(cgroup, "memory/memory.limit_in_bytes")
    return psutil.Process().memory_info().rss, min([psutil.virtual_memory().total, *limit])


def free_memory(cgroup: Path = _CGROUP) -> int:
    used, limit = memory(cgroup)
    return min(psutil.virtual_memory().available, limit - used)


def _numbers(cgroup: Path, *names: str) -> list[int]:
    """The files' contents, or nothing if one is missing or says that there is no limit."""
    words = [word for name in names if (cgroup / name).exists() for word in (cgroup / name).read_text().split()]
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []
