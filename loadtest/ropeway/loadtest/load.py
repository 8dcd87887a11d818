"""Sending requests: when each one goes, how it is timed, and whether its answer counts."""

import asyncio
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ropeway.loadtest.drivers import Driver, RequestFailed, Usage
from ropeway.loadtest.prompts import Request

Clock = Callable[[], float]


@dataclass(frozen=True, slots=True)
class Completion:
    output_tokens: int
    first_token_seconds: float
    inter_token_seconds: NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Failure:
    kind: str
    detail: str


@dataclass(frozen=True)
class Round:
    """One pass of the workload over one target."""

    seconds: float
    completions: list[Completion]
    failures: list[Failure]


async def closed_loop(
    driver: Driver,
    requests: Iterator[Request],
    clients: int,
    timeout_seconds: float,
    on_done: Callable[[], None] = lambda: None,
    clock: Clock = time.perf_counter,
) -> Round:
    """Run clients that each take the next request as soon as their last one ends, until none is left."""
    completions: list[Completion] = []
    failures: list[Failure] = []

    async def client() -> None:
        for request in requests:
            try:
                async with asyncio.timeout(timeout_seconds):
                    completions.append(await _measure(driver, request, clock))
            except RequestFailed as error:
                failures.append(Failure(error.kind, str(error)))
            except TimeoutError:
                failures.append(Failure("timeout", f"not finished after {timeout_seconds:g} s"))
            on_done()

    start = clock()
    async with asyncio.TaskGroup() as group:
        for _ in range(clients):
            group.create_task(client())
    return Round(clock() - start, completions, failures)


async def _measure(driver: Driver, request: Request, clock: Clock) -> Completion:
    times: list[float] = []
    counts: list[int] = []

    def on_tokens(count: int) -> None:
        if count > 0:
            times.append(clock())
            counts.append(count)

    sent = clock()
    usage = await driver.generate(request, on_tokens)
    _check(request, usage, streamed=sum(counts))
    # The tokens of one message share the wait for it equally.
    gaps = np.repeat(np.diff(times) / counts[1:], counts[1:])
    return Completion(usage.output_tokens, times[0] - sent, gaps)


def _check(request: Request, usage: Usage, streamed: int) -> None:
    """Refuse an answer for which the server did other work than it was asked to."""
    if not request.output_tokens == usage.output_tokens == streamed:
        raise RequestFailed(
            "wrong_length",
            f"asked for {request.output_tokens} tokens; the server sent {streamed} and reported {usage.output_tokens}",
        )
    if usage.prompt_tokens != len(request.prompt):
        raise RequestFailed(
            "wrong_length", f"sent {len(request.prompt)} prompt tokens; the server reported {usage.prompt_tokens}"
        )
    if usage.cached_prompt_tokens:
        raise RequestFailed(
            "cached_prompt",
            f"{usage.cached_prompt_tokens} prompt tokens came from a cache; use a seed that this server has not seen",
        )
