"""Settings that follow their files."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from ropeway.protos.errors import StartupError
from ropeway.telemetry.metrics import Page

_log = logging.getLogger(__name__)
Value = TypeVar("Value")

POLL_SECONDS = 1.0


class Watched(Generic[Value]):
    """Contents are compared, since Kubernetes updates a file by swapping a link above it.

    If `read` raises at the start, that is fatal. Later, the old value stands. Parsers raise errors of every kind.
    """

    def __init__(self, name: str, paths: Sequence[Path], read: Callable[[], Value]) -> None:
        self._name, self._paths, self._read = name, paths, read
        self.good = True
        self.load()

    def load(self) -> None:
        """Read the files as at the start, when an error is fatal."""
        self._seen = self._tried = self._contents()
        try:
            self.value = self._read()
        except Exception as error:
            raise StartupError(self._blame(error)) from error

    def poll(self) -> bool:
        """Whether the value has changed. Files must be the same on two polls, or they may be half written."""
        before, self._seen = self._seen, self._contents()
        if not before == self._seen != self._tried:
            return False
        self._tried = self._seen
        try:
            self.value, self.good = self._read(), True
            _log.info("Reloaded %s", self._files())
        except Exception as error:
            self.good = False
            _log.error("Keeping the old settings. %s", self._blame(error))
        return self.good

    def write(self, page: Page) -> None:
        page.gauge("config_reload_successful", "0 while a bad file is being ignored.", self.good, file=self._name)

    def _contents(self) -> list[bytes] | None:
        try:
            return [path.read_bytes() for path in self._paths]
        except OSError:
            return None

    def _files(self) -> str:
        return ", ".join(map(str, self._paths))

    def _blame(self, error: Exception) -> str:
        return f"{self._files()}: {error}"
