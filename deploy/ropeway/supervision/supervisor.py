"""A router, with its workers as child processes."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import click

from ropeway.cli.flags.settings import to_arguments
from ropeway.router.processes.board import MAX_OWN_WORKERS
from ropeway.router.settings import ServedModel
from ropeway.supervision import children
from ropeway.telemetry.logs import phase
from ropeway.telemetry.settings import TelemetrySettings
from ropeway.worker.settings import WorkerSettings

_RELINK_SECONDS = _FLUSH_SECONDS = 3.0
_POLL_SECONDS = 0.05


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
    revision: str | None = None  # The commit whose weights its workers download, if its folder lacks them.

    @property
    def source(self) -> tuple[str, ...]:
        """The last of a worker's arguments."""
        if self.revision:
            return f"--revision={self.revision}", "--", self.served.name
        return "--", str(self.served.folder)


@contextlib.contextmanager
def worker_addresses(counts: Sequence[int]) -> Iterator[list[tuple[str, ...]]]:
    """Yield addresses for each model's workers, in a private folder that goes with the block."""
    if sum(counts) > MAX_OWN_WORKERS:
        raise click.ClickException(f"the models have {sum(counts)} workers in all, but the limit is {MAX_OWN_WORKERS}")
    with children.private_folder() as sockets:
        addresses = (f"ipc://{sockets}/worker-{index}" for index in itertools.count())
        yield [tuple(itertools.islice(addresses, count)) for count in counts]


@contextlib.asynccontextmanager
async def supervised(
    router: Front, models: Sequence[OwnModel], telemetry: TelemetrySettings
) -> AsyncIterator["asyncio.Future[Any]"]:
    """Yield a future that raises if the router fails, or if every model has failed to start. Other workers restart."""
    failed: set[str] = set()

    def is_fatal(model: str) -> bool:
        failed.add(model)
        return len(failed) == len(models) and not router.opened.is_set()

    async with contextlib.AsyncExitStack() as stack:
        owned: list[asyncio.Future[Any]] = []
        for model in models:
            name = model.served.names[0]
            label = name if len(models) > 1 else None
            opened = asyncio.Event() if label else router.opened
            work = [_open(router, model.served, opened)] if label else []
            for address, settings in zip(model.served.workers, model.workers, strict=True):
                arguments = [*to_arguments(settings), *[f"--log-model={label}"] * bool(label), *model.source]
                start = partial(_worker, router, address, arguments, telemetry, opened)
                worker = Path(address).name + (f" of {label}" if label else "")
                work.append(children.keep(worker, start, opened, partial(is_fatal, name)))
            owned += map(asyncio.create_task, work)
        stack.push_async_callback(children.cancel, owned)
        chores = await stack.enter_async_context(router.serving(own=True))
        watching = asyncio.gather(*owned, chores)
        owned.append(watching)
        yield watching


async def _open(router: Front, model: ServedModel, opened: asyncio.Event) -> None:
    with phase(f"Serving {model.names[0]}"):
        while not all(map(router.linked, model.workers)):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        opened.set()


@contextlib.asynccontextmanager
async def _worker(
    router: Front, address: str, arguments: Sequence[str], telemetry: TelemetrySettings, opened: asyncio.Event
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
        *["--restarted"] * opened.is_set(),
        *(*to_arguments(telemetry), *arguments),
        seconds_to_finish=_FLUSH_SECONDS if telemetry.otlp_endpoint else 0,  # It has its last spans to send.
    ) as process:
        yield process, hung
