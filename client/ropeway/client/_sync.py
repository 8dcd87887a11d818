"""The client that blocks."""

import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self, Unpack

import grpc

from ropeway.client import _results
from ropeway.client._base import BaseClient, Metadata
from ropeway.client._errors import RopewayError
from ropeway.client._policy import Answer, Attempts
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
