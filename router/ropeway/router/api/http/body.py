"""Receives and parses requests' bodies, within bounds on their size, their time and the memory that all hold."""

import asyncio
import string
import zlib
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError

from ropeway.router.api.held_bytes import Holding
from ropeway.router.api.http.failures import BODY_TOO_LARGE, Refusal, TooLong
from ropeway.router.api.http.origins import Origins
from ropeway.router.api.intake import Intake

MAX_BODY_BYTES = 8 << 20
MAX_BODY_BYTES_WITH_IMAGES = 64 << 20  # In base64, the files that fill a gRPC message.
MAX_BODY_SECONDS = 60.0
_BASE64 = (string.ascii_letters + string.digits + "+/-_").encode()

Value = TypeVar("Value")


class Body(Holding):
    """One request's body. It counts against the limits until the `with` block ends, since its parsed form lives on."""

    def __init__(self, request: web.Request, intake: Intake, origins: Origins, with_images: bool) -> None:
        super().__init__(intake.held)
        self._limit = MAX_BODY_BYTES_WITH_IMAGES if with_images else MAX_BODY_BYTES
        self._request = request
        self._intake = intake
        self._origins = origins
        self._examined_bytes = 0
        self._other_bytes = 0  # Those of them that are not base64.

    async def read(self, parse: Callable[[bytearray], Value], input_name: str, tenant: str) -> Value:
        """Receive, decompress and parse it. If it is too large, the caller is told to shorten `input_name`."""
        request = self._request
        self.tenant = tenant
        self._origins.check_post(request)
        encoding = request.headers.get("Content-Encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise Refusal("Content-Encoding takes gzip, deflate or identity", status=415)
        self._make_room(request.content_length or 0, input_name)  # So one that has no room is refused unread.
        data = await self._receive(input_name, compressed=encoding != "identity")
        return await self._intake.prepare(partial(parse, data), len(data), tenant)

    async def _receive(self, input_name: str, compressed: bool) -> bytearray:
        """Inflate on the tenant's fair share of the threads.

        aiohttp would inflate on the event loop, and to the end, even a body that has been refused.
        """
        # Adding 32 makes zlib accept a gzip header as well as its own.
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32) if compressed else None
        data = bytearray()
        wire_bytes = 0
        try:
            async with asyncio.timeout(MAX_BODY_SECONDS):
                async for chunk in self._request.content.iter_any():
                    wire_bytes += len(chunk)
                    if inflater:
                        inflate = partial(inflater.decompress, chunk, self._limit + 1 - len(data))
                        chunk = await self._intake.prepare(inflate, self._limit, self.tenant)
                    self._make_room(max(wire_bytes, len(data) + len(chunk)), input_name)
                    data += chunk
                    if len(data) > MAX_BODY_BYTES:
                        self._check_base64(data, input_name)
        except TimeoutError:
            raise Refusal(f"the body did not arrive within {MAX_BODY_SECONDS:g} s", status=408) from None
        except zlib.error:
            raise Refusal("the body does not match its Content-Encoding") from None
        except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
            raise Refusal("the body is cut short or badly framed") from None
        return data

    def _check_base64(self, data: bytearray, input_name: str) -> None:
        """Keep the larger limit for images. As many bytes of commas and escapes would pause the router for seconds."""
        self._other_bytes += len(data[self._examined_bytes :].translate(None, _BASE64))
        self._examined_bytes = len(data)
        if self._other_bytes > MAX_BODY_BYTES:
            message = f"the body has over {MAX_BODY_BYTES} bytes that are not base64: shorten {input_name}"
            raise TooLong(message, input_name, BODY_TOO_LARGE)

    def _make_room(self, size: int, input_name: str) -> None:
        if size > self._limit:
            message = f"the body is over the limit of {self._limit} bytes: shorten {input_name}"
            raise TooLong(message, input_name, BODY_TOO_LARGE)
        self.grow_to(size)
