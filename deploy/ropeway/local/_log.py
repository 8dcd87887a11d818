"""Passes a private server's log on to `sys.stderr`, which in a notebook is no file that a process could inherit."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

_LONGEST_LINE = 1 << 16
_LAST_LINES_SECONDS = 2.0
_TRACEBACK = "Traceback (most recent call last):"


class RelayedLog:
    def __init__(self) -> None:
        self.error = ""  # The first that the server reported, since a worker gives the cause before its supervisor.
        self._in_traceback = False

    @contextmanager
    def relaying(self) -> Iterator[int]:
        """Yield the descriptor for the server to write to. Leave the block once the server has ended."""
        reading, writing = os.pipe()
        thread = threading.Thread(target=self._relay, args=(reading,), name="ropeway-log", daemon=True)
        thread.start()
        try:
            yield writing
        finally:
            os.close(writing)
            if thread is not threading.current_thread():  # The garbage collector may end a server from any thread.
                thread.join(_LAST_LINES_SECONDS)  # A fork of this process may hold the pipe open for ever.

    def _relay(self, reading: int) -> None:
        with open(reading, encoding="utf-8", errors="replace") as pipe:
            for line in iter(partial(pipe.readline, _LONGEST_LINE), ""):
                self.error = self.error or self._error_in(line.rstrip())
                with suppress(AttributeError, OSError, ValueError):  # A full pipe would stop the server.
                    sys.stderr.write(line)
                    sys.stderr.flush()

    def _error_in(self, line: str) -> str:
        if line.startswith("Error: "):
            return line.removeprefix("Error: ")
        if self._in_traceback and not line.startswith(" "):
            return line
        self._in_traceback |= line == _TRACEBACK
        return ""
