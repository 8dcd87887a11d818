"""A whole run: the same requests for every target, in alternating rounds."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

from ropeway.loadtest.drivers import Driver, RequestFailed
from ropeway.loadtest.load import Round, closed_loop
from ropeway.loadtest.prompts import random_requests
from ropeway.loadtest.target import Target, TargetError
from ropeway.loadtest.workload import Lengths, Workload

DESCRIBE_TIMEOUT_SECONDS = 10
WARM_UP = Lengths(prompt_tokens=32, output_tokens=8)


@dataclass(frozen=True)
class Settings:
    workload: Workload
    clients: int
    repeats: int
    seed: int
    token_ids: range
    timeout_seconds: float


@dataclass(frozen=True)
class Measurement:
    target: Target
    server: dict[str, str]
    rounds: list[Round]


async def compare(targets: Sequence[Target], settings: Settings, on_done: Callable[[], None]) -> list[Measurement]:
    """Measure each target. They take turns, so that a machine whose speed drifts treats them alike."""
    for index, target in enumerate(targets):
        if any(target.name == other.name or target.address == other.address for other in targets[:index]):
            raise TargetError(f"target {target.name} repeats the name or the address of an earlier one")

    async with AsyncExitStack() as stack:
        drivers = {target: await stack.enter_async_context(target.connect()) for target in targets}
        measurements = [Measurement(target, await _describe(target, drivers[target]), []) for target in targets]
        for target in targets:
            await _warm_up(target, drivers[target], settings)

        rows = settings.workload.rows
        for repeat in range(settings.repeats):
            first = settings.clients + repeat * len(rows)  # The lowest numbers are the warm-up's.
            for measurement in measurements:
                requests = random_requests(rows, settings.token_ids, settings.seed, first)
                driver = drivers[measurement.target]
                measurement.rounds.append(
                    await closed_loop(driver, requests, settings.clients, settings.timeout_seconds, on_done)
                )
    return measurements


async def _describe(target: Target, driver: Driver) -> dict[str, str]:
    try:
        return await asyncio.wait_for(driver.describe(), DESCRIBE_TIMEOUT_SECONDS)
    except RequestFailed as error:
        reason = f"{error.kind}: {error}"
    except TimeoutError:
        reason = f"no answer in {DESCRIBE_TIMEOUT_SECONDS} s"
    raise TargetError(f"cannot reach {target.protocol} at {target.address} ({reason})")


async def _warm_up(target: Target, driver: Driver, settings: Settings) -> None:
    # Cut from the workload's own rows, so that a server whose limits admit those admits these.
    rows = [
        Lengths(min(row.prompt_tokens, WARM_UP.prompt_tokens), min(row.output_tokens, WARM_UP.output_tokens))
        for row in settings.workload.rows[: settings.clients]
    ]
    requests = random_requests(rows, settings.token_ids, settings.seed)
    result = await closed_loop(driver, requests, settings.clients, settings.timeout_seconds)
    if not result.completions:
        failure = result.failures[0]
        raise TargetError(f"{target.name} failed every warm-up request ({failure.kind}: {failure.detail})")
