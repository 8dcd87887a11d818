"""Writes an answer to its HTTP connection, as server-sent events or as one JSON object."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from textwrap import shorten
from urllib.parse import quote

from aiohttp import web

from ropeway.protos import inference_pb2 as api
from ropeway.router.api import sender
from ropeway.router.api.http.dialect import Answer
from ropeway.router.api.http.incoming import Incoming
from ropeway.router.errors import InvalidRequest, RequestError
from ropeway.router.requests.call import Call

MAX_ANSWER_BYTES = 64 << 20
_PIECE_BYTES = 256 << 10
_HEADER_CHARACTERS, _KEYWORD_CHARACTERS = 1536, 256
_COMMENT = b": keep-alive\n\n"
_JSON_HEADERS = {"Content-Type": "application/json"}
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx would hold the tokens back.
}


class Reply:
    """The response to one request.

    A stream's status goes out with its first token, and no sooner than `release`. Until then, a choice that is
    refused can still fail the whole request with its own status. Only `keep_alive` sends the status sooner.
    """

    def __init__(self, incoming: Incoming, stream: bool, answer: Answer) -> None:
        self._request = incoming.request
        self._request_id = incoming.id
        self._stream = stream
        self._answer = answer
        headers = _STREAM_HEADERS if stream else _JSON_HEADERS
        self.response = web.StreamResponse(headers=headers | incoming.response_headers)
        self._released = asyncio.Event()
        self._buffered_bytes = 0
        self._written_at = time.monotonic()

    def name_unenforced(self, keywords: Sequence[str]) -> None:
        """Name the keywords of the tools' schemas that the calls are not held to, as many as a proxy has room for."""
        if not keywords or self.response.prepared:
            return
        names = [quote(each, safe="#/$:") for each in keywords]
        half = _KEYWORD_CHARACTERS // 2
        names = [each if len(each) <= _KEYWORD_CHARACTERS else f"{each[:half]}...{each[-half:]}" for each in names]
        value = shorten(", ".join(names), _HEADER_CHARACTERS, placeholder=" ...", break_on_hyphens=False)
        self.response.headers["x-unenforced-keywords"] = value

    def release(self) -> None:
        """Let the stream begin, because no choice is about to be refused."""
        self._released.set()

    async def write(self, index: int, call: Call, response: api.GenerateResponse) -> None:
        """Send a response of choice `index` as an event, or buffer it if the answer is not streamed."""
        if not self._stream:
            self._buffered_bytes += self._answer.buffer(index, call, response)
            if self._buffered_bytes > MAX_ANSWER_BYTES:
                message = f"the answer reached {MAX_ANSWER_BYTES} bytes: set stream, or ask for less"
                raise InvalidRequest(message, reason="too_large")
            return
        await self._released.wait()
        await self._send(self._answer.events(index, call, response))

    async def keep_alive(self, seconds: float) -> None:
        """Until cancelled, send a comment whenever the stream has been silent for `seconds`."""
        with suppress(ConnectionError):
            while True:
                seconds_left = self._written_at + seconds - time.monotonic()
                if seconds_left <= 0:
                    await self._send(_COMMENT)
                await asyncio.sleep(max(seconds_left, 0))

    async def finish(self) -> None:
        if self._stream:
            await self._end(self._answer.last_events())
        else:
            whole = self._answer.whole()
            self.response.content_length = len(whole)
            await self._end(whole)

    async def fail(self, error: RequestError) -> None:
        """End a stream that has begun with an error event, and not as a finished answer ends."""
        await self._end(self._answer.error_events(error, self._request_id))

    async def _send(self, events: bytes) -> None:
        if events:  # A response has none if it holds only reasoning that is not shown, or part of a character.
            self._written_at = time.monotonic()
        await self.response.prepare(self._request)
        await self.response.write(events)

    async def _end(self, data: bytes) -> None:
        await _write_last(self._request, self.response, data)


async def send_json(incoming: Incoming, data: bytes) -> web.StreamResponse:
    response = web.StreamResponse(headers=_JSON_HEADERS | incoming.response_headers)
    response.content_length = len(data)
    await _write_last(incoming.request, response, b"" if incoming.request.method == "HEAD" else data)
    return response


async def send_json_pieces(incoming: Incoming, pieces: AsyncIterator[bytes]) -> web.StreamResponse:
    """Send JSON that is made as it is written, so that only a piece of it is held at a time."""
    response = web.StreamResponse(headers=_JSON_HEADERS | incoming.response_headers)
    async with _ending(incoming.request, response) as limit:
        await response.prepare(incoming.request)
        async for piece in pieces:
            await _write_within(limit, response, piece)
    return response


async def _write_last(request: web.Request, response: web.StreamResponse, data: bytes) -> None:
    async with _ending(request, response) as limit:
        await response.prepare(request)
        await _write_within(limit, response, data)


async def _write_within(limit: asyncio.Timeout, response: web.StreamResponse, data: bytes) -> None:
    loop = asyncio.get_running_loop()
    for start in range(0, len(data), _PIECE_BYTES):
        limit.reschedule(loop.time() + sender.WRITE_TIMEOUT_SECONDS)
        await response.write(data[start : start + _PIECE_BYTES])


@asynccontextmanager
async def _ending(request: web.Request, response: web.StreamResponse) -> AsyncIterator[asyncio.Timeout]:
    """End a response with the block. If the caller will not read it, abort: a close would wait, and hold the bytes."""
    sent = False
    try:
        async with asyncio.timeout(None) as limit:
            yield limit
            await response.write_eof()
        sent = True
    except (TimeoutError, ConnectionError):
        pass
    finally:
        if not sent and (transport := request.transport):
            transport.abort()
