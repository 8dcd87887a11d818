"""Starts a server on loopback for the length of a measurement."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ropeway.loadtest.target import TargetError

_START_SECONDS, _STOP_SECONDS = 1800, 10


@dataclass(frozen=True)
class Server:
    address: str
    http_address: str
    pid: int


@contextmanager
def served(model: str, flags: Sequence[str]) -> Iterator[str]:
    """Runs `ropeway serve`, and gives its gRPC address."""
    with launched(model, flags) as server:
        yield server.address


@contextmanager
def launched(model: str, flags: Sequence[str]) -> Iterator[Server]:
    command = [sys.executable, "-P", "-m", "ropeway.cli", "serve", model, *flags]
    command += ["--host=127.0.0.1", "--port=0", "--http-port=0", "--drain-timeout=0", "--log-level=info"]
    with started(command, ready=r"(?s)HTTP on ([\d.]+:\d+).*Ready on ([\d.]+:\d+)") as (pid, match):
        yield Server(address=match[2], http_address=match[1], pid=pid)


@contextmanager
def llama_cpp_served(program: Path, gguf: Path, flags: Sequence[str]) -> Iterator[str]:
    """Runs llama.cpp's server, and gives its address."""
    port = _free_port()
    command = [str(program), "-m", str(gguf), "--host", "127.0.0.1", "--port", str(port), "--cache-ram", "0", *flags]
    with started(command, ready="listening on"):
        yield f"127.0.0.1:{port}"


@contextmanager
def vllm_served(program: Path, model: str, threads: int, flags: Sequence[str]) -> Iterator[str]:
    """Runs `vllm serve` on a CPU, and gives its address."""
    port = _free_port()
    command = [str(program), "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--enable-prefix-caching", "--enable-prompt-tokens-details", *flags]
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",  # With the next, this keeps the sockets between its processes on loopback.
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        "VLLM_CPU_OMP_THREADS_BIND": f"0-{threads - 1}",
        "VLLM_CPU_KVCACHE_SPACE": "4",  # In GiB. It would take most of the memory, which other contenders need.
    }
    with started(command, ready="Application startup complete", defaults=defaults):
        yield f"127.0.0.1:{port}"


@contextmanager
def started(
    command: Sequence[str], ready: str, defaults: Mapping[str, str] | None = None
) -> Iterator[tuple[int, re.Match[str]]]:
    """Runs a program, and waits until its output matches `ready`. Gives its pid and the match.

    `defaults` are for variables that the environment does not set.
    """
    environment = {**(defaults or {}), **os.environ}
    with tempfile.NamedTemporaryFile() as log:
        try:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
        except OSError as error:
            raise TargetError(f"cannot run {command[0]}: {error.strerror}") from None
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not (match := re.search(ready, Path(log.name).read_text(errors="replace"))):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise TargetError(f"the server did not start: {_cause(Path(log.name))}")
                time.sleep(0.05)
            yield process.pid, match
        finally:
            process.terminate()
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _cause(log: Path) -> str:
    """A worker says why it failed before its router says that it did."""
    lines = log.read_text(errors="replace").strip().split("\n")
    return next((line for line in lines if line.startswith("Error: ")), lines[-1])
