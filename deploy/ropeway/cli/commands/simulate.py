"""`ropeway simulate`."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from ropeway.cli.commands.compare import html_option, save
from ropeway.cli.commands.loadtest import progress_bar
from ropeway.cli.flags.load import load_settings, workload_options
from ropeway.cli.flags.output import FILE, check_outputs
from ropeway.cli.flags.settings import Number, flags_of, one_of, settings_from
from ropeway.loadtest.simulator.devices import GPUS
from ropeway.router.settings import RouterSettings
from ropeway.worker.settings import WorkerSettings

if TYPE_CHECKING:
    from ropeway.loadtest.document import Document
    from ropeway.loadtest.settings import Settings
    from ropeway.loadtest.simulator.machine import Machine

# What a simulation has none of: sockets, processes, faults, kernels and adapters.
_NOT_SIMULATED = (
    *("host", "port", "http_port", "stall_timeout", "failover_timeout", "drain_delay", "drain_timeout"),
    *("device", "threads", "cpu_memory_utilization", "cuda_graphs", "random_weights"),
    *("host_memory_gib", "gpu_memory_gib"),
    *("tool_format", "separate_reasoning", "chat_template", "trust_message_tokens"),
    *("served_model_name", "allow_origin", "stream_keep_alive"),
    *("speculation", "draft_model"),
    *("lora", "lora_file", "max_loras"),
)
_ROOFLINE_ONLY = (
    *("model", "gpu", "bandwidth_tbs", "tflops", "memory_gib", "interconnect_gbs", "disk_gbs"),
    *("kv_host_gib", "kv_disk", "kv_disk_gib"),
    *("quantize", "kv_dtype", "gpu_memory_utilization", "tensor_parallel_size", "exact"),
)
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_SIZE_OR_FILE = re.compile(r"[\d.]+[mb]|.*\.json", re.IGNORECASE)
_AMOUNT = Number(1e-6, 1e6)


@click.command()
@workload_options
@click.option("--workers", type=click.IntRange(1, 256), default=1, help="Simulated workers.")
@click.option(
    "--model",
    default="8b",
    envvar="ROPEWAY_SIMULATED_MODEL",  # ROPEWAY_MODEL names weights to serve, and this is only a shape.
    help="135m, 1b, 3b, 8b, 70b, a hub id, or a config.json or its folder. Its variable is ROPEWAY_SIMULATED_MODEL.",
)
@click.option("--gpu", type=one_of(*GPUS), default="h100", help="The kind of every GPU.")
@click.option("--bandwidth-tbs", type=_AMOUNT, help="Memory bandwidth, in TB/s.", show_default="the GPU's")
@click.option("--tflops", type=_AMOUNT, help="Arithmetic, in TFLOP/s.", show_default="the GPU's")
@click.option("--memory-gib", type=_AMOUNT, help="Device memory, in GiB.", show_default="the GPU's")
@click.option("--interconnect-gbs", type=_AMOUNT, help="GB/s between GPUs, each way.", show_default="the GPU's")
@click.option("--disk-gbs", type=_AMOUNT, help="GB/s between each GPU and --kv-disk, each way.", show_default="6")
@click.option("--fit", type=FILE, help="Take the cost from a saved load test, and not from a model and a GPU.")
@flags_of(RouterSettings, WorkerSettings, without=_NOT_SIMULATED)
@click.option("--json", type=FILE, help="Also write the settings and results to this file.")
@html_option
def simulate(json: Path | None, html: Path | None, **values: Any) -> None:
    """Run a workload through the real router and scheduler, on a virtual clock.

    Rows arrive at their own times, or at once if they have none, unless --clients or --rate is given.
    """
    from rich.console import Console

    from ropeway.loadtest.report import to_table

    check_outputs(values | {"model": Path(values["model"])}, json=json, html=html)
    paced = values["rate"] or values["replay"] or _source("clients") is not ParameterSource.DEFAULT
    document = simulated_run(values, load_settings(values) if paced else with_own_arrivals(values))
    Console().print(to_table(document))
    click.echo(
        f"Simulated iterations: {document['iterations']}, of {1000 * document['mean_iteration_seconds']:.3g} ms; "
        f"slots used: {document['slots_used']} of {document['slots_offered']} ({document['slot_use']:.1%}); "
        f"mean iteration of release: {document['mean_release_iteration']:.2f}"
    )
    rates = document["hit_rates"]
    if rates["ceiling"]:
        click.echo(
            f"Prompt tokens from the device: {rates['device']:.1%}; the host: {rates['host']:.1%}; "
            f"the disk: {rates['disk']:.1%}; the workload's ceiling: {rates['ceiling']:.1%}"
        )
    save(document, json, html)


def simulated_run(values: dict[str, Any], settings: "Settings") -> "Document":
    """Takes the deployment from the command's `values`, inside its context."""
    from ropeway.loadtest.simulator import run
    from ropeway.loadtest.simulator.errors import SimulationError
    from ropeway.protos.errors import StartupError

    router = settings_from(RouterSettings, values)
    worker = settings_from(WorkerSettings, values)
    if conflict := worker.conflict():
        raise click.ClickException(conflict)
    try:
        deployment = run.Deployment(_machine(values, worker), values["workers"], router, worker)
        with progress_bar(len(settings.workload.rows)) as advance:
            return run.simulate(deployment, settings, advance)
    except (SimulationError, StartupError) as error:
        raise click.ClickException(str(error)) from None


