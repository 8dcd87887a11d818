"""Starts a router and its fake workers on loopback, and stops them."""

import asyncio
import json
import multiprocessing
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

import grpc
import psutil
import uvloop

from ropeway.loadtest.drivers.ropeway import DIRECT
from ropeway.protos.inference_pb2_grpc import InferenceStub
from ropeway.router.processes.board import Board
from ropeway.router.server import Router
from ropeway.router.settings import RouterSettings, ServedModel

QUEUE = RouterSettings().max_queued_requests


@dataclass(frozen=True)
class Rig:
    stub: InferenceStub
    router: psutil.Process
    workers: list[str]
    siblings: tuple["Rig", ...] = ()  # The router's other processes. Each has its own port, so that load is even.


@asynccontextmanager
async def rig(
    workers: int, slots: int, seconds_an_iteration: float, queue: int = QUEUE, processes: int = 1
) -> AsyncIterator[Rig]:
    """The router gets the first core to itself. The workers and this process share the others."""
    cores, context = sorted(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")
    async with AsyncExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, cores)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "config.json").write_text(json.dumps({"vocab_size": 256}))
        addresses = [f"ipc://{folder}/{n}" for n in range(workers)]
        pipes = [context.Pipe(duplex=False) for _ in range(processes)]
        routers = [
            context.Process(target=_route, args=(folder, addresses, queue, theirs, processes, index))
            for index, (_, theirs) in enumerate(pipes)
        ]
        others = [context.Process(target=_work, args=(each, folder, slots, seconds_an_iteration)) for each in addresses]
        for process in (*routers, *others):
            os.sched_setaffinity(
                0, cores[:1] if process in routers else cores[1:] or cores
            )  # Every thread inherits it.
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        rigs = []
        for router, (ours, _) in zip(routers, pipes, strict=True):
            if not await asyncio.to_thread(ours.poll, 120):
                raise RuntimeError("the router did not become ready")
            channel = await stack.enter_async_context(grpc.aio.insecure_channel(ours.recv(), DIRECT))
            rigs.append(Rig(InferenceStub(channel), psutil.Process(router.pid), addresses))
        yield replace(rigs[0], siblings=tuple(rigs[1:]))


def _route(folder: Path, workers: list[str], queue: int, ready: Connection, processes: int, index: int) -> None:
    async def serve() -> None:
        settings = RouterSettings(port=0, http_port=0, max_queued_requests=queue)
        board = Board(folder, processes, index) if processes > 1 else None
        router = Router(
            [ServedModel("fake", folder, settings, tuple(workers), random_weights=True)], settings, board=board
        )
        async with router.serving(own=True):
            await router.opened.wait()
            ready.send(router.address)
            await asyncio.Event().wait()

    uvloop.run(serve())


def _work(address: str, folder: Path, slots: int, seconds_an_iteration: float) -> None:
    from ropeway.loadtest.benchmarks.router import fake_worker  # It imports torch, which the router must not.

    fake_worker.serve(address, folder, slots, seconds_an_iteration)
