"""Starts a server on loopback for the length of a measurement."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ropeway.loadtest.target import TargetError

_START_SECONDS, _STOP_SECONDS = 1800, 10


@contextmanager
def served(model: str, flags: Sequence[str]) -> Iterator[str]:
    """Runs `ropeway serve`, and gives its gRPC address."""
    command = [sys.executable, "-P", "-m", "ropeway.cli", "serve", model, *flags]
    command += ["--host=127.0.0.1", "--port=0", "--http-port=0", "--drain-timeout=0"]
    with started(command, ready=r"Ready on ([\d.]+:\d+)") as match:
        yield match[1]


@contextmanager
def started(command: Sequence[str], ready: str) -> Iterator[re.Match[str]]:
    """Runs a program, and waits until its output matches `ready`."""
    with tempfile.NamedTemporaryFile() as log:
        try:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        except OSError as error:
            raise TargetError(f"cannot run {command[0]}: {error.strerror}") from None
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not (match := re.search(ready, Path(log.name).read_text(errors="replace"))):
                if process.poll() is not None or time.monotonic() > deadline:
                    last = Path(log.name).read_text(errors="replace").strip().rpartition("\n")[2]
                    raise TargetError(f"the server did not start: {last}")
                time.sleep(0.05)
            yield match
        finally:
            process.terminate()
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
