"""Ends keep-alive while a router drains, so that a caller's next request may reach another router."""

from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler


def end_keep_alive(app: web.Application, draining: Callable[[], bool]) -> None:
    async def announce(request: web.Request, response: web.StreamResponse) -> None:
        if draining():
            response.headers["Connection"] = "close"

    @web.middleware
    async def close(request: web.Request, handler: Handler) -> web.StreamResponse:
        """This also closes after a stream whose headers went out before the drain began."""
        response = await handler(request)
        if draining():
            response.force_close()
        return response

    app.on_response_prepare.append(announce)
    app.middlewares.append(close)
