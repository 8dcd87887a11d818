"""The workers that a router may use: those that are linked, hold its model, and make progress.

Their fingerprints may differ. Those with one fingerprint are a version, and a stream stays within its own.
"""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Collection, Set
from typing import Protocol

from ropeway.protos import inference_pb2 as api
from ropeway.protos import link_pb2
from ropeway.protos.link import MAX_VOCABULARIES, config_difference
from ropeway.router.workers.worker_load import WorkerLoad
from ropeway.telemetry.worker_metrics import WorkerMetrics

_log = logging.getLogger(__name__)
HIDDEN_BY_THE_MODEL = "that is the model's own name"
_FAILED_HANDSHAKE = "the handshake fails: check that it is a worker, and both --curve-keys"


class Link(Protocol):
    """The connection to one worker, over a socket or in the simulator."""

    address: str

    def send(self, message: link_pb2.ToWorker, *pixels: bytes) -> None: ...

    def drop(self) -> None: ...


class Worker(WorkerLoad):
    def __init__(self, link: Link, welcome: link_pb2.Welcome) -> None:
        super().__init__(link.address, welcome)
        self.link = link
        self.welcome = welcome
        self.draining = False
        self.overdue = False  # Its --drain-timeout has passed.
        self.silent_since: float | None = None  # Set while the router expects a frame from it.
        self._vocabularies: deque[str] = deque(maxlen=MAX_VOCABULARIES)  # The digests of those that it has.
        self.adapters: dict[str, str] = {}  # The digest of each name.
        self.texts: dict[str, str] = {}  # The digest of each adapter's text, if it has its own.
        self.failed_adapters: dict[str, str] = {}  # Why each name did not load.
        self.awaited_text: asyncio.Future[link_pb2.AdapterText | None] | None = None
        self.hear(welcome.load)
        self.hear_of_adapters(welcome)

    def hear_of_adapters(self, message: link_pb2.Welcome | link_pb2.Iteration) -> None:
        if message.HasField("adapters"):
            self.adapters = dict(message.adapters.digests)
            self.texts = dict(message.adapters.texts)
            self.failed_adapters = dict(message.adapters.failures)
        if message.HasField("resident"):
            self.resident_adapters = set(message.resident.digests)

    def deliver_text(self, text: link_pb2.AdapterText | None) -> None:
        if self.awaited_text and not self.awaited_text.done():
            self.awaited_text.set_result(text)
        self.awaited_text = None

    def hear(self, load: link_pb2.Load) -> list[int]:
        """Returns the requests that this report is the first to include."""
        self._load = load
        self.draining = load.draining
        self.overdue = load.overdue
        self.silent_since = time.monotonic() if any(self.held) or self.awaited_text else None
        return self.reported(load)

    def status(self) -> api.WorkerStatus:
        welcome, load = self.welcome, self._load
        return api.WorkerStatus(
            instance=welcome.instance,
            address=self.address,
            draining=load.draining,
            max_num_seqs=welcome.max_num_seqs,
            max_num_batched_tokens=welcome.max_num_batched_tokens,
            kv_cache_tokens=welcome.kv_cache_tokens,
            running=load.running,
            waiting=load.waiting,
            kv_usage=load.kv_usage,
            totals=load.totals,
            fallbacks=welcome.fallbacks,
            fingerprint=welcome.fingerprint,
            exact=welcome.exact,
            max_context_tokens=welcome.max_context_tokens,
        )

    def send(self, message: link_pb2.ToWorker, *pixels: bytes) -> None:
        self.silent_since = self.silent_since or time.monotonic()
        self.link.send(message, *pixels)

    def send_vocabulary_once(self, frame: link_pb2.ToWorker) -> None:
        if frame.vocabulary.digest not in self._vocabularies:
            self._vocabularies.append(frame.vocabulary.digest)
            self.send(frame)


