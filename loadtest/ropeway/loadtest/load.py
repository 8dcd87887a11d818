"""One round: when each request is sent, and what the server reports meanwhile."""

import asyncio
import secrets
import time
from collections.abc import Callable, Coroutine, Iterator
from itertools import cycle

from ropeway.loadtest.answer import Answer, Clock, Vectors
from ropeway.loadtest.drivers import Driver, Request
from ropeway.loadtest.prompts import Prompts
from ropeway.loadtest.records import Record, Round, Sample
from ropeway.loadtest.settings import PLAIN, Requests
from ropeway.loadtest.workload import Workload

MAX_IN_FLIGHT = 10_000
POLL_SECONDS = 0.2
MAX_SAMPLES = 2000
TIMER_SLACK_SECONDS = 0.0015  # The loop keeps time in whole milliseconds, and a request must not leave early.

Converse = Callable[[range], Coroutine[None, None, None]]


async def run_round(
    driver: Driver,
    workload: Workload,
    prompts: Prompts,
    clients: int,
    timeout_seconds: float,
    on_done: Callable[[], None] = lambda: None,
    clock: Clock = time.perf_counter,
    requests: Requests = PLAIN,
) -> Round:
    """Send every row once: at its arrival time if it has one, and otherwise from a closed loop of `clients`."""
    records: list[Record] = []
    conversations, shares_prefix = workload.conversations(), workload.shares_prefixes
    # A text gets much the same answer in every round, which speculation would guess from the round before.
    salt = secrets.token_hex(8)
    adapters = dict(zip(conversations, cycle(requests.adapters), strict=False))

    async def embed(turns: range) -> None:
        for index in turns:
            row = workload.rows[index]
            vectors = Vectors(row, prompts.inputs(index, row, requests.embed_inputs), elapsed)
            records.append(await vectors.receive(driver, index, row.arrival, timeout_seconds))
            on_done()

    async def converse(turns: range) -> None:
        history: list[int] = []
        messages: list[dict[str, str]] = []
        for index in turns:
            row = workload.rows[index]
            if row.text is None:
                history = prompts.tokens(index, row, history)
            else:
                messages = [*messages, {"role": "user", "content": prompts.text(index, row)}]
            request = Request(
                prompt=history,
                messages=messages,
                max_tokens=row.max_tokens,
                stop=(row.output_tokens, prompts.stop_token) if row.stops_early else None,
                tenant=row.tenant,
                shares_prefix=shares_prefix,
                cache_salt=salt if messages else None,
                json_schema=requests.json_schema,
                adapter=adapters.get(turns),
            )
            answer = Answer(row, request, elapsed)
            records.append(await answer.receive(driver, index, row.arrival, timeout_seconds))
            on_done()
            if row.text is None:
                history = history + answer.token_ids[: row.output_tokens]
            else:
                messages = [*messages, {"role": "assistant", "content": answer.text}]

    def elapsed() -> float:
        return clock() - start

    send = embed if requests.embed_inputs else converse
    timeline = [first] if (first := await driver.status(0.0)) else []
    start, cpu_before = clock(), time.process_time()
    async with asyncio.TaskGroup() as group:
        watcher = group.create_task(_watch(driver, timeline, elapsed))
        if workload.open_loop:
            await _open_loop(send, [(workload.rows[c[0]].arrival or 0.0, c) for c in conversations], elapsed)
        else:
            await _closed_loop(send, iter(conversations), clients)
        seconds, cpu_seconds = elapsed(), time.process_time() - cpu_before
        watcher.cancel()
    if timeline and (last := await driver.status(seconds)):
        timeline.append(last)
    return Round(seconds, records, timeline, cpu_seconds)


async def _closed_loop(converse: Converse, conversations: Iterator[range], clients: int) -> None:
    """Each client takes the next conversation as soon as its last one ends."""

    async def client() -> None:
        for turns in conversations:
            await converse(turns)

    async with asyncio.TaskGroup() as group:
        for _ in range(clients):
            group.create_task(client())


async def _open_loop(converse: Converse, schedule: list[tuple[float, range]], elapsed: Clock) -> None:
    """Start each conversation at its time, however many are unanswered. Any delay shows as the tester's lag."""
    room = asyncio.Semaphore(MAX_IN_FLIGHT)
    async with asyncio.TaskGroup() as group:
        for due, turns in schedule:
            if (early := due - elapsed()) > 0:
                await asyncio.sleep(early + TIMER_SLACK_SECONDS)
            await room.acquire()
            group.create_task(converse(turns)).add_done_callback(lambda _: room.release())


async def _watch(driver: Driver, timeline: list[Sample], elapsed: Clock) -> None:
    interval = POLL_SECONDS
    while timeline:  # Empty if the server did not answer the first poll.
        await asyncio.sleep(interval)
        if sample := await driver.status(elapsed()):
            timeline.append(sample)
        if len(timeline) >= MAX_SAMPLES:
            del timeline[1::2]  # Totals are cumulative, so nothing is lost but detail.
            interval *= 2
