"""Translates the rerank routes of Cohere and vLLM, and vLLM's /v1/score, into a Rerank, and its scores into answers."""

import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import msgspec

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.held_bytes import Holding
from ropeway.router.api.http.failures import Refusal, renaming
from ropeway.router.api.http.fields import BodyParser, Count, Fields
from ropeway.router.api.http.pooling.options import (
    OPTION_NAMES,
    OPTIONS,
    UNSUPPORTED,
    add_options,
    one_or_many,
)
from ropeway.router.api.inference import Inference
from ropeway.router.api.pooler import Pooled, ranked
from ropeway.router.requests.call import Call

_SCORE_OPTIONS = *OPTIONS, "use_activation", "max_tokens_per_doc"
_RERANK_PARSER = BodyParser(
    ("query", "documents", "top_n", "return_documents", *_SCORE_OPTIONS),
    UNSUPPORTED | {"rank_fields": [["text"]], "max_chunks_per_doc": [1], "relevant_spans": []},
)
# vLLM takes each side of the pairs under any of these names.
_FIRSTS = "text_1", "queries", "data_1"
_SECONDS = "text_2", "documents", "items", "data_2"
_SCORE_PARSER = BodyParser((*_FIRSTS, *_SECONDS, *_SCORE_OPTIONS), UNSUPPORTED)


class _Document(msgspec.Struct, gc=False):
    """Cohere's first version takes a document as an object, of which only the text is ranked."""

    text: str


@dataclass(frozen=True)
class Rerank:
    request: api.RerankRequest
    return_documents: bool

    @classmethod
    def read(cls, body: bytearray) -> "Rerank":
        fields = _RERANK_PARSER.parse(body)
        fields.input("query")
        documents = one_or_many(fields, "documents", str | _Document)
        request = _request(fields, [each if isinstance(each, str) else each.text for each in documents])
        request.query = fields.get("query", str, bulk=True)
        request.top_n = fields.get("top_n", Count, 0)
        return cls(request, fields.get("return_documents", bool, True))

    async def answer(self, model: Inference, call: Call, holding: Holding, answer_id: str) -> AsyncIterator[bytes]:
        with renaming(OPTION_NAMES):
            pooled = await model.pooler_for(api.TASK_SCORE).score(self.request, call, holding)
        results: list[dict[str, Any]] = []
        for index in ranked(pooled.values, self.request.top_n):
            document = {"document": {"text": self.request.documents[index]}} if self.return_documents else {}
            results.append({"index": index, "relevance_score": pooled.values[index], **document})
        return _json(pooled, id=f"rerank-{answer_id}", model=model.name, results=results)


@dataclass(frozen=True)
class Score:
    request: api.RerankRequest
    queries: list[str]
    names: dict[str, str]

    @classmethod
    def read(cls, body: bytearray) -> "Score":
        fields = _SCORE_PARSER.parse(body)
        first = _given(fields, _FIRSTS)
        second = _given(fields, _SECONDS)
        queries = one_or_many(fields, first)
        documents = one_or_many(fields, second)
        if not queries or len(queries) not in (1, len(documents)):
            message = f"{first} has {len(queries)} entries; it takes 1, or as many as {second}"
            raise Refusal(message, first, "invalid_value")
        return cls(_request(fields, documents), queries, {"query": first, "documents": second, **OPTION_NAMES})

    async def answer(self, model: Inference, call: Call, holding: Holding, answer_id: str) -> AsyncIterator[bytes]:
        with renaming(self.names):
            pooled = await model.pooler_for(api.TASK_SCORE).score(self.request, call, holding, self.queries)
        data = [{"object": "score", "index": index, "score": score} for index, score in enumerate(pooled.values)]
        return _json(
            pooled, id=f"score-{answer_id}", object="list", created=int(time.time()), model=model.name, data=data
        )


def _request(fields: Fields, documents: list[str]) -> api.RerankRequest:
    request = api.RerankRequest(
        model=fields.model(),
        documents=documents,
        raw_scores=not fields.get("use_activation", bool, True),
        max_document_tokens=fields.get("max_tokens_per_doc", Count),
    )
    add_options(request, fields)
    return request


def _given(fields: Fields, synonyms: tuple[str, ...]) -> str:
    given = [name for name in synonyms if name in fields.raw]
    if len(given) > 1:
        raise Refusal(f"give either {given[0]} or {given[1]}", given[1], "invalid_value")
    return (given or synonyms)[0]


async def _json(pooled: Pooled[float], **answer: Any) -> AsyncIterator[bytes]:
    usage = {"prompt_tokens": pooled.prompt_tokens, "total_tokens": pooled.prompt_tokens}
    yield msgspec.json.encode(answer | {"system_fingerprint": pooled.fingerprint, "usage": usage})
