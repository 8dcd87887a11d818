"""Translates the parameters of /v1/responses into a GenerateRequest."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.http import settings
from ropeway.router.api.http.dialect import HttpRequest
from ropeway.router.api.http.failures import Refusal, missing
from ropeway.router.api.http.fields import NULL, BodyParser, Count, Fields, json_text
from ropeway.router.api.http.prompt_options import CHAT_OPTIONS, REQUEST_OPTIONS, add_chat_options, add_request_options
from ropeway.router.api.http.responses.inputs import read_conversation
from ropeway.router.api.http.responses.tools import Callee
from ropeway.router.api.http.unsupported import UNSUPPORTED

# A response repeats these parameters. Each has the value that it shows if the parameter was left out.
_REPEATED: dict[str, Any] = {
    **dict.fromkeys(("instructions", "max_output_tokens", "temperature", "top_p", "reasoning", "metadata")),
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
}
_PARSER = BodyParser(
    {
        *(*settings.SAMPLING_NAMES, *settings.OPENAI_LABELS, *_REPEATED, *REQUEST_OPTIONS, *CHAT_OPTIONS),
        *("input", "stream", "service_tier", "include", "thinking_token_budget"),
        # These cannot change an answer. The last limits only built-in tools.
        *("stream_options", "client_metadata", "storage_routing", "access_programs", "max_tool_calls"),
    },
    {
        **UNSUPPORTED,
        **{name: [] for name in ("previous_response_id", "conversation", "prompt", "background_options", "image")},
        "background": [False],
        "context_management": [[]],
        "truncation": ["disabled"],
    },
    lenient=True,
)
_NAMES = {
    "stopping.max_tokens": "max_output_tokens",
    "structured_output": "text.format",
    "structured_output.json_schema": "text.format.schema",
}


class _Format(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    schema: msgspec.Raw = NULL
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # The schema is enforced either way.


class _Text(msgspec.Struct, forbid_unknown_fields=True):
    format: _Format | None = None
    verbosity: str | None = None  # Only OpenAI's models take this hint.


class _Reasoning(msgspec.Struct, forbid_unknown_fields=True):
    effort: settings.Effort | None = None
    mode: Literal["standard"] | None = None
    # The reasoning is returned in full, and the template decides how much of the history's the model sees.
    summary: str | None = None
    generate_summary: str | None = None
    context: str | None = None


@dataclass(frozen=True, kw_only=True)
class ResponsesRequest(HttpRequest):
    repeated: dict[str, Any]  # The parameters that a response repeats.
    callees: dict[str, Callee]  # Each tool, by the model's name for it.


def read_responses_request(body: bytearray) -> ResponsesRequest:
    fields = _PARSER.parse(body)
    if "message.output_text.logprobs" in fields.get("include", list[str], []):
        message = "include asks for message.output_text.logprobs, which only /v1/chat/completions gives"
        raise Refusal(message, "include", "unsupported_parameter")
    conversation, tools = read_conversation(fields)
    reasoning: _Reasoning = fields.get("reasoning", _Reasoning, _Reasoning())
    max_tokens = fields.get("max_output_tokens", Count)
    shared = api.GenerateRequest(
        sampling=settings.sampling(fields),
        stopping=api.Stopping(max_tokens=max_tokens),
        priority=settings.priority(fields),
        structured_output=_structured_output(fields),
        reasoning=api.Reasoning(separate=True, max_tokens=fields.get("thinking_token_budget", Count)),
    )
    add_request_options(shared, fields)
    conversation.chat.reasoning_effort = conversation.effort or reasoning.effort or ""
    add_chat_options(conversation.chat, fields)
    tools.choose()
    given = {name: msgspec.Raw(json_text(name, raw)) for name, raw in fields.raw.items() if name in _REPEATED}
    return ResponsesRequest(
        prompts=[api.GenerateRequest(chat=conversation.chat)],
        settings=shared,
        stream=fields.get("stream", bool, False),
        names=conversation.names | _NAMES | {"reasoning.max_tokens": "thinking_token_budget"},
        model=fields.model(),
        repeated=_REPEATED | given | {"max_output_tokens": max_tokens},
        callees=tools.callees,
        headers=fields.unknown.headers,
    )


def _structured_output(fields: Fields) -> api.StructuredOutput | None:
    text: _Text = fields.get("text", _Text, _Text())
    if text.verbosity not in (None, "medium"):
        fields.unknown.ignore("text.verbosity")
    wanted = text.format
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return api.StructuredOutput(json_object=True)
    param = "text.format.schema"
    if wanted.schema == NULL:
        raise missing(param)
    return api.StructuredOutput(json_schema=json_text(param, wanted.schema))
