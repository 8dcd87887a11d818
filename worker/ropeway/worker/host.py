"""The processors and memory that this process may use: the share of its container, service or job, if it has one."""

import ctypes
import os
from functools import cache
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MEMORY_LIMITS = "memory.max", "memory.high", "memory.limit_in_bytes"


def cores(cgroup: Path = _CGROUP) -> int:
    """Physical cores: a second thread on one only competes for its vector unit."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = min(allowed, psutil.cpu_count(logical=False) or allowed)
    for group in _groups(cgroup, "cpu"):
        match _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                count = min(count, quota // period)
    return max(1, count)


def memory(cgroup: Path = _CGROUP) -> tuple[int, int]:
    """What this process holds, and the most that it may.

    The cgroup's own count of use includes the page cache, which a checkpoint has just filled.
    """
    groups = _groups(cgroup, "memory")
    limits = [limit for group in groups for name in _MEMORY_LIMITS for limit in _numbers(group, name)]
    return psutil.Process().memory_info().rss, min([psutil.virtual_memory().total, *limits])


def free_memory(cgroup: Path = _CGROUP) -> int:
    used, limit = memory(cgroup)
    return min(psutil.virtual_memory().available, limit - used)


def return_freed_memory() -> None:
    """glibc keeps what is freed in the middle of its heap until it is asked. Other C libraries lack the call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@cache
def _groups(root: Path, controller: str) -> list[Path]:
    """Return the folders of this process's cgroup and of all above it, since the limits of each apply.

    Version 2 has one tree, whose line names no controller. Version 1 has a tree for each controller.
    """
    trees = {"": root, controller: root / controller}
    folders = set(trees.values())
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for name in trees.keys() & controllers.split(","):
            folders.update(trees[name] / each for each in (group, *group.parents))
    return list(folders)


def _numbers(cgroup: Path, *names: str) -> list[int]:
    """The files' contents, or nothing if one is missing or says that there is no limit."""
    words = [word for name in names if (cgroup / name).exists() for word in (cgroup / name).read_text().split()]
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []
