"""Keeps a writer within the size that all who share a folder have together."""

import math
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from ropeway.worker.tiers import folder_ledger as ledger
from ropeway.worker.tiers.folder_access import PrivateFolder

# A writer claims this part of the limit at a time. A sweep forgets what is left of a claim, so the folder can pass its
# limit by that much for each writer.
_CLAIM_SHARE = 1 / 256
_WAIT_SECONDS = 5.0
_SECONDS_BETWEEN_SHRINKS = 60.0


class Quota:
    """Claims space in the ledger, and starts a sweep when little is left."""

    def __init__(self, folder: PrivateFolder, max_bytes: int, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._warn = warn
        self._lock = threading.Lock()
        self._claimed = 0  # The bytes of this writer's claims that it has not used.
        self._sweep: subprocess.Popen[bytes] | None = None
        self._sweep_ended = threading.Event()
        self._sweep_ended.set()
        self._sweep_started = self._last_shrink = -math.inf
        self._closed = False

    def take(self, file_bytes: int) -> bool:
        """Take the space for a file, and say whether there was any. It may wait a few seconds for a sweep."""
        size = ledger.disk_bytes(file_bytes)
        if size > self._max_bytes * (1 - ledger.SWEEP_TO):
            self._warn(f"an entry of {size} bytes is over a fifth of --kv-disk-gib, so it is not kept")
            return False
        with self._lock:
            if self._closed or (size > self._claimed and not self._claim(size - self._claimed)):
                return False
            self._claimed -= size
            return True

    def forget_claim(self) -> None:
        with self._lock:
            self._claimed = 0

    def shrink(self) -> None:
        """Evict some entries because the disk is full, or old ones would keep new ones out for good."""
        with self._lock:
            if time.monotonic() - self._last_shrink >= _SECONDS_BETWEEN_SHRINKS and self._sweep_ended.is_set():
                self._last_shrink = time.monotonic()
                self._start_sweep("--disk-full")

    def close(self) -> None:
        self._closed = True
        if self._sweep:
            self._sweep.kill()

    def _claim(self, needed: int) -> bool:
        amount = max(needed, int(self._max_bytes * _CLAIM_SHARE))
        for _ in range(3):  # A sweep that is already running does not count the latest claims.
            records = ledger.records(self._folder.fd)
            used = ledger.used_bytes(records) + amount
            if used > self._max_bytes * ledger.SWEEP_FROM or not ledger.is_counted(records):
                self._start_sweep()
            if used <= self._max_bytes:
                ledger.add(self._folder.fd, "claim", amount)
                self._claimed += amount
                return True
            if not self._sweep_ended.wait(self._sweep_started + _WAIT_SECONDS - time.monotonic()):
                break
        self._warn("blocks come faster than old ones are evicted, so some are not kept")
        return False

    def _start_sweep(self, *options: str) -> None:
        """A sweep has a process of its own, since a scan of a million files would hold the GIL for seconds."""
        if self._closed or not self._sweep_ended.is_set():
            return
        folder = self._folder.fd
        module = "ropeway.worker.tiers.folder_sweep"
        try:
            self._sweep = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(folder), str(self._max_bytes), *options],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[folder],
            )
        except OSError as error:
            self._warn(f"cannot start to evict blocks: {error.strerror}")
            return
        self._sweep_started = time.monotonic()
        self._sweep_ended.clear()
        threading.Thread(target=self._await_sweep, args=[self._sweep], name="kv-disk-sweep", daemon=True).start()

    def _await_sweep(self, sweep: "subprocess.Popen[bytes]") -> None:
        assert sweep.stderr
        with sweep:
            errors = sweep.stderr.read()
        if sweep.returncode > 0:
            last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
            self._warn(f"cannot evict blocks: {last_line}")
        self._sweep_ended.set()
