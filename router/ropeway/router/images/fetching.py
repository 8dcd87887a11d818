"""Downloads images from the hosts that the operator lists, and from no other."""

import asyncio
from collections.abc import Callable, Collection

import aiohttp
from yarl import URL

from ropeway.router.images.decoding import MAX_FILE_BYTES, BadImage

MAX_SECONDS = 15.0
MAX_REDIRECTS = 3
_MAX_URL_CHARACTERS = 8192
_REDIRECTS = (301, 302, 303, 307, 308)


class Fetcher:
    def __init__(self, hosts: Collection[str], seconds: float = MAX_SECONDS) -> None:
        """A host that is given with no port is allowed on those of HTTP and HTTPS."""
        listed = [URL(f"//{host}") for host in hosts]
        self._allowed = {
            (each.raw_host, port) for each in listed for port in ([each.explicit_port] if each.port else [80, 443])
        }
        self._seconds = seconds

    async def fetch(self, address: str, on_growth: Callable[[int], None]) -> bytes:
        """`on_growth` is told how many bytes have arrived. No error has more of the address than its host."""
        try:
            url = self._checked(URL(address) if len(address) <= _MAX_URL_CHARACTERS else URL(), "is at")
            # Each download has its own session, so that no cookie passes between tenants.
            async with asyncio.timeout(self._seconds), aiohttp.ClientSession(auto_decompress=False) as session:
                return await self._follow(session, url, on_growth)
        except TimeoutError:
            raise BadImage(f"did not arrive within {self._seconds:g} s") from None
        except ValueError:
            raise BadImage("has a malformed address") from None
        except aiohttp.ClientError as error:
            raise BadImage(f"could not be fetched ({type(error).__name__})") from None

    async def _follow(self, session: aiohttp.ClientSession, url: URL, on_growth: Callable[[int], None]) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            async with session.get(url, allow_redirects=False, headers={"Accept-Encoding": "identity"}) as response:
                if response.status == 200:
                    return await _body(response, on_growth)
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    raise BadImage(f"could not be fetched (status {response.status})")
                url = self._checked(url.join(URL(response.headers["Location"])), "redirects to")
        raise BadImage(f"redirects more than {MAX_REDIRECTS} times")

    def _checked(self, url: URL, verb: str) -> URL:
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise BadImage(f"{verb} no http or https address of up to {_MAX_URL_CHARACTERS} characters")
        if (url.raw_host, url.port) not in self._allowed:
            host = f"{url.raw_host[:100]}:{url.port}".replace('"', "")
            raise BadImage(f'{verb} "{host}", which --allow-image-host does not list; send the image itself')
        return url


async def _body(response: aiohttp.ClientResponse, on_growth: Callable[[int], None]) -> bytes:
    chunks = []
    size = 0
    async for chunk in response.content.iter_any():
        size += len(chunk)
        if max(size, response.content_length or 0) > MAX_FILE_BYTES:
            raise BadImage(f"is over the limit of {MAX_FILE_BYTES} bytes")
        on_growth(size)
        chunks.append(chunk)
    return b"".join(chunks)
