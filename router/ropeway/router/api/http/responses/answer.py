"""Builds a response, or the events that stream it. Each block of the answer is one item of its `output`."""

import time
from typing import Any

from msgspec.json import encode
from pydantic_core import from_json

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.http.blocks import Block, BlockAnswer, Event
from ropeway.router.api.http.failures import openai_error
from ropeway.router.api.http.responses.parameters import ResponsesRequest
from ropeway.router.errors import Overloaded, RequestError
from ropeway.router.requests.call import Call

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponsesAnswer(BlockAnswer):
    def __init__(self, asked: ResponsesRequest, answer_id: str, model: api.GetModelInfoResponse) -> None:
        super().__init__()
        self._asked = asked
        self._id = answer_id
        self._model = model.model
        self._created = int(time.time())
        self._events_sent = 0

    def whole(self) -> bytes:
        return encode(self._finished_response())

    def _answer_started(self, call: Call) -> list[Event]:
        response = self._response("in_progress")
        return [self._event("created", response=response), self._event("in_progress", response=response)]

    def _block_started(self, block: Block) -> list[Event]:
        item = self._item(block, None)
        events = [self._event("output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            events.append(self._block_event("content_part.added", block, part=_part(block, "")))
        return events

    def _block_grew(self, block: Block, piece: str) -> list[Event]:
        """Only a function's call is streamed as it is written. The others' items hold what its JSON decodes to."""
        if block.kind == "call" and self._asked.callees[block.name].call_type != "function_call":
            return []
        return [self._text_event("delta", block, delta=piece)]

    def _block_ended(self, block: Block) -> list[Event]:
        text = block.text
        item = self._item(block, text)
        if item["type"] == "function_call":
            events = [self._text_event("done", block, arguments=text, name=item["name"])]
        elif item["type"] == "custom_tool_call":
            events = [self._block_event("custom_tool_call_input.delta", block, delta=item["input"])]
            events.append(self._block_event("custom_tool_call_input.done", block, input=item["input"]))
        elif item["type"] == "tool_search_call":
            events = []
        else:
            events = [self._text_event("done", block, text=text)]
            events.append(self._block_event("content_part.done", block, part=_part(block, text)))
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def _answer_ended(self) -> list[Event]:
        response = self._finished_response()
        return [self._event(response["status"], response=response)]

    def _answer_failed(self, error: RequestError, request_id: str) -> list[Event]:
        """OpenAI's package raises only for an event that has an `error` object. Other clients wait for the second."""
        code = "rate_limit_exceeded" if isinstance(error, Overloaded) else "server_error"
        cause = {"code": code, "message": str(error)}
        first = self._event("error", param=None, **cause, **openai_error(error)) | {"type": "error"}
        return [first, self._event("failed", response=self._response("failed") | {"error": cause})]

    def _event(self, kind: str, /, **fields: Any) -> Event:
        self._events_sent += 1
        return {"type": f"response.{kind}", "sequence_number": self._events_sent - 1, **fields}

    def _block_event(self, kind: str, block: Block, /, **fields: Any) -> Event:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _text_event(self, stage: str, block: Block, /, **fields: Any) -> Event:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._block_event(f"{_EVENT_NAMES[block.kind]}.{stage}", block, **fields)

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}_{block.index}"

    def _item(self, block: Block, text: str | None) -> dict[str, Any]:
        """Return a block's item: as it ends, with all its `text`, or as it starts if that is None."""
        final_status = "completed" if block.is_whole else "incomplete"
        item = {"id": self._item_id(block), "status": "in_progress" if text is None else final_status}
        if block.kind == "call":
            call_type, names = self._asked.callees[block.name]
            return {"type": call_type, **item, "call_id": block.call_id, **names, **_payload(call_type, text or "")}
        content = [] if text is None else [_part(block, text)]
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _response(self, status: str) -> dict[str, Any]:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "output": [self._item(block, block.text) for block in self._blocks],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "previous_response_id": None,
            "store": False,
            **self._asked.repeated,
        }

    def _finished_response(self) -> dict[str, Any]:
        is_cut = self._finish.reason == api.FINISH_REASON_LENGTH
        response = self._response("incomplete" if is_cut else "completed")
        if is_cut:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        usage = self._finish.usage
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_prompt_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }
        return response


def _payload(call_type: str, arguments: str) -> dict[str, Any]:
    """Return the field in which an item of this type holds its call's arguments, which may have been cut short."""
    if call_type == "function_call":
        return {"arguments": arguments}
    try:
        values = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        values = {}
    return {"input": values.get("input", "")} if call_type == "custom_tool_call" else {"arguments": values}


def _part(block: Block, text: str) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
