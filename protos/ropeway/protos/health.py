"""Internal: the health protocols that routers and workers answer. Each answer is worked out when it is asked for."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from typing import Any

import grpc
from aiohttp import web
from grpc_health.v1 import health_pb2, health_pb2_grpc

_Status = health_pb2.HealthCheckResponse
_WATCH_SECONDS = 0.05
_UNHEARD = logging.Logger(__name__, logging.CRITICAL)  # Or each malformed request would be logged, bytes and all.


class ListenError(Exception):
    pass


class GrpcHealth(health_pb2_grpc.HealthServicer):
    def __init__(self, ready: Callable[[], bool], services: Collection[str] = ()) -> None:
        self._ready, self._services = ready, {"", *services}

    async def Check(self, request: health_pb2.HealthCheckRequest, context: Any) -> _Status:
        if request.service not in self._services:
            await context.abort(grpc.StatusCode.NOT_FOUND)
        return self._status(request.service)

    async def Watch(self, request: health_pb2.HealthCheckRequest, context: Any) -> AsyncIterator[_Status]:
        last = None
        while True:
            if (status := self._status(request.service)) != last:
                yield (last := status)
            await asyncio.sleep(_WATCH_SECONDS)

    def _status(self, service: str) -> _Status:
        if service not in self._services:
            return _Status(status=_Status.SERVICE_UNKNOWN)
        return _Status(status=_Status.SERVING if self._ready() else _Status.NOT_SERVING)


def listen(server: grpc.aio.Server, host: str, port: int) -> str:
    """Returns the address that it got."""
    try:
        return _address(host, server.add_insecure_port(_address(host, port)))
    except RuntimeError as error:
        raise ListenError(f"cannot listen on {_address(host, port)}: check --host and --port") from error


@asynccontextmanager
async def http_health(host: str, port: int, alive: Callable[[], bool], ready: Callable[[], bool]) -> AsyncIterator[str]:
    """Serves /healthz and /readyz, and yields the address that it got."""

    async def answer(request: web.Request) -> web.Response:
        well = alive() if request.path == "/healthz" else ready()
        return web.Response(status=200 if well else 503, text="ok\n" if well else "unavailable\n")

    app = web.Application()
    app.add_routes([web.get("/healthz", answer), web.get("/readyz", answer)])
    runner = web.AppRunner(app, access_log=None, logger=_UNHEARD, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise ListenError(f"cannot listen on {_address(host, port)}: check --host and --http-port") from error
        yield _address(host, runner.addresses[0][1])
    finally:
        await runner.cleanup()


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
