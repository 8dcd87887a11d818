"""The client for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal, Self, Unpack, overload

import grpc

from ropeway.client import _results
from ropeway.client._base import BaseClient, Metadata
from ropeway.client._errors import InvalidRequest, RopewayError
from ropeway.client._many import Answers
from ropeway.client._policy import Answer, Attempts
from ropeway.client._pooling import (
    Calls,
    EmbedCalls,
    Embeddings,
    EmbedOptions,
    Inputs,
    Ranking,
    RerankCalls,
    RerankOptions,
)
from ropeway.client._requests import (
    CallOptions,
    Options,
    Prompt,
    TokenizeOptions,
    check_names,
    detokenize_request,
    tokenize_request,
    with_schema,
)
from ropeway.client._results import Chunk, Completion, ModelInfo, Status
from ropeway.client._schemas import Parsed
from ropeway.protos import inference_pb2 as api
from ropeway.protos.inference_pb2_grpc import InferenceStub


class AsyncStream:
    """An answer's chunks, from `AsyncClient.stream`. Closing it or dropping it cancels the request."""

    def __init__(self, _chunks: AsyncGenerator[Chunk, None], _answer: Answer, /) -> None:
        self._chunks, self._answer, self._closed = _chunks, _answer, False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        try:
            return await anext(self._chunks)
        except StopAsyncIteration:
            if not self._closed:
                self._answer.result()  # It raises if an earlier read failed, so that a part never passes for the whole.
            raise

    async def result(self) -> Completion:
        """Read what is left, and return the whole answer."""
        async for _ in self:
            pass
        return self._answer.result()

    async def aclose(self) -> None:
        self._closed = True
        await self._chunks.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


