"""Answers rows for the routes that embed or score, with the router's translators around calls over gRPC."""

from array import array
from collections.abc import Awaitable, Callable, Sequence
from copy import copy
from typing import Any

from ropeway.batch.refusals import as_the_router_raised
from ropeway.client import InvalidRequest
from ropeway.protos import inference_pb2 as api
from ropeway.router.api.pooler import Pooled
from ropeway.router.api.tasks import wrong_task
from ropeway.router.requests.pooled_results import Vector

Send = Callable[[str, Any], Awaitable[Any]]  # Takes the name of an RPC and its request, and gives its response.


async def pooling_body(asked: Any, info: api.GetModelInfoResponse, send: Send, request_id: str) -> bytes:
    pieces = await asked.answer(_RemoteModel(info, send), None, None, request_id)
    return b"".join([piece async for piece in pieces])


class _RemoteModel:
    """What the translators ask of an `Inference` and its `Pooler`, for a model that runs in another process."""

    def __init__(self, info: api.GetModelInfoResponse, send: Send) -> None:
        self.name = info.model
        self._task = info.task
        self._send = send

    def pooler_for(self, task: api.Task) -> "_RemoteModel":
        if self._task not in (task, api.TASK_EMBED):
            raise wrong_task(self.name, self._task, task)
        return self

    async def embed(self, request: api.EmbedRequest, call: None, holding: None) -> Pooled[Vector]:
        try:
            response = await self._send("Embed", request)
        except InvalidRequest as error:
            raise as_the_router_raised(str(error), request) from None
        vectors = [array("f", each.values) for each in response.embeddings]
        return Pooled(vectors, response.usage.prompt_tokens, response.fingerprint)

    async def score(
        self, request: api.RerankRequest, call: None, holding: None, queries: Sequence[str] = ()
    ) -> Pooled[float]:
        """A Rerank has one query, so each document that has its own is a call."""
        queries = queries or [request.query]
        groups = [[each] for each in request.documents] if len(queries) > 1 else [list(request.documents)]
        part = copy(request)
        part.top_n = 0
        scores: list[float] = []
        tokens = 0
        for index, (query, documents) in enumerate(zip(queries, groups, strict=True)):
            part.query = query
            part.documents[:] = documents
            try:
                response = await self._send("Rerank", part)
            except InvalidRequest as error:
                message = _about_pair(str(error), index) if len(queries) > 1 else str(error)
                raise as_the_router_raised(message, request) from None
            part.fingerprint = response.fingerprint
            scores += [each.score for each in sorted(response.results, key=lambda each: each.index)]
            tokens += response.usage.prompt_tokens
        return Pooled(scores, tokens, part.fingerprint)


def _about_pair(message: str, index: int) -> str:
    field, space, problem = message.partition(" ")
    return {"query": f"query[{index}]", "documents[0]": f"documents[{index}]"}.get(field, field) + space + problem
