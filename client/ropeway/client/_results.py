"""What calls return. Fields may be added, so none is positional."""

import json
from collections import defaultdict
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeVar

from ropeway.client._errors import InvalidAnswer
from ropeway.client._schemas import Parsed, parse
from ropeway.protos import inference_pb2 as api

_Result = TypeVar("_Result", "Usage", "ModelInfo", "WorkerStatus", "FailedAdapter")
_FINISH_REASONS: dict[int, Literal["eos", "length", "tool_calls"]] = {
    api.FINISH_REASON_EOS: "eos",
    api.FINISH_REASON_LENGTH: "length",
    api.FINISH_REASON_TOOL_CALLS: "tool_calls",
}
_TASKS: dict[int, Literal["generate", "embed", "score"]] = {api.TASK_EMBED: "embed", api.TASK_SCORE: "score"}


@dataclass(frozen=True, kw_only=True)
class TokenLogprobs:
    """From the model's own distribution, before temperature, penalties and filters."""

    token_id: int
    logprob: float
    top: dict[int, float]  # By token id, the likeliest first.


@dataclass(frozen=True, kw_only=True)
class PromptLogprobs:
    """How likely the model found one token of the prompt, given those before it."""

    position: int
    token_id: int
    logprob: float | None  # None at position 0, which nothing predicts.
    top: dict[int, float]


@dataclass(frozen=True, kw_only=True)
class ToolCallDelta:
    """A part of the call whose place in the answer is `index`. Only its first part has the id and the name."""

    index: int
    id: str | None
    name: str | None
    arguments: str


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # A JSON object as text, unless the finish reason is "length".

    def parse(self, kind: type[Parsed]) -> Parsed:
        """Return the arguments as an instance of `kind`, such as a dataclass or `dict`, or raise `InvalidAnswer`."""
        return parse(self.arguments, kind, f"the arguments of {self.name}")

    def result_message(self, result: object) -> dict[str, Any]:
        """Return the message that tells the model this call's result. Anything but text is written as JSON."""
        from pydantic_core import to_jsonable_python

        content = result if isinstance(result, str) else json.dumps(to_jsonable_python(result), ensure_ascii=False)
        return {"role": "tool", "tool_call_id": self.id, "content": content}


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """The tokens that have arrived since the last. Its text may lag them, and so be empty."""

    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprobs, ...]  # Empty unless `top_logprobs` was given.
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()
    prompt_logprobs: tuple[PromptLogprobs, ...] = ()
    unenforced_keywords: tuple[str, ...] = ()  # Those of the tools' schemas that the calls are not held to.


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    cached_prompt_tokens: int
    output_tokens: int
    reasoning_tokens: int = 0  # A part of `output_tokens`.
    image_tokens: int = 0  # A part of `prompt_tokens`.


@dataclass(frozen=True, kw_only=True)
class Timings:
    """By the account of the router that finished the answer."""

    queue_seconds: float
    prefill_seconds: float
    decode_seconds: float
    preemptions: int
    migrations: int


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprobs, ...]
    finish_reason: Literal["eos", "stop", "length", "tool_calls"]
    matched_stop: str | None
    seed: int
    request_id: str  # At the router that finished the answer.
    usage: Usage
    timings: Timings
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    prompt_logprobs: tuple[PromptLogprobs, ...] = ()
    unenforced_keywords: tuple[str, ...] = ()  # Those of the tools' schemas that the calls are not held to.

    def parse(self, kind: type[Parsed]) -> Parsed:
        """Return the text as an instance of `kind`, such as a dataclass or Pydantic model, or raise `InvalidAnswer`."""
        if self.finish_reason == "length":  # Even if it parses: 12 may be the start of 1234.
            raise InvalidAnswer(
                f"the answer was cut short after {len(self.token_ids)} tokens, by max_tokens or the server's limits"
            )
        if self.tool_calls and not self.text.strip():
            raise InvalidAnswer(f"the model called {self.tool_calls[0].name} instead of answering")
        return parse(self.text, kind, "the answer")

    def as_message(self) -> dict[str, Any]:
        """Return the answer as the assistant's message, in OpenAI's shape, for the history of the next request."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    model: str
    fingerprint: str  # Empty while no worker is ready.
    exact: bool
    max_input_tokens: int
    max_output_tokens: int
    max_context_tokens: int
    ready_workers: int
    has_chat_template: bool
    tool_format: str = ""  # How the model writes calls. Empty if it takes no tools.
    reasons: bool = False  # Whether its chat template has tags for reasoning.
    served_model_names: tuple[str, ...] = ()  # Every --served-model-name.
    adapters: tuple[str, ...] = ()  # The names of those that the caller may use.
    task: Literal["generate", "embed", "score"] = "generate"
    dimensions: int = 0  # The width of its vectors, if it embeds.
    prompt_names: tuple[str, ...] = ()  # Those that `embed` and `rerank` accept.
    max_images: int = 0  # The most in one request.


@dataclass(frozen=True, kw_only=True)
class WorkerStatus:
    """Covers the requests of every router. The last three count from the worker's start."""

    instance: str
    address: str
    draining: bool
    fingerprint: str = ""  # Workers that share one are a version.
    exact: bool = False
    max_context_tokens: int = 0
    running: int
    waiting: int
    kv_usage: float
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_tokens: int
    fallbacks: dict[str, str] = field(default_factory=dict, hash=False)  # By the kernel that failed its check.
    iterations: int
    busy_seconds: float
    preemptions: int


