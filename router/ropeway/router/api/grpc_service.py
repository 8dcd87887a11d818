"""The gRPC front end."""

import asyncio
import math
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from ropeway.protos import inference_pb2 as api
from ropeway.router import errors
from ropeway.router.api.catalog import Catalog
from ropeway.router.api.grpc_messages import Request, parse, parse_large
from ropeway.router.api.grpc_receiver import Context, Receiver
from ropeway.router.api.held_bytes import SMALL_BYTES, Holding
from ropeway.router.api.inference import Inference, Write
from ropeway.router.api.pooler import Pooled, in_turns, ranked
from ropeway.router.auth.access import Access
from ropeway.router.auth.callers import Headers, callers_request_id
from ropeway.router.monitoring.refusals import logging_refusals
from ropeway.router.monitoring.request_tracker import RequestTracker, drop_tracebacks, hiding_faults
from ropeway.router.requests.call import Call

SERVICE = api.DESCRIPTOR.services_by_name["Inference"].full_name
_ForAdapter = api.GenerateRequest | api.TokenizeRequest | api.DetokenizeRequest | api.GetModelInfoRequest
_ForPooling = TypeVar("_ForPooling", api.EmbedRequest, api.RerankRequest)
_CODES = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.UnknownAdapter: grpc.StatusCode.NOT_FOUND,
    errors.UnknownModel: grpc.StatusCode.NOT_FOUND,
    errors.Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    errors.Forbidden: grpc.StatusCode.PERMISSION_DENIED,
    errors.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.InternalError: grpc.StatusCode.INTERNAL,
}


