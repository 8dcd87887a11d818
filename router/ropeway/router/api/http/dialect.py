"""What a dialect supplies to the path that all dialects share: a translation of the request, and one of the answer."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.http.completions.logprobs import Vocabulary
from ropeway.router.errors import InvalidRequest, RequestError
from ropeway.router.requests.call import Call
from ropeway.router.text.overflow import is_blamed_on_prompt


@dataclass(frozen=True, kw_only=True)
class HttpRequest:
    """What one HTTP request asks for: `n` choices for each prompt in turn."""

    prompts: list[api.GenerateRequest]  # Each has only its input set, until `request` is called.
    settings: api.GenerateRequest  # Every other field, which all the choices share.
    stream: bool
    names: Mapping[str, str]  # The HTTP parameter for each gRPC field that goes by another name.
    model: str = ""  # The name that the caller gave, if any.
    n: int = 1
    requires_max_tokens: bool = False
    headers: Mapping[str, str] = field(default_factory=dict)  # More for the response.

    @property
    def choices(self) -> int:
        return self.n * len(self.prompts)

    def request(self, index: int, last_prompt: Sequence[int], model_reasons: bool) -> api.GenerateRequest:
        """Build the request for choice `index`. Call this once for each choice.

        A prompt's later choices take its ids from `last_prompt`, those of the choice before, so it is tokenized once.
        A chat whose answer may hold calls or reasoning is sent whole, because ids do not say how to parse the answer.
        So is one with images.
        """
        position, repeat = divmod(index, self.n)
        prompt = self.prompts[position]
        if self.n == 1:
            request = prompt  # No other choice needs it, and a copy would double the memory that it holds.
        elif repeat == 0 or prompt.chat.tools or (model_reasons and prompt.HasField("chat")) or _has_images(prompt):
            request = copy(prompt)
        else:
            request = api.GenerateRequest(prompt_tokens=api.TokenIds(ids=last_prompt))
        request.MergeFrom(self.settings)
        if request.sampling.HasField("seed"):
            request.sampling.seed = (request.sampling.seed + repeat) % 2**64
        return request

    def may_lower_max_tokens(self, request: api.GenerateRequest, error: InvalidRequest) -> bool:
        """Return whether a choice that got this error may run with as many tokens as fit.

        Agents send a limit that was chosen for a larger model, and so does any caller that must give one. An agent
        shortens its history when it is told that the prompt is too long, so that error stands.
        """
        if error.field != "stopping.max_tokens" or not request.stopping.max_tokens:
            return False
        return self.requires_max_tokens or (bool(request.chat.tools) and not is_blamed_on_prompt(error))

    def parameters(self, index: int) -> Mapping[str, str]:
        """Return `names` for choice `index`."""
        if len(self.prompts) == 1:
            return self.names
        return {**self.names, **dict.fromkeys(("prompt", "prompt_tokens"), f"prompt[{index // self.n}]")}


def _has_images(request: api.GenerateRequest) -> bool:
    return any(message.parts for message in request.chat.messages)


class Answer(Protocol):
    """Builds a request's answer from the responses of its choices. They all go to `events`, or all to `buffer`."""

    def events(self, index: int, call: Call, response: api.GenerateResponse) -> bytes:
        """Return the server-sent events for a response of choice `index`."""

    def last_events(self) -> bytes:
        """Return the events that end the stream once every choice has finished."""

    def error_events(self, error: RequestError, request_id: str) -> bytes:
        """Return the events that end a stream which failed after it began."""

    def buffer(self, index: int, call: Call, response: api.GenerateResponse) -> int:
        """Keep a response for `whole`, and return how many bytes that adds."""

    def whole(self) -> bytes:
        """Return the buffered answer as one JSON object."""


Asked = TypeVar("Asked", bound=HttpRequest)


@dataclass(frozen=True)
class Dialect(Generic[Asked]):
    input_name: str  # The parameter that a caller is told to shorten if its body is too large.
    read: Callable[[bytearray], Asked]
    answer: Callable[[Vocabulary, Asked, str, api.GetModelInfoResponse], Answer]  # The string is the answer's id.


def event(data: bytes, name: str = "") -> bytes:
    """Frame JSON that has no line break as a server-sent event."""
    if name:
        return b"event: " + name.encode() + b"\ndata: " + data + b"\n\n"
    return b"data: " + data + b"\n\n"
