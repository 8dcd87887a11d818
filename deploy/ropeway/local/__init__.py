"""Starts a private server for a script or a notebook. The names in `__all__` are public."""

import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from ropeway.client import Client
from ropeway.local._log import RelayedLog
from ropeway.protos.errors import StartupError
from ropeway.supervision.private_server import NotStarted, private_server

__all__ = ["LocalClient", "StartupError", "serve"]


class LocalClient(Client):
    """The client of a private server. The server ends when it is closed or dropped, or when this process ends."""

    def __init__(self, address: str, _server: ExitStack, /) -> None:
        self._stop = weakref.finalize(self, _server.close)
        super().__init__(address)
        self.address = address  # For more clients, such as an `AsyncClient`.

    def close(self) -> None:
        """Cancel any live calls, and end the server."""
        super().close()
        self._stop()


def serve(*models: str | os.PathLike[str], **flags: Any) -> LocalClient:
    """Start a server for these hub ids or folders, and return its client once they are all ready.

    The keywords are the flags of `ropeway serve`, as in `max_num_seqs=8` or `prefix_cache=False`. A flag that may be
    repeated takes a list, and `lora` a dict too. Raises `StartupError` with the server's own message.
    """
    arguments = [word for name, value in flags.items() for word in _words(name.replace("_", "-"), value)]
    arguments += ["--", *(os.fspath(model) for model in models)]
    log = RelayedLog()
    try:
        with ExitStack() as server:
            pipe = server.enter_context(log.relaying())
            address = server.enter_context(private_server(arguments, pipe))
            return LocalClient(address, server.pop_all())
    except NotStarted as failure:
        raise StartupError(log.error or str(failure)) from None


def _words(flag: str, value: Any) -> Iterator[str]:
    if value is True:
        yield f"--{flag}"
    elif value is False:
        yield f"--{flag.removeprefix('no-')}" if flag.startswith("no-") else f"--no-{flag}"
    elif isinstance(value, Mapping):
        yield from (f"--{flag}={name}={each}" for name, each in value.items())
    elif isinstance(value, list | tuple):
        yield from (f"--{flag}={each}" for each in value)
    elif value is not None:
        yield f"--{flag}={value}"
