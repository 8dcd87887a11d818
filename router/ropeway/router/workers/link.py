"""The router's end of the link to one worker."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Iterator
from typing import Protocol

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from ropeway.protos import link_pb2
from ropeway.protos.link import prepare
from ropeway.security.curve import CurveKeys, dial_with
from ropeway.security.watched import Watched

_log = logging.getLogger(__name__)
_RETRY_SECONDS = 0.2
_FRAMES_IN_A_ROW = 64
_REFUSED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL


class Listener(Protocol):
    def handshake_failed(self, link: "Link") -> None: ...

    def joined(self, link: "Link", welcome: link_pb2.Welcome) -> None: ...

    def iterated(self, link: "Link", iteration: link_pb2.Iteration) -> None: ...

    def left(self, link: "Link") -> None: ...


class Link:
    """Each connection has a new socket, so nothing meant for one worker process reaches its successor."""

    def __init__(self, address: str, listener: Listener, curve: Watched[CurveKeys] | None = None) -> None:
        self.address = address
        self._listener = listener
        self._curve = curve
        self._refusals = 0  # Handshakes that have failed in a row.
        self._dropped = asyncio.Event()
        self._socket: zmq.asyncio.Socket

    async def run(self) -> None:
        while True:
            with zmq.asyncio.Context.instance().socket(zmq.DEALER) as self._socket:
                self._socket.set(zmq.IMMEDIATE, 1)
                try:
                    await self._until_disconnected()
                except Exception:
                    _log.exception("The link to %s failed", self.address)
                finally:
                    self._listener.left(self)
            await asyncio.sleep(_RETRY_SECONDS)

    def drop(self) -> None:
        """Close the connection and make a new one. The worker then frees whatever it held for the old."""
        self._dropped.set()

    def send(self, message: link_pb2.ToWorker, *pixels: bytes) -> None:
        """`pixels` are those of a Submit's crops. To copy a photo's would pause every stream for 0.1 s or more."""
        frame = message.SerializeToString()
        if pixels:
            sending = self._socket.send_multipart([frame, *pixels], zmq.DONTWAIT, copy=False)
        else:
            sending = self._socket.send(frame, zmq.DONTWAIT)
        assert isinstance(sending, asyncio.Future)
        with contextlib.suppress(zmq.Again):  # The connection has just dropped, and `left` is about to say so.
            sending.result()

    async def _until_disconnected(self) -> None:
        if self._curve:
            dial_with(self._socket, self._curve.value, turn=self._refusals)
        with _monitored(self._socket) as monitor:
            self._socket.connect(prepare(self._socket, self.address))
            async with asyncio.TaskGroup() as tasks:
                self._dropped.clear()
                receiving = tasks.create_task(self._receive())
                watching = tasks.create_task(self._drop_on_disconnect(monitor))
                await self._dropped.wait()
                receiving.cancel()
                watching.cancel()

    async def _drop_on_disconnect(self, monitor: zmq.asyncio.Socket) -> None:
        if parse_monitor_message(await monitor.recv_multipart())["event"] & _REFUSED:
            self._refusals += 1
            if self._refusals == 1 + (len(self._curve.value.peers) if self._curve else 1):
                self._listener.handshake_failed(self)
        self.drop()

    async def _receive(self) -> None:
        await self._socket.send(link_pb2.ToWorker(hello={}).SerializeToString())
        for count in itertools.count(1):
            message = link_pb2.ToRouter.FromString(await self._socket.recv())
            if message.HasField("welcome"):
                self._refusals = 0
                self._listener.joined(self, message.welcome)
            else:
                self._listener.iterated(self, message.iteration)
            # recv does not yield while frames are ready, so without this a backlog would starve the other tasks.
            if not count % _FRAMES_IN_A_ROW:
                await asyncio.sleep(0)


@contextlib.contextmanager
def _monitored(socket: zmq.asyncio.Socket) -> Iterator[zmq.asyncio.Socket]:
    with socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | _REFUSED) as monitor:
        try:
            yield monitor
        finally:
            # An event for a closed monitor would block ZeroMQ's one I/O thread, and with it every link, for ever.
            socket.disable_monitor()
