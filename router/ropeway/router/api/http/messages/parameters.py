"""Translates the parameters of /v1/messages into a GenerateRequest."""

from typing import Annotated, Literal

import msgspec

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.http import settings
from ropeway.router.api.http.conversation import Conversation
from ropeway.router.api.http.dialect import HttpRequest
from ropeway.router.api.http.failures import Refusal, missing
from ropeway.router.api.http.fields import NULL, BodyParser, Count, Fields, json_text
from ropeway.router.api.http.messages.inputs import Effort, read_conversation
from ropeway.router.api.http.messages.tools import add_tool_choice
from ropeway.router.api.http.prompt_options import CHAT_OPTIONS, REQUEST_OPTIONS, add_chat_options, add_request_options
from ropeway.router.api.http.unsupported import UNSUPPORTED

_PARSER = BodyParser(
    [
        *(*settings.SAMPLING_NAMES, *REQUEST_OPTIONS, *CHAT_OPTIONS),
        *("messages", "system", "max_tokens", "stop_sequences", "stream", "tools", "tool_choice", "thinking"),
        *("output_config", "output_format", "context_management"),
        # These cannot change an answer.
        *("model", "metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"),
        *("billing_policy", "fallbacks", "fallback_credit_token", "server_timeout_minutes"),
    ],
    UNSUPPORTED | {name: [] for name in ("container", "compaction", "resumption", "thread")} | {"mcp_servers": [[]]},
    lenient=True,
)


class _Thinking(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None
    # The reasoning is returned in full, and its blocks are not signed.
    display: str | None = None
    block_binding: msgspec.Raw = NULL


class _Format(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["json_schema"]
    schema: msgspec.Raw


class _OutputConfig(msgspec.Struct, forbid_unknown_fields=True):
    effort: Effort | None = None
    format: _Format | None = None


class _EditThatKeepsAll(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class _ContextManagement(msgspec.Struct, forbid_unknown_fields=True):
    edits: list[_EditThatKeepsAll] | None = None


def read_messages_request(body: bytearray) -> HttpRequest:
    fields = _PARSER.parse(body)
    max_tokens = fields.get("max_tokens", Annotated[int, msgspec.Meta(ge=1, le=2**32 - 1)])
    if max_tokens is None:
        raise missing("max_tokens")
    conversation = _conversation(fields)
    chat = conversation.chat
    if chat.messages and chat.messages[-1].tool_calls:
        raise Refusal("messages ends with a tool_use block: add its tool_result", "messages", "invalid_value")
    names = conversation.names | {"stopping.stop": "stop_sequences", "reasoning.max_tokens": "thinking.budget_tokens"}
    shared = api.GenerateRequest(
        sampling=settings.sampling(fields),
        stopping=api.Stopping(max_tokens=max_tokens, stop=fields.get("stop_sequences", list[str])),
        structured_output=_structured_output(fields, names),
        reasoning=api.Reasoning(separate=True, max_tokens=_budget(fields)),
    )
    add_request_options(shared, fields)
    return HttpRequest(
        prompts=[api.GenerateRequest(chat=chat)],
        settings=shared,
        stream=fields.get("stream", bool, False),
        names=names,
        model=fields.model(),
        requires_max_tokens=True,
        headers=fields.unknown.headers,
    )


def read_count_request(body: bytearray) -> tuple[Fields, Conversation]:
    fields = _PARSER.parse(body)
    return fields, _conversation(fields)


def _conversation(fields: Fields) -> Conversation:
    """Read all that goes into the prompt."""
    fields.get("context_management", _ContextManagement)  # Only an edit that changes nothing passes.
    conversation = read_conversation(fields)
    chat = conversation.chat
    chat.enable_thinking = _thinking(fields).type != "disabled"
    config: _OutputConfig = fields.get("output_config", _OutputConfig, _OutputConfig())
    chat.reasoning_effort = conversation.effort or config.effort or ""
    add_chat_options(chat, fields)
    if _is_prefilled(chat) and not chat.add_generation_prompt and "continue_final_message" not in fields.raw:
        chat.continue_final_message = True
        conversation.names["chat.continue_final_message"] = "messages"
    add_tool_choice(chat, fields)
    return conversation


def _is_prefilled(chat: api.Chat) -> bool:
    """At Anthropic, an answer goes on from a last message that is the assistant's."""
    return bool(chat.messages) and chat.messages[-1].role == "assistant" and not chat.messages[-1].tool_calls


def _thinking(fields: Fields) -> _Thinking:
    """A model thinks only if it is asked to, so that a program may take the first block to be the text."""
    thinking: _Thinking = fields.get("thinking", _Thinking, _Thinking("disabled"))
    return thinking


def _budget(fields: Fields) -> int | None:
    thinking = _thinking(fields)
    return None if thinking.type == "disabled" else thinking.budget_tokens


def _structured_output(fields: Fields, names: dict[str, str]) -> api.StructuredOutput | None:
    """`output_format` is the older name of `output_config.format`."""
    config: _OutputConfig = fields.get("output_config", _OutputConfig, _OutputConfig())
    wanted: _Format | None = config.format or fields.get("output_format", _Format)
    if wanted is None:
        return None
    param = "output_config.format" if config.format else "output_format"
    names["structured_output"] = param
    names["structured_output.json_schema"] = f"{param}.schema"
    return api.StructuredOutput(json_schema=json_text(f"{param}.schema", wanted.schema))
