"""A router in this process, with its workers as child processes."""

import asyncio
import contextlib
import ctypes
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

import click

from ropeway.cli.flags import to_arguments
from ropeway.router.server import Router
from ropeway.worker import host
from ropeway.worker.settings import WorkerSettings

_log = logging.getLogger(__name__)
_LONGEST_SOCKET_FOLDER = 64  # A socket's whole path may be about 100 bytes.


def spread(settings: WorkerSettings, workers: int | None) -> list[WorkerSettings]:
    """Settings for each worker. Workers on the CPU share out its cores and memory."""
    gpus = _count_gpus() if settings.device == "auto" else 0
    if gpus or settings.device.startswith("cuda"):
        devices = [f"cuda:{index}" for index in range(gpus)] or [settings.device]
        if workers and workers > len(devices):
            raise click.ClickException(f"--workers is {workers}, but each needs a GPU, and there are {len(devices)}")
        return [replace(settings, device=device) for device in devices[:workers]]
    workers = workers or 1
    threads, memory = settings.threads or max(1, host.cores() // workers), settings.cpu_memory_utilization / workers
    return [replace(settings, device="cpu", threads=threads, cpu_memory_utilization=memory)] * workers


def _count_gpus() -> int:
    """Asked of another process: torch has no place in a router, and takes seconds to import."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    return int(subprocess.check_output([sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]))


@contextlib.asynccontextmanager
async def supervised(
    router: Router, folder: Path, workers: list[WorkerSettings]
) -> AsyncIterator["asyncio.Task[None]"]:
    """Yields a task that raises if a worker fails to start, or if the last one exits."""
    async with contextlib.AsyncExitStack() as stack:
        parent = None if len(tempfile.gettempdir()) <= _LONGEST_SOCKET_FOLDER else "/tmp"
        sockets = stack.enter_context(tempfile.TemporaryDirectory(prefix="ropeway-", dir=parent))
        addresses = {f"worker {index}": f"ipc://{sockets}/{index}" for index in range(len(workers))}
        processes = {
            name: await stack.enter_async_context(_worker(folder, address, settings))
            for (name, address), settings in zip(addresses.items(), workers, strict=True)
        }
        await stack.enter_async_context(router.serving(addresses, ready_at=len(workers)))
        watching = asyncio.create_task(_watch(processes, router))
        stack.callback(watching.cancel)
        yield watching


@contextlib.asynccontextmanager
async def _worker(folder: Path, address: str, settings: WorkerSettings) -> AsyncIterator[asyncio.subprocess.Process]:
    """It exits when its standard input closes, which happens however this process ends."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "ropeway.cli", "worker", "--supervised", "--listen", address),
        *(*to_arguments(settings), "--", str(folder)),
        stdin=subprocess.PIPE,
        env={name: value for name, value in os.environ.items() if not name.startswith("ROPEWAY_")},
        start_new_session=True,  # Ctrl-C is for the router, which lets streams finish first.
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def _watch(processes: dict[str, asyncio.subprocess.Process], router: Router) -> None:
    alive = {asyncio.create_task(process.wait()): name for name, process in processes.items()}
    while True:
        exited, _ = await asyncio.wait(alive, return_when=asyncio.FIRST_COMPLETED)
        for task in exited:
            status = task.result()
            news = f"{alive.pop(task)} " + (
                f"exited with status {status}" if status >= 0 else f"died of signal {-status}"
            )
            if not router.ready.is_set():
                raise click.ClickException(f"{news} before the server was ready")
            if not alive:
                raise click.ClickException(f"{news}, and no worker is left")
            _log.error("%s; going on with %d", news, len(alive))
