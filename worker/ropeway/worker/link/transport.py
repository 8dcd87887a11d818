"""The worker's main loop: it reads the routers' messages, steps the engine, and sends each router its tokens."""

import logging
import time
import uuid
from collections import defaultdict
from dataclasses import replace

from ropeway.protos import inference_pb2, link_pb2
from ropeway.security.curve import CurveKeys
from ropeway.security.watched import POLL_SECONDS, Watched
from ropeway.telemetry.traces import Traces
from ropeway.telemetry.worker_metrics import WorkerMetrics
from ropeway.worker import host
from ropeway.worker.engine import Report
from ropeway.worker.grammars import masks
from ropeway.worker.grammars.compiler import Compiler
from ropeway.worker.health import Health
from ropeway.worker.link import frames
from ropeway.worker.link.images import ImageDecoder, TooManyPixels
from ropeway.worker.link.socket import LinkSocket
from ropeway.worker.link.trace_spans import Spans
from ropeway.worker.link.validation import validate
from ropeway.worker.scheduling.cache.holdings import Tier
from ropeway.worker.scheduling.sequence import Key
from ropeway.worker.startup.start import Worker

_log = logging.getLogger(__name__)
MAX_WAITING = 8192
_MAX_WAIT_SECONDS = 0.2  # An idle loop still comes round this often, to show that it is alive and to notice a drain.
_MAX_FRAMES_PER_ITERATION = 1024  # A flood of frames must not stop the running sequences.
_PIXELS_SHARE = 0.25  # Of the host's memory, for the images of all requests.


