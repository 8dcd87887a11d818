"""`ropeway serve` and `ropeway router`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ropeway.cli.flags.models import MODEL, WORKER_ADDRESS, ModelFlags, models_of
from ropeway.cli.flags.settings import flags_of, revision_flag, settings_from
from ropeway.hub.download import is_hub_id, model_folder, with_adapter_folders, with_draft_folder
from ropeway.router.settings import RouterSettings, SecuritySettings, ServedModel
from ropeway.supervision.private_server import exit_with_owner
from ropeway.supervision.signals import run_loop, until_signalled
from ropeway.telemetry.logs import log_to_stderr, phase
from ropeway.telemetry.settings import TelemetrySettings
from ropeway.telemetry.traces import tracing
from ropeway.worker.loading.checkpoint_files import has_weights
from ropeway.worker.settings import WorkerSettings

if TYPE_CHECKING:
    from ropeway.router.auth.access import Access
    from ropeway.router.server import Router
    from ropeway.supervision.devices import Demand
    from ropeway.supervision.router_group import RouterGroup

_router_processes = click.option(
    "--router-processes",
    type=click.IntRange(1, 64),
    help="Router processes behind the one pair of ports.",
    show_default="one for every three workers, up to half the cores",
)


@click.command()
@click.argument("model", nargs=-1, type=MODEL)
@click.option(
    "--workers",
    type=click.IntRange(1, 256),
    help="Worker processes for each model.",
    show_default="as many as the GPUs hold, or 1",
)
@click.option("--owner", type=int, hidden=True, help="Internal: the process whose private server this is.")
@revision_flag
@_router_processes
@flags_of(RouterSettings, WorkerSettings, SecuritySettings, TelemetrySettings, without=["curve_keys"])
@click.pass_context
def serve(context: click.Context, /, **flags: Any) -> None:
    """Run a router and its workers on this machine. Each MODEL is a hub id or a folder."""
    from ropeway.supervision.devices import share_machine
    from ropeway.supervision.supervisor import OwnModel, supervised, worker_addresses

    private = flags["owner"] is not None
    if private:
        exit_with_owner(flags["owner"])
    models = models_of(context)
    access = _prepare(flags)
    demands = [_demand(model, alone=len(models) == 1) for model in models]

    async def run() -> None:
        workers = share_machine(demands)
        gpus = sum(each.device != "cpu" for own in workers for each in own)  # Workers on a CPU never outrun a router.
        with worker_addresses([len(own) for own in workers]) as addresses:
            served = list(map(_served, models, (each.folder for each in demands), addresses))
            own_models = list(map(OwnModel, served, workers, map(_revision_to_fetch, served)))
            with _router(served, flags, access, gpus) as router:
                await until_signalled(supervised(router, own_models, settings_from(TelemetrySettings, flags), private))

    run_loop(run())


@click.command()
@click.argument("model", nargs=-1, type=MODEL, required=True)
@click.option(
    "--worker-address",
    type=WORKER_ADDRESS,
    multiple=True,
    help="A worker, or a name that resolves to many. Repeat it for more. With several models, say whose it is.",
)
@revision_flag
@_router_processes
@flags_of(RouterSettings, SecuritySettings, TelemetrySettings)
@click.pass_context
def router(context: click.Context, /, **flags: Any) -> None:
    """Run a router alone, in front of workers that serve each MODEL."""
    models = models_of(context)
    access = _prepare(flags)
    served = [_served(model, _folder(model, weights=False), model.values["worker_address"]) for model in models]

    async def run() -> None:
        with _router(served, flags, access, sum(len(model.workers) for model in served)) as router:
            await until_signalled(router.serving())

    run_loop(run())


def _prepare(flags: dict[str, Any]) -> "Access":
    """Start the log, and check the server's own flags before a download that may take an hour."""
    log_to_stderr(settings_from(TelemetrySettings, flags))
    from ropeway.router.auth.access import Access

    if 0 < flags["port"] == flags["http_port"]:
        raise click.UsageError(f"--port is gRPC's port, and HTTP has {flags['port']} too. Set HTTP's with --http-port.")
    if flags["metrics_port"] and flags["metrics_port"] in (flags["port"], flags["http_port"]):
        raise click.UsageError(f"--metrics-port is {flags['metrics_port']}, but needs a port of its own.")
    return Access(settings_from(RouterSettings, flags), settings_from(SecuritySettings, flags))


def _folder(model: ModelFlags, weights: bool) -> Path:
    """Call this outside the event loop, where Ctrl-C would wait for the download to end."""
    with phase("Found the model's files"):
        return model_folder(model.model, text=True, weights=weights, revision=model.values["revision"])


def _demand(model: ModelFlags, alone: bool) -> "Demand":
    """Among several models, a model's workers download its weights, so that no other model waits for that."""
    from ropeway.supervision.devices import Demand

    folder = _folder(model, weights=not model.values["random_weights"] and (alone or not is_hub_id(model.model)))
    settings = with_adapter_folders(with_draft_folder(settings_from(WorkerSettings, model.values)))
    return Demand(model.names[0], folder, settings, model.values["workers"])


def _served(model: ModelFlags, folder: Path, addresses: tuple[str, ...]) -> ServedModel:
    settings = settings_from(RouterSettings, model.values)
    return ServedModel(model.model, folder, settings, addresses, model.values.get("random_weights", False))


def _revision_to_fetch(model: ServedModel) -> str | None:
    """Return the commit of a hub's model whose weights are still to be downloaded. A snapshot has its name."""
    is_pending = is_hub_id(model.name) and not (model.random_weights or has_weights(model.folder))
    return model.folder.name if is_pending else None


@contextmanager
def _router(
    models: Sequence[ServedModel], flags: dict[str, Any], access: "Access", workers: int
) -> Iterator["Router | RouterGroup"]:
    from ropeway.supervision.router_group import RouterGroup, RouterSpec, default_processes

    settings = settings_from(RouterSettings, flags)
    telemetry = settings_from(TelemetrySettings, flags)
    processes = flags["router_processes"] or default_processes(workers)
    if processes > 1:
        security = settings_from(SecuritySettings, flags)
        yield RouterGroup(RouterSpec(tuple(models), settings, security, telemetry), processes)
        return

    from ropeway.router.server import Router

    with tracing("ropeway-router", telemetry) as traces:
        yield Router(models, settings, access, traces)
