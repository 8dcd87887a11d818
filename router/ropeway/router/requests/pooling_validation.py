"""Checks an Embed or a Rerank, and divides its tokenizing into steps that each take a thread for a short time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ropeway.protos import inference_pb2 as api
from ropeway.protos.errors import StartupError
from ropeway.protos.pipeline import Pipeline
from ropeway.router.errors import CONTEXT_LENGTH_EXCEEDED, InvalidRequest
from ropeway.router.requests.pooling_parts import Parts
from ropeway.router.requests.validation import Limits
from ropeway.router.text.control_tokens import ControlTokens
from ropeway.router.text.model_folder import ModelFolder
from ropeway.router.text.pooling_inputs import (
    Cut,
    InputEncoder,
    PlainInputs,
    Prompt,
    TemplatedInputs,
    Texts,
    Tokens,
    shortened,
)
from ropeway.router.text.prompt import characters_for

MAX_INPUTS = 2048
# In these two, a query counts again for each document that it is paired with.
MAX_CALL_TOKENS = 1 << 22
MAX_CALL_CHARACTERS = 1 << 24
_STEP_CHARACTERS = 1 << 16
_INPUT_CHARACTERS = 32  # Even an empty input takes about as long as this many.

_Request = api.EmbedRequest | api.RerankRequest


class Step(NamedTuple):
    """Tokenizes the next inputs of a call, and adds them to its parts."""

    run: Callable[[Parts], None]
    size: int  # In characters or ids.


@dataclass(frozen=True)
class _Rules:
    """How the inputs in one field of a request are tokenized."""

    field: str  # The path of an input, with a place for any index.
    prompt: Prompt
    max_tokens: int
    cut: Cut | None
    document_tokens: int = 0  # Unless it is 0, each input's last text is first cut to so many.


class PoolingValidator:
    def __init__(self, model: ModelFolder, pipeline: Pipeline, controls: ControlTokens | None) -> None:
        if pipeline.task == "score" and pipeline.head.width != 1:
            raise StartupError(f"the model has {pipeline.head.width} labels, but a reranker must have 1")
        self.pipeline = pipeline
        self._model = model
        template = pipeline.template
        self._encoder: InputEncoder = TemplatedInputs(model, template, controls) if template else PlainInputs(model)
        self._empty = Tokens([min(model.eos_ids, default=0)])  # For an input to which the tokenizer gives no token.

    def embed(self, request: api.EmbedRequest, limits: Limits) -> list[Step]:
        if request.dimensions > self.pipeline.head.width:
            problem = f"is {request.dimensions}, but the model's vectors have {self.pipeline.head.width}"
            raise InvalidRequest(problem, field="dimensions")
        if request.texts and request.token_ids:
            raise InvalidRequest("cannot be given together with texts", field="token_ids")
        if not request.token_ids:
            _check_count("texts", len(request.texts))
            rules = self._rules("texts[{}]", request, limits, self.pipeline.default_prompt_name)
            return self._steps([(text,) for text in request.texts], rules)
        _check_count("token_ids", len(request.token_ids))
        if request.prompt_name:
            raise InvalidRequest("cannot be used with token ids, to which nothing is added", field="prompt_name")
        rules = self._rules("token_ids[{}]", request, limits, None)
        inputs = request.token_ids
        return [
            Step(partial(_add_ids, inputs[start:end], start, rules, limits.vocab_size), size)
            for start, end, size in _runs([len(each.ids) for each in inputs])
        ]

    def rerank(self, request: api.RerankRequest, queries: Sequence[str], limits: Limits) -> list[Step]:
        """There is one query, or one for each document. An embedding model gets the queries and then the documents."""
        documents = list(request.documents)
        _check_count("documents", len(documents))
        cut_to = request.max_document_tokens
        if self.pipeline.task == "score":
            rules = self._rules("documents[{}]", request, limits, self.pipeline.default_prompt_name, cut_to)
            repeated = list(queries) * (len(documents) // len(queries))
            return self._steps(list(zip(repeated, documents, strict=True)), rules)
        for_queries = self._rules("query" if len(queries) == 1 else "query[{}]", request, limits, "query")
        for_documents = self._rules_with(self._prompt("document"), "documents[{}]", request, limits, cut_to)
        steps = self._steps([(query,) for query in queries], for_queries)
        return steps + self._steps([(document,) for document in documents], for_documents)

    def _rules(self, field: str, request: _Request, limits: Limits, default: str | None, cut_to: int = 0) -> _Rules:
        name = request.prompt_name if request.HasField("prompt_name") else default
        return self._rules_with(self._prompt(name), field, request, limits, cut_to)

    def _rules_with(self, prompt: Prompt, field: str, request: _Request, limits: Limits, cut_to: int) -> _Rules:
        pipeline = self.pipeline
        by_prompt = {"query": pipeline.max_query_tokens, "document": pipeline.max_document_tokens}
        limit = min(limits.input_tokens, by_prompt.get(prompt.name, pipeline.max_tokens))
        if not (request.HasField("truncation") or cut_to):
            return _Rules(field, prompt, limit, None)
        truncation = request.truncation
        limit = min(limit, truncation.max_tokens or limit)
        keep_end = truncation.keep_end if truncation.HasField("keep_end") else self._model.truncates_left
        return _Rules(field, prompt, limit, Cut(limit, keep_end), cut_to)

    def _prompt(self, name: str | None) -> Prompt:
        prompts = self.pipeline.prompts
        if name and name not in prompts:
            known = f"the model's prompts are {', '.join(sorted(prompts))}" if prompts else "the model has no prompts"
            raise InvalidRequest(f'is "{name[:60]}", but {known}', field="prompt_name")
        return Prompt(name, prompts[name]) if name else Prompt()

    def _steps(self, inputs: list[Texts], rules: _Rules) -> list[Step]:
        """Text far too long for the limit is refused unread, or with truncation is left unread."""
        limit = characters_for(rules.max_tokens)
        for index, texts in enumerate(inputs):
            if rules.cut is None and (longest := max(map(len, texts))) > limit:
                raise _too_long(f"{longest} characters", index, rules, len(texts))
        sizes = [sum(min(len(text), limit) for text in texts) for texts in inputs]
        if sum(sizes) > MAX_CALL_CHARACTERS:
            raise InvalidRequest(f"the inputs have {sum(sizes)} characters in all; the limit is {MAX_CALL_CHARACTERS}")
        return [Step(partial(self._add, inputs[start:end], start, rules), size) for start, end, size in _runs(sizes)]

    def _add(self, inputs: list[Texts], first: int, rules: _Rules, parts: Parts) -> None:
        inputs = [_readable(texts, rules) for texts in inputs]
        if rules.document_tokens:
            documents = shortened(self._model.tokenizer, [texts[-1] for texts in inputs], rules.document_tokens)
            inputs = [(*texts[:-1], document) for texts, document in zip(inputs, documents, strict=True)]
        unpooled = 0 if self.pipeline.include_prompt else self._encoder.prompt_tokens(rules.prompt)
        for index, tokens in enumerate(self._encoder.encode(inputs, rules.prompt, rules.cut), first):
            if len(tokens.ids) > rules.max_tokens:
                raise _too_long(f"{len(tokens.ids)} tokens", index, rules, len(inputs[0]))
            parts.add(tokens if tokens.ids else self._empty, unpooled)
        _check_total(parts)


def _readable(texts: Texts, rules: _Rules) -> Texts:
    """Return as much of each text as is tokenized, from the end that its truncation keeps."""
    limit = characters_for(rules.max_tokens)
    if not (rules.cut and rules.cut.keep_end):
        return tuple(text[:limit] for text in texts)
    *queries, last = texts
    return *(query[-limit:] for query in queries), last[:limit] if rules.document_tokens else last[-limit:]


def _add_ids(inputs: Sequence[api.TokenIds], first: int, rules: _Rules, vocab_size: int, parts: Parts) -> None:
    for index, each in enumerate(inputs, first):
        ids = rules.cut.apply(list(each.ids), rules.max_tokens) if rules.cut else list(each.ids)
        if not ids:
            raise InvalidRequest("has 0 tokens; it needs at least 1", field=rules.field.format(index))
        if max(ids) >= vocab_size:
            problem = f"holds the token id {max(ids)}; the highest is {vocab_size - 1}. Send text, or this model's ids"
            raise InvalidRequest(problem, field=rules.field.format(index))
        if len(ids) > rules.max_tokens:
            raise _too_long(f"{len(ids)} tokens", index, rules)
        parts.add(Tokens(ids))
    _check_total(parts)


def _runs(sizes: list[int]) -> Iterator[tuple[int, int, int]]:
    """Yield the start, the end and the size of each run of inputs that makes a step."""
    start = total = 0
    for end, size in enumerate(sizes, 1):
        total += size + _INPUT_CHARACTERS
        if total >= _STEP_CHARACTERS or end == len(sizes):
            yield start, end, total
            start, total = end, 0


def _too_long(amount: str, index: int, rules: _Rules, texts: int = 1) -> InvalidRequest:
    if rules.cut:
        problem = f"is {rules.max_tokens}, but the special tokens alone are {amount}"
        return InvalidRequest(problem, field="truncation.max_tokens")
    problem = (
        f"has {amount}{' with the query' if texts == 2 else ''}. "
        f"This model's maximum context length is {rules.max_tokens} tokens. Shorten it, or ask for truncation"
    )
    return InvalidRequest(problem, field=rules.field.format(index), code=CONTEXT_LENGTH_EXCEEDED)


def _check_count(field: str, count: int) -> None:
    if not 1 <= count <= MAX_INPUTS:
        raise InvalidRequest(f"has {count} entries; it takes 1 to {MAX_INPUTS}", field=field)


def _check_total(parts: Parts) -> None:
    if parts.tokens > MAX_CALL_TOKENS:
        raise InvalidRequest(f"the inputs have over {MAX_CALL_TOKENS} tokens in all: send fewer at a time")
