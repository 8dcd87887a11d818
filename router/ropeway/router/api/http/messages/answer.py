"""Builds a message, or the events that stream it. Each block of the answer is one block of its `content`."""

from typing import Any

import msgspec
from msgspec.json import encode

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.http.blocks import Block, BlockAnswer, Event
from ropeway.router.api.http.dialect import HttpRequest
from ropeway.router.api.http.failures import anthropic_error
from ropeway.router.errors import RequestError
from ropeway.router.requests.call import Call

_SIGNATURE = "unsigned"  # Nothing checks it, but a client may drop a thinking block that has none.
_DELTAS = {  # The type of a block's deltas, and the key that holds their text.
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesAnswer(BlockAnswer):
    def __init__(self, asked: HttpRequest, answer_id: str, model: api.GetModelInfoResponse) -> None:
        super().__init__(shows_reasoning=asked.prompts[0].chat.enable_thinking)
        self._max_tokens = asked.settings.stopping.max_tokens
        self._id = answer_id
        self._model = model

    def whole(self) -> bytes:
        content = [_content(block) for block in self._blocks]
        return encode(self._message(content, self._finish.usage) | self._stop())

    def _answer_started(self, call: Call) -> list[Event]:
        usage = api.Usage(prompt_tokens=call.prompt_tokens, cached_prompt_tokens=call.cached_tokens)
        return [{"type": "message_start", "message": self._message([], usage)}]

    def _block_started(self, block: Block) -> list[Event]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _empty_content(block)}]

    def _block_grew(self, block: Block, piece: str) -> list[Event]:
        kind, key = _DELTAS[block.kind]
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: piece}}]

    def _block_ended(self, block: Block) -> list[Event]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind != "reasoning":
            return [stop]
        delta = {"type": "signature_delta", "signature": _SIGNATURE}
        return [{"type": "content_block_delta", "index": block.index, "delta": delta}, stop]

    def _answer_ended(self) -> list[Event]:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": _usage(self._finish.usage)}
        return [delta, {"type": "message_stop"}]

    def _answer_failed(self, error: RequestError, request_id: str) -> list[Event]:
        return [anthropic_error(error, request_id)]

    def _message(self, content: list[dict[str, Any]], usage: api.Usage) -> dict[str, Any]:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._model.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }

    def _stop(self) -> dict[str, Any]:
        finish = self._finish
        reason = "stop_sequence" if finish.matched_stop else "end_turn"
        if finish.reason == api.FINISH_REASON_TOOL_CALLS:
            reason = "tool_use"
        elif finish.reason == api.FINISH_REASON_LENGTH:
            is_short = finish.usage.output_tokens < self._max_tokens
            is_full = finish.usage.prompt_tokens + finish.usage.output_tokens >= self._model.max_context_tokens
            reason = "model_context_window_exceeded" if is_short and is_full else "max_tokens"
        return {"stop_reason": reason, "stop_sequence": finish.matched_stop or None}


def _empty_content(block: Block) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": ""}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}


def _content(block: Block) -> dict[str, Any]:
    content = _empty_content(block)
    if block.kind == "reasoning":
        return content | {"thinking": block.text, "signature": _SIGNATURE}
    if block.kind == "text":
        return content | {"text": block.text}
    try:
        return content | {"input": msgspec.json.decode(block.text, type=msgspec.Raw)}
    except (msgspec.DecodeError, RecursionError):  # The call was cut short, and `input` must still be an object.
        return content


def _usage(usage: api.Usage) -> dict[str, Any]:
    """Anthropic's `input_tokens` leaves out those that were cached."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_prompt_tokens,
        "cache_read_input_tokens": usage.cached_prompt_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
