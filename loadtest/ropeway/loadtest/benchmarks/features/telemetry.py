"""What traces, usage records and scrapes cost. Counting is never off, so the router's whole time is given too."""

import asyncio
from contextlib import AsyncExitStack

import aiohttp
import grpc
import numpy as np
import psutil
from aiohttp import web

from ropeway.health.checks import serve_http
from ropeway.loadtest.benchmarks.features.scenarios import Bench, Figures, together
from ropeway.loadtest.drivers.ropeway import DIRECT
from ropeway.loadtest.launch import launched
from ropeway.protos.inference_pb2_grpc import InferenceStub

_CLIENTS, _PROMPT_TOKENS, _OUTPUT_TOKENS = 16, 87, 48


async def telemetry(bench: Bench) -> Figures:
    """One server traces every request and is scraped every second. The other does neither, and logs no usage."""
    exports, cores = [], psutil.cpu_count() or 1

    async def collect(request: web.Request) -> web.Response:
        exports.append(len(await request.read()))
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", collect)
    seconds, routing = np.zeros((2, 2, bench.rounds))
    async with AsyncExitStack() as stack:
        collector = await stack.enter_async_context(serve_http(app, "127.0.0.1", 0))
        variants = [f"--otlp-endpoint=http://{collector}", "--otlp-protocol=http"], ["--no-usage-log"]
        servers = [stack.enter_context(launched(bench.model, [*bench.flags, *flags])) for flags in variants]
        channels = [
            await stack.enter_async_context(grpc.aio.insecure_channel(each.address, DIRECT)) for each in servers
        ]
        for turn in range(-1, bench.rounds):  # The first warms up, and the last overwrites it.
            prompts = [bench.prompt(_PROMPT_TOKENS) for _ in range(_CLIENTS)]
            for side in (0, 1) if turn % 2 else (1, 0):
                router = psutil.Process(servers[side].pid)
                scraping = None if side else asyncio.create_task(_scrape(servers[side].http_address))
                before = sum(router.cpu_times()[:2])
                seconds[side, turn], _ = await together(InferenceStub(channels[side]), prompts, _OUTPUT_TOKENS)
                await asyncio.sleep(0.1)
                routing[side, turn] = sum(router.cpu_times()[:2]) - before
                if scraping:
                    scraping.cancel()
    costs = 100 * (seconds[0] / seconds[1] - 1)
    shares = 100 * routing.sum(axis=1) / seconds.sum(axis=1) / cores
    return {
        "cost, %": float(costs.mean()),
        "its standard error": float(costs.std() / np.sqrt(max(1, bench.rounds - 1))),
        "the router's share of the cores, on, %": shares[0],
        "the router's share of the cores, off, %": shares[1],
        "exports": len(exports),
    }


async def _scrape(address: str) -> None:
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        while True:
            async with session.get(f"http://{address}/metrics") as response:
                await response.read()
            await asyncio.sleep(1)
