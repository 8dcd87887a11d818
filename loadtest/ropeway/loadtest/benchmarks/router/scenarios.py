"""Each scenario returns its figures by name."""

import asyncio
import itertools
import os
import statistics
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import grpc
import numpy as np
import zmq

from ropeway.loadtest.benchmarks.router.rig import Rig, rig
from ropeway.protos import inference_pb2 as api
from ropeway.protos import link_pb2

_PACE = 0.02
_PROMPT = "The cabin left the valley station. " * 3


@dataclass
class _Tally:
    counting: bool = False
    started: int = 0
    tokens: int = 0
    gaps: list[float] = field(default_factory=list)  # Before each message but a stream's first.
    refusals: list[float] = field(default_factory=list)


async def _call(setup: Rig, tokens: int, tally: _Tally) -> None:
    began, last = time.perf_counter(), 0.0
    try:
        async for response in setup.stub.Generate(api.GenerateRequest(prompt=_PROMPT, stopping={"max_tokens": tokens})):
            now = time.perf_counter()
            tally.started += not last
            if tally.counting:
                tally.tokens += len(response.token_ids)
                tally.gaps += [now - last] if last else []
            last = now
    except grpc.aio.AioRpcError as error:
        if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
            raise
        tally.refusals += [time.perf_counter() - began] if tally.counting else []


async def _measure(
    setup: Rig, tally: _Tally, load: list["asyncio.Task[None]"], settle: float, seconds: float
) -> dict[str, float]:
    """Over a window that opens once the load has settled. The load is then stopped."""
    await asyncio.sleep(settle)
    tally.counting, began, busy = True, time.perf_counter(), sum(setup.router.cpu_times()[:2])
    memory = setup.router.memory_info().rss
    await asyncio.sleep(seconds)
    tally.counting, elapsed = False, time.perf_counter() - began
    figures = {
        "tokens a second": tally.tokens / elapsed,
        "router's share of its core": (sum(setup.router.cpu_times()[:2]) - busy) / elapsed,
        "router's MB at the start": memory / 1e6,
        "router's MB at the end": setup.router.memory_info().rss / 1e6,
    }
    for task in load:
        task.cancel()
    for outcome in await asyncio.gather(*load, return_exceptions=True):
        if isinstance(outcome, Exception):
            raise outcome
    return figures


