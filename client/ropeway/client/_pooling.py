"""Splits an `embed` or a `rerank` into calls, and joins their results. It does no I/O, so both clients share it."""

import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from ropeway.client._errors import InvalidRequest, ServerError
from ropeway.client._requests import PRIORITIES, CallOptions, Priority
from ropeway.client._results import Usage
from ropeway.protos import inference_pb2 as api

Inputs: TypeAlias = str | Iterable[str] | Iterable[Sequence[int]]

# These keep a call within a router's limits on inputs and tokens, and its response within gRPC's on size.
_CALL_INPUTS = 1024
_CALL_SIZE = 1 << 19  # In characters or ids. A query counts again for each document.
_INDEXED_FIELD = re.compile(r"^(?:texts|token_ids|documents)\[(\d+)\]")


class PoolingOptions(CallOptions, total=False):
    prompt_name: str | None  # One of the model's prompts, such as "query". An empty name means none.
    truncate_prompt_tokens: int | None  # Cut each input to so many tokens, or with -1 to the model's limit.
    truncation_side: Literal["left", "right"] | None  # The end that loses tokens.
    priority: Priority | None
    fingerprint: str | None  # Only workers with this fingerprint may answer.


class EmbedOptions(PoolingOptions, total=False):
    """The keywords of `embed`. None is the same as leaving one out."""

    dimensions: int | None


class RerankOptions(PoolingOptions, total=False):
    """The keywords of `rerank`. None is the same as leaving one out."""

    top_n: int | None
    raw_scores: bool | None  # True gives the model's logits, without their activation.
    max_document_tokens: int | None


@dataclass(frozen=True, kw_only=True)
class Embeddings:
    vectors: list[list[float]]  # In the order of the inputs.
    usage: Usage
    fingerprint: str  # That of the workers that made every one of the vectors.


@dataclass(frozen=True, kw_only=True)
class RankedDocument:
    index: int  # Its place among the documents.
    score: float


@dataclass(frozen=True, kw_only=True)
class Ranking:
    results: tuple[RankedDocument, ...]  # The best first. Equal scores keep the order of their documents.
    usage: Usage
    fingerprint: str


class Calls:
    """The requests for a list of inputs. Each is sent after the response to the one before has been taken."""

    method: str

    def __init__(self, settings: Any, name: str, inputs: list[Any], sizes: list[int]) -> None:
        self.settings = settings  # A request with all but its inputs.
        self._name = name
        self._inputs = inputs
        self._sizes = sizes
        self._span = range(0)  # The inputs of the latest request.
        self._usage = Usage(prompt_tokens=0, cached_prompt_tokens=0, output_tokens=0)

    def requests(self) -> Iterator[Any]:
        for span in _spans(self._sizes):
            self._span = span
            request = copy(self.settings)
            try:
                self._fill(request, self._inputs[span.start : span.stop])
            except (TypeError, ValueError, OverflowError):  # The error may quote an input, and errors get logged.
                raise InvalidRequest(f"{self._name} must hold valid Unicode, or token ids from 0 up") from None
            yield request

    def take(self, response: Any) -> None:
        self.settings.fingerprint = response.fingerprint  # Another version's results could not be compared with these.
        self._usage = replace(self._usage, prompt_tokens=self._usage.prompt_tokens + response.usage.prompt_tokens)

    def renumbered(self, error: InvalidRequest) -> InvalidRequest:
        """Name an input by its place in the caller's list, where the server knows only its place in one request."""
        return InvalidRequest(_INDEXED_FIELD.sub(lambda at: f"{self._name}[{self._span[int(at[1])]}]", str(error)))

    def _fill(self, request: Any, inputs: list[Any]) -> None:
        raise NotImplementedError