class Transport:
    """Serves an engine to routers. The socket and the engine share one thread, so there are no locks or queues."""

    def __init__(
        self,
        address: str,
        worker: Worker,
        config_digest: str,
        health: Health,
        curve: Watched[CurveKeys] | None = None,
        metrics: WorkerMetrics | None = None,
        traces: Traces | None = None,
    ) -> None:
        self._engine = worker.engine
        self._scheduler = worker.engine.scheduler
        self._masks = worker.masks
        self._compiler = Compiler(worker.masks.threads)
        self._adapters = worker.adapters
        self._images = ImageDecoder(self._scheduler.limits.images, int(_PIXELS_SHARE * host.memory()[1]))
        self._health = health
        self._curve = curve
        self._metrics = metrics or WorkerMetrics()
        self._spans = Spans(traces) if traces else None
        self._read_memory = worker.memory
        self._memory = worker.memory()
        self._refresh_at = 0.0
        self._last_ids: dict[bytes, int] = {}  # For each router that has said hello, the id of its last Submit.
        self._failures: defaultdict[bytes, list[link_pb2.Failure]] = defaultdict(list)  # Not yet sent, by router.

        self._welcome = frames.encode_welcome(uuid.uuid4().hex, self._scheduler.limits, worker.max_context_tokens)
        self._welcome.config_digest = config_digest
        self._welcome.fingerprint = worker.fingerprint
        self._welcome.exact = worker.exact
        self._welcome.fallbacks.update(worker.fallbacks)
        self._welcome.vocab_size = worker.vocab_size
        self._welcome.task = getattr(inference_pb2, f"TASK_{worker.task.upper()}")
        self._welcome.width = worker.width
        self._metrics.joined(self._welcome)
        self._socket = LinkSocket(address, curve)
        _log.info("Listening for routers on %s", address)

    def serve(self) -> None:
        """Run until a drain has left no request. Once it is overdue, routers cancel those that can go elsewhere."""
        try:
            self._loop()
        finally:
            if self._spans:
                self._spans.end_all()
            self._masks.threads.close()
            self._socket.close()

    def _loop(self) -> None:
        drain_announced = False
        while not self._health.out_of_time:
            self._health.tick()
            self._refresh_if_due()
            self._end_costly_grammars()
            if self._health.draining and not drain_announced:
                drain_announced = True
                self._send_iteration(None)
            if self._scheduler.tiers and self._health.overdue:
                self._scheduler.tiers.finishes_transfers = False

            longest_wait = masks.POLL_SECONDS if self._compiler else _MAX_WAIT_SECONDS
            timeout = min(self._engine.seconds_until_ready(), longest_wait)
            timed_out = timeout > 0 and not self._socket.wait(timeout)
            if timed_out and self._engine.idle and not self._compiler:
                if drain_announced:
                    return  # The wait has given the last frames time to leave.
                continue

            self._receive()
            if self._compiler:
                self._schedule_compiled()
            report = self._engine.step()
            # Before a pause there is no report, but routers still need the load and any refusals.
            if report is not None or self._engine.seconds_until_ready() > 0:
                self._send_iteration(report)

    def _refresh_if_due(self) -> None:
        """Look again at the device's memory, the key file and the adapters. That is too slow for every iteration."""
        now = time.monotonic()
        if now < self._refresh_at:
            return
        self._refresh_at = now + POLL_SECONDS
        self._memory = self._read_memory()
        self._metrics.reported(self._load())
        if self._curve:
            self._curve.poll()
        if self._adapters:
            self._adapters.refresh(live=[*self._scheduler, *self._compiler])
            if self._adapters.has_news:
                self._compiler.memory.reset_baseline()
                self._send_iteration(None)
        self._send_holdings_changes()

    def _send_holdings_changes(self) -> None:
        """Send the changes that no iteration has carried, such as blocks that reached a tier during a pause."""
        holdings = self._scheduler.holdings
        if holdings and holdings.has_changes:
            self._send_iteration(None)

    def _receive(self) -> None:
        for router, message in self._socket.receive(_MAX_FRAMES_PER_ITERATION):
            match message.WhichOneof("kind"):
                case "hello":
                    self._send_welcome(router)
                case "submit" if router in self._last_ids:
                    self._submit(router, message.submit)
                case "vocabulary" if router in self._last_ids:
                    self._compiler.set_vocabulary(router, message.vocabulary)
                case "send_text" if router in self._last_ids and self._adapters:
                    self._send_text(router, self._adapters.text(message.send_text))
                case "cancel":
                    self._cancel(Key(router, message.cancel))

    def _submit(self, router: bytes, submit: link_pb2.Submit) -> None:
        if submit.id <= self._last_ids[router]:
            return  # A router's ids only rise, so this one is a repeat.
        self._last_ids[router] = submit.id
        request = frames.decode_request(router, submit, self._welcome.vocab_size, time.monotonic())
        if self._scheduler.load().waiting + len(self._compiler) >= MAX_WAITING:
            self._fail(request.key, link_pb2.Failure.OVERLOADED, f"the worker has {MAX_WAITING} requests waiting")
            return
        if submit.adapter:
            adapter = self._adapters.take(request.key, submit.adapter) if self._adapters else None
            if adapter is None:
                self._fail(request.key, link_pb2.Failure.NO_ADAPTER, "")
                return
            sampling = replace(request.sampling, vocab_size=min(submit.vocab_size, adapter.vocab_size))
            request = replace(request, adapter=adapter, sampling=sampling)
        try:
            validate(request, submit.waited_seconds, self._welcome)
            if submit.images:
                request = replace(request, crops=self._images.crops_of(submit, request))
            if submit.HasField("grammar"):
                self._compiler.submit(request, submit.grammar)
            else:
                self._scheduler.submit(request)
        except ValueError as error:
            self._fail(request.key, link_pb2.Failure.INVALID, str(error))
            return
        except TooManyPixels as error:
            self._fail(request.key, link_pb2.Failure.OVERLOADED, str(error))
            return
        if self._spans:
            self._spans.submitted(request.key, submit.traceparent)

    def _schedule_compiled(self) -> None:
        """Give the scheduler each request whose grammar has been compiled."""
        for request, compiled in self._compiler.take_finished():
            if error := compiled.exception():
                self._cancel(request.key)
                self._fail(request.key, link_pb2.Failure.INVALID, str(error))
            else:
                self._masks.add(request.key, compiled.result())
                self._scheduler.submit(request)

    def _end_costly_grammars(self) -> None:
        """End the requests whose grammars take too much memory. They are invalid, so no other worker is given them."""
        keys = self._compiler.over_memory_limit()
        reason = "the grammar takes too much of the worker's memory: simplify it, or send fewer such requests at once"
        for key in keys:
            self._cancel(key)
            self._fail(key, link_pb2.Failure.INVALID, reason)
        if keys:
            _log.warning("Grammars took too much memory, so %d of one tenant's requests were ended", len(keys))
            self._send_iteration(None)

    def _cancel(self, key: Key) -> None:
        self._scheduler.cancel(key)
        self._compiler.release(key)
        self._masks.remove(key)
        if self._spans:
            self._spans.end(key)

    def _fail(self, key: Key, kind: link_pb2.Failure.Kind, message: str) -> None:
        """Queue a failure for the next frame to the request's router."""
        self._failures[key.router].append(link_pb2.Failure(id=key.id, kind=kind, message=message))

    def _close_ended(self, report: Report) -> None:
        """Free the grammars of the requests that have left the batch, and report those that failed."""
        retried = {key for key in report.mask_errors or () if self._compiler.retry(key)}
        for key in report.progress.ended:
            if key not in retried:
                self._compiler.release(key)
        for key in report.progress.failed:
            if key not in retried:
                self._fail_unsampled(key, report)

    def _fail_unsampled(self, key: Key, report: Report) -> None:
        if report.mask_errors and key in report.mask_errors:
            self._fail(key, link_pb2.Failure.INVALID, report.mask_errors[key])
            return
        _log.error("The model gave no usable result for a request: it held NaN, or every token was ruled out")
        self._fail(key, link_pb2.Failure.INTERNAL, "")

    def _send_welcome(self, router: bytes) -> None:
        self._send_holdings_changes()
        message = link_pb2.ToRouter(welcome=self._welcome)
        frames.write_holdings(message.welcome, self._scheduler.holdings)
        if self._adapters:
            self._adapters.write_all(message.welcome)
        received = self._last_ids.setdefault(router, 0)
        message.welcome.load.CopyFrom(self._load())
        message.welcome.load.received = received
        self._send(router, message)

    def _send_text(self, router: bytes, text: link_pb2.AdapterText) -> None:
        message = link_pb2.ToRouter(iteration=link_pb2.Iteration(text=text, load=self._load()))
        message.iteration.load.received = self._last_ids[router]
        self._send(router, message)

    def _send_iteration(self, report: Report | None) -> None:
        """Send each router one frame, with the progress of its own requests and the load of the whole worker."""
        if report:
            self._close_ended(report)
        iterations = frames.encode_iterations(report)
        load = self._load()
        news = self._adapters.take_news() if self._adapters else None
        holdings = frames.take_holdings_changes(self._scheduler.holdings)
        routers = list(self._last_ids)
        for router in routers:
            iteration = iterations[router]
            if news is not None:
                iteration.MergeFrom(news)
            if holdings is not None:
                iteration.holdings.CopyFrom(holdings)
            iteration.load.CopyFrom(load)
            iteration.load.received = self._last_ids[router]
            iteration.failures.extend(self._failures[router])
            self._send(router, link_pb2.ToRouter(iteration=iteration))
        self._failures.clear()

        self._metrics.reported(load)
        if news is not None:
            self._metrics.heard_of_adapters(news)
        if self._spans and report:
            self._spans.iterated(report)
        if len(self._last_ids) < len(routers):
            self._send_iteration(None)  # The load that the others were sent included the work of a router now gone.

    def _load(self) -> link_pb2.Load:
        memory_used, memory_limit = self._memory
        load = link_pb2.Load(
            draining=self._health.draining,
            overdue=self._health.overdue,
            totals=vars(self._engine.totals),
            computed_tokens=self._engine.computed_tokens,
            memory_used=memory_used,
            memory_limit=memory_limit,
            routers=len(self._last_ids),
        )
        if self._scheduler.tiers:
            loaded = self._scheduler.tiers.loader.loaded_tokens
            load.loaded_tokens.update(host=loaded[Tier.HOST], disk=loaded[Tier.DISK])
        if images := self._scheduler.images:
            frames.write_image_totals(load.images, images)
        frames.write_load(load, self._engine)
        load.running += len(self._compiler)  # Each will need a slot, but is not waiting for lack of one.
        return load

    def _send(self, router: bytes, message: link_pb2.ToRouter) -> None:
        """Send a message, and cancel the router's requests if it has gone.

        A router that reconnects has a new identity, and has already resubmitted those requests somewhere.
        """
        if self._socket.send(router, message):
            return
        del self._last_ids[router]
        self._compiler.forget(router)
        for key in [*self._scheduler, *self._compiler]:
            if key.router == router:
                self._cancel(key)
