"""JSON and server-sent events over HTTP, with every fault turned into a RequestFailed."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from ropeway.loadtest.drivers.credentials import Credentials

MAX_LINE_BYTES = 2**25  # The last event from llama.cpp repeats the whole prompt on one line.
MAX_ERROR_BYTES = 2**16


class Http:
    def __init__(self, session: aiohttp.ClientSession, url: str, peer: str, credentials: Credentials) -> None:
        self._session, self._url, self._peer = session, url, peer
        self._headers, self._failure = credentials.headers, credentials.failure

    @asynccontextmanager
    async def call(
        self, path: str, body: Any = None, tenant: str | None = None, speculate: bool = True
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A missing key or a wrong type in the caller's block is the server's fault too."""
        method, url = "GET" if body is None else "POST", self._url + path
        headers = self._headers(tenant) | ({} if speculate else {"x-speculate": "false"})
        try:
            async with self._session.request(
                method, url, json=body, headers=headers, allow_redirects=False
            ) as response:
                if response.status != 200:
                    text = (await response.content.read(MAX_ERROR_BYTES)).decode(errors="replace")
                    raise self._failure(f"http_{response.status}", text)
                yield response
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
            raise self._failure("connection", str(error)) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, *_WRONG_SHAPE) as error:
            raise self._failure("bad_response", f"not an answer from {self._peer}: {error}") from None

    def event(self, line: bytes) -> Any:
        """The JSON on one line of a stream, or None if the line holds none."""
        if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
            return None
        event = json.loads(data.decode(errors="replace"))
        if event.get("error"):
            raise self._failure("stream_error", json.dumps(event["error"]))
        return event


_WRONG_SHAPE = (ValueError, LookupError, TypeError, AttributeError, OverflowError)


@asynccontextmanager
async def connect_http(url: str, peer: str, credentials: Credentials) -> AsyncIterator[Http]:
    async with aiohttp.ClientSession(
        # llama.cpp polls each idle connection from a thread, which would take time from the next target's round.
        connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=credentials.tls.for_http),
        timeout=aiohttp.ClientTimeout(),
        read_bufsize=MAX_LINE_BYTES // 2,  # A line may fill the buffer twice.
    ) as session:
        yield Http(session, url, peer, credentials)
