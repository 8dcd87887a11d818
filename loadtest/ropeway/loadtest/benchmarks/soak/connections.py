"""Channels to the server: a plain one, and one whose connection can be cut."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import grpc

from ropeway.loadtest.drivers.ropeway import DIRECT


def connect(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, DIRECT)


@contextlib.asynccontextmanager
async def cut_on_leaving(address: str) -> AsyncIterator[grpc.aio.Channel]:
    """As when a caller dies: the connection ends with no word from gRPC. Closing a channel would leave it open."""
    host, _, port = address.rpartition(":")

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection(host, port)
            with contextlib.closing(far_writer):
                copying = asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))
                await cut.wait()
        await copying

    cut, listener = asyncio.Event(), await asyncio.start_server(relay, "127.0.0.1", 0)
    async with connect(f"127.0.0.1:{listener.sockets[0].getsockname()[1]}") as channel:
        try:
            yield channel
        finally:
            listener.close()
            cut.set()
            await asyncio.sleep(0)  # The relay ends before the channel can say goodbye.


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(ConnectionError):
        while (data := await reader.read(1 << 16)) and not writer.is_closing():
            writer.write(data)
            await writer.drain()
