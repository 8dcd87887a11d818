"""`ropeway worker`."""

import gc
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from ropeway.cli.flags.settings import ADDRESS, PORT, flags_of, revision_flag, settings_from
from ropeway.cli.terminal.progress import waiting
from ropeway.hub.download import adapter_folder, model_folder, with_draft_folder
from ropeway.router.settings import SecuritySettings
from ropeway.security.exposure import is_local_link
from ropeway.supervision.worker_exit import drain_on_signal, exit_with_stdin, skipping_teardown
from ropeway.telemetry.logs import add_log_fields, log_to_stderr, phase
from ropeway.telemetry.settings import TelemetrySettings
from ropeway.telemetry.traces import tracing
from ropeway.worker.adapters.sources import Finder
from ropeway.worker.health import Health
from ropeway.worker.imports import lasting_imports
from ropeway.worker.settings import WorkerSettings

_FOR_ROUTERS = "tls_cert", "tls_key", "tls_client_ca", "api_keys"


@click.command()
@click.argument("model")
@click.option("--listen", type=ADDRESS, default="127.0.0.1:50061", help="Where routers connect.")
@click.option("--host", default="127.0.0.1", help="Address of the health and metrics ports.")
@click.option("--port", type=PORT, help="Port of gRPC health.", show_default="none")
@click.option("--http-port", type=PORT, help="Port of /metrics, /healthz and /readyz.", show_default="none")
@click.option("--supervised", is_flag=True, hidden=True, help="Internal: exit when standard input closes.")
@click.option("--restarted", is_flag=True, hidden=True, help="Internal: start without any adapter that does not load.")
@click.option("--log-model", hidden=True, help="Internal: the model's name, for a log that several share.")
@revision_flag
@flags_of(WorkerSettings, SecuritySettings, TelemetrySettings, without=_FOR_ROUTERS)
def worker(
    model: str,
    listen: str,
    host: str,
    port: int | None,
    http_port: int | None,
    supervised: bool,
    restarted: bool,
    **flags: Any,
) -> None:
    """Run a worker alone."""
    from ropeway.telemetry.metrics import Page
    from ropeway.telemetry.worker_metrics import WorkerMetrics

    settings = settings_from(WorkerSettings, flags)
    telemetry = settings_from(TelemetrySettings, flags)
    health = Health(time.monotonic, settings.stall_timeout, settings.drain_timeout)
    if supervised:
        exit_with_stdin()
    drain_on_signal(health, supervised)
    log_to_stderr(telemetry)
    if flags["log_model"]:
        add_log_fields(model=flags["log_model"])
    curve = _curve_keys(listen, flags["curve_keys"], flags["insecure"])
    metrics = WorkerMetrics()

    def scrape() -> bytes:
        page = Page()
        metrics.write(page)
        if curve:
            curve.write(page)
        return page.render()

    if (port, http_port) != (None, None):
        from ropeway.worker.probes import serve_probes

        serve_probes(health, scrape, host, port, http_port)
    with phase("Imported torch"), waiting("Importing torch"), lasting_imports():
        from torch import OutOfMemoryError

        from ropeway.kernels.interface import UnsupportedError
        from ropeway.protos.link import config_digest
        from ropeway.worker.link.transport import Transport
        from ropeway.worker.startup.start import start

    with phase("Found the weights"):
        folder = model_folder(
            model, text=bool(settings.draft_model), weights=not settings.random_weights, revision=flags["revision"]
        )
        settings = with_draft_folder(settings)
    ending = skipping_teardown() if settings.tensor_parallel_size > 1 else nullcontext()
    with ending, tracing("ropeway-worker", telemetry) as traces:
        try:
            with waiting("Loading the model. A first start also compiles its kernels"):
                started = start(folder, settings, Finder(adapter_folder, requires_flags=not restarted))
            transport = Transport(listen, started, config_digest(folder), health, curve, metrics, traces)
        except UnsupportedError as error:
            raise click.ClickException(str(error)) from None
        except OutOfMemoryError as error:
            advice = (
                "use a smaller model, raise --tensor-parallel-size, "
                "or lower --max-num-batched-tokens or --gpu-memory-utilization"
            )
            raise click.ClickException(f"the GPU ran out of memory: {advice}. {error}") from None
        gc.freeze()  # Or each full collection would stall an iteration to walk all of torch.
        transport.serve()


def _curve_keys(listen: str, path: Path | None, insecure: bool) -> Any:
    from ropeway.security.curve import watch_curve_keys

    if not (path or insecure or is_local_link(listen)):
        raise click.ClickException(
            f"--listen is {listen}, which others may reach. Give --curve-keys; or --insecure, on a trusted network"
        )
    return path and watch_curve_keys(path, "worker")