async def streams(seconds: float, count: int) -> dict[str, float]:
    """Many streams, each given a token every 20 ms."""
    async with rig(workers=4, slots=-(-count // 4), seconds_an_iteration=_PACE) as setup:
        os.nice(10)  # Or on a shared core, these clients would keep the workers from their pace. It cannot be undone.
        tally = _Tally()
        load = [asyncio.create_task(_call(setup, 60_000, tally)) for _ in range(count)]
        began = time.perf_counter()
        while tally.started < count and not any(task.done() for task in load):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        figures = {"seconds until all had started": time.perf_counter() - began}
        figures |= await _measure(setup, tally, load, settle=1, seconds=seconds)
    p50, p99 = 1000 * np.percentile(tally.gaps, [50, 99])
    return figures | {"tokens a message": tally.tokens / len(tally.gaps), "p50 gap, ms": p50, "p99 gap, ms": p99}


async def processes(seconds: float) -> dict[str, float]:
    """CPU time for a token, in a lone process and in each of two that have the same load and twice the workers."""
    count = 48  # Few enough streams that both processes fit on one core, with a token in each message.
    turns = max(1, round(seconds / 2))  # The machine drifts within seconds, so each ratio is of two adjacent turns.
    costs: list[list[float]] = [[], []]
    async with AsyncExitStack() as stack:
        cores = os.sched_getaffinity(0)
        lone = await stack.enter_async_context(rig(1, 2 * count, _PACE))
        os.sched_setaffinity(0, cores)
        pair = await stack.enter_async_context(rig(2, 2 * count, _PACE, processes=2))

        async def cost(setup: Rig) -> float:
            tally = _Tally()
            load = [asyncio.create_task(_call(setup, 60_000, tally)) for _ in range(count)]
            figures = await _measure(setup, tally, load, settle=0.5, seconds=seconds / turns)
            return 1e6 * figures["router's share of its core"] / figures["tokens a second"]

        for _ in range(turns):
            costs[0].append(await cost(lone))
            costs[1].append(statistics.mean(await asyncio.gather(*map(cost, (pair, *pair.siblings)))))
    alone, paired = map(statistics.median, costs)
    low, ratio, high = np.percentile(np.divide(costs[1], costs[0]), [25, 50, 75])
    figures = {"alone, µs a token": alone, "each of two, µs a token": paired}
    return figures | {"ratio": ratio, "ratio's lower quartile": low, "ratio's upper quartile": high}


async def first_token(seconds: float) -> dict[str, float]:
    """An idle router against speaking to the worker directly. The difference includes the client's own gRPC."""
    async with rig(workers=1, slots=8, seconds_an_iteration=0) as setup:
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        with socket:
            socket.connect(setup.workers[0])
            socket.send(link_pb2.ToWorker(hello={}).SerializeToString())
            routed, direct, bare, deadline = [], [], [], time.monotonic() + seconds
            submit = link_pb2.Submit(
                prompt=_PROMPT.encode(), max_tokens=1, vocab_size=256, repetition_penalty=1, weight=1
            )
            while time.monotonic() < deadline:
                await asyncio.sleep(0.01)
                began = time.perf_counter()
                await setup.stub.Generate(api.GenerateRequest(prompt=_PROMPT, stopping={"max_tokens": 1})).read()
                routed.append(time.perf_counter() - began)

                await asyncio.sleep(0.01)
                began = time.perf_counter()
                await setup.stub.GetModelInfo(api.GetModelInfoRequest())
                bare.append(time.perf_counter() - began)

                await asyncio.sleep(0.01)
                while socket.poll(0):
                    socket.recv()
                submit.id, began = submit.id + 1, time.perf_counter()
                socket.send(link_pb2.ToWorker(submit=submit).SerializeToString())
                while socket.poll(10_000) and not link_pb2.ToRouter.FromString(socket.recv()).iteration.tokens:
                    pass
                direct.append(time.perf_counter() - began)
    through, without, call = (1000 * statistics.median(times) for times in (routed, direct, bare))
    return {
        "median through the router, ms": through,
        "median direct, ms": without,
        "added, ms": through - without,
        "median of a gRPC call that needs no worker, ms": call,
    }


async def overload(seconds: float, tokens: int, queue: int) -> dict[str, float]:
    """Requests at a fixed rate of three times what the worker can finish, against the peak of a closed loop."""
    slots = 64
    async with rig(workers=1, slots=slots, seconds_an_iteration=_PACE, queue=queue) as setup:

        async def client(tally: _Tally) -> None:
            while True:
                await _call(setup, tokens, tally)

        async def arrivals(tally: _Tally, rate: float) -> None:
            began = time.monotonic()
            async with asyncio.TaskGroup() as calls:
                for number in itertools.count():
                    await asyncio.sleep(began + number / rate - time.monotonic())
                    calls.create_task(_call(setup, tokens, tally))

        calm, storm = _Tally(), _Tally()
        load = [asyncio.create_task(client(calm)) for _ in range(slots + min(slots, queue))]
        peak = (await _measure(setup, calm, load, settle=1, seconds=seconds / 4))["tokens a second"]
        queue_fills = queue / (2 * peak / tokens)
        load = [asyncio.create_task(arrivals(storm, rate=3 * peak / tokens))]
        figures = await _measure(setup, storm, load, settle=queue_fills + 2, seconds=seconds)
    refusals: dict[str, float] = {"refusals": len(storm.refusals)}
    if storm.refusals:  # There are none if these clients could not keep up the rate.
        refusals["p99 refusal, ms"] = 1000 * float(np.percentile(storm.refusals, 99))
    return figures | {"share of the peak": figures["tokens a second"] / peak} | refusals
