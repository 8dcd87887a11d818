"""`ropeway serve`, `ropeway router` and `ropeway worker`."""

import asyncio
import gc
import logging
import os
import signal
import time
from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any

import click

from ropeway.cli.download import model_folder
from ropeway.cli.flags import ADDRESS, DEFAULT_MODEL, PORT, flags_of, settings_from
from ropeway.cli.worker_exit import drain_on_signal, exit_with_stdin
from ropeway.router.errors import StartupError
from ropeway.router.settings import RouterSettings
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.vitals import Vitals


@click.command()
@click.argument("model", default=DEFAULT_MODEL)
@click.option("--workers", type=click.IntRange(1, 256), help="Worker processes.", show_default="one for each GPU, or 1")
@flags_of(RouterSettings, WorkerSettings)
def serve(model: str, workers: int | None, **flags: Any) -> None:
    """Run a router and its workers on this machine. MODEL is a hub id or a folder."""
    from ropeway.cli.supervisor import spread, supervised
    from ropeway.router.server import Router

    async def run() -> None:
        router = Router(model, folder, settings_from(RouterSettings, flags), flags["random_weights"])
        await _until_signalled(supervised(router, folder, spread(settings_from(WorkerSettings, flags), workers)))

    log_to_stderr()
    folder = model_folder(model, text=True, weights=not flags["random_weights"])
    run_loop(run())


@click.command()
@click.argument("model")
@click.option(
    "--worker-address",
    type=ADDRESS,
    multiple=True,
    required=True,
    help="A worker, or a name that resolves to many. Repeat it for more.",
)
@flags_of(RouterSettings)
def router(model: str, worker_address: tuple[str, ...], **flags: Any) -> None:
    """Run a router alone, in front of workers that serve MODEL."""
    from ropeway.router.server import Router

    async def run() -> None:
        router = Router(model, folder, settings_from(RouterSettings, flags))
        await _until_signalled(router.serving(worker_address))

    log_to_stderr()
    folder = model_folder(model, text=True, weights=False)
    run_loop(run())


@click.command()
@click.argument("model")
@click.option("--listen", type=ADDRESS, default="127.0.0.1:50061", help="Where routers connect.")
@click.option("--host", default="127.0.0.1", help="Address of the health ports.")
@click.option("--port", type=PORT, help="Port of gRPC health.", show_default="none")
@click.option("--http-port", type=PORT, help="Port of /healthz and /readyz.", show_default="none")
@click.option("--supervised", is_flag=True, hidden=True, help="Internal: exit when standard input closes.")
@flags_of(WorkerSettings)
def worker(
    model: str, listen: str, host: str, port: int | None, http_port: int | None, supervised: bool, **flags: Any
) -> None:
    """Run a worker alone."""
    settings = settings_from(WorkerSettings, flags)
    vitals = Vitals(time.monotonic, settings.stall_timeout, settings.drain_timeout)
    if supervised:
        exit_with_stdin()
    drain_on_signal(vitals)
    log_to_stderr()
    if (port, http_port) != (None, None):
        _start_probes(vitals, host, port, http_port)
    from torch import OutOfMemoryError

    from ropeway.kernels.interface import UnsupportedError
    from ropeway.protos.link import config_digest
    from ropeway.worker.startup import start
    from ropeway.worker.transport import Transport

    folder = model_folder(model, text=False, weights=not settings.random_weights)
    try:
        transport = Transport(listen, start(folder, settings), config_digest(folder), vitals)
    except UnsupportedError as error:
        raise click.ClickException(str(error)) from None
    except OutOfMemoryError as error:
        advice = "use a smaller model, or lower --max-num-batched-tokens or --gpu-memory-utilization"
        raise click.ClickException(f"the GPU ran out of memory: {advice}. {error}") from None
    gc.freeze()  # Or each full collection would stall an iteration to walk all of torch.
    transport.serve()


def _start_probes(vitals: Vitals, host: str, port: int | None, http_port: int | None) -> None:
    from ropeway.protos.health import ListenError
    from ropeway.worker.probes import serve_probes

    try:
        serve_probes(vitals, host, port, http_port)
    except ListenError as error:
        raise click.ClickException(str(error)) from None


def log_to_stderr(level: int = logging.INFO) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s", level=logging.WARNING)
    logging.getLogger("ropeway").setLevel(level)


def run_loop(main: Coroutine[Any, Any, None]) -> None:
    import uvloop

    try:
        uvloop.run(main)
    except StartupError as error:
        raise click.ClickException(str(error)) from None


async def _until_signalled(serving: AbstractAsyncContextManager["asyncio.Future[Any] | None"]) -> None:
    """The first SIGTERM or SIGINT starts a drain, and a second ends the process."""
    loop, signalled = asyncio.get_running_loop(), asyncio.Event()

    def on_signal(number: int) -> None:
        if signalled.is_set():
            os._exit(128 + number)
        signalled.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, on_signal, number)
    async with serving as watching:
        await first_of(asyncio.create_task(signalled.wait()), watching)


async def first_of(*tasks: "asyncio.Future[Any] | None") -> None:
    """Wait for one to end, and raise what it raised."""
    done, _ = await asyncio.wait(filter(None, tasks), return_when=asyncio.FIRST_COMPLETED)
    await asyncio.gather(*done)
