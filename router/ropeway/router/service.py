"""The Inference service."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, TypeAlias, TypeVar

import grpc

from ropeway.protos import inference_pb2 as api
from ropeway.protos import inference_pb2_grpc, link_pb2
from ropeway.router.dispatcher import Dispatcher
from ropeway.router.errors import InvalidRequest, Overloaded, StartupError, Unavailable
from ropeway.router.model_folder import ModelFolder
from ropeway.router.prompt import Prompts
from ropeway.router.sender import Sender
from ropeway.router.settings import RouterSettings
from ropeway.router.stream import Stream
from ropeway.router.token_bytes import TokenBytes
from ropeway.router.validation import Limits, Validator, priority_of, tenant_of

_log = logging.getLogger(__name__)
Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Value = TypeVar("Value")

MAX_PREPARING = 1024
_INLINE_BYTES = 2048  # Smaller requests are prepared in less time than a thread takes to wake.


class InferenceService(inference_pb2_grpc.InferenceServicer):
    def __init__(self, name: str, model: ModelFolder, settings: RouterSettings, dispatcher: Dispatcher) -> None:
        _check_limits(settings, model)
        self._name, self._model, self._settings, self._dispatcher = name, model, settings, dispatcher
        self._prompts, self._pieces = Prompts(model), TokenBytes(model.tokenizer)
        self._validator = Validator(model, self._prompts)
        self._sender, self._preparing = Sender(), 0
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="tokenizer")

    async def Generate(self, request: api.GenerateRequest, context: Context) -> None:
        arrived = time.monotonic()
        async with _statuses(context) as request_id:
            limits = self._limits(self._fleet())

            def prepare() -> Stream:
                return Stream(request_id, self._validator.validate(request, limits), self._pieces, arrived)

            tenant, priority = tenant_of(context.invocation_metadata() or ()), priority_of(request)
            with self._dispatcher.admitted(tenant, priority, context.time_remaining()) as claim:
                stream = await self._run(prepare, request.ByteSize())
                with self._dispatcher.running(stream, claim):
                    await self._sender.send(stream, context.write)

    async def Tokenize(self, request: api.TokenizeRequest, context: Context) -> api.TokenizeResponse:
        async with _statuses(context):
            limit = self._limits(self._fleet()).input_tokens
            ids = await self._run(lambda: self._prompts.encode(request, limit), request.ByteSize())
            return api.TokenizeResponse(token_ids=ids)

    async def GetModelInfo(self, request: api.GetModelInfoRequest, context: Context) -> api.GetModelInfoResponse:
        """With no worker there is no fingerprint, and the limits are those of the model and the flags."""
        fleet = self._dispatcher.fleet.welcomes()
        limits = self._limits(fleet)
        return api.GetModelInfoResponse(
            model=self._name,
            fingerprint=fleet[0].fingerprint if fleet else "",
            exact=bool(fleet) and fleet[0].exact,
            max_input_tokens=limits.input_tokens,
            max_output_tokens=limits.output_tokens,
            max_context_tokens=limits.context_tokens,
            ready_workers=len(fleet),
            has_chat_template=self._model.chat_template is not None,
        )

    async def GetStatus(self, request: api.GetStatusRequest, context: Context) -> api.GetStatusResponse:
        return api.GetStatusResponse(waiting=self._dispatcher.unplaced(), workers=self._dispatcher.fleet.statuses())

    def _fleet(self) -> list[link_pb2.Welcome]:
        if fleet := self._dispatcher.fleet.welcomes():
            return fleet
        raise Unavailable("no worker is ready")

    def _limits(self, fleet: list[link_pb2.Welcome]) -> Limits:
        """The tightest of the flags, the model and the workers, so that a valid request can run on any of them."""
        settings, model = self._settings, self._model
        bounds = [settings.max_context_tokens, model.positions, *(worker.max_context_tokens for worker in fleet)]
        context = min(filter(None, bounds), default=1)
        return Limits(
            input_tokens=min(settings.max_input_tokens or context, context - 1),
            output_tokens=min(settings.max_output_tokens or context, context - 1),
            context_tokens=context,
            vocab_size=min([model.vocab_size, *(worker.vocab_size for worker in fleet)]),
        )

    async def _run(self, work: Callable[[], Value], size: int) -> Value:
        if size <= _INLINE_BYTES:
            return work()
        if self._preparing >= MAX_PREPARING:
            raise Overloaded(f"{MAX_PREPARING} requests are waiting to be tokenized")
        self._preparing += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        finally:
            self._preparing -= 1


@asynccontextmanager
async def _statuses(context: Context) -> AsyncIterator[str]:
    """Gives a call its id, and turns its errors into statuses."""
    request_id = secrets.token_hex(16)
    try:
        yield request_id
    except InvalidRequest as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except Overloaded as error:
        pushback = (("grpc-retry-pushback-ms", str(math.ceil(1000 * error.retry_after))),)
        await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error), pushback)
    except Unavailable as error:
        await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
    except grpc.aio.InternalError:
        pass  # A write to a caller that has just left.
    except Exception:
        _log.exception("Request %s failed", request_id)
        await context.abort(grpc.StatusCode.INTERNAL, f"request {request_id} failed: see the server's log")


def _check_limits(settings: RouterSettings, model: ModelFolder) -> None:
    for name in ("max_context_tokens", "max_input_tokens", "max_output_tokens"):
        if model.positions and (getattr(settings, name) or 0) > model.positions:
            flag = "--" + name.replace("_", "-")
            raise StartupError(f"{flag} is {getattr(settings, name)}, but the model has {model.positions} positions")
