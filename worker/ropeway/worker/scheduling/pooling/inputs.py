"""The inputs of a request that embeds or scores, and the plan of an iteration that runs some."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ropeway.worker.scheduling.plan import Plan, Span
from ropeway.worker.scheduling.sequence import Request


@dataclass(frozen=True, eq=False)
class Input:
    """One text or pair, which gives one vector."""

    request: Request
    index: int  # Its place among the request's inputs.
    token_ids: tuple[int, ...]
    first_segment: int  # How many of its first tokens have type 0.
    unpooled_tokens: int


def inputs_of(request: Request) -> Iterator[Input]:
    pooling = request.pooling
    assert pooling is not None
    first_segments = pooling.first_segments or pooling.lengths
    for index, (start, end) in enumerate(pairwise(accumulate(pooling.lengths, initial=0))):
        yield Input(request, index, request.prompt[start:end], first_segments[index], pooling.unpooled_tokens)


@dataclass(frozen=True)
class PoolingPlan(Plan):
    """A plan whose spans are all prefill. A span that ends its input gives a vector, in place of a sample."""

    inputs: tuple[Input, ...] = ()  # For each span.

    @classmethod
    def of_inputs(cls, spans: Sequence[tuple[Input, Span]], **others: Any) -> Self:
        return cls.of([span for _, span in spans], inputs=tuple(each for each, _ in spans), **others)

    @property
    def ending(self) -> list[Input]:
        """The input in each row of the result."""
        return [each for each, samples in zip(self.inputs, self.samples, strict=True) if samples]


class PoolingResult(Protocol):
    def vectors(self) -> NDArray[np.float32]:
        """Wait for the iteration to end, and return a row for each entry of `PoolingPlan.ending`."""
