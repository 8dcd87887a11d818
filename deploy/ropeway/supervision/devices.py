"""Decides how many workers `ropeway serve` starts, and which GPUs or how many threads each gets."""

import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import click

from ropeway.kernels.driver import driver_cuda_version
from ropeway.kernels.errors import UnsupportedError
from ropeway.supervision.memory_shares import Footprint, Placed, footprint_of, with_memory_shares
from ropeway.worker import host
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.devices import check_driver
from ropeway.worker.startup.host_tier import machine_conflict

_PRINT_GPU_BYTES = (
    "import torch; print(*(torch.cuda.get_device_properties(i).total_memory for i in range(torch.cuda.device_count())))"
)


@dataclass(frozen=True)
class Demand:
    """What a model's flags ask of the machine."""

    name: str
    folder: Path
    settings: WorkerSettings
    workers: int | None


def share_machine(demands: Sequence[Demand]) -> list[list[WorkerSettings]]:
    """Return the settings of each model's workers."""
    if len(demands) == 1:
        workers = spread(demands[0].settings, demands[0].workers)
        if conflict := machine_conflict(workers, host.free_memory()):
            raise click.ClickException(conflict)
        return [workers]
    checked = cache(_checked)  # It warns of an old driver.
    demands = [replace(each, settings=replace(each.settings, device=checked(each.settings.device))) for each in demands]
    gpus = gpu_bytes() if any(each.settings.device != "cpu" for each in demands) else []
    footprints = {each.name: footprint_of(each.name, each.folder, each.settings) for each in demands}
    on_gpus = [each for each in demands if each.settings.device != "cpu" and (gpus or each.settings.device != "auto")]
    placed = _on_gpus(on_gpus, footprints, len(gpus))
    free_cores = host.cores() - sum(each.settings.tensor_parallel_size for each in placed)
    placed += _on_cpu([each for each in demands if each not in on_gpus], footprints, free_cores)
    placed = with_memory_shares(placed, gpus, host.free_memory())
    return [[each.settings for each in placed if each.model == demand.name] for demand in demands]


def spread(settings: WorkerSettings, workers: int | None) -> list[WorkerSettings]:
    """Settings for each worker of a lone model. Each takes the GPUs from its device on, or a share of the CPU."""
    wanted = _checked(settings.device)
    if wanted.startswith("cuda") and (workers or 1) == 1:
        return [replace(settings, device=wanted)]
    gpus = 0 if wanted == "cpu" else len(gpu_bytes())
    if gpus or wanted.startswith("cuda"):
        firsts = _first_gpus(wanted, settings.tensor_parallel_size, workers, gpus)
        return [replace(settings, device=f"cuda:{first}") for first in firsts]
    workers = workers or 1
    threads = settings.threads or max(1, host.cores() // workers)
    memory = settings.cpu_memory_utilization / workers
    return [replace(settings, device="cpu", threads=threads, cpu_memory_utilization=memory)] * workers


def gpu_bytes() -> list[int]:
    """Return each GPU's memory. Another process asks, since torch has no place in a router and takes seconds."""
    if driver_cuda_version() is None:
        return []
    return [int(each) for each in subprocess.check_output([sys.executable, "-P", "-c", _PRINT_GPU_BYTES]).split()]


def _checked(device: str) -> str:
    try:
        return check_driver(device)
    except UnsupportedError as error:
        raise click.ClickException(str(error)) from None


def _first_gpus(device: str, size: int, workers: int | None, gpus: int) -> range:
    """Return the first GPU of each worker, from `device` on. With no number of workers, there are as many as fit."""
    start = int(device.partition(":")[2] or 0)
    firsts = range(start, gpus - size + 1, size)
    if workers and workers > len(firsts):
        needed = "a GPU" if size == 1 else f"{size} GPUs"
        found = f"{max(gpus - start, 0)} from {device} on" if start else gpus
        raise click.ClickException(f"--workers is {workers}, but each needs {needed}, and there are {found}")
    if not firsts:
        raise click.ClickException(f"--tensor-parallel-size is {size}, but there are {gpus} GPUs")
    return firsts[:workers]


def _on_gpus(demands: Sequence[Demand], footprints: dict[str, Footprint], gpus: int) -> list[Placed]:
    """Put each model on the GPUs that it names, or else on the emptiest. Those left over then get further workers."""
    loads = [0.0] * gpus
    placed = []

    def place(demand: Demand, first: int) -> None:
        worker = Placed(demand.name, replace(demand.settings, device=f"cuda:{first}"), footprints[demand.name])
        placed.append(worker)
        for gpu in worker.gpus:
            loads[gpu] += worker.gpu_bytes

    def hardest_first(demand: Demand) -> tuple[bool, int, float]:
        return ":" not in demand.settings.device, -_gpus_needed(demand), -footprints[demand.name].weights

    for demand in sorted(demands, key=hardest_first):
        firsts = _first_gpus_asked(demand, gpus)
        shift = 0 if ":" in demand.settings.device else _emptiest(loads, _gpus_needed(demand))
        for first in firsts:
            place(demand, first + shift)
    growing = [each for each in demands if each.settings.device == "auto" and each.workers is None]
    while growing:
        demand = growing.pop(0)
        size = demand.settings.tensor_parallel_size
        first = _emptiest(loads, size)
        if not any(loads[first : first + size]):
            place(demand, first)
            growing.append(demand)
    return placed


def _first_gpus_asked(demand: Demand, gpus: int) -> range:
    device = demand.settings.device
    size = demand.settings.tensor_parallel_size
    if int(device.partition(":")[2] or 0) >= gpus:
        raise click.ClickException(f"{demand.name}: --device is {device}, but there are {gpus} GPUs")
    try:
        return _first_gpus(device, size, demand.workers, gpus)[: demand.workers or 1]
    except click.ClickException as error:
        raise click.ClickException(f"{demand.name}: {error.message}") from None


def _gpus_needed(demand: Demand) -> int:
    return (demand.workers or 1) * demand.settings.tensor_parallel_size


def _emptiest(loads: Sequence[float], count: int) -> int:
    """Return the first of the `count` adjacent GPUs whose fullest holds the least."""
    runs = [loads[first : first + count] for first in range(len(loads) - count + 1)]
    return runs.index(min(runs, key=lambda run: (max(run), sum(run))))


def _on_cpu(demands: Sequence[Demand], footprints: dict[str, Footprint], cores: int) -> list[Placed]:
    """Workers with no --threads divide the cores that the others leave."""
    workers = [demand for demand in demands for _ in range(demand.workers or 1)]
    chosen = [each.settings.threads for each in workers if each.settings.threads]
    share = max(1, (cores - sum(chosen)) // max(1, len(workers) - len(chosen)))
    settings = [replace(each.settings, device="cpu", threads=each.settings.threads or share) for each in workers]
    return [Placed(each.name, own, footprints[each.name]) for each, own in zip(workers, settings, strict=True)]
