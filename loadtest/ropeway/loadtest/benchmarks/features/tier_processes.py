"""What the tiers' benchmarks do to servers and files: kill them, and move them in and out of the page cache."""

import asyncio
import os
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from itertools import pairwise
from pathlib import Path

import grpc
import psutil

from ropeway.loadtest.benchmarks.features.scenarios import Bench, Call
from ropeway.loadtest.drivers.ropeway import DIRECT
from ropeway.loadtest.launch import launched, started
from ropeway.loadtest.target import TargetError
from ropeway.protos import inference_pb2 as api
from ropeway.protos.inference_pb2_grpc import InferenceStub

_ROPEWAY = sys.executable, "-P", "-m", "ropeway.cli"


@asynccontextmanager
async def killed_afterwards(bench: Bench, flags: Sequence[str]) -> AsyncIterator[InferenceStub]:
    """Run a server, none of whose processes gets to finish anything at the end."""
    with launched(bench.model, [*bench.flags, *flags]) as server:
        async with grpc.aio.insecure_channel(server.address, DIRECT) as channel:
            yield InferenceStub(channel)
        router = psutil.Process(server.pid)
        for process in [*router.children(recursive=True), router]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


async def until_written(folder: Path, quiet_seconds: float = 0.5) -> None:
    """Wait until no more files appear, so that one server's writes take no time from another."""
    count = -1
    while (now := len(_files(folder))) != count:
        count = now
        await asyncio.sleep(quiet_seconds)


def read_into_page_cache(folder: Path) -> None:
    for path in _files(folder):
        path.read_bytes()


def drop_from_page_cache(folder: Path) -> None:
    if not hasattr(os, "posix_fadvise"):
        raise TargetError("this system cannot drop a file from its page cache")
    for path in _files(folder):
        with path.open("rb") as file:
            os.fsync(file)  # Dirty pages would stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _files(folder: Path) -> list[Path]:
    return list(folder.rglob("*.kv"))


class Fleet:
    """A router and two workers. Unlike `serve`, it restarts no worker during a measurement, which would slow it."""

    def __init__(self, bench: Bench, flags: Sequence[str], stack: ExitStack) -> None:
        self._bench = bench
        self._flags = [*bench.flags, *flags]
        self._stack = stack
        sockets = stack.enter_context(tempfile.TemporaryDirectory())
        self._addresses = [f"ipc://{sockets}/{index}" for index in range(2)]
        self._pids: dict[str, int] = {}
        self._stub: InferenceStub

    @classmethod
    @asynccontextmanager
    async def started(cls, bench: Bench, flags: Sequence[str]) -> AsyncIterator["Fleet"]:
        with ExitStack() as stack:
            fleet = cls(bench, flags, stack)
            fleet._start_missing_workers()
            command = [*_ROPEWAY, "router", bench.model, *(f"--worker-address={each}" for each in fleet._addresses)]
            command += ["--port=0", "--http-port=0", "--drain-timeout=0", "--log-level=info"]
            _, ready = stack.enter_context(started(command, ready=r"Ready on ([\d.]+:\d+)"))
            async with grpc.aio.insecure_channel(ready[1], DIRECT) as channel:
                fleet._stub = InferenceStub(channel)
                yield fleet

    async def kill_under_stream(self, prompt: list[int], before: int, after: int) -> tuple[Call, float]:
        """Kill a stream's worker after `before` tokens, and return the stream and its pause."""
        self._start_missing_workers()
        while len(await self._workers()) < len(self._addresses):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        await asyncio.gather(*(Call().run(self._stub, self._bench.prompt(32), 8) for _ in self._addresses))
        call = Call(scored=True)
        streaming = asyncio.create_task(call.run(self._stub, prompt, before + after))
        busy: list[str] = []
        while not streaming.done() and (not busy or len(call.tokens) < before):
            busy = busy or [each.address for each in await self._workers() if each.running]
            await asyncio.sleep(0.005)
        received = len(call.times)
        for address in busy:
            os.kill(self._pids.pop(address), signal.SIGKILL)
        await streaming
        if call.migrations != 1:
            raise TargetError("the stream ended before its worker was killed: use a larger model")
        return call, max(later - earlier for earlier, later in pairwise(call.times[received - 1 :]))

    async def _workers(self) -> Sequence[api.WorkerStatus]:
        status: api.GetStatusResponse = await self._stub.GetStatus(api.GetStatusRequest())
        return status.workers

    def _start_missing_workers(self) -> None:
        for address in self._addresses:
            if address not in self._pids:
                command = [*_ROPEWAY, "worker", self._bench.model, *self._flags]
                command += [f"--listen={address}", "--drain-timeout=0", "--log-level=info"]
                self._pids[address], _ = self._stack.enter_context(started(command, ready="Listening for routers"))
