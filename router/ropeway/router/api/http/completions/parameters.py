"""Translates OpenAI's parameters into GenerateRequests. Only types are checked here: ranges are left to validation."""

from dataclasses import dataclass
from typing import Annotated

import msgspec

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.http import settings
from ropeway.router.api.http.completions.inputs import MAX_CHOICES, chat_input, prompt_inputs
from ropeway.router.api.http.completions.structure import add_tools, structured_output
from ropeway.router.api.http.dialect import HttpRequest
from ropeway.router.api.http.failures import Refusal
from ropeway.router.api.http.fields import BodyParser, Count, Fields
from ropeway.router.api.http.prompt_options import CHAT_OPTION_NAMES, CHAT_OPTIONS, REQUEST_OPTIONS, add_request_options
from ropeway.router.api.http.unsupported import UNSUPPORTED

_DEFAULT_MAX_TOKENS = 16  # As at OpenAI, this holds for completions and not for chats.
_MAX_TOKENS_NAMES = "max_tokens", "max_completion_tokens"
_SHARED = (
    *(*settings.SAMPLING_NAMES, *settings.OPENAI_LABELS, *_MAX_TOKENS_NAMES, *REQUEST_OPTIONS),
    *("min_tokens", "stop", "stop_token_ids", "ignore_eos", "n", "logprobs", "prompt_logprobs"),
    *("stream", "stream_options", "return_token_ids", "service_tier"),
    *("response_format", "structured_outputs", "parallel_tool_calls"),
)
_CHAT_ONLY = (
    *("messages", "top_logprobs", "tools", "tool_choice", *CHAT_OPTIONS),
    *("reasoning_effort", "separate_reasoning", "thinking_token_budget"),
)
_CHAT_PARSER = BodyParser([*_SHARED, *_CHAT_ONLY], UNSUPPORTED)
_COMPLETION_PARSER = BodyParser(
    [*_SHARED, "prompt", "echo"],
    {
        **UNSUPPORTED,
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "reasoning_effort": ["none"],
        "add_generation_prompt": [True],
        "continue_final_message": [False],
    },
)


class _StreamOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


@dataclass(frozen=True, kw_only=True)
class CompletionRequest(HttpRequest):
    chat: bool
    include_usage: bool
    continuous_usage: bool
    return_token_ids: bool
    echo: bool
    prompt_logprobs: int | None  # How many alternatives to give for each of the prompt's tokens.


def read_completion_request(body: bytearray, chat: bool) -> CompletionRequest:
    fields = (_CHAT_PARSER if chat else _COMPLETION_PARSER).parse(body)
    names = dict.fromkeys(("prompt", "prompt_tokens", "chat"), "messages" if chat else "prompt") | CHAT_OPTION_NAMES
    names["top_logprobs"] = "top_logprobs" if chat else "logprobs"
    n = fields.get("n", Annotated[int, msgspec.Meta(ge=1, le=MAX_CHOICES)], 1)
    shared = api.GenerateRequest(
        sampling=settings.sampling(fields),
        stopping=_stopping(fields, chat, names),
        top_logprobs=_top_logprobs(fields, chat),
        priority=settings.priority(fields),
        structured_output=structured_output(fields, names),
        reasoning=_reasoning(fields, names),
    )
    add_request_options(shared, fields)
    _add_scoring(shared, fields, names)
    prompts = [chat_input(fields)] if chat else prompt_inputs(fields)
    if chat:
        add_tools(prompts[0].chat, fields, names)
    if n * len(prompts) > MAX_CHOICES:
        message = f"n is {n}, for each of {len(prompts)} prompts; the limit is {MAX_CHOICES} choices in all"
        raise Refusal(message, "n", "invalid_value")
    options = fields.get("stream_options", _StreamOptions, _StreamOptions())
    return CompletionRequest(
        prompts=prompts,
        settings=shared,
        stream=fields.get("stream", bool, False),
        names=names,
        model=fields.model(),
        n=n,
        chat=chat,
        include_usage=bool(options.include_usage),
        continuous_usage=bool(options.include_usage and options.continuous_usage_stats),
        return_token_ids=fields.get("return_token_ids", bool, False),
        echo=not chat and fields.get("echo", bool, False),
        prompt_logprobs=fields.get("prompt_logprobs", Count),
    )


def _stopping(fields: Fields, chat: bool, names: dict[str, str]) -> api.Stopping:
    """If both limits on the output are given, the lower holds."""
    limits = [(fields.get(name, Count), name) for name in _MAX_TOKENS_NAMES if name in fields.raw]
    max_tokens, name = min(limits, default=(None if chat else _DEFAULT_MAX_TOKENS, "max_tokens"))
    names["stopping.max_tokens"] = name
    stop = fields.get("stop", str | list[str])
    return api.Stopping(
        max_tokens=max_tokens,
        min_tokens=fields.get("min_tokens", Count),
        stop=[stop] if isinstance(stop, str) else stop,
        stop_token_ids=fields.get("stop_token_ids", list[Count]),
        ignore_eos=fields.get("ignore_eos", bool),
    )


def _top_logprobs(fields: Fields, chat: bool) -> int | None:
    """Return how many alternatives to give for each token, or None if no log-probabilities are wanted."""
    if not chat:
        wanted: int | bool = fields.get("logprobs", Count | bool, False)
        if isinstance(wanted, bool):
            return 0 if wanted else None
        return wanted
    top: int = fields.get("top_logprobs", Count, 0)
    if fields.get("logprobs", bool):
        return top
    if top:
        raise Refusal(f"top_logprobs is {top}, which needs logprobs to be true", "top_logprobs", "invalid_value")
    return None


def _reasoning(fields: Fields, names: dict[str, str]) -> api.Reasoning | None:
    """A request with none of these parameters leaves it to the router whether reasoning stays in `content`."""
    budget = fields.get("thinking_token_budget", Count)
    separate = fields.get("separate_reasoning", bool)
    names["reasoning.separate"] = "separate_reasoning"
    names["reasoning.max_tokens"] = "thinking_token_budget"
    if budget is None and separate is None:
        return None
    return api.Reasoning(separate=separate, max_tokens=budget)


def _add_scoring(request: api.GenerateRequest, fields: Fields, names: dict[str, str]) -> None:
    """Ask for the prompt's log-probabilities if they are to be returned, or if nothing else is."""
    wanted = []
    if "prompt_logprobs" in fields.raw:
        if fields.get("stream", bool):
            raise Refusal("prompt_logprobs cannot be given with stream", "prompt_logprobs", "invalid_value")
        wanted.append((fields.get("prompt_logprobs", Count), "prompt_logprobs"))
    is_echoed = fields.is_one_of("echo", [True])
    if is_echoed and (request.HasField("top_logprobs") or request.stopping.max_tokens == 0):
        wanted.append((request.top_logprobs, "logprobs"))
    if wanted:
        top, name = max(wanted)
        request.scoring.top_logprobs = top
        names["scoring"] = name
        names["scoring.top_logprobs"] = name
