"""Serves Embed and Rerank for either front end: admits a call, tokenizes it, runs its parts and joins their results."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

from ropeway.fairness.queue import SchedulingInfo
from ropeway.protos import inference_pb2 as api
from ropeway.router.api.held_bytes import Holding
from ropeway.router.api.intake import Intake
from ropeway.router.api.versions import Versions
from ropeway.router.errors import InvalidRequest, RequestError, Unavailable
from ropeway.router.monitoring.request_tracker import RequestTracker
from ropeway.router.requests.call import Call
from ropeway.router.requests.pin import Pin
from ropeway.router.requests.pooled_results import Vector, activated, cosine, embedding
from ropeway.router.requests.pooling_parts import PART_TOKENS, Part, Parts
from ropeway.router.requests.pooling_validation import PoolingValidator, Step
from ropeway.router.requests.validation import Limits, priority_of
from ropeway.router.scheduling.dispatcher import Dispatcher

Value = TypeVar("Value")

_ITERATIONS_AHEAD = 3  # A GPU has two in flight, and the third is ready when one ends.
_POLL_SECONDS = 0.25
_TURN_VALUES = 1 << 14  # The floats of an answer that are worked on before other requests get the event loop.


@dataclass(frozen=True)
class Pooled(Generic[Value]):
    """A call's vectors or scores, in the order of its inputs."""

    values: list[Value]
    prompt_tokens: int
    fingerprint: str


class Pooler:
    def __init__(
        self,
        validator: PoolingValidator,
        dispatcher: Dispatcher,
        versions: Versions,
        intake: Intake,
        tracker: RequestTracker,
        limits_for: Callable[[Pin], Limits],
    ) -> None:
        self._validator = validator
        self._pipeline = validator.pipeline
        self._dispatcher = dispatcher
        self._versions = versions
        self._intake = intake
        self._tracker = tracker
        self._limits_for = limits_for

    async def embed(self, request: api.EmbedRequest, call: Call, holding: Holding) -> Pooled[Vector]:
        """`holding` has the request's size, and comes to count its tokens and results too."""
        vectors = await self._pool(request, partial(self._validator.embed, request), call, holding)
        async for start, rows in in_turns(vectors):
            vectors[start : start + len(rows)] = [embedding(row, self._pipeline, request.dimensions) for row in rows]
        return self._answer(vectors, call)

    async def score(
        self, request: api.RerankRequest, call: Call, holding: Holding, queries: Sequence[str] = ()
    ) -> Pooled[float]:
        """Score each document against the request's query, or against its own among `queries`."""
        queries = queries or [request.query]
        results = await self._pool(request, partial(self._validator.rerank, request, queries), call, holding)
        if self._pipeline.task == "score":
            activation = "identity" if request.raw_scores else self._pipeline.activation
            return self._answer([activated(logit, activation) for [logit] in results], call)
        vectors = [embedding(result, self._pipeline) for result in results]
        scores: list[float] = []
        async for start, rows in in_turns(vectors[len(queries) :]):
            scores += [cosine(vectors[index % len(queries)], row) for index, row in enumerate(rows, start)]
        return self._answer(scores, call)

    def _answer(self, values: list[Value], call: Call) -> Pooled[Value]:
        call.outcome = "complete"
        return Pooled(values, call.prompt_tokens, self._versions.public(call.pin))

    async def _pool(
        self,
        request: api.EmbedRequest | api.RerankRequest,
        validate: Callable[[Limits], list[Step]],
        call: Call,
        holding: Holding,
    ) -> list[Vector]:
        """Return the worker's result for each input. All are tokenized first, so a bad one costs no worker's time."""
        if request.fingerprint:
            call.pin = self._pin_for(request.fingerprint)
        limits = self._limits_for(call.pin)
        width = self._pipeline.head.width
        size = holding.size
        with self._dispatcher.admitted(call.tenant, priority_of(request), call.seconds_left()) as scheduling:
            parts = Parts(width, min(PART_TOKENS, self._dispatcher.admission.max_queued_tokens(call.tenant)))
            for step in await self._intake.run(partial(validate, limits), size, scheduling):
                await self._intake.run(partial(step.run, parts), step.size, scheduling)
                holding.grow_to(size + 4 * (parts.tokens + parts.inputs * width))
            call.parts = parts
            # The caller has no result yet, so a call that outlives its version can begin again on another.
            while not await self._run(parts.all, scheduling, call, may_change_version=not request.fingerprint):
                call.pin = Pin()
                for part in parts.all:
                    part.forget_results()
        return [part.results[place] for part in parts.all for place in range(part.inputs)]

    async def _run(self, parts: list[Part], scheduling: SchedulingInfo, call: Call, may_change_version: bool) -> bool:
        """Run the parts, and return false if they were given up because their version has gone.

        Just enough are in the dispatcher to fill the workers, and each one's wait begins when it goes there.
        """
        unsent = deque(parts)
        live: dict[Part, ExitStack] = {}
        ended: asyncio.Queue[Part] = asyncio.Queue()
        traceparent = self._tracker.traceparent(call)
        try:
            while unsent or live:
                while unsent and len(live) < self._window() and ended.empty():
                    part = unsent.popleft()
                    part.on_end = ended.put_nowait
                    part.request.submit.traceparent = traceparent
                    is_later = part is not parts[0] or part.started is not None
                    arrival = replace(scheduling, since=time.monotonic()) if is_later else scheduling
                    live[part] = self._dispatcher.running(part, arrival, call.pin, is_later)
                if done := await _next_if_soon(ended):
                    live.pop(done).close()
                    if done.error:
                        raise _naming_inputs(done.error, done)
                elif may_change_version and self._is_replaced(call.pin):
                    return False
            return True
        finally:
            for running in reversed(live.values()):  # The last first, so that none is sent in an earlier one's place.
                running.close()

    def _is_replaced(self, pin: Pin) -> bool:
        return pin.is_final and not self._versions.welcomes_for(pin) and bool(self._dispatcher.fleet.ready())

    def _window(self) -> int:
        budgets = [each.max_num_batched_tokens for each in self._dispatcher.fleet.welcomes()] or [0]
        return sum(max(2, math.ceil(_ITERATIONS_AHEAD * budget / PART_TOKENS)) for budget in budgets)

    def _pin_for(self, fingerprint: str) -> Pin:
        if pin := self._versions.pin_for(fingerprint, "", [""], is_resumed=False):
            return pin
        raise Unavailable("no ready worker has the request's fingerprint")


async def _next_if_soon(ended: asyncio.Queue[Part]) -> Part | None:
    with suppress(TimeoutError):
        async with asyncio.timeout(_POLL_SECONDS):
            return await ended.get()
    return None


def _naming_inputs(error: RequestError, part: Part) -> RequestError:
    """Say which inputs were at fault, as when one of them crashes workers."""
    if not isinstance(error, InvalidRequest):
        return error
    return InvalidRequest(f"among inputs {part.first} to {part.first + part.inputs - 1}, {error}", reason=error.reason)


async def in_turns(vectors: list[Vector]) -> AsyncIterator[tuple[int, list[Vector]]]:
    """Yield runs of vectors, each with the place of its first. Other requests get the event loop between them."""
    count = max(1, _TURN_VALUES // len(vectors[0]))
    for start in range(0, len(vectors), count):
        if start:
            await asyncio.sleep(0)
        yield start, vectors[start : start + count]


def ranked(scores: list[float], top_n: int) -> list[int]:
    """Return the places of the best scores, or of all if `top_n` is 0. Equal ones keep their order."""
    return sorted(range(len(scores)), key=lambda index: -scores[index])[: top_n or None]