class Streams(Protocol):
    def iterated(self, worker: Worker, iteration: link_pb2.Iteration) -> None: ...

    def lost(self, worker: Worker) -> None: ...

    def fleet_changed(self) -> None: ...


class Fleet:
    def __init__(self, streams: Streams, config_digest: str, stall_timeout: float) -> None:
        self._streams = streams
        self._config_digest = config_digest
        self._stall_timeout = stall_timeout
        self.meters: dict[str, WorkerMetrics] = {}  # By address, for workers that have no /metrics of their own.
        self._workers: dict[Link, Worker] = {}
        self._refused: dict[Link, link_pb2.Welcome] = {}
        self._failed_handshakes: set[Link] = set()
        self._listed: Set[Link] = set()
        # It stays set, so that the base model never comes to answer to what was an adapter's name.
        self.serves_adapters = False
        # What the router's folder says that the model gives. Files other than config.json decide it.
        self.task: api.Task = api.TASK_GENERATE
        self.width = 0
        self.model_names: Collection[str] = ()  # They mean the base model, and so hide any adapter that has one.
        self.adapters: dict[str, list[str]] = {}  # The ready workers' digests for each name, the commonest first.
        self.texts: dict[str, str] = {}  # For each of those digests, that of the adapter's text if it has its own.
        self.texts_changed = asyncio.Event()

    def ready(self) -> list[Worker]:
        return [worker for link, worker in self._workers.items() if not worker.draining and link in self._listed]

    def leaving(self) -> list[Worker]:
        """Return the workers that drain or have left DNS, but still finish what no ready worker can."""
        ready = self.ready()
        return [worker for worker in self._workers.values() if worker not in ready]

    def welcomes(self) -> list[link_pb2.Welcome]:
        return [worker.welcome for worker in self.ready()]

    def statuses(self) -> list[api.WorkerStatus]:
        return [worker.status() for worker in self._workers.values()]

    def refusals(self) -> dict[str, str]:
        """Return why each worker that has answered is not in use, by its address."""
        reasons = {link.address: self._reason_to_refuse(welcome) for link, welcome in self._refused.items()}
        reasons |= {link.address: _FAILED_HANDSHAKE for link in self._failed_handshakes}
        return {address: reason for address, reason in reasons.items() if reason}

    async def fetch_text(self, digest: str) -> link_pb2.AdapterText | None:
        """Return None if no worker has it, or the one that was asked is lost first. Make one call at a time."""
        worker = next((each for each in self.ready() if digest in each.texts.values()), None)
        if worker is None:
            return None
        worker.awaited_text = asyncio.get_running_loop().create_future()
        worker.send(link_pb2.ToWorker(send_text=digest))
        return await worker.awaited_text

    def has(self, address: str) -> bool:
        return any(link.address == address for link in self._workers)

    def in_use(self, link: Link) -> bool:
        return link in self._workers and any(self._workers[link].held)

    def list_only(self, links: Set[Link]) -> None:
        """A worker whose address has left DNS keeps its running streams, but gets no more."""
        if links != self._listed:
            self._listed = links
            self._failed_handshakes &= links
            self._changed()

    def handshake_failed(self, link: Link) -> None:
        _log.error("Not using %s: %s", link.address, _FAILED_HANDSHAKE)
        self._failed_handshakes.add(link)

    def joined(self, link: Link, welcome: link_pb2.Welcome) -> None:
        self._failed_handshakes.discard(link)
        reason = self._reason_to_refuse(welcome)
        if reason is None:
            _log.info("Connected to %s", link.address)
            self._refused.pop(link, None)
            self._workers[link] = Worker(link, welcome)
            self.serves_adapters |= welcome.HasField("adapters")
            if meter := self.meters.get(link.address):
                meter.joined(welcome)
            self._changed()
        elif link not in self._refused:
            _log.error("Not using %s: %s", link.address, reason)
            self._refused[link] = welcome

    def iterated(self, link: Link, iteration: link_pb2.Iteration) -> None:
        if worker := self._workers.get(link):
            was_draining = worker.draining
            was_overdue = worker.overdue
            if self.serves_adapters:
                self._hear_of_adapters(worker, iteration)
            if iteration.HasField("holdings"):
                worker.blocks.hear(iteration.holdings)
            self._streams.iterated(worker, iteration)
            if meter := self.meters.get(link.address):
                meter.reported(iteration.load)
            if worker.draining != was_draining:
                _log.info("%s is draining", link.address)
            if (worker.draining, worker.overdue) != (was_draining, was_overdue):
                self._changed()

    def left(self, link: Link) -> None:
        self._refused.pop(link, None)
        if worker := self._workers.pop(link, None):
            _log.info("Disconnected from %s, which had %d streams", link.address, sum(worker.held))
            if meter := self.meters.get(link.address):
                meter.left()
            worker.deliver_text(None)
            self._streams.lost(worker)
            self._changed()

    async def watch(self) -> None:
        """Disconnects stalled workers, and reconsiders refused ones.

        Heartbeats come from ZeroMQ's own thread, so only frames show that a worker's loop is running.
        """
        period = min(0.5, self._stall_timeout / 4)
        while True:
            due = time.monotonic() + period
            await asyncio.sleep(period)
            now = time.monotonic()
            for link, worker in self._workers.items():
                if not worker.silent_since:
                    continue
                # Time for which this process was itself delayed does not count as the worker's silence.
                worker.silent_since = min(now, worker.silent_since + now - due)
                if now - worker.silent_since > self._stall_timeout:
                    _log.error("%s has work, but has been silent for %g s", link.address, self._stall_timeout)
                    link.drop()
            for link, welcome in list(self._refused.items()):
                self.joined(link, welcome)  # The workers that it differed from may be gone.

    def _hear_of_adapters(self, worker: Worker, iteration: link_pb2.Iteration) -> None:
        worker.hear_of_adapters(iteration)
        if meter := self.meters.get(worker.address):
            meter.heard_of_adapters(iteration)
        if iteration.HasField("adapters"):
            self._changed()
        if iteration.HasField("text"):
            worker.deliver_text(iteration.text if iteration.text.vocab_size else None)

    def _changed(self) -> None:
        counts = Counter(entry for worker in self.ready() for entry in worker.adapters.items())
        self.adapters = {}
        for name, digest in sorted(counts, key=lambda entry: (entry[0], -counts[entry], entry[1])):
            if name in self.model_names:
                _log.error("The adapter %s is not served, because %s", name, HIDDEN_BY_THE_MODEL)
            else:
                self.adapters.setdefault(name, []).append(digest)
        self.texts = {adapter: text for worker in self.ready() for adapter, text in worker.texts.items()}
        self.texts_changed.set()
        self._streams.fleet_changed()

    def _reason_to_refuse(self, welcome: link_pb2.Welcome) -> str | None:
        if welcome.protocol != link_pb2.PROTOCOL_VERSION:
            return f"it speaks protocol {welcome.protocol}, and this router speaks {link_pb2.PROTOCOL_VERSION}"
        if difference := config_difference(self._config_digest, welcome.config_digest):
            return f"it holds another model: in config.json, {difference}"
        if (welcome.task, welcome.width) != (self.task, self.width):
            theirs = f"{api.Task.Name(welcome.task)} of width {welcome.width}"
            return f"it holds another model: it has {theirs}, not {api.Task.Name(self.task)} of width {self.width}"
        if any(worker.welcome.instance == welcome.instance for worker in self._workers.values()):
            return "it is already connected at another address"
        # A config.json may leave the size out. A request is validated before its version is known, so all must agree.
        for size in {worker.welcome.vocab_size for worker in self._workers.values()} - {welcome.vocab_size}:
            return f"it holds another model: it has {welcome.vocab_size} token ids, and the workers in use have {size}"
        return None
