"""Evicts a folder's least recently used entries, whoever wrote them, and writes what is left into the ledger.

It runs as a process of its own, and is given the folder's descriptor and limit. It ends with its worker.
"""

import fcntl
import heapq
import os
import re
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ropeway.worker.tiers import folder_ledger as ledger

_OWNER = re.compile(r"[0-9a-f]{32}")
_ENTRY = re.compile(r"[0-9a-f]{32}\.kv(\.[0-9a-f]{16})?")  # What a killed writer has left ages out like any entry.
_MAX_EVICTIONS_PER_SCAN = 200_000  # This keeps the process near 100 MB.


class _File(NamedTuple):
    used_ns: int
    path: str
    disk_bytes: int


class _Scan:
    """Yields the entries under the working directory, and adds up their size. It passes over every other file."""

    def __init__(self) -> None:
        self.total = 0

    def __iter__(self) -> Iterator[_File]:
        for owner in _owners():
            with suppress(FileNotFoundError), os.scandir(owner) as files:
                for file in files:
                    if _ENTRY.fullmatch(file.name) and (found := _examine(file.path)):
                        self.total += found.disk_bytes
                        yield found


def sweep(folder: int, max_bytes: int, disk_full: bool) -> None:
    os.fchdir(folder)
    _await_other_sweeps()
    records = ledger.records(folder)  # Claims that come after this may be for files that the scan misses.
    if not disk_full and ledger.is_counted(records) and ledger.used_bytes(records) <= max_bytes * ledger.SWEEP_TO:
        return
    if disk_full:
        max_bytes = min(max_bytes, sum(file.disk_bytes for file in _Scan()))
    total = _evict_down_to(int(max_bytes * ledger.SWEEP_TO))
    ledger.add(folder, "total", total)
    ledger.remove(folder, records)
    for owner in _owners():
        with suppress(OSError):
            os.rmdir(owner)  # Only an empty one goes.


def _await_other_sweeps() -> None:
    """The lock lasts until the process ends. It only saves work, so a file system without locks does no harm."""
    with suppress(OSError):
        fcntl.lockf(os.open("sweep.lock", os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)


def _evict_down_to(target: int) -> int:
    """Return the bytes that are left."""
    while True:
        scan = _Scan()
        oldest = heapq.nsmallest(_MAX_EVICTIONS_PER_SCAN, scan)
        total = scan.total
        for file in oldest:
            if total <= target:
                break
            found = _examine(file.path)
            if found and found.used_ns != file.used_ns:  # It has been used since the scan.
                continue
            with suppress(FileNotFoundError):
                os.unlink(file.path)
            total -= file.disk_bytes
        if total <= target or len(oldest) < _MAX_EVICTIONS_PER_SCAN:
            return total


def _owners() -> list[str]:
    with os.scandir() as entries:
        return [each.name for each in entries if _OWNER.fullmatch(each.name) and each.is_dir(follow_symlinks=False)]


def _examine(path: str) -> _File | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return _File(status.st_mtime_ns, path, ledger.disk_bytes(status.st_size))


def _exit_with_stdin() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_stdin, daemon=True).start()
    sweep(int(sys.argv[1]), int(sys.argv[2]), disk_full="--disk-full" in sys.argv)