class EmbedCalls(Calls):
    method = "Embed"

    def __init__(self, inputs: Inputs, options: EmbedOptions, priority: Priority | None) -> None:
        listed = [inputs] if isinstance(inputs, str) else _listed("inputs", inputs)
        for index, each in enumerate(listed):
            is_ids = hasattr(each, "__len__") and not isinstance(each, str | bytes | bytearray | Mapping)
            if not (isinstance(each, str) if isinstance(listed[0], str) else is_ids):
                kind = type(each).__name__
                raise InvalidRequest(f"inputs must be all texts or all lists of token ids; inputs[{index}] is {kind}")
        super().__init__(_settings(api.EmbedRequest, options, priority), "inputs", listed, list(map(len, listed)))
        self._vectors: list[list[float]] = []

    def take(self, response: api.EmbedResponse) -> None:
        if len(response.embeddings) != len(self._span):
            raise ServerError(f"the server sent {len(response.embeddings)} vectors for {len(self._span)} inputs")
        super().take(response)
        self._vectors += [list(each.values) for each in response.embeddings]

    def result(self) -> Embeddings:
        return Embeddings(vectors=self._vectors, usage=self._usage, fingerprint=self.settings.fingerprint)

    def _fill(self, request: api.EmbedRequest, inputs: list[Any]) -> None:
        if isinstance(inputs[0], str):
            request.texts.extend(inputs)
        else:
            request.token_ids.extend(api.TokenIds(ids=list(ids)) for ids in inputs)


class RerankCalls(Calls):
    method = "Rerank"

    def __init__(self, query: str, documents: Iterable[str], options: RerankOptions, priority: Priority | None) -> None:
        if not isinstance(query, str):
            raise InvalidRequest(f"query must be text, not {type(query).__name__}")
        listed = _listed("documents", documents)
        for index, each in enumerate(listed):
            if not isinstance(each, str):
                raise InvalidRequest(f"documents[{index}] must be text, not {type(each).__name__}")
        settings = _settings(api.RerankRequest, options, priority)
        try:
            settings.query = query
        except ValueError:
            raise InvalidRequest("query is not valid Unicode") from None
        super().__init__(settings, "documents", listed, [len(query) + len(each) for each in listed])
        self._results: list[RankedDocument] = []

    def take(self, response: api.RerankResponse) -> None:
        super().take(response)
        first = self._span.start
        self._results += [RankedDocument(index=first + each.index, score=each.score) for each in response.results]

    def result(self) -> Ranking:
        best = sorted(self._results, key=lambda each: (-each.score, each.index))[: self.settings.top_n or None]
        return Ranking(results=tuple(best), usage=self._usage, fingerprint=self.settings.fingerprint)

    def _fill(self, request: api.RerankRequest, inputs: list[Any]) -> None:
        request.documents.extend(inputs)


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | bytearray | Mapping) or not isinstance(values, Iterable):
        raise InvalidRequest(f"{name} must be a list, not {type(values).__name__}")
    return list(values)


def _spans(sizes: list[int]) -> Iterator[range]:
    start = 0
    total = 0
    for index, size in enumerate(sizes):
        if index > start and (index - start == _CALL_INPUTS or total + size > _CALL_SIZE):
            yield range(start, index)
            start = index
            total = 0
        total += size
    if sizes:
        yield range(start, len(sizes))


def _settings(kind: Any, options: Mapping[str, Any], priority: Priority | None) -> Any:
    if options.get("truncation_side") is not None and options.get("truncate_prompt_tokens") is None:
        raise InvalidRequest("truncation_side needs truncate_prompt_tokens")
    request = kind()
    for name, value in {**options, "priority": options.get("priority") or priority}.items():
        if value is None or name in CallOptions.__optional_keys__:
            continue
        try:
            request.MergeFrom(kind(**_field(name, value)))
        except (TypeError, ValueError, LookupError, OverflowError):
            raise InvalidRequest(f"{name} cannot be {reprlib.repr(value)}") from None
    return request


def _field(name: str, value: Any) -> dict[str, Any]:
    if name == "priority":
        return {name: PRIORITIES[value]}
    if name == "truncation_side":
        return {"truncation": {"keep_end": {"left": True, "right": False}[value]}}
    if name == "truncate_prompt_tokens":
        if value == 0 or isinstance(value, bool):
            raise InvalidRequest(f"{name} is {value}; it takes 1 or more, or -1 for all that fit")
        return {"truncation": {"max_tokens": 0 if value == -1 else value}}
    return {name: value}