class InferenceService:
    """Adapts the RPCs of inference.proto onto `Inference`. Each reads its message only after authentication."""

    def __init__(self, catalog: Catalog, access: Access, tracker: RequestTracker) -> None:
        self._catalog = catalog
        self._intake = catalog.intake
        self._access = access
        self._tracker = tracker
        self._receiver = Receiver(catalog.intake.held, shared_reads=3, max_reads=5)

    def add_to(self, server: grpc.aio.Server) -> None:
        handlers = {
            method.name: method_handler(
                getattr(self, method.name), getattr(api, method.output_type.name), method.server_streaming
            )
            for method in api.DESCRIPTOR.services_by_name["Inference"].methods
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])

    async def Generate(self, context: Context) -> None:
        headers = _headers(context)
        request_id = _returned_request_id(context, headers)
        async with _writing(context) as write:
            with (
                self._tracker.call(f"{SERVICE}/Generate", headers, context.time_remaining(), request_id) as call,
                Holding(self._intake.held, call.tenant) as holding,
                suppress(grpc.aio.InternalError),  # A write raises this if the caller has just left.
            ):
                request = await self._receive(api.GenerateRequest, context, holding)
                inference = self._route(request, holding)
                call.model = inference.name
                await inference.generate(request, call, write, lambda: holding.queued(len(call.prompt)), holding.size)

    async def Embed(self, context: Context) -> api.EmbedResponse:
        async with self._pooling(api.EmbedRequest, context) as (request, inference, call, holding):
            pooled = await inference.pooler_for(api.TASK_EMBED).embed(request, call, holding)
            response = api.EmbedResponse(**_about(pooled, call))
            async for _, vectors in in_turns(pooled.values):
                for vector in vectors:
                    response.embeddings.add(values=vector.tolist())
            return response

    async def Rerank(self, context: Context) -> api.RerankResponse:
        async with self._pooling(api.RerankRequest, context) as (request, inference, call, holding):
            pooled = await inference.pooler_for(api.TASK_SCORE).score(request, call, holding)
            best = ranked(pooled.values, request.top_n)
            results = [api.RankedDocument(index=index, score=pooled.values[index]) for index in best]
            return api.RerankResponse(results=results, **_about(pooled, call))

    async def Tokenize(self, context: Context) -> api.TokenizeResponse:
        async with self._unary(api.TokenizeRequest, context) as (request, holding):
            inference = self._route(request, holding)
            text = await inference.text_of(request.adapter, holding.tenant)
            token_ids = await inference.tokenize(request, text, holding.tenant, holding.size)
            return api.TokenizeResponse(token_ids=token_ids)

    async def Detokenize(self, context: Context) -> api.DetokenizeResponse:
        async with self._unary(api.DetokenizeRequest, context) as (request, holding):
            return await self._route(request, holding).detokenize(request, holding.tenant, holding.size)

    async def GetModelInfo(self, context: Context) -> api.GetModelInfoResponse:
        async with self._unary(api.GetModelInfoRequest, context) as (request, holding):
            inference = self._route(request, holding)
            text = await inference.text_of(request.adapter, holding.tenant)
            return inference.info(holding.tenant, text=text)

    async def ListModels(self, context: Context) -> api.ListModelsResponse:
        async with self._unary(api.ListModelsRequest, context) as (_, holding):
            models = self._catalog.models_of(holding.tenant)
            return api.ListModelsResponse(models=[each.info(holding.tenant) for each in models])

    async def GetStatus(self, context: Context) -> api.GetStatusResponse:
        async with self._unary(api.GetStatusRequest, context) as (request, holding):
            return self._catalog.route(request.model, holding).inference.status(holding.tenant)

    def _route(self, request: _ForAdapter, holding: Holding) -> Inference:
        """Return the model that a request is for. If its `model` names an adapter, that becomes its `adapter`."""
        inference, adapter = self._catalog.route(request.model, holding)
        if adapter:
            if request.adapter not in ("", adapter):
                raise errors.InvalidRequest("must be empty, since model names another adapter", field="adapter")
            request.adapter = adapter
        return inference

    @asynccontextmanager
    async def _pooling(
        self, kind: type[_ForPooling], context: Context
    ) -> AsyncIterator[tuple[_ForPooling, Inference, Call, Holding]]:
        """Authenticate and track an Embed or a Rerank, and yield its message and its model."""
        headers = _headers(context)
        method = f"{SERVICE}/{kind.__name__.removesuffix('Request')}"
        with (
            self._tracker.call(
                method, headers, context.time_remaining(), _returned_request_id(context, headers)
            ) as call,
            Holding(self._intake.held, call.tenant) as holding,
        ):
            request = await self._receive(kind, context, holding)
            inference = self._catalog.route(request.model, holding).inference
            call.model = inference.name
            yield request, inference, call, holding

    @asynccontextmanager
    async def _unary(self, kind: type[Request], context: Context) -> AsyncIterator[tuple[Request, Holding]]:
        """Authenticate a call that generates nothing, and yield its message and what counts it against its tenant."""
        headers = _headers(context)
        request_id = _returned_request_id(context, headers) or secrets.token_hex(16)
        with (
            logging_refusals(f"{SERVICE}/{kind.__name__.removesuffix('Request')}", request_id),
            hiding_faults(request_id),
            Holding(self._intake.held, self._access.tenant_of(headers)) as holding,
        ):
            yield await self._receive(kind, context, holding), holding

    async def _receive(self, kind: type[Request], context: Context, holding: Holding) -> Request:
        data = await self._receiver.read(context, holding.tenant)
        if data is None:  # The caller has left, or gRPC has refused the message for its size.
            raise asyncio.CancelledError
        if len(data) <= SMALL_BYTES:
            return parse(kind, data)
        with Holding(self._intake.held, holding.tenant) as unparsed:
            unparsed.grow_to(len(data))
            holding.grow_to(len(data))
            request, size = await self._intake.prepare(partial(parse_large, kind, data), len(data), holding.tenant)
        holding.grow_to(size)
        return request


def _about(pooled: Pooled[Any], call: Call) -> dict[str, Any]:
    """Return the fields that the responses of Embed and Rerank share."""
    usage = api.Usage(prompt_tokens=pooled.prompt_tokens)
    return {"usage": usage, "fingerprint": pooled.fingerprint, "request_id": call.id}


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


def method_handler(method: Callable[[Context], Awaitable[Any]], response: type[Message], streams: bool) -> Any:
    """Return gRPC's handler for a method that reads its own messages, and may raise a `RequestError`.

    It is declared as taking a stream. Or gRPC would buffer any number of messages from anyone, and answer a malformed
    one with an exception's text.
    """

    async def handle(_: object, context: Context) -> Any:
        try:
            return await method(context)
        except errors.RequestError as error:
            drop_tracebacks(error)  # gRPC keeps an abort's own traceback in a cycle, so that must not reach a request.
            trailers = list(context.trailing_metadata() or ())
            if isinstance(error, errors.Overloaded):
                trailers.append(("grpc-retry-pushback-ms", str(math.ceil(1000 * error.retry_after))))
            await context.abort(_CODES[type(error)], str(error), tuple(trailers))

    declare = grpc.stream_stream_rpc_method_handler if streams else grpc.stream_unary_rpc_method_handler
    return declare(handle, None, response.SerializeToString)
