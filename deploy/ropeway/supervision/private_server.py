"""A server that belongs to one process, its owner, and never outlives it.

The server is `ropeway serve` in a child process, whose standard input is a socket. It writes its address there once
every model is ready, and ends when the owner does.
"""

import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

_DEFAULTS = "--port=0", "--http-port=0", "--drain-timeout=0", "--log-format=text", "--log-level=warning"
_STOP_SECONDS = 10.0
_POLL_SECONDS = 0.2


class NotStarted(Exception):
    """The server ended before it was ready. Its standard error says why."""

    def __init__(self, status: int) -> None:
        super().__init__(f"the server {f'exited with status {status}' if status >= 0 else f'died of signal {-status}'}")
        self.status = status


@contextmanager
def private_server(arguments: Sequence[str], stderr: int | None = None) -> Iterator[str]:
    """Run `ropeway serve` with these arguments, and yield its gRPC address. By default it shares standard error."""
    ours, theirs = socket.socketpair()
    with ours:
        ours.settimeout(None)  # A script may have set a default, and a start may take an hour.
        theirs.settimeout(None)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ropeway.cli", "serve", f"--owner={os.getpid()}", *_DEFAULTS, *arguments],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                # These variables describe some other server, such as its port and its keys.
                env={name: value for name, value in os.environ.items() if not name.startswith("ROPEWAY_")},
                start_new_session=True,  # Ctrl-C and a notebook's interrupt go to the owner's whole group.
            )
        try:
            with ours.makefile() as lines:
                address = lines.readline().strip()
            if not address:
                raise NotStarted(process.wait())
            yield address
        finally:
            _stop(process)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """In a fork of the owner this does nothing, since `Popen` takes a process that is not its child to have ended."""
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    finally:
        process.kill()
        process.wait()


def announce(address: str) -> None:
    """Tell the owner, from the server, that it is ready."""
    with suppress(OSError):  # The owner has ended, which the watching thread acts on.
        os.write(0, f"{address}\n".encode())


def exit_with_owner(owner: int) -> None:
    """End the server when its owner has ended, however that came about.

    A fork of the owner keeps the socket open, so the parent's id is watched too. The kernel's signal for a parent's
    death would not do, since it is sent when the thread that started the server ends.
    """

    def watch() -> None:
        while os.getppid() == owner and not select.select([0], [], [], _POLL_SECONDS)[0]:
            pass
        os.kill(os.getpid(), signal.SIGTERM)  # An orderly end removes the folder of sockets.
        time.sleep(_STOP_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, name="owner", daemon=True).start()
