"""The ZeroMQ socket on which a worker talks to any number of routers."""

import math
from collections.abc import Iterator
from contextlib import ExitStack

import zmq
from google.protobuf.message import DecodeError

from ropeway.kernels.errors import UnsupportedError
from ropeway.protos import link_pb2
from ropeway.protos.link import prepare
from ropeway.security.curve import CurveKeys, guarded
from ropeway.security.watched import Watched


class LinkSocket:
    """Sends and receives the link's messages. A router is known by the identity that ZeroMQ gave its connection."""

    def __init__(self, address: str, curve: Watched[CurveKeys] | None) -> None:
        with ExitStack() as stack:
            context = stack.enter_context(zmq.Context())
            self._socket: zmq.Socket[bytes] = stack.enter_context(context.socket(zmq.ROUTER))
            self._socket.set(zmq.ROUTER_MANDATORY, 1)  # A send to a router that has gone then fails, and is noticed.
            if curve:
                stack.enter_context(guarded(self._socket, curve))
            try:
                self._socket.bind(prepare(self._socket, address))
            except zmq.ZMQError as error:
                raise UnsupportedError(f"cannot listen on {address}: {error.strerror}") from error
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    def wait(self, seconds: float) -> bool:
        """Wait up to `seconds` for a frame, and return whether one is there."""
        return bool(self._socket.poll(math.ceil(1000 * seconds)))

    def receive(self, max_frames: int) -> Iterator[tuple[bytes, link_pb2.ToWorker]]:
        """Yield each message that has arrived, with its router, without waiting. A malformed frame is skipped."""
        for _ in range(max_frames):
            if not int(self._socket.get(zmq.EVENTS)) & zmq.POLLIN:
                return
            router, frame, *pixels = self._socket.recv_multipart()
            try:
                message = link_pb2.ToWorker.FromString(frame)
            except DecodeError:
                continue
            if pixels:
                crops = (crop for image in message.submit.images for crop in image.crops)
                for crop, data in zip(crops, pixels, strict=False):
                    crop.pixels = data
            yield router, message

    def send(self, router: bytes, message: link_pb2.ToRouter) -> bool:
        """Send without waiting. Return False if the router has gone."""
        try:
            self._socket.send_multipart([router, message.SerializeToString()], zmq.DONTWAIT)
        except zmq.ZMQError:
            return False
        return True
