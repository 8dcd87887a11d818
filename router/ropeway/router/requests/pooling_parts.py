"""Splits the inputs of an Embed or a Rerank into parts, each of which is a job of its own in the dispatcher.

So a large call spreads over the workers, and takes turns with other tenants' as so many small ones would.
"""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

from ropeway.protos import link_pb2
from ropeway.router.errors import InternalError, RequestError, Unavailable
from ropeway.router.requests.validation import ValidRequest
from ropeway.router.text.pooling_inputs import Tokens

PART_TOKENS = 2048  # A longer input is a part by itself.
PART_INPUTS = 64  # This bounds the time for which one part's results hold the event loop.


@dataclass(eq=False, slots=True)
class Part:
    """Adjacent inputs of one call, and their results. To the dispatcher it is a stream that has no output."""

    request: ValidRequest
    first: int  # The place of its first input among the call's.
    width: int
    results: "dict[int, array[float]]" = field(default_factory=dict)  # By their inputs' places within it.
    error: RequestError | None = None
    ended: bool = False
    on_end: Callable[["Part"], None] | None = None
    # The dispatcher fills these in, as it does a stream's.
    started: float | None = None
    cached_tokens: int = 0
    preemptions: int = 0
    moves: list[tuple[float, str]] = field(default_factory=list)
    output: list[int] = field(default_factory=list)  # It stays empty, so a suspect's trial lasts to the part's end.
    _attempted: list[int] = field(default_factory=list)  # The places of the inputs that the present attempt has.

    @property
    def inputs(self) -> int:
        return len(self.request.submit.pooling.lengths)

    @property
    def prefill_tokens(self) -> int:
        """The tokens of the inputs that have no result yet."""
        submit = self.request.submit
        return len(submit.prompt) - sum(submit.pooling.lengths[place] for place in self.results)

    @property
    def ended_by_its_tokens(self) -> bool:
        return self.ended and self.error is None

    def begin_attempt(self, submit: link_pb2.Submit) -> None:
        """Take out of a copy of the Submit the inputs that an earlier attempt has answered."""
        self._attempted = [place for place in range(self.inputs) if place not in self.results]
        if not self.results:
            return
        whole = self.request.submit
        starts = list(accumulate(whole.pooling.lengths, initial=0))
        del submit.prompt[:]
        for place in self._attempted:
            submit.prompt.extend(whole.prompt[starts[place] : starts[place + 1]])
        submit.pooling.lengths[:] = [whole.pooling.lengths[place] for place in self._attempted]
        if whole.pooling.first_segments:
            submit.pooling.first_segments[:] = [whole.pooling.first_segments[place] for place in self._attempted]

    def add_vectors(self, vectors: link_pb2.Vectors) -> None:
        values = array("f", vectors.values)
        if len(values) != self.width * len(vectors.indexes):
            raise InternalError(f"{len(values)} values arrived for {len(vectors.indexes)} inputs of width {self.width}")
        for row, index in enumerate(vectors.indexes):
            self.results[self._attempted[index]] = values[row * self.width : (row + 1) * self.width]
        if len(self.results) == self.inputs:
            self._end()

    def forget_results(self) -> None:
        self.results.clear()
        self.error = None
        self.ended = False

    def push(self, index: int, token: int, logprobs: link_pb2.Logprobs | None) -> None:
        raise InternalError("a token arrived for inputs that are pooled")

    def shorten(self, max_tokens: int) -> None:
        self.fail(Unavailable("the workers were replaced by one whose context is too short for an input"))

    def fail(self, error: RequestError) -> None:
        if not self.ended:
            self.error = error
            self._end()

    def _end(self) -> None:
        self.ended = True
        if self.on_end:
            self.on_end(self)


class Parts:
    """All the parts of one call, in the order of its inputs."""

    def __init__(self, width: int, part_tokens: int) -> None:
        self.all: list[Part] = []
        self.inputs = 0
        self.tokens = 0
        self._width = width
        self._part_tokens = part_tokens

    @property
    def started(self) -> float | None:
        return min((part.started for part in self.all if part.started), default=None)

    @property
    def started_tokens(self) -> int:
        return sum(len(part.request.submit.prompt) for part in self.all if part.started)

    @property
    def moves(self) -> list[tuple[float, str]]:
        return sorted(move for part in self.all for move in part.moves)

    def add(self, tokens: Tokens, unpooled_tokens: int = 0) -> None:
        length = len(tokens.ids)
        unpooled_tokens = min(unpooled_tokens, length - 1)  # A text may add no token to its prompt.
        if not (self.all and self._has_room(self.all[-1], length, unpooled_tokens)):
            submit = link_pb2.Submit(pooling=link_pb2.Pooling(unpooled_tokens=unpooled_tokens))
            self.all.append(Part(ValidRequest(submit, (), {}), self.inputs, self._width))
        submit = self.all[-1].request.submit
        submit.prompt.extend(tokens.ids)
        submit.pooling.lengths.append(length)
        if tokens.first_segment is not None:
            submit.pooling.first_segments.append(tokens.first_segment)
        self.inputs += 1
        self.tokens += length

    def _has_room(self, part: Part, length: int, unpooled_tokens: int) -> bool:
        submit = part.request.submit
        fits = part.inputs < PART_INPUTS and len(submit.prompt) + length <= self._part_tokens
        return fits and submit.pooling.unpooled_tokens == unpooled_tokens
