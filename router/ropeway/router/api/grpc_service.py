"""The gRPC front end."""

import asyncio
import math
import secrets
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from ropeway.protos import inference_pb2 as api
from ropeway.router import errors
from ropeway.router.api.inference import Inference, Write
from ropeway.router.auth.access import Access
from ropeway.router.auth.callers import Headers, callers_request_id
from ropeway.router.monitoring.request_tracker import RequestTracker, drop_tracebacks, hiding_faults

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Request = TypeVar("Request", bound=Message)

SERVICE = api.DESCRIPTOR.services_by_name["Inference"].full_name
_CODES = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.UnknownAdapter: grpc.StatusCode.NOT_FOUND,
    errors.Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    errors.Forbidden: grpc.StatusCode.PERMISSION_DENIED,
    errors.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.InternalError: grpc.StatusCode.INTERNAL,
}


class InferenceService:
    """Adapts the RPCs of inference.proto onto `Inference`.

    Requests arrive as bytes and are parsed after authentication. If gRPC parsed them, it would answer a malformed
    one, from anyone, with an exception's text.
    """

    def __init__(self, inference: Inference, access: Access, tracker: RequestTracker) -> None:
        self._inference = inference
        self._access = access
        self._tracker = tracker

    def add_to(self, server: grpc.aio.Server) -> None:
        handlers: dict[str, Any] = {}
        for method in api.DESCRIPTOR.services_by_name["Inference"].methods:
            handler = (
                grpc.unary_stream_rpc_method_handler if method.server_streaming else grpc.unary_unary_rpc_method_handler
            )
            response_type = getattr(api, method.output_type.name)
            handlers[method.name] = handler(getattr(self, method.name), None, response_type.SerializeToString)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])

    async def Generate(self, request: bytes, context: Context) -> None:
        headers = _headers(context)
        request_id = _returned_request_id(context, headers)
        async with _errors_as_statuses(context), _writing(context) as write:
            with (
                self._tracker.call(f"{SERVICE}/Generate", headers, context.time_remaining(), request_id) as call,
                suppress(grpc.aio.InternalError),  # A write raises this if the caller has just left.
            ):
                await self._inference.generate(_parse(api.GenerateRequest, request), call, write)

    async def Tokenize(self, request: bytes, context: Context) -> api.TokenizeResponse:
        async with self._authenticated(context) as tenant:
            asked = _parse(api.TokenizeRequest, request)
            text = await self._inference.text_of(asked.adapter, tenant)
            return api.TokenizeResponse(token_ids=await self._inference.tokenize(asked, text, tenant))

    async def Detokenize(self, request: bytes, context: Context) -> api.DetokenizeResponse:
        async with self._authenticated(context) as tenant:
            return await self._inference.detokenize(_parse(api.DetokenizeRequest, request), tenant)

    async def GetModelInfo(self, request: bytes, context: Context) -> api.GetModelInfoResponse:
        async with self._authenticated(context) as tenant:
            adapter = _parse(api.GetModelInfoRequest, request).adapter
            return self._inference.info(tenant, text=await self._inference.text_of(adapter, tenant))

    async def GetStatus(self, request: bytes, context: Context) -> api.GetStatusResponse:
        async with self._authenticated(context):
            return self._inference.status()

    @asynccontextmanager
    async def _authenticated(self, context: Context) -> AsyncIterator[str]:
        headers = _headers(context)
        request_id = _returned_request_id(context, headers) or secrets.token_hex(16)
        async with _errors_as_statuses(context):
            with hiding_faults(request_id):
                yield self._access.tenant_of(headers)


def _parse(kind: type[Request], data: bytes) -> Request:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise errors.InvalidRequest(f"the message is not a {kind.__name__}, or its text is not UTF-8") from None


def _headers(context: Context) -> list[tuple[str, str | bytes]]:
    return list(context.invocation_metadata() or ())


def _returned_request_id(context: Context, headers: Headers) -> str:
    """Return the caller's id, if any, and send it back as a trailer. A header would end the client's own retries."""
    request_id = callers_request_id(headers)
    if request_id:
        context.set_trailing_metadata((("x-request-id", request_id),))
    return request_id


@asynccontextmanager
async def _writing(context: Context) -> AsyncIterator[Write]:
    """Yield a function that writes responses. An error that leaves the block first waits for the first write to end.

    That write carries the headers. If it were cancelled, grpc.aio would send them again with the error's status, and
    fail, and the call would never end.
    """
    first: asyncio.Future[None] | None = None

    def write(response: api.GenerateResponse) -> Awaitable[None]:
        nonlocal first
        if first is not None:
            return context.write(response)
        first = asyncio.ensure_future(context.write(response))
        first.add_done_callback(lambda done: done.cancelled() or done.exception())  # Nobody may be left to read it.
        return asyncio.shield(first)

    try:
        yield write
    except errors.RequestError as error:
        if first is not None:
            drop_tracebacks(error)
            await asyncio.wait([first])
        raise


@asynccontextmanager
async def _errors_as_statuses(context: Context) -> AsyncIterator[None]:
    """End the call with the gRPC status of any `RequestError` that the block raises."""
    try:
        yield
    except errors.RequestError as error:
        drop_tracebacks(error)
        trailers = list(context.trailing_metadata() or ())
        if isinstance(error, errors.Overloaded):
            trailers.append(("grpc-retry-pushback-ms", str(math.ceil(1000 * error.retry_after))))
        await context.abort(_CODES[type(error)], str(error), tuple(trailers))
