"""A whole run: the same requests for every target, in alternating rounds."""

import asyncio
import resource
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from datetime import UTC, datetime

import uvloop

from ropeway.loadtest.document import Document, Measurement, document_of
from ropeway.loadtest.drivers import Driver, RequestFailed
from ropeway.loadtest.load import run_round
from ropeway.loadtest.prompts import Prompts
from ropeway.loadtest.records import Round
from ropeway.loadtest.settings import Settings
from ropeway.loadtest.target import Target, TargetError
from ropeway.loadtest.workload import Row, Workload

DESCRIBE_TIMEOUT_SECONDS = 10
WARM_UP = Row(prompt_tokens=32, output_tokens=8)


def run_loadtest(targets: Sequence[Target], settings: Settings, on_done: Callable[[], None] = lambda: None) -> Document:
    """Calls `on_done` once for each row, target and repeat. Raises TargetError or WorkloadError."""
    # Each HTTP request in flight holds a socket, and the usual soft limit is 1,024.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    started_at = datetime.now(UTC)
    return document_of(uvloop.run(compare(targets, settings, on_done)), settings, started_at)


async def compare(targets: Sequence[Target], settings: Settings, on_done: Callable[[], None]) -> list[Measurement]:
    """Measure each target. They take turns, so that a machine whose speed drifts treats them alike."""
    for index, target in enumerate(targets):
        if any(target.name == other.name or target.address == other.address for other in targets[:index]):
            raise TargetError(f"target {target.name} repeats the name or the address of an earlier one")

    workload = settings.workload
    async with AsyncExitStack() as stack:
        drivers = {target: await stack.enter_async_context(target.connect()) for target in targets}
        measurements = {
            target: Measurement(target.name, target.protocol, target.address, await _describe(target, driver), [])
            for target, driver in drivers.items()
        }
        for target, driver in drivers.items():
            await _warm_up(target, driver, settings)

        for repeat in range(settings.repeats):
            # The lowest numbers are the warm-up's. None depends on the load, so neither do the prompts.
            prompts = Prompts(settings.token_ids, settings.seed, first=(1 + repeat) * len(workload.rows))
            for target, driver in drivers.items():
                measurements[target].rounds.append(await _round(driver, workload, prompts, settings, on_done))
    return list(measurements.values())


async def _round(
    driver: Driver, workload: Workload, prompts: Prompts, settings: Settings, on_done: Callable[[], None] = lambda: None
) -> Round:
    return await run_round(
        driver, workload, prompts, settings.clients, settings.timeout_seconds, on_done, requests=settings.requests
    )


async def _describe(target: Target, driver: Driver) -> dict[str, str]:
    try:
        async with asyncio.timeout(DESCRIBE_TIMEOUT_SECONDS):
            return await driver.describe()
    except RequestFailed as error:
        reason = f"({error.kind}: {error}){_hint(target, error.kind)}"
    except TimeoutError:
        reason = f"(no answer in {DESCRIBE_TIMEOUT_SECONDS} s)"
    raise TargetError(f"cannot reach {target.protocol} at {target.address} {reason}")


def _hint(target: Target, kind: str) -> str:
    if kind in ("grpc_unauthenticated", "http_401"):
        return "; check ROPEWAY_TARGET_API_KEY, or ROPEWAY_TARGET_CLIENT_CERT and ROPEWAY_TARGET_CLIENT_KEY"
    if kind == "grpc_invalid_argument":
        return f"; name the model as {target.address}#MODEL"
    if kind not in ("grpc_unavailable", "connection"):
        return ""
    if target.address.startswith(secure := "grpcs://" if target.protocol == "ropeway" else "https://"):
        return "; a private authority goes in ROPEWAY_TARGET_CA_CERT"
    return f"; if it takes TLS, write {secure}"


async def _warm_up(target: Target, driver: Driver, settings: Settings) -> None:
    # Cut from the workload's own rows, so that a server whose limits admit those admits these.
    rows = [
        Row(
            min(row.prompt_tokens, WARM_UP.prompt_tokens),
            min(row.output_tokens, WARM_UP.output_tokens),
            tenant=row.tenant,
            text=row.text and row.text[: WARM_UP.prompt_tokens],
        )
        for row in settings.workload.rows[: settings.clients]
    ]
    if any(row.stops_early for row in settings.workload.rows):
        # A server that cannot stop an answer on cue fails here, and not in every round.
        rows = [replace(row, output_tokens=max(1, row.output_tokens - 1), unused_tokens=1) for row in rows]
    prompts = Prompts(settings.token_ids, settings.seed)
    result = await _round(driver, Workload(None, tuple(rows)), prompts, settings)
    if all(record.failed for record in result.records):
        first = result.records[0]
        raise TargetError(f"{target.name} failed every warm-up request ({first.outcome}: {first.detail})")