@dataclass(frozen=True, kw_only=True)
class FailedAdapter:
    name: str
    reason: str
    worker: str  # The address of the one that could not load it, or empty if the router refuses it.


@dataclass(frozen=True, kw_only=True)
class Status:
    waiting: int  # In the router, and not yet sent to a worker.
    workers: tuple[WorkerStatus, ...]
    refused_workers: dict[str, str] = field(default_factory=dict, hash=False)  # The reason, by address.
    failed_adapters: tuple[FailedAdapter, ...] = ()


def chunk(response: api.GenerateResponse, first_position: int) -> Chunk:
    """Leaves out the prompt's scores before `first_position`, which the caller has had from another router."""
    logprobs = (
        TokenLogprobs(token_id=token, logprob=each.logprob, top=_top(each))
        for token, each in zip(response.token_ids, response.logprobs, strict=False)
    )
    calls = (
        ToolCallDelta(index=each.index, id=each.id or None, name=each.name or None, arguments=each.arguments)
        for each in response.tool_calls
    )
    return Chunk(
        text=response.text,
        token_ids=tuple(response.token_ids),
        logprobs=tuple(logprobs),
        reasoning=response.reasoning,
        tool_calls=tuple(calls),
        unenforced_keywords=tuple(response.unenforced_keywords),
        prompt_logprobs=tuple(_score(each) for each in response.prompt_logprobs if each.position >= first_position),
    )


def _score(score: api.PromptLogprobs) -> PromptLogprobs:
    logprob = score.logprob if score.HasField("logprob") else None
    return PromptLogprobs(position=score.position, token_id=score.token_id, logprob=logprob, top=_top(score))


def _top(logprobs: api.TokenLogprobs | api.PromptLogprobs) -> dict[int, float]:
    return {each.token_id: each.logprob for each in logprobs.top}


def _tool_calls(chunks: list[Chunk]) -> tuple[ToolCall, ...]:
    by_index = defaultdict(list)
    for delta in (delta for each in chunks for delta in each.tool_calls):
        by_index[delta.index].append(delta)
    return tuple(
        ToolCall(id=parts[0].id or "", name=parts[0].name or "", arguments="".join(part.arguments for part in parts))
        for parts in by_index.values()
    )


def completion(chunks: list[Chunk], finish: api.Finish, seed: int, request_id: str) -> Completion:
    timings = finish.timings
    return Completion(
        text="".join(each.text for each in chunks),
        token_ids=tuple(token for each in chunks for token in each.token_ids),
        logprobs=tuple(entry for each in chunks for entry in each.logprobs),
        reasoning="".join(each.reasoning for each in chunks),
        tool_calls=_tool_calls(chunks),
        unenforced_keywords=chunks[0].unenforced_keywords,
        prompt_logprobs=tuple(score for each in chunks for score in each.prompt_logprobs),
        finish_reason=_FINISH_REASONS.get(finish.reason, "stop"),
        matched_stop=finish.matched_stop or None,
        seed=seed,
        request_id=request_id,
        usage=_copied(Usage, finish.usage),
        timings=Timings(
            queue_seconds=timings.queue.ToNanoseconds() / 1e9,
            prefill_seconds=timings.prefill.ToNanoseconds() / 1e9,
            decode_seconds=timings.decode.ToNanoseconds() / 1e9,
            preemptions=timings.preemptions,
            migrations=timings.migrations,
        ),
    )


def model_info(response: api.GetModelInfoResponse) -> ModelInfo:
    return replace(
        _copied(ModelInfo, response),
        served_model_names=tuple(response.served_model_names),
        adapters=tuple(adapter.name for adapter in response.adapters),
        task=_TASKS.get(response.task, "generate"),
        prompt_names=tuple(response.prompt_names),
    )


def status(response: api.GetStatusResponse) -> Status:
    workers = (
        replace(_copied(WorkerStatus, each, each.totals), fallbacks=dict(each.fallbacks)) for each in response.workers
    )
    return Status(
        waiting=response.waiting,
        workers=tuple(workers),
        refused_workers=dict(response.refused_workers),
        failed_adapters=tuple(_copied(FailedAdapter, each) for each in response.failed_adapters),
    )


def _copied(kind: type[_Result], *messages: Any) -> _Result:
    """Each field comes from the first message that has one of its name."""
    names = [each.name for each in fields(kind)]
    return kind(**{name: getattr(each, name) for each in reversed(messages) for name in names if hasattr(each, name)})
