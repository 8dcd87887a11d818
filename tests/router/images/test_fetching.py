"""Every address here is that of a server which the test has started on loopback."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from ropeway.router.images import fetching
from ropeway.router.images.decoding import BadImage
from ropeway.router.images.fetching import Fetcher


def fetch(address, seconds=10):
    """Return the file or the refusal, and the paths that the host which is not listed was asked for."""
    strayed = []

    async def unlisted(request):
        strayed.append(request.path)
        return web.Response(body=b"secret")

    async def listed(request):
        if request.path == "/moved":
            return web.Response(status=302, headers={"Location": request.query.get("to", "/moved")})
        if request.path in ("/endless", "/slow"):
            response = web.StreamResponse()
            await response.prepare(request)
            while True:
                await response.write(bytes(1000 if request.path == "/endless" else 1))
                await asyncio.sleep(0.01)
        return web.Response(body=b"image", status=200 if request.path == "/image" else 404)

    async def run():
        async with AsyncExitStack() as stack:
            servers = [await stack.enter_async_context(RawTestServer(each)) for each in (listed, unlisted)]
            hosts = [f"127.0.0.1:{server.port}" for server in servers]
            try:
                return await Fetcher(hosts[:1], seconds).fetch(address.format(*hosts), lambda size: None)
            except BadImage as error:
                return str(error)

    return asyncio.run(run()), strayed


@pytest.mark.parametrize("address", ["http://{0}/image", "HTTP://{0}/moved?to=/image"])
def test_an_image_comes_from_a_listed_host(address):
    assert fetch(address) == (b"image", [])


@pytest.mark.parametrize(
    ("address", "problem"),
    [
        ("http://{1}/image?key=private", "which --allow-image-host does not list"),
        ("http://{0}@{1}/image", "which --allow-image-host does not list"),
        ("http://{0}/moved?to=http://{1}/image", 'redirects to "127.0.0.1:'),
        ("http://{0}/moved?to=//{1}/image", 'redirects to "127.0.0.1:'),
        ("http://{0}/moved?to=ftp://{0}/image", "redirects to no http or https address"),
        ("http://{0}/moved", "redirects more than 3 times"),
        ("http://{0}/private", "status 404"),
        ("http://{0}/endless", "is over the limit of 5000 bytes"),
        ("https://{0}/private", "could not be fetched"),
        ("http://{0}x/", "malformed"),
        ("http://{0}/" + "a" * 9000, "of up to 8192 characters"),
    ],
    ids=lambda value: value[:40],
)
def test_any_other_address_or_answer_is_refused(address, problem, monkeypatch):
    monkeypatch.setattr(fetching, "MAX_FILE_BYTES", 5000)

    refusal, strayed = fetch(address)

    assert problem in refusal
    assert "private" not in refusal
    assert not strayed


def test_a_host_that_trickles_is_given_up_on():
    assert fetch("http://{0}/slow", seconds=0.1) == ("did not arrive within 0.1 s", [])
