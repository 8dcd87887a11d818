"""From Python's values to the API's messages. Ranges are the server's to check."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

from ropeway.client import _chat
from ropeway.client._errors import InvalidRequest
from ropeway.client._schemas import Schema, json_text, schema_text
from ropeway.protos import inference_pb2 as api

Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]
Priority: TypeAlias = Literal["low", "normal", "high"]
Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

PRIORITIES = {"low": api.PRIORITY_LOW, "normal": api.PRIORITY_NORMAL, "high": api.PRIORITY_HIGH}
OUTPUT_FORMS = "json_schema", "json_object", "regex", "choices", "grammar"
_RENAMED = {
    "separate_reasoning": ("reasoning", "separate"),
    "max_reasoning_tokens": ("reasoning", "max_tokens"),
    "prompt_logprobs": ("scoring", "top_logprobs"),
    "prompt_logprobs_start": ("scoring", "start"),
}


class CallOptions(TypedDict, total=False):
    model: str | None  # Which of the server's models.
    timeout: float | None
    tenant: str | None
    headers: Mapping[str, str] | None


class TokenizeOptions(CallOptions, total=False):
    enable_thinking: bool | None
    reasoning_effort: Effort | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    template_arguments: Mapping[str, Any] | None  # More variables for the chat template.
    add_special_tokens: bool | None
    adapter: str | None  # The name of a LoRA adapter, which may have its own tokenizer and chat template.


class Options(CallOptions, total=False):
    """The keywords of `generate` and `stream`. None is the same as leaving one out."""

    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    max_tokens: int | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    top_logprobs: int | None
    enable_thinking: bool | None
    priority: Priority | None
    # The form of the answer. At most one of these five may be given.
    json_schema: Schema | None
    json_object: bool | None
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None  # "auto", "none", "required" or a tool's name.
    parallel_tool_calls: bool | None
    separate_reasoning: bool | None
    max_reasoning_tokens: int | None
    reasoning_effort: Effort | None
    prompt_logprobs: int | None  # Score the prompt, with this many of the likeliest tokens for each position.
    prompt_logprobs_start: int | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    template_arguments: Mapping[str, Any] | None  # More variables for the chat template.
    add_special_tokens: bool | None
    truncate_prompt_tokens: int | None  # Keep the last so many, or with -1 as many as fit.
    skip_special_tokens: bool | None
    cache_salt: str | None
    speculate: bool | None  # False asks for no drafts, which changes only the speed.
    adapter: str | None  # The name of a LoRA adapter.


def check_names(options: Mapping[str, Any], kind: Any) -> None:
    if unknown := options.keys() - kind.__optional_keys__:
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")


def generate_request(prompt: Prompt, options: Options, priority: Priority | None) -> api.GenerateRequest:
    request = api.GenerateRequest(**_input(prompt))
    given = {**options, "priority": options.get("priority") or priority}
    if given.get("json_object") is False:
        del given["json_object"]
    forms = [name for name in OUTPUT_FORMS if given.get(name) is not None]
    if len(forms) > 1:
        raise InvalidRequest(f"an answer can have only one form, but both {forms[0]} and {forms[1]} are given")
    _add_options(request, given)
    return request


def tokenize_request(prompt: Prompt, options: TokenizeOptions) -> api.TokenizeRequest:
    if "prompt_tokens" in (given := _input(prompt)):
        raise InvalidRequest("tokenize takes text, or at least one message")
    request = api.TokenizeRequest(**given)
    _add_options(request, options)
    return request


def detokenize_request(
    token_ids: Sequence[int], skip_special_tokens: bool, adapter: str | None
) -> api.DetokenizeRequest:
    try:
        return api.DetokenizeRequest(
            token_ids=list(token_ids), skip_special_tokens=bool(skip_special_tokens), adapter=adapter
        )
    except (TypeError, ValueError, OverflowError):
        raise InvalidRequest("detokenize takes a list of token ids from 0 up") from None


def with_schema(options: Options, kind: type[Any]) -> Options:
    if options.get("json_schema") is not None:
        raise InvalidRequest("parse makes json_schema from its type, so it cannot be given too")
    if isinstance(kind, str | Mapping):
        raise InvalidRequest("parse takes a type, such as a dataclass; give a JSON Schema to generate, as json_schema")
    return {**options, "json_schema": kind}


def _add_options(request: api.GenerateRequest | api.TokenizeRequest, options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if value is None or name in CallOptions.__optional_keys__:
            continue
        if name in api.Chat.DESCRIPTOR.fields_by_name and not request.HasField("chat"):
            raise InvalidRequest(f"{name} is for a chat template, which only a list of messages goes through")
        converted = _converted(name, value)
        try:
            request.MergeFrom(type(request)(**_field(name, converted)))  # type: ignore[arg-type]
        except (TypeError, ValueError, LookupError, OverflowError, AttributeError):
            raise InvalidRequest(f"{name} cannot be {reprlib.repr(value)}") from None


def _converted(name: str, value: Any) -> Any:
    """Convert the options that have a structure of their own, and whose faults need more than a name."""
    try:
        if name == "tools":
            return _chat.tools(value)
        if name == "tool_choice":
            return _chat.tool_choice(value)
        if name == "json_schema":
            return schema_text(value)
        if name == "template_arguments":
            return _json_object(value)
    except ValueError as error:
        raise InvalidRequest(str(error) if name in ("tools", "tool_choice") else f"{name} {error}") from None
    if name == "choices" and isinstance(value, str):
        raise InvalidRequest("choices must be a list of texts, not one text")
    return value


def _json_object(value: Any) -> str:
    if not isinstance(value, Mapping):
        raise ValueError(f"must be a mapping, not {type(value).__name__}")
    return json_text(value)


def _field(name: str, value: Any) -> dict[str, Any]:
    if name == "priority":
        return {name: PRIORITIES[value]}
    if name == "choices":
        return {"structured_output": {"choice": {"options": value}}}
    if name in OUTPUT_FORMS:
        return {"structured_output": {name: value}}
    if name in _RENAMED:
        group, field = _RENAMED[name]
        return {group: {field: value}}
    if name in api.Chat.DESCRIPTOR.fields_by_name:
        return {"chat": {name: value}}
    if name in api.Sampling.DESCRIPTOR.fields_by_name:
        return {"sampling": {name: dict(value) if name == "logit_bias" else value}}
    if name in api.Stopping.DESCRIPTOR.fields_by_name:
        return {"stopping": {name: [value] if name == "stop" and isinstance(value, str) else value}}
    return {name: value}


def _input(prompt: Any) -> dict[str, Any]:
    """No error quotes the prompt, because errors get logged."""
    try:
        if isinstance(prompt, str):
            prompt.encode()
            return {"prompt": prompt}
        if not isinstance(prompt, bytes | bytearray | Mapping):
            items = list(prompt)
            if items and isinstance(items[0], Mapping):
                return {"chat": api.Chat(messages=_messages(items))}
            return {"prompt_tokens": api.TokenIds(ids=items)}
    except UnicodeError:
        raise InvalidRequest("the prompt is not valid Unicode") from None
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidRequest("the prompt must be text, a list of token ids from 0 up, or a list of messages")


def _messages(items: list[Any]) -> list[api.ChatMessage]:
    try:
        return _chat.messages(items)
    except ValueError as error:
        raise InvalidRequest(str(error)) from None
