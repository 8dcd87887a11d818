"""Carries each stream from the queue to a worker, and its tokens back."""

import asyncio
import itertools
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ropeway.protos import link_pb2
from ropeway.router.errors import InternalError, InvalidRequest, Overloaded, RequestError, Unavailable
from ropeway.router.link import Link
from ropeway.router.placement import WorkerLoad, choose
from ropeway.router.stream import Stream

_log = logging.getLogger(__name__)
_FAILURES = {link_pb2.Failure.INVALID: InvalidRequest, link_pb2.Failure.OVERLOADED: Overloaded}


class _Worker(WorkerLoad):
    def __init__(self, link: Link, welcome: link_pb2.Welcome) -> None:
        super().__init__(welcome.max_num_seqs)
        self.link, self.welcome = link, welcome
        self.streams: dict[int, Stream] = {}
        self.take_report(welcome.load)

    def take_report(self, load: link_pb2.Load) -> None:
        self.reported(load.received, load.running + load.waiting, load.queued_tokens, load.kv_usage)


class Dispatcher:
    def __init__(self, queue_timeout: float, on_fleet_change: Callable[[], None]) -> None:
        self._queue_timeout, self._on_fleet_change = queue_timeout, on_fleet_change
        self._workers: dict[Link, _Worker] = {}
        self._queue: OrderedDict[Stream, None] = OrderedDict()
        self._placed: dict[Stream, tuple[_Worker, int]] = {}
        self._ids = itertools.count(1)

    @property
    def fleet(self) -> list[link_pb2.Welcome]:
        return [worker.welcome for worker in self._workers.values()]

    @contextmanager
    def running(self, stream: Stream) -> Iterator[None]:
        """Leaving, for whatever reason, cancels what is left of the work."""
        if not self._workers:
            stream.fail(Unavailable("no worker is ready"))
        if not stream.ended:
            self._queue[stream] = None
            self._place()
        timer = asyncio.get_running_loop().call_later(self._queue_timeout, self._expire, stream)
        try:
            yield
        finally:
            timer.cancel()
            self._release(stream)
            self._place()

    def fail_all(self, error: RequestError) -> None:
        for stream in [*self._queue, *self._placed]:
            self._fail(stream, error)

    def joined(self, link: Link, welcome: link_pb2.Welcome) -> None:
        if welcome.protocol != link_pb2.PROTOCOL_VERSION:
            _log.error(
                "Not using %s: it speaks protocol %d, not %d", link.name, welcome.protocol, link_pb2.PROTOCOL_VERSION
            )
        elif any(other.fingerprint != welcome.fingerprint for other in self.fleet):
            _log.error("Not using %s: its model or kernels differ from the other workers'", link.name)
        else:
            _log.info("Connected to %s", link.name)
            self._workers[link] = _Worker(link, welcome)
            self._on_fleet_change()
            self._place()

    def left(self, link: Link) -> None:
        if (worker := self._workers.pop(link, None)) is None:
            return
        _log.info("Disconnected from %s, which had %d streams", link.name, len(worker.streams))
        for stream in list(worker.streams.values()):
            stream.fail(Unavailable("the worker that ran this request is gone"))
            self._release(stream, cancel=False)
        if not self._workers:
            self.fail_all(Unavailable("no worker is ready"))
        self._on_fleet_change()

    def iterated(self, link: Link, iteration: link_pb2.Iteration) -> None:
        """A frame may speak of requests that have since been cancelled. They are passed over."""
        if (worker := self._workers.get(link)) is None:
            return
        worker.take_report(iteration.load)
        streams = worker.streams
        for number in iteration.started:
            if (stream := streams.get(number)) and stream.started is None:
                stream.started = time.monotonic() - iteration.seconds
        for number in iteration.preempted:
            if stream := streams.get(number):
                stream.preemptions += 1
        logprobs = dict(iteration.logprobs)
        for number, index, token in zip(iteration.ids, iteration.indexes, iteration.tokens, strict=True):
            if stream := streams.get(number):
                self._deliver(stream, index, token, logprobs.get(number))
        for failure in iteration.failures:
            if stream := streams.get(failure.id):
                self._fail(stream, _FAILURES.get(failure.kind, InternalError)(failure.message))
        self._place()

    def _deliver(self, stream: Stream, index: int, token: int, logprobs: link_pb2.Logprobs | None) -> None:
        try:
            if index != stream.length:
                raise InternalError(f"token {index} arrived in place of token {stream.length}")
            stream.push(token, logprobs)
        except Exception as error:  # One stream's trouble must not end the others.
            stream.fail(InternalError(repr(error)))
        if stream.ended:
            self._release(stream, cancel=not stream.ended_by_its_tokens)

    def _place(self) -> None:
        while self._queue and (worker := choose(self._workers.values())):
            (stream, _), number = self._queue.popitem(last=False), next(self._ids)
            message = link_pb2.ToWorker(submit=stream.request.submit)
            message.submit.id = number
            worker.link.send(message)
            worker.sent(number, len(message.submit.prompt) + stream.length)
            worker.streams[number], self._placed[stream] = stream, (worker, number)
            worker.held += 1

    def _expire(self, stream: Stream) -> None:
        if stream.started is None:
            self._fail(
                stream, Overloaded(f"the request did not start within --queue-timeout, {self._queue_timeout:g} s")
            )
            self._place()

    def _fail(self, stream: Stream, error: RequestError) -> None:
        stream.fail(error)
        self._release(stream)

    def _release(self, stream: Stream, cancel: bool = True) -> None:
        """The one way out of the dispatcher. A second call does nothing."""
        self._queue.pop(stream, None)
        if placed := self._placed.pop(stream, None):
            worker, number = placed
            del worker.streams[number]
            worker.held -= 1
            if cancel:
                worker.link.send(link_pb2.ToWorker(cancel=number))
