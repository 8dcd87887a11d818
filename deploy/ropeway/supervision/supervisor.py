"""A router, with its workers as child processes."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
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
from ropeway.supervision.private_server import announce
from ropeway.telemetry.logs import phase
from ropeway.telemetry.settings import TelemetrySettings
from ropeway.worker.settings import WorkerSettings

_RELINK_SECONDS = _FLUSH_SECONDS = 3.0
_POLL_SECONDS = 0.05


class Front(Protocol):
    """A `Router`, or a `RouterGroup`."""

    address: str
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
    router: Front, models: Sequence[OwnModel], telemetry: TelemetrySettings, private: bool = False
) -> AsyncIterator["asyncio.Future[Any]"]:
    """Yield a future that raises if the router fails, or if every model has failed to start. Other workers restart.

    A `private` server needs all its models. It fails if one does not start, and tells its owner when all have.
    """
    async with contextlib.AsyncExitStack() as stack:
        work = _Keeper(router, models, telemetry, private).work()
        owned: list[asyncio.Future[Any]] = [asyncio.create_task(each) for each in work]
        stack.push_async_callback(children.cancel, owned)
        chores = await stack.enter_async_context(router.serving(own=True))
        watching = asyncio.gather(*owned, chores)
        owned.append(watching)
        yield watching


class _Keeper:
    """Keeps every model's workers running, and knows which models have failed to start."""

    def __init__(self, router: Front, models: Sequence[OwnModel], telemetry: TelemetrySettings, private: bool) -> None:
        self._router = router
        self._models = models
        self._telemetry = telemetry
        self._private = private
        self._failed: set[str] = set()

    def work(self) -> Iterator[Coroutine[Any, Any, None]]:
        """Yield what is to run until the server ends. A lone model opens when its router does."""
        for model in self._models:
            if len(self._models) == 1:
                yield from self._keep(model, self._router.opened, labelled=False)
            else:
                opened = asyncio.Event()
                yield self._open(model.served, opened)
                yield from self._keep(model, opened, labelled=True)
        if self._private:
            yield self._announce()

    def _keep(self, model: OwnModel, opened: asyncio.Event, labelled: bool) -> Iterator[Coroutine[Any, Any, None]]:
        name = model.served.names[0]
        label = [f"--log-model={name}"] if labelled else []
        for address, settings in zip(model.served.workers, model.workers, strict=True):
            arguments = [*to_arguments(settings), *label, *model.source]
            start = partial(_worker, self._router, address, arguments, self._telemetry, opened)
            worker = f"{Path(address).name} of {name}" if labelled else Path(address).name
            yield children.keep(worker, start, opened, partial(self._is_fatal_to_fail, name))

    def _is_fatal_to_fail(self, name: str) -> bool:
        self._failed.add(name)
        return self._private or len(self._failed) == len(self._models)

    async def _announce(self) -> None:
        await self._router.opened.wait()
        for model in self._models:
            await self._until_linked(model.served)
        announce(self._router.address)

    async def _until_linked(self, model: ServedModel) -> None:
        while not all(map(self._router.linked, model.workers)):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)

    async def _open(self, model: ServedModel, opened: asyncio.Event) -> None:
        with phase(f"Serving {model.names[0]}"):
            await self._until_linked(model)
        self._failed.discard(model.names[0])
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