def _source(name: str) -> ParameterSource | None:
    return click.get_current_context().get_parameter_source(name)


def _machine(values: dict[str, Any], worker: WorkerSettings) -> "Machine":
    from ropeway.loadtest.simulator.fitted import fitted_machine
    from ropeway.loadtest.simulator.roofline import roofline_machine
    from ropeway.loadtest.simulator.shapes import shape_of

    if values["fit"]:
        # The environment is shared with the server that was measured, so what it sets is no conflict.
        written = (ParameterSource.COMMANDLINE, ParameterSource.DEFAULT_MAP)
        if name := next((name for name in _ROOFLINE_ONLY if _source(name) in written), None):
            raise click.ClickException(f"--{name.replace('_', '-')} sets a roofline, which --fit replaces; keep one")
        return fitted_machine(values["fit"], worker)
    units = {
        "bandwidth_tbs": ("bytes_per_second", 1e12),
        "tflops": ("flops", 1e12),
        "memory_gib": ("memory_bytes", 2**30),
        "interconnect_gbs": ("peer_bytes_per_second", 1e9),
    }
    changes = {field: values[name] * unit for name, (field, unit) in units.items() if values[name]}
    device = replace(GPUS[values["gpu"]], **changes)
    if values["disk_gbs"]:
        device = replace(device, disk_bytes_per_second=values["disk_gbs"] * 1e9)
    model, source = _name_and_source(values["model"])
    if (ranks := worker.tensor_parallel_size) > 1:
        name = f"{model} on {ranks} x {'custom device' if changes else values['gpu']}"
    else:
        name = f"{model} on {'a custom device' if changes else values['gpu']}"
    return roofline_machine(name, shape_of(source), device, worker)


def _name_and_source(model: str) -> tuple[str, str]:
    """Return what to call the model, and what to take its shape from. Only its settings come from the hub."""
    if _HUB_ID.fullmatch(model) and not _SIZE_OR_FILE.fullmatch(model) and not os.path.exists(model):
        from ropeway.hub.download import model_folder

        return model, str(model_folder(model, text=False, weights=False))
    source = os.path.expanduser(model)
    path = Path(os.path.abspath(source))
    return (path.parent if path.name == "config.json" else path).name, source


def with_own_arrivals(values: dict[str, Any]) -> "Settings":
    """Rows arrive at their own times, or all at once."""
    if values["workload"] and _has_times(values["workload"]):
        try:
            return load_settings(values | {"replay": True})
        except click.ClickException as error:
            load_settings(values | {"time_scale": 1.0})  # If this fails too, the times are not what is wrong.
            raise click.ClickException(f"{error.message}. With --clients or --rate, its times are not read") from None
    settings = load_settings(values)
    return replace(settings, clients=len(settings.workload.conversations()))


def _has_times(path: Path) -> bool:
    """Whether a column or a key near the top names them. The trace's reader says what is wrong with a file."""
    from ropeway.loadtest.workload.columns import TIMES, plain

    try:
        if path.is_fifo():  # It can be read only once.
            raise click.ClickException("a piped --workload needs --replay, --rate or --clients")
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            cells = re.split(r"[,;|:{\t\n]", file.read(1 << 16))
    except OSError:
        return False
    return any(plain(cell) in TIMES["timestamp"] for cell in cells)
