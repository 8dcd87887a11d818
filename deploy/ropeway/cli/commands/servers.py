"""`ropeway serve` and `ropeway router`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ropeway.cli.flags.settings import ADDRESS, DEFAULT_MODEL, flags_of, revision_flag, settings_from
from ropeway.hub.download import model_folder, with_adapter_folders, with_draft_folder
from ropeway.router.settings import RouterSettings, SecuritySettings, ServedModel
from ropeway.supervision.signals import run_loop, until_signalled
from ropeway.telemetry.logs import log_to_stderr, phase
from ropeway.telemetry.settings import TelemetrySettings
from ropeway.telemetry.traces import tracing
from ropeway.worker.adapters.sources import from_flags
from ropeway.worker.settings import WorkerSettings

if TYPE_CHECKING:
    from ropeway.router.auth.access import Access
    from ropeway.router.server import Router
    from ropeway.supervision.router_group import RouterGroup

_router_processes = click.option(
    "--router-processes",
    type=click.IntRange(1, 64),
    help="Router processes behind the one pair of ports.",
    show_default="one for every three workers, up to half the cores",
)


@click.command()
@click.argument("model", default=DEFAULT_MODEL)
@click.option(
    "--workers", type=click.IntRange(1, 256), help="Worker processes.", show_default="as many as the GPUs hold, or 1"
)
@revision_flag
@_router_processes
@flags_of(RouterSettings, WorkerSettings, SecuritySettings, TelemetrySettings, without=["curve_keys"])
def serve(model: str, workers: int | None, **flags: Any) -> None:
    """Run a router and its workers on this machine. MODEL is a hub id or a folder."""
    from ropeway.supervision.supervisor import spread, supervised, worker_addresses

    access, folder = _prepare(model, flags, weights=not flags["random_weights"])
    worker_settings = with_adapter_folders(with_draft_folder(settings_from(WorkerSettings, flags)))
    _check_adapter_names(worker_settings, flags["served_model_name"] or (model,))

    async def run() -> None:
        settings = spread(worker_settings, workers)
        gpus = sum(each.device != "cpu" for each in settings)  # Workers on a CPU never outrun a router.
        with worker_addresses(len(settings)) as addresses:
            served = ServedModel(
                model, folder, settings_from(RouterSettings, flags), addresses, flags["random_weights"]
            )
            with _router(served, flags, access, gpus) as router:
                await until_signalled(supervised(router, served, settings, settings_from(TelemetrySettings, flags)))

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
@revision_flag
@_router_processes
@flags_of(RouterSettings, SecuritySettings, TelemetrySettings)
def router(model: str, worker_address: tuple[str, ...], **flags: Any) -> None:
    """Run a router alone, in front of workers that serve MODEL."""
    access, folder = _prepare(model, flags, weights=False)

    async def run() -> None:
        served = ServedModel(model, folder, settings_from(RouterSettings, flags), worker_address)
        with _router(served, flags, access, len(worker_address)) as router:
            await until_signalled(router.serving())

    run_loop(run())


def _check_adapter_names(settings: WorkerSettings, model_names: tuple[str, ...]) -> None:
    for name in from_flags(settings.lora).keys() & model_names:
        raise click.ClickException(f"--lora has the name {name}, which means the base model")


def _prepare(model: str, flags: dict[str, Any], weights: bool) -> tuple["Access", Path]:
    """Outside the event loop, where Ctrl-C would wait for the download to end."""
    log_to_stderr(settings_from(TelemetrySettings, flags))
    from ropeway.router.auth.access import Access

    # Before a download that may take an hour.
    if 0 < flags["port"] == flags["http_port"]:
        raise click.UsageError(f"--port is gRPC's port, and HTTP has {flags['port']} too. Set HTTP's with --http-port.")
    if flags["metrics_port"] and flags["metrics_port"] in (flags["port"], flags["http_port"]):
        raise click.UsageError(f"--metrics-port is {flags['metrics_port']}, but needs a port of its own.")
    access = Access(settings_from(RouterSettings, flags), settings_from(SecuritySettings, flags))
    with phase("Found the model's files"):
        return access, model_folder(model, text=True, weights=weights, revision=flags["revision"])


@contextmanager
def _router(
    model: ServedModel, flags: dict[str, Any], access: "Access", workers: int
) -> Iterator["Router | RouterGroup"]:
    from ropeway.supervision.router_group import RouterGroup, RouterSpec, default_processes

    settings = settings_from(RouterSettings, flags)
    telemetry = settings_from(TelemetrySettings, flags)
    processes = flags["router_processes"] or default_processes(workers)
    if processes > 1:
        security = settings_from(SecuritySettings, flags)
        yield RouterGroup(RouterSpec((model,), settings, security, telemetry), processes)
        return

    from ropeway.router.server import Router

    with tracing("ropeway-router", telemetry) as traces:
        yield Router([model], settings, access, traces)
