"""Loads adapters, and loads them again when --lora-file or their own files change."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ropeway.kernels.errors import UnsupportedError
from ropeway.protos.adapter_text import TEXT_FILES
from ropeway.security.watched import POLL_SECONDS, Watched
from ropeway.worker.adapters import sources
from ropeway.worker.adapters.packing import PackedAdapter
from ropeway.worker.loading.checkpoint_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ropeway.worker.settings import WorkerSettings

_log = logging.getLogger(__name__)
_RETRY_SECONDS = 30.0  # A failure may pass with no change to any file: the hub may come back, or memory be freed.


@dataclass(frozen=True)
class Catalog:
    """The adapters at one moment. It is replaced and never changed, so another thread may read it."""

    adapters: Mapping[str, PackedAdapter] = field(default_factory=dict)
    failures: Mapping[str, str] = field(default_factory=dict)  # By name, why its files did not load.


@dataclass
class _Entry:
    source: str
    folder: Path | None = None
    seen: object = None  # The state of its files at the last poll.
    tried: object = None  # Their state when they were last read.
    error: str | None = None
    retry_at: float = 0.0


class Watcher:
    """An adapter that fails to load is logged, and any earlier version of it stays."""

    def __init__(
        self,
        settings: WorkerSettings,
        finder: sources.Finder,
        load: Callable[[Path], PackedAdapter],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.catalog = Catalog()
        self.max_size: float = math.inf  # Of the device's pool, once that is known.
        self.max_vocab_size: float = math.inf  # Of the sampler, likewise.
        self._finder, self._load, self._clock = finder, load, clock
        self._file_path = settings.lora_file
        self._flags = sources.from_flags(settings.lora)
        self._file = None
        if path := settings.lora_file:
            self._file = Watched("adapters", [path], lambda: sources.from_file(path, taken=self._flags))
        self._entries = {name: _Entry(source) for name, source in self._wanted().items()}
        for name, entry in self._entries.items():
            self._try_to_load(name, entry, fatal=finder.requires_flags and name in self._flags)
        self._publish(self.catalog.adapters)

    def start(self) -> None:
        def watch() -> None:
            while True:
                time.sleep(POLL_SECONDS)
                self.poll()

        threading.Thread(target=watch, name="adapters", daemon=True).start()

    def poll(self) -> None:
        if self._file and self._file.poll():
            self._follow(self._wanted())
        for name, entry in self._entries.items():
            before, entry.seen = entry.seen, _state_of(entry.folder)
            is_retry_due = self._clock() >= entry.retry_at
            # Files must be the same on two polls, or they may be half written.
            if before == entry.seen and (entry.seen != entry.tried or is_retry_due):
                self._try_to_load(name, entry)
        self._publish(self.catalog.adapters)

    def _wanted(self) -> dict[str, str]:
        return self._flags | (self._file.value if self._file else {})

    def _follow(self, wanted: dict[str, str]) -> None:
        for name in self.catalog.adapters.keys() - wanted:
            _log.info("Removed the adapter %s", name)
        unchanged = {name: entry for name, entry in self._entries.items() if wanted.get(name) == entry.source}
        self._entries = {name: unchanged.get(name) or _Entry(source) for name, source in wanted.items()}
        self._publish({name: adapter for name, adapter in self.catalog.adapters.items() if name in wanted})

    def _try_to_load(self, name: str, entry: _Entry, fatal: bool = False) -> None:
        try:
            entry.folder = entry.folder or self._find(name, entry.source)
            entry.seen = entry.tried = _state_of(entry.folder)
            adapter = self._load(entry.folder)
            if len(adapter.parts[0]) > self.max_size:
                raise UnsupportedError("it is larger than the device's room for all adapters: restart the worker")
            if adapter.adapter.vocab_size > self.max_vocab_size:
                raise UnsupportedError("it adds more tokens than the sampler has room for: restart the worker")
        except Exception as error:  # Whatever is wrong with one adapter, the others must be served.
            if fatal:
                raise UnsupportedError(f"--lora {name}: {error}") from error
            if str(error) != entry.error:
                outcome = "keeps its old weights" if name in self.catalog.adapters else "is not served"
                _log.error("The adapter %s %s: %s", name, outcome, error)
            entry.error, entry.retry_at = str(error), self._clock() + _RETRY_SECONDS
            return
        entry.error, entry.retry_at = None, math.inf
        _log.info("Loaded the adapter %s (%.1f MiB)", name, adapter.parts[0].nbytes / 2**20)
        self._publish({**self.catalog.adapters, name: self._sharing_text(adapter)})

    def _sharing_text(self, adapter: PackedAdapter) -> PackedAdapter:
        """Adapters from one trainer have equal copies of a tokenizer, which is often larger than their weights."""
        if adapter.text:
            for other in self.catalog.adapters.values():
                if other.text and other.text.digest == adapter.text.digest:
                    return adapter._replace(text=other.text)
        return adapter

    def _find(self, name: str, source: str) -> Path:
        """A relative folder in the file is looked for beside it first."""
        if self._file_path and name not in self._flags and (beside := self._file_path.parent / source).exists():
            source = str(beside)
        return self._finder.folder_of(source)

    def _publish(self, adapters: Mapping[str, PackedAdapter]) -> None:
        failures = {name: entry.error for name, entry in self._entries.items() if entry.error is not None}
        if self._file and not self._file.good:
            failures["--lora-file"] = "the file is not valid, so its last good contents stand: see the worker's log"
        if adapters is not self.catalog.adapters or failures != self.catalog.failures:
            self.catalog = Catalog(adapters, failures)


def _state_of(folder: Path | None) -> object:
    if folder is None:
        return None
    states = {}
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS, *TEXT_FILES):
        with suppress(OSError):
            state = os.stat(os.path.join(folder, name))
            states[name] = state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns
    return states
