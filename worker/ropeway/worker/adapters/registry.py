"""The adapters as the worker's loop sees them: which requests may name, and which must be kept."""

from collections.abc import Iterable

from ropeway.protos import link_pb2
from ropeway.worker.adapters.watcher import Catalog, Watcher
from ropeway.worker.execution.adapter_pool import AdapterPool
from ropeway.worker.scheduling.sequence import Adapter, Key

_MAX_REASON_CHARACTERS = 500


class Registry:
    """An adapter that is removed or replaced stays in the host's memory until its last request has ended."""

    def __init__(self, watcher: Watcher, pool: AdapterPool) -> None:
        self._watcher = watcher
        self._pool = pool
        self._catalog = Catalog()
        self._listed: dict[str, Adapter] = {}  # By digest.
        self._users: dict[Key, str] = {}  # It includes requests that have ended since the last `refresh`.
        self._reported_catalog: Catalog | None = None
        self._reported_page_ins = 0
        self.refresh(live=())

    @property
    def has_news(self) -> bool:
        return self._catalog is not self._reported_catalog

    def take(self, key: Key, digest: str) -> Adapter | None:
        """Return the adapter for a new request, or None if it is not listed."""
        if digest in self._listed:
            self._users[key] = digest
        return self._listed.get(digest)

    def refresh(self, live: Iterable[Key]) -> None:
        """Follow the watcher, and free what no name and none of the `live` requests needs."""
        weights = self._pool.weights
        if (catalog := self._watcher.catalog) is not self._catalog:
            self._catalog = catalog
            weights.update({each.digest: each.parts for each in catalog.adapters.values()})
            self._listed = {each.digest: each.adapter for each in catalog.adapters.values()}
        self._users = {key: self._users[key] for key in live if key in self._users}
        for digest in weights.keys() - self._listed.keys() - set(self._users.values()):
            del weights[digest]

    def write_all(self, message: link_pb2.Welcome) -> None:
        self._write_catalog(message.adapters)
        message.resident.digests.extend(self._pool.resident)

    def text(self, digest: str) -> link_pb2.AdapterText:
        for each in self._catalog.adapters.values():
            if each.text and each.text.digest == digest:
                return link_pb2.AdapterText(digest=digest, files=each.text.files, vocab_size=each.adapter.vocab_size)
        return link_pb2.AdapterText(digest=digest)

    def take_news(self) -> link_pb2.Iteration:
        """Return what has changed since the last call, to be merged into the frame for each router."""
        news = link_pb2.Iteration()
        if self.has_news:
            self._reported_catalog = self._catalog
            self._write_catalog(news.adapters)
        if self._pool.page_ins != self._reported_page_ins:
            self._reported_page_ins = self._pool.page_ins
            news.resident.digests.extend(self._pool.resident)
        return news

    def _write_catalog(self, message: link_pb2.Adapters) -> None:
        message.SetInParent()
        message.digests.update({name: adapter.digest for name, adapter in self._catalog.adapters.items()})
        message.texts.update({each.digest: each.text.digest for each in self._catalog.adapters.values() if each.text})
        for name, reason in self._catalog.failures.items():  # A path in a reason may not be valid Unicode.
            message.failures[name] = reason[:_MAX_REASON_CHARACTERS].encode(errors="replace").decode()
