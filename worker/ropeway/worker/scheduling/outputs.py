"""What comes out of an iteration: the runner's result, and the progress that the scheduler makes of it."""

from dataclasses import dataclass
from typing import Protocol

from ropeway.worker.scheduling.plan import Start
from ropeway.worker.scheduling.sequence import Key


@dataclass(frozen=True, slots=True)
class Logprobs:
    """The log-probability of one sampled token, and those of the likeliest tokens at its position."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


@dataclass(frozen=True, slots=True)
class SpanLogprobs:
    """The log-probabilities of adjacent prompt tokens. A token whose logits were not usable has NaN."""

    logprobs: list[float]
    top_ids: list[int]  # This and the next hold the same number of alternatives for each token in turn.
    top_logprobs: list[float]


@dataclass(frozen=True, slots=True)
class Scores:
    """The log-probabilities of a request's prompt tokens, from the position `start` on."""

    key: Key
    start: int
    values: SpanLogprobs


@dataclass(frozen=True, slots=True)
class Vectors:
    """The results of some of a request's inputs."""

    key: Key
    indexes: list[int]
    values: bytes  # A row of float32 for each index.


class Result(Protocol):
    """The samples of a launched plan, with a row for each entry of `Plan.sampling`."""

    def tokens(self) -> list[int]:
        """Wait for the iteration to end, and return each row's token. It is negative if the row had no usable one."""

    def logprobs(self, row: int, top: int) -> Logprobs:
        """Return a row's log-probabilities, with `top` alternatives. Call `tokens` first."""

    def scores(self, span: int) -> SpanLogprobs:
        """Return the log-probabilities for this entry of `Plan.scored`. Call `tokens` first."""


@dataclass(frozen=True, slots=True)
class Outputs:
    """The new tokens of an iteration, as columns with an entry for each token.

    A request may have any number of entries, in the order of its output. These are columns because making an object
    for each request adds a quarter to the host's time for a large batch, and the device may be waiting for the host.
    """

    keys: list[Key]
    indexes: list[int]  # The place of the token in its request's whole output.
    token_ids: list[int]
    logprobs: list[Logprobs | None]  # An entry is None if its request did not ask for them.


@dataclass(frozen=True, slots=True)
class Progress:
    """What an iteration changed for the requests."""

    outputs: Outputs
    started: tuple[Start, ...]
    preempted: tuple[Key, ...]
    failed: tuple[Key, ...]
    ended: tuple[Key, ...]  # These finished or failed.
    scores: tuple[Scores, ...] = ()
    accepted_drafts: int = 0  # How many of the outputs came from the rows of drafts.
    vectors: tuple[Vectors, ...] = ()


@dataclass(frozen=True, slots=True)
class Load:
    """How busy the scheduler is. Routers place requests by it."""

    running: int
    waiting: int
    queued_tokens: int  # Prefill tokens that are not yet planned, of waiting and running requests alike.
    kv_usage: float
