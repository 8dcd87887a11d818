"""Answers rows in OpenAI's batch format.

The router's own translators read a body and build its answer, so a row gets what the HTTP API would give it. The calls
in between go over gRPC, so they reach every --target and outlive a router.
"""

import asyncio
import json
import secrets
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar, Unpack

from ropeway.batch.models import Models
from ropeway.batch.openai_pooling import pooling_body
from ropeway.batch.openai_rows import OpenAIRow
from ropeway.batch.refusals import as_the_router_raised
from ropeway.client import AsyncClient, Chunk, DeadlineExceeded, InvalidRequest, ServerError, Unavailable
from ropeway.client._policy import Answer
from ropeway.client._requests import PRIORITIES, CallOptions
from ropeway.protos import inference_pb2 as api
from ropeway.router import errors
from ropeway.router.api.http.completions.answer import CompletionAnswer
from ropeway.router.api.http.completions.logprobs import Vocabulary
from ropeway.router.api.http.completions.parameters import CompletionRequest, read_completion_request
from ropeway.router.api.http.dialect import HttpRequest
from ropeway.router.api.http.failures import Refusal, TooLong, openai_error, renaming, status_of
from ropeway.router.api.http.pooling.routes import POOLING_ROUTES
from ropeway.router.api.http.reply import MAX_ANSWER_BYTES
from ropeway.router.api.http.responses.answer import ResponsesAnswer
from ropeway.router.api.http.responses.parameters import read_responses_request
from ropeway.router.requests.call import Call

Result = TypeVar("Result")

_READERS: dict[str, Callable[[bytearray], Any]] = {
    "/v1/chat/completions": partial(read_completion_request, chat=True),
    "/v1/completions": partial(read_completion_request, chat=False),
    "/v1/responses": read_responses_request,
    **{url: route.read for url, route in POOLING_ROUTES.items() if url.startswith("/v1/")},
}


class Patience(Protocol):
    async def __call__(self, call: Callable[[], Awaitable[Result]]) -> Result:
        """Repeat the call for as long as the server is overloaded."""


class _RecordedAnswer(Answer):
    """Keeps the responses as one router would have sent them, however many took part."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.responses: list[api.GenerateResponse] = []

    def take(self, response: api.GenerateResponse) -> Chunk:
        chunk = super().take(response)
        repeated_scores = len(response.prompt_logprobs) - len(chunk.prompt_logprobs)
        del response.prompt_logprobs[:repeated_scores]
        self.responses.append(response)
        return chunk


class MessageClient(AsyncClient):
    """Adds calls that take and give the API's own messages, with the client's retries."""

    async def responses(self, request: api.GenerateRequest, options: CallOptions) -> list[api.GenerateResponse]:
        attempts, metadata = self._begin(options)
        answer = _RecordedAnswer(copy(request), attempts)  # It adds the output so far to its request.
        async for _ in self._chunks(answer, attempts, metadata):
            pass
        return answer.responses

    async def ready_model_info(self, model: str) -> api.GetModelInfoResponse:
        """Retry until a worker is ready, since only then does the router know which names are adapters'."""
        attempts, _ = self._begin({})
        while True:
            info: api.GetModelInfoResponse = await self.call("GetModelInfo", api.GetModelInfoRequest(model=model))
            if info.fingerprint:  # It is empty until then.
                return info
            await asyncio.sleep(attempts.pause_after(Unavailable(f"{attempts.target} has no worker that is ready")))

    async def call(self, method: str, request: Any, **options: Unpack[CallOptions]) -> Any:
        return await self._call(method, request, options)


class _RemoteCall(Call):
    """What the translators ask about a call, for one that ran in another process."""

    prompt: Sequence[int] = ()
    prompt_tokens: int = 0
    cached_tokens: int = 0

    def __init__(self, prompt: Sequence[int], usage: api.Usage) -> None:
        super().__init__("", None, "")
        self.prompt = prompt
        self.prompt_tokens = usage.prompt_tokens
        self.cached_tokens = usage.cached_prompt_tokens


@dataclass(frozen=True)
class _Answerer:
    """A model, or one of its adapters, with the part of its vocabulary that answers have needed so far."""

    info: api.GetModelInfoResponse
    model: str  # Empty on a server that needs no choice.
    adapter: str
    pieces: dict[int, bytes]
    spellings: dict[int, str]


