"""One request for an answer, from its arrival by either front end to its end."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ropeway.router.requests.model_text import ModelText
from ropeway.router.requests.pin import Pin
from ropeway.router.requests.pooling_parts import Parts
from ropeway.router.requests.stream import Stream


@dataclass(eq=False, slots=True)
class Call:
    """The facts that a request's metrics, usage record and spans are made from. Times are on the monotonic clock."""

    method: str
    deadline: float | None
    id: str
    arrived: float = field(default_factory=time.monotonic)
    is_later_choice: bool = False  # It is a second or later choice of an HTTP request that has been admitted.
    tenant: str = ""  # Empty until the caller is known.
    model: str = ""  # The first of its model's names. It is empty until that is known.
    text: ModelText | None = None  # That of its model or adapter, once it has been chosen.
    pin: Pin = field(default_factory=Pin)
    stream: Stream | None = None  # None until the request has been validated.
    parts: Parts | None = None  # An Embed or a Rerank has these in its place.
    span: Any = None
    first_sent: float | None = None  # When its first token was sent.
    last_sent: float = 0.0
    output_tokens: int = 0  # Those sent to the caller, which excludes any that it resumed from.
    outcome: str = ""
    error: str = ""  # Why it failed, in words that are fit for a log.
    refused: bool = False  # It failed before any work was done for it.

    @property
    def started(self) -> float | None:
        """When a worker first ran it."""
        work = self.stream or self.parts
        started = work.started if work else None
        return max(started, self.arrived) if started else None

    @property
    def moves(self) -> Sequence[tuple[float, str]]:
        work = self.stream or self.parts
        return work.moves if work else ()

    @property
    def prompt(self) -> Sequence[int]:
        return self.stream.request.submit.prompt if self.stream else ()

    @property
    def prompt_tokens(self) -> int:
        if self.parts:
            return self.parts.started_tokens
        return len(self.prompt) if self.started else 0

    @property
    def resumed_tokens(self) -> int:
        """The output that the caller brought back to resume from. A worker computes it as it does a prompt."""
        return len(self.stream.request.submit.output) if self.stream and self.stream.started else 0

    @property
    def cached_tokens(self) -> int:
        return min(self.stream.cached_tokens, self.prompt_tokens) if self.stream else 0

    def seconds_left(self) -> float | None:
        return None if self.deadline is None else self.deadline - time.monotonic()
