"""The client that blocks."""

import threading
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from queue import SimpleQueue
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


class Stream:
    """An answer's chunks, from `Client.stream`. Closing it or dropping it cancels the request."""

    def __init__(self, _chunks: Generator[Chunk, None, None], _answer: Answer, /) -> None:
        self._chunks, self._answer, self._closed = _chunks, _answer, False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        try:
            return next(self._chunks)
        except StopIteration:
            if not self._closed:
                self._answer.result()  # It raises if an earlier read failed, so that a part never passes for the whole.
            raise

    def result(self) -> Completion:
        """Read what is left, and return the whole answer."""
        for _ in self:
            pass
        return self._answer.result()

    def close(self) -> None:
        self._closed = True
        self._chunks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Client(BaseClient[grpc.Channel]):
    """Calls a ropeway server, retrying and resuming as needed. Threads may share one."""

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        """The whole answer to text, token ids or chat messages."""
        with self.stream(prompt, **options) as stream:
            return stream.result()

    def parse(self, prompt: Prompt, kind: type[Parsed], **options: Unpack[Options]) -> Parsed:
        """The answer as an instance of `kind`, such as a dataclass or a Pydantic model, whose schema it is held to."""
        answer = self.generate(prompt, **with_schema(options, kind))
        return answer.parse(kind)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """The answer as it comes. The request is sent at the first read."""
        answer, attempts, metadata = self._begin_answer(prompt, options)
        return Stream(self._chunks(answer, attempts, metadata), answer)

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: Literal[False] = ...,
        **options: Unpack[Options],
    ) -> list[Completion]: ...

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: bool,
        **options: Unpack[Options],
    ) -> list[Completion | RopewayError]: ...

    def generate_many(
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
        outcomes: SimpleQueue[tuple[int, Completion | Exception]] = SimpleQueue()
        abandoned = threading.Event()

        def work() -> None:
            for index, prompt in pending:
                try:
                    outcomes.put((index, self._generate_until(abandoned, prompt, options)))
                except Exception as error:
                    outcomes.put((index, error))
                if abandoned.is_set():
                    return

        try:
            with answers.progress(progress):
                for _ in range(answers.callers):
                    threading.Thread(target=work, name="generate_many", daemon=True).start()
                for _ in answers.prompts:
                    answers.add(*outcomes.get())
        finally:
            abandoned.set()
        return answers.in_order

    def embed(self, inputs: Inputs, **options: Unpack[EmbedOptions]) -> Embeddings:
        """A vector for each of any number of texts or lists of token ids, or for one text."""
        check_names(options, EmbedOptions)
        calls = EmbedCalls(inputs, options, self._priority)
        self._call_each(calls, options, EmbedOptions)
        return calls.result()

    def rerank(self, query: str, documents: Iterable[str], **options: Unpack[RerankOptions]) -> Ranking:
        """The score of each of any number of documents against a query, the best first."""
        check_names(options, RerankOptions)
        calls = RerankCalls(query, documents, options, self._priority)
        self._call_each(calls, options, RerankOptions)
        return calls.result()

    def tokenize(self, prompt: str | Sequence[Mapping[str, Any]], **options: Unpack[TokenizeOptions]) -> list[int]:
        """The ids that `generate` would give the model."""
        check_names(options, TokenizeOptions)
        response = self._call("Tokenize", tokenize_request(prompt, options), options, TokenizeOptions)
        return list(response.token_ids)

    def detokenize(
        self,
        token_ids: Sequence[int],
        *,
        skip_special_tokens: bool = False,
        adapter: str | None = None,
        **options: Unpack[CallOptions],
    ) -> str:
        """The text of token ids."""
        response = self._call("Detokenize", detokenize_request(token_ids, skip_special_tokens, adapter), options)
        return str(response.text)

    def model_info(self, *, adapter: str | None = None, **options: Unpack[CallOptions]) -> ModelInfo:
        """The model's name, and the limits in force. With `adapter`, what it says of chats is that adapter's."""
        return _results.model_info(self._call("GetModelInfo", api.GetModelInfoRequest(adapter=adapter), options))

    def list_models(self, **options: Unpack[CallOptions]) -> list[ModelInfo]:
        """Each of the server's models that the caller may use."""
        response = self._call("ListModels", api.ListModelsRequest(), options)
        return [_results.model_info(each) for each in response.models]

    def status(self, **options: Unpack[CallOptions]) -> Status:
        """The model's workers and their load."""
        return _results.status(self._call("GetStatus", api.GetStatusRequest(), options))

    def close(self) -> None:
        """Cancel any live calls, and close the connections."""
        self._closed = True
        while self._channels:
            self._channels.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _generate_until(self, abandoned: threading.Event, prompt: Prompt, options: Options) -> Completion:
        """No other thread can close a stream, so this one does at its next chunk."""
        with self.stream(prompt, **options) as stream:
            for _ in stream:
                if abandoned.is_set():
                    stream.close()
            return stream.result()

    @contextmanager
    def _stub(self, target: str) -> Iterator[InferenceStub]:
        try:
            yield InferenceStub(self._channel(target, grpc))
        except ValueError:  # gRPC's word for a channel that another thread has just closed.
            self._check_open()
            raise

    def _call(self, method: str, request: Any, options: CallOptions, kind: Any = CallOptions) -> Any:
        attempts, metadata = self._begin(options, kind)
        self._name_model(request, options)
        return self._send(method, request, attempts, metadata)

    def _call_each(self, calls: Calls, options: CallOptions, kind: Any) -> None:
        """The calls share one deadline."""
        attempts, metadata = self._begin(options, kind)
        self._name_model(calls.settings, options)
        for request in calls.requests():
            try:
                calls.take(self._send(calls.method, request, attempts, metadata))
            except InvalidRequest as error:
                raise calls.renumbered(error) from None
            attempts.progressed()

    def _send(self, method: str, request: Any, attempts: Attempts, metadata: Metadata) -> Any:
        while True:
            try:
                with self._stub(attempts.target) as stub:
                    response = getattr(stub, method)(request, timeout=attempts.seconds_left(), metadata=metadata)
            except grpc.RpcError as error:
                pause = self._pause_after(error, attempts)
            else:
                self._preferred = attempts.target
                return response
            time.sleep(pause)

    def _chunks(self, answer: Answer, attempts: Attempts, metadata: Metadata) -> Generator[Chunk, None, None]:
        while True:
            try:
                with self._stub(attempts.target) as stub:
                    call = stub.Generate(answer.request, timeout=attempts.seconds_left(), metadata=metadata)
                    try:
                        for response in call:
                            chunk, self._preferred = answer.take(response), attempts.target
                            if answer.completion:
                                with suppress(grpc.RpcError):  # Leaving before the status would count as a cancel.
                                    next(call, None)
                                yield chunk
                                return
                            yield chunk
                    finally:
                        call.cancel()
                raise answer.cut_short()
            except (grpc.RpcError, RopewayError) as error:
                pause = self._pause_after(error, attempts)
            time.sleep(pause)
