"""The flags of routers and workers. Their names and defaults are those of the two settings classes."""

import math
import re
from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

import click

from ropeway.router.settings import RouterSettings
from ropeway.worker.settings import WorkerSettings

Command = TypeVar("Command", bound=Callable[..., Any])
Settings = TypeVar("Settings", RouterSettings, WorkerSettings)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Pattern(click.types.StringParamType):
    def __init__(self, name: str, pattern: str) -> None:
        self.name, self._pattern = name, pattern

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not re.fullmatch(self._pattern, value):
            self.fail(f"{value!r} is not of the form {self.name}", param, ctx)
        return str(value)

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name


class Number(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not a number", param, ctx)
        return float(number)


ADDRESS = Pattern("HOST:PORT", r"ipc://.+|(tcp://)?([\w.-]+|\[[0-9a-fA-F:]+\]):[1-9]\d{0,4}")
DEVICE = Pattern("auto|cpu|cuda:N", r"auto|cpu|cuda(:\d+)?")
COUNT = click.IntRange(min=1)
_SHARE = Number(0, 1, min_open=True)
_DAY = 86_400

# For each field: its type, its help, and what a default of None comes to.
_FLAGS: dict[str, tuple[Any, str, str | None]] = {
    "host": (str, "Address to listen on.", None),
    "port": (click.IntRange(0, 65535), "gRPC port; 0 picks a free one.", None),
    "max_input_tokens": (COUNT, "Longest prompt.", "the context"),
    "max_output_tokens": (COUNT, "Longest output.", "the context"),
    "max_context_tokens": (COUNT, "Longest prompt and output together.", "the model's positions"),
    "max_queued_requests": (click.IntRange(min=0), "Requests that may wait, beyond the workers' seats.", None),
    "queue_timeout": (Number(0, _DAY, min_open=True), "Seconds that a request may wait to start.", None),
    "drain_timeout": (Number(0, _DAY), "Seconds that streams get to finish at shutdown.", None),
    "device": (DEVICE, "Where the model runs.", None),
    "threads": (click.IntRange(1, 1024), "CPU threads for each worker.", "its share of the cores"),
    "max_num_seqs": (click.IntRange(1, 4096), "Sequences in an iteration.", "64 on a CPU, 256 on a GPU"),
    "max_num_batched_tokens": (click.IntRange(1, 1 << 17), "Tokens in an iteration.", "256 on a CPU, 8192 on a GPU"),
    "kv_cache_tokens": (COUNT, "Size of each worker's KV cache.", "from free memory"),
    "cpu_memory_utilization": (_SHARE, "Share of free memory for the KV cache on a CPU.", None),
    "gpu_memory_utilization": (_SHARE, "Share of a GPU's memory to fill.", None),
    "exact": (bool, "On a GPU, give the same tokens in any batch. A CPU always does.", None),
    "cuda_graphs": (bool, "On a GPU, replay decode iterations as CUDA graphs.", None),
    "random_weights": (bool, "Run MODEL's config.json on random weights, to measure speed.", None),
}


def flags_of(settings: type[Settings]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for field in reversed(fields(settings)):
            kind, text, shown = _FLAGS[field.name]
            flag = field.name.replace("_", "-")
            names = f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}"
            command = click.option(names, type=kind, default=field.default, help=text, show_default=shown)(command)
        return command

    return decorate


def settings_from(settings: type[Settings], values: dict[str, Any]) -> Settings:
    return settings(**{field.name: values[field.name] for field in fields(settings)})


def to_arguments(settings: WorkerSettings) -> list[str]:
    arguments = []
    for name, value in vars(settings).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            arguments.append(f"--{flag}={value}")
    return arguments
