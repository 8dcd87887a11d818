"""Builds the JSON of an answer: a chunk for each response if it is streamed, and otherwise one object at the end."""

import time
from collections import defaultdict
from copy import copy
from typing import Any

import msgspec
from msgspec.json import encode

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.http.completions.logprobs import ChatLogprobs, CompletionLogprobs, Vocabulary, prompt_logprobs
from ropeway.router.api.http.completions.parameters import CompletionRequest
from ropeway.router.api.http.dialect import event
from ropeway.router.api.http.failures import openai_error
from ropeway.router.errors import RequestError
from ropeway.router.requests.call import Call

_FINISH_REASONS = {api.FINISH_REASON_LENGTH: "length", api.FINISH_REASON_TOOL_CALLS: "tool_calls"}


class _Choice:
    def __init__(self) -> None:
        self.has_begun = False
        self.echoed = ""  # The text of the prompt, if the caller asked for it.
        self.prompt: msgspec.Raw | None = None  # Its token ids as JSON, if the caller asked for them.
        self.logprobs: ChatLogprobs | CompletionLogprobs | None = None
        self.finish_reason: str | None = None
        # These buffer an answer that is not streamed. Lists are encoded as they grow, so the end is no long pause.
        self.text = bytearray()
        self.reasoning = bytearray()
        self.calls: defaultdict[int, list[api.ToolCallDelta]] = defaultdict(list)  # Each call's deltas, by its index.
        self.lists: defaultdict[str, bytearray] = defaultdict(bytearray)


