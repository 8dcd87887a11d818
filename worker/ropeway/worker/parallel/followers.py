"""The processes of ranks 1 and up, as rank 0 keeps them. If one ends or hangs, the whole worker ends."""

import faulthandler
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import NamedTuple

import psutil

from ropeway.worker.scheduling.transfers import Finished, FinishedTransfers
from ropeway.worker.settings import WorkerSettings

_log = logging.getLogger(__name__)
HEARTBEAT_SECONDS = 0.1
JOIN_SECONDS = 120.0  # For each stage of joining, unless --stall-timeout is longer.
_LAST_RESORT_SECONDS = 5
_STDERR = 2
_EXIT_SECONDS = 0.2  # A process closes its files a moment before it has a status.


class Assignment(NamedTuple):
    """The first message to a follower. It answers with "" as a heartbeat, a `Finished`, or a fatal error's text."""

    rank: int
    folder: Path
    settings: WorkerSettings
    store_port: int


class Followers:
    """Make it on the main thread: Linux kills the followers when the thread that started them ends."""

    def __init__(self, assignments: Sequence[Assignment], stall_timeout: float) -> None:
        self.connections: list[Connection] = []
        self.finished = FinishedTransfers(ranks=1 + len(assignments))  # Rank 0 adds its own.
        self._processes: list[subprocess.Popen[bytes]] = []
        self._stall_timeout = stall_timeout
        self._deadline: tuple[float, str] | None = None  # A time, and the failure if it passes.
        for assignment in assignments:
            ours, theirs = Pipe()
            with theirs:
                command = [
                    sys.executable,
                    "-P",
                    "-m",
                    "ropeway.worker.follower",
                    str(theirs.fileno()),
                    str(os.getpid()),
                ]
                process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
            self._processes.append(process)
            self.connections.append(ours)
            ours.send(assignment)
        threading.Thread(target=self._watch, name="ranks", daemon=True).start()

    @contextmanager
    def deadline(self, what: str, advice: str) -> Iterator[None]:
        """End the worker if the block takes too long. A collective that hangs cannot be interrupted.

        A call that hangs while it holds the GIL stops the watching thread too, so faulthandler's own thread follows it.
        """
        seconds = max(JOIN_SECONDS, self._stall_timeout)
        self._deadline = time.monotonic() + seconds, f"{what} did not finish within {seconds:g} s. {advice}"
        faulthandler.dump_traceback_later(seconds + _LAST_RESORT_SECONDS, exit=True, file=_STDERR)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            self._deadline = None

    def resident_bytes(self) -> int:
        with suppress(psutil.Error):  # The watching thread deals with one that has ended.
            return sum(psutil.Process(process.pid).memory_info().rss for process in self._processes)
        return 0

    def _watch(self) -> None:
        """The main thread may wait for ever in a collective, so this one ends the process."""
        failure = self._first_failure()
        _log.error("The worker is stopping. %s", self._first_death() or failure)
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()
        os._exit(1)

    def _first_failure(self) -> str:
        """A follower's silence counts from its first heartbeat, since it may load for any time."""
        silences: dict[int, float] = {}
        while True:
            began = time.monotonic()
            ready = wait(self.connections, HEARTBEAT_SECONDS)
            # Time for which this process was itself delayed does not count.
            waited = min(time.monotonic() - began, 2 * HEARTBEAT_SECONDS)
            silences = {rank: seconds + waited for rank, seconds in silences.items()}
            for rank, connection in enumerate(self.connections, 1):
                if connection in ready:
                    try:
                        message = connection.recv()
                    except (EOFError, OSError):
                        return f"Rank {rank} ended"
                    if isinstance(message, Finished):  # Another thread sends these, so they are no heartbeat.
                        self.finished.add(message)
                    elif message:
                        return f"Rank {rank} failed: {message}"
                    else:
                        silences[rank] = 0.0
            deadline = self._deadline
            if deadline and time.monotonic() > deadline[0]:
                return deadline[1]
            if silences and max(silences.values()) > self._stall_timeout:
                # The others fall silent too, once they wait for the one that hangs.
                return f"A rank has hung for {self._stall_timeout:g} s"

    def _first_death(self) -> str | None:
        """Name a rank that a signal has killed. The others may have reported its loss first."""
        time.sleep(_EXIT_SECONDS)
        for rank, process in enumerate(self._processes, 1):
            if (status := process.poll()) and status < 0:
                return f"Rank {rank} died of signal {-status}"
        return None