class OpenAIAnswers:
    def __init__(self, client: MessageClient, models: Models, flags: Mapping[str, Any], patiently: Patience) -> None:
        self._client = client
        self._models = models
        self._flags = flags
        self._patiently = patiently
        self._infos: dict[str, api.GetModelInfoResponse] = {}  # By the name that the server was asked about.
        self._answerers: dict[tuple[str, str], _Answerer] = {}

    async def result(self, row: OpenAIRow) -> tuple[dict[str, Any], str]:
        """Return the row's record, which has an `error` if it failed, and its model's name if it has a model.

        A failure that would befall all is raised.
        """
        request_id = secrets.token_hex(16)
        status = 200
        error = None
        model = self._models.default.model if self._models.default else ""
        try:
            asked, answerer = await self._read(row)
            model = answerer.info.model
            if row.url in POOLING_ROUTES:
                text = await pooling_body(asked, answerer.info, partial(self._pool, answerer.model), request_id)
            else:
                text = await self._body(asked, answerer, request_id)
            body = json.loads(text)
        except (errors.InvalidRequest, DeadlineExceeded, ServerError) as failure:
            status, body = _failure(failure)
            error = {"code": body["error"]["code"] or body["error"]["type"], "message": body["error"]["message"]}
        response = {"status_code": status, "request_id": request_id, "body": body}
        record = {"id": f"batch_req_{request_id}", "custom_id": row.custom_id, "response": response, "error": error}
        return record, model

    async def _read(self, row: OpenAIRow) -> tuple[Any, _Answerer]:
        if row.url not in _READERS:
            message = f"{row.url[:100]} is not served; the routes are {', '.join(_READERS)}"
            raise Refusal(message, code="unknown_url", status=404)
        try:
            asked = _READERS[row.url](bytearray(row.body.encode()))
        except TooLong as error:
            answerer = await self._answerer(str(json.loads(row.body).get("model", "")))
            raise error.as_overflow(answerer.info.max_context_tokens) from None
        return asked, await self._answerer(asked.request.model if row.url in POOLING_ROUTES else asked.model)

    async def _answerer(self, name: str) -> _Answerer:
        """Find what a body's `model` asks for. As over HTTP, a server with one model may take any name for it."""
        name = name or self._flags["model"] or ""
        choice = name if self._models.several else ""
        if choice not in self._infos:
            try:
                self._infos[choice] = await self._client.ready_model_info(choice)
            except InvalidRequest as error:
                raise Refusal(str(error), "model", "model_not_found", status=404) from None
        info = self._infos[choice]
        key = info.model if choice else "", _adapter_named(name, info)
        return self._answerers.setdefault(key, _Answerer(info, *key, pieces={}, spellings={}))

    async def _pool(self, model: str, method: str, request: api.EmbedRequest | api.RerankRequest) -> Any:
        request.model = model
        self._give_priority(request)
        return await self._patiently(partial(self._client.call, method, request, timeout=self._flags["timeout"]))

    def _give_priority(self, request: api.GenerateRequest | api.EmbedRequest | api.RerankRequest) -> None:
        if not request.priority and self._flags["priority"]:
            request.priority = PRIORITIES[self._flags["priority"]]

    async def _body(self, asked: Any, answerer: _Answerer, request_id: str) -> bytes:
        """A row's choices run in turn, so that --concurrency bounds the calls."""
        vocabulary = Vocabulary(answerer.pieces, answerer.spellings.get)
        build = partial(CompletionAnswer, vocabulary) if isinstance(asked, CompletionRequest) else ResponsesAnswer
        info = copy(answerer.info)
        if answerer.adapter:
            info.model = asked.model or answerer.adapter
        answer = build(asked, request_id, info)
        size = 0
        for index in range(asked.choices):
            with renaming(asked.parameters(index)):
                try:
                    call, responses = await self._choice(asked, index, answerer)
                except InvalidRequest as error:
                    raise as_the_router_raised(str(error), api.GenerateRequest) from None
            size += sum(answer.buffer(index, call, response) for response in responses)
            if size > MAX_ANSWER_BYTES:
                raise Refusal(f"the answer reached {MAX_ANSWER_BYTES} bytes: ask for less")
        return answer.whole()

    async def _choice(
        self, asked: HttpRequest, index: int, answerer: _Answerer
    ) -> tuple[Call, list[api.GenerateResponse]]:
        request = self._request(asked, index)
        request.model = answerer.model
        request.adapter = answerer.adapter
        responses = await self._patiently(partial(self._client.responses, request, {"timeout": self._flags["timeout"]}))
        usage = responses[-1].finish.usage
        prompt: list[int] = []
        if isinstance(asked, CompletionRequest):
            if asked.return_token_ids or asked.echo:
                prompt = await self._prompt_ids(request, usage.prompt_tokens)
            if asked.echo or asked.settings.HasField("top_logprobs") or asked.settings.HasField("scoring"):
                await self._learn({*prompt, *_tokens_in(responses)}, answerer)
        return _RemoteCall(prompt, usage), responses

    def _request(self, asked: HttpRequest, index: int) -> api.GenerateRequest:
        """Every choice is sent its whole input, since only the router knows the ids of the one before."""
        repeat = index % asked.n
        request = asked.request(index - repeat, (), False)
        if request.sampling.HasField("seed"):
            request.sampling.seed = (request.sampling.seed + repeat) % 2**64
        self._give_priority(request)
        return request

    async def _prompt_ids(self, request: api.GenerateRequest, length: int) -> list[int]:
        """Return the last `length` ids, since the router may have cut the prompt's start."""
        if request.HasField("prompt_tokens"):
            return list(request.prompt_tokens.ids[-length:])
        known = api.TokenizeRequest.DESCRIPTOR.fields_by_name
        given = {field.name: value for field, value in request.ListFields() if field.name in known}
        tokenize = api.TokenizeRequest(**given, last_tokens=length)
        response = await self._patiently(partial(self._client.call, "Tokenize", tokenize))
        return list(response.token_ids)

    async def _learn(self, tokens: set[int], answerer: _Answerer) -> None:
        """Fetch the bytes of the tokens that are new, and the spelling of any that has none."""
        new = list(tokens - answerer.pieces.keys())
        most_in_a_call = answerer.info.max_context_tokens
        for start in range(0, len(new), most_in_a_call):
            ids = new[start : start + most_in_a_call]
            pieces = (await self._detokenize(ids, answerer)).token_bytes
            if len(pieces) != len(ids):
                raise ServerError("the server is too old to give the tokens' bytes, which logprobs and echo need")
            for token, piece in zip(ids, pieces, strict=True):
                if not piece:
                    answerer.spellings[token] = (await self._detokenize([token], answerer)).text
                answerer.pieces[token] = piece

    async def _detokenize(self, ids: list[int], answerer: _Answerer) -> Any:
        request = api.DetokenizeRequest(token_ids=ids, model=answerer.model, adapter=answerer.adapter)
        return await self._patiently(partial(self._client.call, "Detokenize", request))


def _tokens_in(responses: list[api.GenerateResponse]) -> Iterable[int]:
    for response in responses:
        yield from response.token_ids
        yield from (score.token_id for score in response.prompt_logprobs)
        for scores in response.logprobs, response.prompt_logprobs:
            yield from (other.token_id for score in scores for other in score.top)


def _adapter_named(name: str, info: api.GetModelInfoResponse) -> str:
    """Return the adapter that a body's `model` asks for, or "" for the base model, as the router would."""
    served = info.served_model_names or [info.model]
    if not name or name in served or not (info.served_model_names or info.serves_adapters):
        return ""
    for adapter in info.adapters:
        if name == adapter.name or any(name == f"{each}:{adapter.name}" for each in served):
            return adapter.name
    raise errors.UnknownModel(name, served, info.serves_adapters)


def _failure(error: Exception) -> tuple[int, dict[str, Any]]:
    """Return the HTTP status and body for a failure."""
    if isinstance(error, errors.InvalidRequest):
        return status_of(error), openai_error(error)
    body = openai_error(errors.InternalError(str(error)))
    if isinstance(error, DeadlineExceeded):
        return 504, {"error": body["error"] | {"code": "request_timeout"}}
    return 500, body
