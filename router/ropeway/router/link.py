"""The router's end of the link to one worker."""

import asyncio
import contextlib
import logging
from typing import Protocol

import zmq
import zmq.asyncio

from ropeway.protos import link_pb2
from ropeway.protos.link import prepare

_log = logging.getLogger(__name__)
_RETRY_SECONDS = 0.5


class Listener(Protocol):
    def joined(self, link: "Link", welcome: link_pb2.Welcome) -> None: ...

    def iterated(self, link: "Link", iteration: link_pb2.Iteration) -> None: ...

    def left(self, link: "Link") -> None: ...


class Link:
    """Each connection has a new socket, so nothing meant for one worker process reaches its successor."""

    def __init__(self, name: str, address: str, listener: Listener) -> None:
        self.name, self._address, self._listener = name, address, listener
        self._socket: zmq.asyncio.Socket

    async def run(self) -> None:
        while True:
            with zmq.asyncio.Context.instance().socket(zmq.DEALER) as self._socket:
                self._socket.set(zmq.IMMEDIATE, 1)
                try:
                    await self._until_disconnected()
                except Exception:
                    _log.exception("The link to %s failed", self.name)
                finally:
                    self._listener.left(self)
            await asyncio.sleep(_RETRY_SECONDS)

    def send(self, message: link_pb2.ToWorker) -> None:
        sending = self._socket.send(message.SerializeToString(), zmq.DONTWAIT)
        assert isinstance(sending, asyncio.Future)
        with contextlib.suppress(zmq.Again):  # The connection has just dropped, and `left` is about to say so.
            sending.result()

    async def _until_disconnected(self) -> None:
        with self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            self._socket.connect(prepare(self._socket, self._address))
            async with asyncio.TaskGroup() as tasks:
                conversation = tasks.create_task(self._converse())
                await monitor.recv_multipart()
                conversation.cancel()

    async def _converse(self) -> None:
        await self._socket.send(link_pb2.ToWorker(hello={}).SerializeToString())
        while True:
            message = link_pb2.ToRouter.FromString(await self._socket.recv())
            if message.HasField("welcome"):
                self._listener.joined(self, message.welcome)
            else:
                self._listener.iterated(self, message.iteration)
            await asyncio.sleep(0)  # recv does not yield while frames are ready.