class AsyncClient(BaseClient[grpc.aio.Channel]):
    """Calls a ropeway server, retrying and resuming as needed. The tasks of one event loop may share one."""

    _loop: asyncio.AbstractEventLoop | None = None

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        """The whole answer to text, token ids or chat messages."""
        async with self.stream(prompt, **options) as stream:
            return await stream.result()

    async def parse(self, prompt: Prompt, kind: type[Parsed], **options: Unpack[Options]) -> Parsed:
        """The answer as an instance of `kind`, such as a dataclass or a Pydantic model, whose schema it is held to."""
        answer = await self.generate(prompt, **with_schema(options, kind))
        return answer.parse(kind)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncStream:
        """The answer as it comes. The request is sent at the first read."""
        answer, attempts, metadata = self._begin_answer(prompt, options)
        return AsyncStream(self._chunks(answer, attempts, metadata), answer)

    @overload
    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: Literal[False] = ...,
        **options: Unpack[Options],
    ) -> list[Completion]: ...

    @overload
    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: bool,
        **options: Unpack[Options],
    ) -> list[Completion | RopewayError]: ...

    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        concurrency: int = 64,
        progress: bool | None = None,
        return_exceptions: bool = False,
        **options: Unpack[Options],
    ) -> list[Any]:
        """The answer to each prompt, in order, with `concurrency` requests in flight at most.

        The first failure cancels the rest and is raised, unless `return_exceptions` puts each in its answer's place.
        A progress bar is shown on a terminal or in a notebook, unless `progress` says otherwise.
        """
        check_names(options, Options)
        answers = Answers(prompts, concurrency, return_exceptions)
        pending = enumerate(answers.prompts)

        async def work() -> None:
            for index, prompt in pending:
                outcome: Completion | RopewayError
                try:
                    outcome = await self.generate(prompt, **options)
                except RopewayError as error:
                    outcome = error
                answers.add(index, outcome)

        try:
            with answers.progress(progress):
                async with asyncio.TaskGroup() as group:
                    for _ in range(answers.callers):
                        group.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return answers.in_order

    async def embed(self, inputs: Inputs, **options: Unpack[EmbedOptions]) -> Embeddings:
        """A vector for each of any number of texts or lists of token ids, or for one text."""
        check_names(options, EmbedOptions)
        calls = EmbedCalls(inputs, options, self._priority)
        await self._call_each(calls, options, EmbedOptions)
        return calls.result()

    async def rerank(self, query: str, documents: Iterable[str], **options: Unpack[RerankOptions]) -> Ranking:
        """The score of each of any number of documents against a query, the best first."""
        check_names(options, RerankOptions)
        calls = RerankCalls(query, documents, options, self._priority)
        await self._call_each(calls, options, RerankOptions)
        return calls.result()

    async def tokenize(
        self, prompt: str | Sequence[Mapping[str, Any]], **options: Unpack[TokenizeOptions]
    ) -> list[int]:
        """The ids that `generate` would give the model."""
        check_names(options, TokenizeOptions)
        response = await self._call("Tokenize", tokenize_request(prompt, options), options, TokenizeOptions)
        return list(response.token_ids)

    async def detokenize(
        self,
        token_ids: Sequence[int],
        *,
        skip_special_tokens: bool = False,
        adapter: str | None = None,
        **options: Unpack[CallOptions],
    ) -> str:
        """The text of token ids."""
        response = await self._call("Detokenize", detokenize_request(token_ids, skip_special_tokens, adapter), options)
        return str(response.text)

    async def model_info(self, *, adapter: str | None = None, **options: Unpack[CallOptions]) -> ModelInfo:
        """The model's name, and the limits in force. With `adapter`, what it says of chats is that adapter's."""
        return _results.model_info(await self._call("GetModelInfo", api.GetModelInfoRequest(adapter=adapter), options))

    async def list_models(self, **options: Unpack[CallOptions]) -> list[ModelInfo]:
        """Each of the server's models that the caller may use."""
        response = await self._call("ListModels", api.ListModelsRequest(), options)
        return [_results.model_info(each) for each in response.models]

    async def status(self, **options: Unpack[CallOptions]) -> Status:
        """The model's workers and their load."""
        return _results.status(await self._call("GetStatus", api.GetStatusRequest(), options))

    async def aclose(self) -> None:
        """Cancel any live calls, and close the connections."""
        self._closed = True
        while self._channels:
            await self._channels.popitem()[1].close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _call(self, method: str, request: Any, options: CallOptions, kind: Any = CallOptions) -> Any:
        attempts, metadata = self._begin(options, kind)
        self._name_model(request, options)
        return await self._send(method, request, attempts, metadata)

    async def _call_each(self, calls: Calls, options: CallOptions, kind: Any) -> None:
        """The calls share one deadline."""
        attempts, metadata = self._begin(options, kind)
        self._name_model(calls.settings, options)
        for request in calls.requests():
            try:
                calls.take(await self._send(calls.method, request, attempts, metadata))
            except InvalidRequest as error:
                raise calls.renumbered(error) from None
            attempts.progressed()

    async def _send(self, method: str, request: Any, attempts: Attempts, metadata: Metadata) -> Any:
        while True:
            try:
                with self._stub(attempts.target) as stub:
                    response = await getattr(stub, method)(request, timeout=attempts.seconds_left(), metadata=metadata)
            except grpc.RpcError as error:
                pause = self._pause_after(error, attempts)
            else:
                self._preferred = attempts.target
                return response
            await asyncio.sleep(pause)

    async def _chunks(self, answer: Answer, attempts: Attempts, metadata: Metadata) -> AsyncGenerator[Chunk, None]:
        while True:
            try:
                with self._stub(attempts.target) as stub:
                    call = stub.Generate(answer.request, timeout=attempts.seconds_left(), metadata=metadata)
                    try:
                        while (response := await call.read()) is not grpc.aio.EOF:
                            chunk, self._preferred = answer.take(response), attempts.target
                            if answer.completion:
                                with suppress(grpc.RpcError):  # Leaving before the status would count as a cancel.
                                    await call.read()
                                yield chunk
                                return
                            yield chunk
                    finally:
                        call.cancel()
                raise answer.cut_short()
            except (grpc.RpcError, RopewayError) as error:
                pause = self._pause_after(error, attempts)
            await asyncio.sleep(pause)

    @contextmanager
    def _stub(self, target: str) -> Iterator[InferenceStub]:
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise RopewayError("an AsyncClient belongs to the event loop of its first call: make another for this one")
        try:
            yield InferenceStub(self._channel(target, grpc.aio))
        except asyncio.CancelledError:
            # gRPC raises this in the readers of a closed channel too, whose tasks nobody has cancelled.
            if (task := asyncio.current_task()) and not task.cancelling():
                self._check_open()
            raise
