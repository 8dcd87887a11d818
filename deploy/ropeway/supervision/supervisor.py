"""A router, with its workers as child processes."""

import asyncio
import contextlib
import itertools
import math
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import click

from ropeway.cli.flags.settings import to_arguments
from ropeway.kernels.driver import driver_cuda_version
from ropeway.kernels.errors import UnsupportedError
from ropeway.router.settings import ServedModel
from ropeway.supervision import children
from ropeway.telemetry.settings import TelemetrySettings
from ropeway.worker import host
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.devices import check_driver

_RELINK_SECONDS = _FLUSH_SECONDS = 3.0


def spread(settings: WorkerSettings, workers: int | None) -> list[WorkerSettings]:
    """Settings for each worker. Each takes the GPUs from its device on, or a share of the CPU and its memory."""
    try:
        wanted = check_driver(settings.device)
    except UnsupportedError as error:
        raise click.ClickException(str(error)) from None
    if wanted.startswith("cuda") and (workers or 1) == 1:
        return [replace(settings, device=wanted)]
    gpus = 0 if wanted == "cpu" else _count_gpus()
    if gpus or wanted.startswith("cuda"):
        size = settings.tensor_parallel_size
        start = int(wanted.partition(":")[2] or 0)
        devices = [f"cuda:{first}" for first in range(start, gpus - size + 1, size)]
        if workers and workers > len(devices):
            needed = "a GPU" if size == 1 else f"{size} GPUs"
            found = f"{max(gpus - start, 0)} from {wanted} on" if start else gpus
            raise click.ClickException(f"--workers is {workers}, but each needs {needed}, and there are {found}")
        if not devices:
            raise click.ClickException(f"--tensor-parallel-size is {size}, but there are {gpus} GPUs")
        return [replace(settings, device=device) for device in devices[:workers]]
    workers = workers or 1
    threads = settings.threads or max(1, host.cores() // workers)
    memory = settings.cpu_memory_utilization / workers
    return [replace(settings, device="cpu", threads=threads, cpu_memory_utilization=memory)] * workers


def _count_gpus() -> int:
    """Count the GPUs in another process, since torch has no place in a router and takes seconds to import."""
    if driver_cuda_version() is None:
        return 0
    return int(subprocess.check_output([sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]))


class Front(Protocol):
    """A `Router`, or a `RouterGroup`."""

    opened: asyncio.Event

    def linked(self, address: str) -> bool | None:
        """Whether it is connected to that worker. None means that it cannot tell."""

    def serving(self, own: bool) -> AbstractAsyncContextManager["asyncio.Future[Any]"]: ...


@dataclass(frozen=True)
class OwnModel:
    """A model whose workers the supervisor starts."""

    served: ServedModel
    workers: Sequence[WorkerSettings]  # One for each of its addresses.


@contextlib.contextmanager
def worker_addresses(counts: Sequence[int]) -> Iterator[list[tuple[str, ...]]]:
    """Yield addresses for each model's workers, in a private folder that goes with the block."""
    with children.private_folder() as sockets:
        addresses = (f"ipc://{sockets}/worker-{index}" for index in itertools.count())
        yield [tuple(itertools.islice(addresses, count)) for count in counts]


@contextlib.asynccontextmanager
async def supervised(
    router: Front, models: Sequence[OwnModel], telemetry: TelemetrySettings
) -> AsyncIterator["asyncio.Future[Any]"]:
    """Yields a future that raises if the router fails, or a worker before the server opens. Later, workers restart."""
    async with contextlib.AsyncExitStack() as stack:
        owned: list[asyncio.Future[Any]] = []
        for model in models:
            for address, settings in zip(model.served.workers, model.workers, strict=True):
                start = partial(_worker, router, model.served.folder, address, settings, telemetry)
                owned.append(asyncio.create_task(children.keep(Path(address).name, start, router.opened)))
        stack.push_async_callback(children.cancel, owned)
        chores = await stack.enter_async_context(router.serving(own=True))
        watching = asyncio.gather(*owned, chores)
        owned.append(watching)
        yield watching


@contextlib.asynccontextmanager
async def _worker(
    router: Front, folder: Path, address: str, settings: WorkerSettings, telemetry: TelemetrySettings
) -> AsyncIterator[tuple[asyncio.subprocess.Process, Callable[[], bool]]]:
    last_linked = math.inf

    def hung() -> bool:
        """Whether the router has lost it, and cannot get it back."""
        nonlocal last_linked
        linked = router.linked(address)
        if linked or (linked is None and last_linked < math.inf):
            last_linked = time.monotonic()
        return time.monotonic() - last_linked > _RELINK_SECONDS

    async with children.child(
        *("ropeway.cli", "worker", "--supervised", "--listen", address),
        *["--restarted"] * router.opened.is_set(),
        *(*to_arguments(settings), *to_arguments(telemetry), "--", str(folder)),
        seconds_to_finish=_FLUSH_SECONDS if telemetry.otlp_endpoint else 0,  # It has its last spans to send.
    ) as process:
        yield process, hung
