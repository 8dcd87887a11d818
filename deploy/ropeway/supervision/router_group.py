"""A router made of several processes, which listen on one pair of ports. This process only supervises them."""

import asyncio
import contextlib
import logging
import math
import pickle
import socket
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ropeway.protos.errors import StartupError
from ropeway.router.processes.board import Board
from ropeway.router.settings import RouterSettings, SecuritySettings, ServedModel
from ropeway.supervision import children
from ropeway.telemetry.logs import phase
from ropeway.telemetry.settings import TelemetrySettings
from ropeway.worker import host

_log = logging.getLogger(__name__)
_WORKERS_FOR_A_PROCESS = 3  # A process passes about as many tokens as three or four H100s make on an 8B model.
_EXIT_SECONDS = 5.0  # After its drain, a process closes its ports and sends its last spans.


@dataclass(frozen=True)
class RouterSpec:
    """All that it takes to start a router."""

    models: tuple[ServedModel, ...]
    settings: RouterSettings
    security: SecuritySettings
    telemetry: TelemetrySettings


@dataclass(frozen=True)
class ProcessSpec:
    """What a process of a group reads from its standard input."""

    router: RouterSpec
    own: bool
    board_folder: Path
    processes: int
    index: int
    rejoining: bool  # The group is already serving.


def default_processes(workers: int) -> int:
    return max(1, min(math.ceil(workers / _WORKERS_FOR_A_PROCESS), host.cores() // 2))


class RouterGroup:
    """Starts and restarts router processes, and has the interface of a lone `Router`."""

    def __init__(self, spec: RouterSpec, processes: int) -> None:
        self.address = ""
        self.opened = asyncio.Event()
        self._spec = spec
        self._processes = processes
        self._workers: list[str] = []
        self._board: Board

    def linked(self, address: str) -> bool | None:
        """Whether every serving process is connected to a worker. Only those that have given it work notice a hang."""
        if not self._workers:
            return None
        at = self._workers.index(address)
        states = self._board.states()
        if serving := [state for state in states if state.opened]:
            return all(state.linked[at] for state in serving)
        return all(state.linked[at] for state in states) or None  # One model may serve while they wait for another.

    @contextlib.asynccontextmanager
    async def serving(self, own: bool = False) -> AsyncIterator["asyncio.Future[Any]"]:
        settings = self._spec.settings
        with contextlib.ExitStack() as probes:
            claim = partial(_claim, probes, settings.host)
            settings = replace(
                settings,
                port=claim(settings.port, "--port"),
                http_port=claim(settings.http_port, "--http-port"),
                metrics_port=None if settings.metrics_port is None else claim(settings.metrics_port, "--metrics-port"),
            )
        async with contextlib.AsyncExitStack() as stack:
            folder = Path(stack.enter_context(children.private_folder()))
            self._board = Board(folder, self._processes)
            self._workers = [address for model in self._spec.models for address in model.workers]
            tasks: list[asyncio.Future[Any]] = []
            for index in range(self._processes):
                models = tuple(_share_of(model, index, self._processes) for model in self._spec.models)
                router = replace(self._spec, models=models, settings=settings)
                spec = ProcessSpec(router, own, folder, self._processes, index, rejoining=False)
                keeping = children.keep(f"router-{index}", partial(self._process, spec), self.opened)
                tasks.append(asyncio.create_task(keeping))
            tasks.append(asyncio.create_task(self._open(settings)))
            watching = asyncio.gather(*tasks)
            tasks.append(watching)
            stack.push_async_callback(_stop, tasks)
            yield watching

    async def _open(self, settings: RouterSettings) -> None:
        name = f"[{settings.host}]" if ":" in settings.host else settings.host
        self.address = f"{name}:{settings.port}"
        with phase(f"Ready on {self.address}"):
            await self._until_all("heartbeat")
            _log.info("HTTP on %s:%d", name, settings.http_port)
            if settings.metrics_port:
                _log.info("Metrics on %s:%d", name, settings.metrics_port)
            await self._until_all("opened")
            self.opened.set()

    async def _until_all(self, field: str) -> None:
        while not all(getattr(state, field) for state in self._board.states()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    @contextlib.asynccontextmanager
    async def _process(self, spec: ProcessSpec) -> AsyncIterator[tuple[asyncio.subprocess.Process, Callable[[], bool]]]:
        settings = spec.router.settings
        last_beat = 0.0
        seconds_silent = 0.0
        last_look = time.monotonic()

        def hung() -> bool:
            """Return whether the child's heartbeat has stopped. Time for which this process stalled does not count."""
            nonlocal last_beat, seconds_silent, last_look
            beat = self._board.states()[spec.index].heartbeat
            now = time.monotonic()
            seconds_silent = seconds_silent + min(now - last_look, 0.5) if beat and beat == last_beat else 0.0
            last_beat = beat
            last_look = now
            return seconds_silent > settings.stall_timeout

        seconds = settings.drain_delay + settings.drain_timeout + _EXIT_SECONDS
        try:
            async with children.child("ropeway.supervision.router_process", seconds_to_finish=seconds) as process:
                assert process.stdin
                process.stdin.write(pickle.dumps(replace(spec, rejoining=self.opened.is_set())))
                yield process, hung
        finally:
            self._board.clear(spec.index)


async def _stop(tasks: list["asyncio.Future[Any]"]) -> None:
    """Cancel every task but the last, which gathers the others. Cancelling that too would cut their drains short."""
    await children.cancel(tasks[:-1])
    await asyncio.gather(tasks[-1], return_exceptions=True)


def _share_of(model: ServedModel, index: int, processes: int) -> ServedModel:
    """Return a model as one process serves it. Each has a queue of its own, so the queue's limits are divided."""
    settings = replace(
        model.settings,
        max_queued_requests=(model.settings.max_queued_requests + index) // processes,
        max_queued_tokens=(model.settings.max_queued_tokens + index) // processes,
    )
    return replace(model, settings=settings)


def _claim(probes: contextlib.ExitStack, name: str, port: int, flag: str) -> int:
    """Check that a port is free, or pick one. The processes would share it with any server that let them."""
    try:
        family = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)[0][0]
        return int(probes.enter_context(socket.create_server((name, port), family=family)).getsockname()[1])
    except OSError as error:
        raise StartupError(f"cannot listen on {name}:{port}: check --host and {flag}") from error
