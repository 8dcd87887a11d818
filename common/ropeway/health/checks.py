"""The ports of routers and workers, and their health checks, each worked out when it is asked for."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from ssl import SSLContext
from typing import Any

import grpc
from aiohttp import web
from aiohttp.http import HttpProcessingError
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ropeway.protos.errors import StartupError

_Status = health_pb2.HealthCheckResponse
_WATCH_SECONDS = 0.05
_IDLE_SECONDS = 620  # Longer than load balancers keep a connection, or one could send on it as it closes.
_log = logging.getLogger(__name__)


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Or each malformed request would be logged, bytes and all."""
    error = record.exc_info[1] if record.exc_info else None
    return error is not None and not isinstance(error, HttpProcessingError | web.RequestPayloadError | OSError)


_log.addFilter(_is_our_fault)


class GrpcHealth(health_pb2_grpc.HealthServicer):
    def __init__(self, ready: Callable[[], bool], services: Mapping[str, Callable[[], bool]] | None = None) -> None:
        """`ready` answers for the server as a whole, and each of `services` for its name."""
        self._services = {**(services or {}), "": ready}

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
        return _Status(status=_Status.SERVING if self._services[service]() else _Status.NOT_SERVING)


def listen(server: grpc.aio.Server, host: str, port: int, tls: grpc.ServerCredentials | None = None) -> str:
    """Returns the address that it got."""
    address = _address(host, port)
    try:
        return _address(host, server.add_secure_port(address, tls) if tls else server.add_insecure_port(address))
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {address}: check --host and --port") from error


def operations_app(
    alive: Callable[[], bool], ready: Callable[[], bool], metrics: Callable[[], bytes]
) -> web.Application:
    """/healthz, /readyz and /metrics."""

    async def health(request: web.Request) -> web.Response:
        well = alive() if request.path == "/healthz" else ready()
        return web.Response(status=200 if well else 503, text="ok\n" if well else "unavailable\n")

    async def scrape(request: web.Request) -> web.Response:
        return web.Response(body=metrics(), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    app = web.Application()
    app.add_routes([web.get("/healthz", health), web.get("/readyz", health), web.get("/metrics", scrape)])
    return app


@asynccontextmanager
async def serve_http(
    app: web.Application,
    host: str,
    port: int,
    tls: SSLContext | None = None,
    shared: bool = False,
    flag: str = "--http-port",
) -> AsyncIterator[str]:
    """Yields the address that it got. With `shared`, other processes may listen on it too."""
    runner = web.AppRunner(
        app,
        access_log=None,
        logger=_log,
        shutdown_timeout=1,
        keepalive_timeout=_IDLE_SECONDS,
        handler_cancellation=True,  # A caller that leaves takes its work with it.
        auto_decompress=False,  # Or even a body that no handler reads would be inflated.
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls, backlog=4096, reuse_port=shared).start()
        except OSError as error:
            raise StartupError(f"cannot listen on {_address(host, port)}: check --host and {flag}") from error
        yield _address(host, runner.addresses[0][1])
    finally:
        await runner.cleanup()


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
