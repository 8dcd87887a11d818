"""What every driver takes, gives and raises."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ropeway.loadtest.records import Sample

MAX_DETAIL_CHARACTERS = 300
STOP_BIAS = 100  # The most that servers accept, and more than any gap between logits.

# Called for each message: the number of new tokens, such of their ids as the server gives, and their text.
OnOutput = Callable[[int, Sequence[int], str], None]
Inputs = list[str] | list[list[int]]


class RequestFailed(Exception):
    def __init__(self, kind: str, detail: str) -> None:
        # The detail may be a server's own text, and is bound for one line of a terminal.
        super().__init__("".join(c if c.isprintable() else " " for c in detail[:MAX_DETAIL_CHARACTERS]).strip())
        self.kind = kind


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    prompt: Sequence[int] = ()
    messages: Sequence[dict[str, str]] = ()  # A chat, in place of `prompt`.
    max_tokens: int
    # An early stop, as (length, token). The token is barred by min_tokens until then, and forced by a bias after, so
    # the server schedules for max_tokens and meets a stop token just as it would meet the end of a real answer.
    stop: tuple[int, int] | None = None
    tenant: str | None = None
    shares_prefix: bool = False
    cache_salt: str | None = None
    json_schema: str | None = None  # With one, the answer ends where its JSON does, if that is before `max_tokens`.
    adapter: str | None = None

    @property
    def speculate(self) -> bool:
        """A random prompt makes a model loop, and drafts would turn that into a speed that no user sees."""
        return bool(self.messages)


@dataclass(frozen=True, slots=True)
class Embedded:
    """The answer to a request for embeddings."""

    vectors: list[bytes]  # Little-endian float32, in the order of the inputs.
    prompt_tokens: int


@dataclass(frozen=True, slots=True)
class Usage:
    """A request, as the server reports it."""

    prompt_tokens: int
    cached_prompt_tokens: int
    output_tokens: int
    queue_seconds: float | None = None
    preemptions: int = 0
    counted_messages: bool = False  # The stream had no counts, so each message was passed on as one token.


class Driver(Protocol):
    """`describe`, `generate` and `embed` raise RequestFailed for whatever the server or the network does wrong."""

    async def describe(self) -> dict[str, str]:
        """Return what the server says that it is running."""

    async def generate(self, request: Request, on_output: OnOutput) -> Usage:
        """Decode greedily, ignoring the end-of-text token. If `on_output` raises, the request is cancelled."""

    async def embed(self, inputs: Inputs, tenant: str | None) -> Embedded:
        """Embed all the inputs in one request."""

    async def status(self, at: float) -> Sample | None:
        """Return the server's load, if it tells."""
