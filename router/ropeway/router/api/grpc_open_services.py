"""gRPC's health checks and reflection. They need no key, so they receive their messages apart from the tenants."""

from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from ropeway.health.checks import GrpcHealth
from ropeway.router.api.grpc_messages import Request, parse
from ropeway.router.api.grpc_receiver import Context, Receiver
from ropeway.router.api.grpc_service import SERVICE, method_handler
from ropeway.router.api.held_bytes import HeldBytes
from ropeway.router.errors import InvalidRequest

MAX_MESSAGE_BYTES = 4096
_MAX_HELD_BYTES = 64 << 20


class OpenServices:
    def __init__(self, ready: Callable[[], bool], models: Mapping[str, Callable[[], bool]]) -> None:
        """`models` says for each name of a model whether it is ready."""
        self._health = GrpcHealth(ready, {**models, SERVICE: ready})
        self._reflection: Any = reflection.aio.ReflectionServicer(
            [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        )
        # Each service has its own, so that idle reflection streams keep out no health check.
        held = HeldBytes(_MAX_HELD_BYTES)
        self._receivers: dict[type[Message], Receiver] = {
            kind: Receiver(held, shared_reads=1, max_reads=2)
            for kind in (health_pb2.HealthCheckRequest, reflection_pb2.ServerReflectionRequest)
        }

    def add_to(self, server: grpc.aio.Server) -> None:
        status, described = health_pb2.HealthCheckResponse, reflection_pb2.ServerReflectionResponse
        services = {
            health.SERVICE_NAME: {
                "Check": method_handler(self._check, status, streams=False),
                "Watch": method_handler(self._watch, status, streams=True),
            },
            reflection.SERVICE_NAME: {"ServerReflectionInfo": method_handler(self._describe, described, streams=True)},
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(*each) for each in services.items()])

    async def _check(self, context: Context) -> health_pb2.HealthCheckResponse:
        return await self._health.Check(await self._health_request(context), context)

    async def _watch(self, context: Context) -> None:
        async for status in self._health.Watch(await self._health_request(context), context):
            await context.write(status)

    async def _describe(self, context: Context) -> None:
        async def requests() -> AsyncIterator[reflection_pb2.ServerReflectionRequest]:
            while (request := await self._next(reflection_pb2.ServerReflectionRequest, context)) is not None:
                yield request

        async for response in self._reflection.ServerReflectionInfo(requests(), context):
            await context.write(response)

    async def _health_request(self, context: Context) -> health_pb2.HealthCheckRequest:
        return await self._next(health_pb2.HealthCheckRequest, context) or health_pb2.HealthCheckRequest()

    async def _next(self, kind: type[Request], context: Context) -> Request | None:
        """Connections take turns, since these callers have no tenant."""
        data = await self._receivers[kind].read(context, context.peer())
        if data is None:
            return None
        if len(data) > MAX_MESSAGE_BYTES:
            raise InvalidRequest(f"the message has {len(data)} bytes; the limit is {MAX_MESSAGE_BYTES}")
        return parse(kind, data)