class CompletionAnswer:
    def __init__(
        self, vocabulary: Vocabulary, completion: CompletionRequest, answer_id: str, model: api.GetModelInfoResponse
    ) -> None:
        self._vocabulary = vocabulary
        self._completion = completion
        self._choices = [_Choice() for _ in range(completion.choices)]
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._output_tokens = 0
        self._reasoning_tokens = 0
        chat_object = "chat.completion.chunk" if completion.stream else "chat.completion"
        self._common_fields: dict[str, Any] = {
            "id": f"chatcmpl-{answer_id}" if completion.chat else f"cmpl-{answer_id}",
            "object": chat_object if completion.chat else "text_completion",
            "created": int(time.time()),
            "model": model.model,
        }
        self._is_opening_due = completion.chat

    def events(self, index: int, call: Call, response: api.GenerateResponse) -> bytes:
        choice = self._choices[index]
        first = self._record(index, call, response)
        if self._completion.chat:
            content: dict[str, Any] = {"delta": _delta(response)}
        else:
            content = {"text": choice.echoed + response.text if first else response.text}
        logprobs = choice.logprobs and choice.logprobs.columns(response)
        entry = self._entry(index, content, logprobs, list(response.token_ids), first)
        opening = self._opening_events() if self._is_opening_due else b""
        self._is_opening_due = False
        return opening + self._chunk(entry, first)

    def last_events(self) -> bytes:
        usage = self._object([], first=False) | {"usage": self._usage()}
        return (event(encode(usage)) if self._completion.include_usage else b"") + event(b"[DONE]")

    def error_events(self, error: RequestError, request_id: str) -> bytes:
        return event(encode(openai_error(error)))

    def buffer(self, index: int, call: Call, response: api.GenerateResponse) -> int:
        choice = self._choices[index]
        first = self._record(index, call, response)
        size = len(choice.echoed) + len(choice.prompt or b"") if first else 0
        for buffered, text in (choice.text, response.text), (choice.reasoning, response.reasoning):
            encoded = text.encode()
            buffered.extend(encoded)
            size += len(encoded)
        for delta in response.tool_calls:
            choice.calls[delta.index].append(copy(delta))  # The original would keep its whole response alive.
            size += delta.ByteSize()
        columns = choice.logprobs.columns(response) if choice.logprobs else {}
        if self._completion.return_token_ids:
            columns["token_ids"] = list(response.token_ids)
        if self._completion.prompt_logprobs is not None:
            columns["prompt_logprobs"] = prompt_logprobs(self._vocabulary, response, self._completion.prompt_logprobs)
        for name, values in columns.items():
            items = encode(values)[1:-1] + b"," if values else b""  # The list without its brackets.
            choice.lists[name] += items
            size += len(items)
        return size

    def whole(self) -> bytes:
        entries = []
        for index, choice in enumerate(self._choices):
            lists = {name: msgspec.Raw(b"[" + items[:-1] + b"]") for name, items in choice.lists.items()}
            token_ids = lists.pop("token_ids", None)
            scores = {"prompt_logprobs": lists.pop("prompt_logprobs")} if "prompt_logprobs" in lists else {}
            if self._completion.chat:
                content: dict[str, Any] = {"message": _message(choice)}
                self._common_fields |= scores  # A chat has one prompt, and vLLM puts its scores beside the choices.
            else:
                content = {"text": choice.echoed + choice.text.decode(), **scores}
            entries.append(self._entry(index, content, lists or None, token_ids, first=True))
        return encode(self._object(entries, first=True) | {"usage": self._usage()})

    def _opening_events(self) -> bytes:
        """Return a chunk with the role of each of a chat's choices.

        OpenAI's client needs the choices to appear in order. The chunks hold no tokens, because that client would
        count the log-probabilities of a choice's first chunk twice.
        """
        content = {"delta": {"content": "", "role": "assistant"}}
        logprobs: Any = {"content": []} if self._completion.settings.HasField("top_logprobs") else None
        entries = [self._entry(index, content, logprobs, [], first=False) for index in range(len(self._choices))]
        return b"".join([self._chunk(entry, first=False) for entry in entries])

    def _chunk(self, entry: dict[str, Any], first: bool) -> bytes:
        chunk = self._object([entry], first)
        if self._completion.include_usage:
            chunk["usage"] = self._usage() if self._completion.continuous_usage else None
        return event(encode(chunk))

    def _record(self, index: int, call: Call, response: api.GenerateResponse) -> bool:
        """Note a response's usage and finish reason, and return whether it is its choice's first."""
        choice = self._choices[index]
        first = not choice.has_begun
        if first:
            self._begin(index, call)
            self._name_fingerprint(response.fingerprint.partition("+")[0])
        self._output_tokens += len(response.token_ids)
        if response.HasField("finish"):
            choice.finish_reason = _FINISH_REASONS.get(response.finish.reason, "stop")
            self._reasoning_tokens += response.finish.usage.reasoning_tokens
        return first

    def _name_fingerprint(self, fingerprint: str) -> None:
        """Name that of the workers that answer. If the choices differ, as a batch file's may, none is named."""
        if self._common_fields.setdefault("system_fingerprint", fingerprint) != fingerprint:
            self._common_fields["system_fingerprint"] = None

    def _begin(self, index: int, call: Call) -> None:
        """Note all that depends on a choice's prompt."""
        completion = self._completion
        choice = self._choices[index]
        choice.has_begun = True
        if index % completion.n == 0:  # A prompt counts once, however many choices it has.
            self._prompt_tokens += call.prompt_tokens
            self._cached_tokens += call.cached_tokens
        if completion.return_token_ids:
            choice.prompt = msgspec.Raw(encode(list(call.prompt)))
        if completion.echo:
            may_be_cut = completion.settings.HasField("truncate_prompt_tokens")
            given = "" if may_be_cut else completion.prompts[index // completion.n].prompt
            choice.echoed = given or self._vocabulary.text(call.prompt)
        if not completion.settings.HasField("top_logprobs"):
            return
        if completion.chat:
            choice.logprobs = ChatLogprobs(self._vocabulary)
        else:
            echoed = choice.echoed if completion.echo else None
            choice.logprobs = CompletionLogprobs(self._vocabulary, completion.settings, echoed)

    def _entry(self, index: int, content: dict[str, Any], logprobs: Any, token_ids: Any, first: bool) -> dict[str, Any]:
        """Build one element of `choices`. Only a choice's `first` may carry the prompt's token ids."""
        choice = self._choices[index]
        entry = {"index": index, **content, "logprobs": logprobs, "finish_reason": choice.finish_reason}
        if self._completion.return_token_ids:
            entry["token_ids"] = token_ids
            if first and not self._completion.chat:
                entry["prompt_token_ids"] = choice.prompt
        return entry

    def _object(self, entries: list[dict[str, Any]], first: bool) -> dict[str, Any]:
        result = self._common_fields | {"choices": entries}
        if first and self._completion.chat and self._completion.return_token_ids:
            result["prompt_token_ids"] = self._choices[entries[0]["index"]].prompt
        return result

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._output_tokens,
            "total_tokens": self._prompt_tokens + self._output_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }


def _delta(response: api.GenerateResponse) -> dict[str, Any]:
    delta = _reasoning_fields(response.reasoning)
    if response.tool_calls:
        delta["tool_calls"] = [{"index": each.index, **_call([each])} for each in response.tool_calls]
    if response.text or not delta:
        delta["content"] = response.text
    return delta


def _message(choice: _Choice) -> dict[str, Any]:
    message = {"role": "assistant", "content": choice.text.decode(), "refusal": None}
    message |= _reasoning_fields(choice.reasoning.decode())
    if choice.calls:
        calls = [_call(deltas) for deltas in choice.calls.values()]
        return message | {"content": message["content"] or None, "tool_calls": calls}
    return message


def _reasoning_fields(text: str) -> dict[str, Any]:
    """Clients differ on the name. vLLM's is the first."""
    return {"reasoning": text, "reasoning_content": text} if text else {}


def _call(deltas: list[api.ToolCallDelta]) -> dict[str, Any]:
    """Join deltas of one call. Only the call's first has its id and its name."""
    first = deltas[0]
    arguments = "".join([delta.arguments for delta in deltas])
    if not first.id:
        return {"function": {"arguments": arguments}}
    return {"id": first.id, "type": "function", "function": {"name": first.name, "arguments": arguments}}
