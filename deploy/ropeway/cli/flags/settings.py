"""The flags of routers and workers. Their names and defaults are those of the settings classes."""

import math
import os
import re
from collections.abc import Callable, Collection
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import click

from ropeway.router.settings import RouterSettings, SecuritySettings
from ropeway.router.text.markup import TOOL_FORMATS
from ropeway.telemetry.settings import TelemetrySettings
from ropeway.worker.models.split import MAX_RANKS
from ropeway.worker.settings import DEFAULT_KV_DISK_GIB, WorkerSettings

Command = TypeVar("Command", bound=Callable[..., Any])
Settings = TypeVar("Settings", RouterSettings, WorkerSettings, SecuritySettings, TelemetrySettings)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Pattern(click.types.StringParamType):
    def __init__(self, name: str, pattern: str) -> None:
        self.name = name
        self._pattern = pattern

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        value = value if "/" in value else value.lower()  # Only a path has a case.
        if not re.fullmatch(self._pattern, value):
            self.fail(f"{value!r} is not of the form {self.name}", param, ctx)
        return str(value)

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name


class Number(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail(f"{value!r} is not a number", param, ctx)
        return float(number)


class CasedPattern(Pattern):
    """A pattern whose value keeps its case."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        super().convert(value, param, ctx)
        return str(value)


class UnopenedFolder(click.Path):
    """A folder that need not exist. Unlike `click.Path`, this does not look at it, since its file system may hang."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        if not value:
            self.fail("it is empty", param, ctx)
        return Path(os.path.expanduser(value))


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def one_of(*choices: str) -> "click.Choice[str]":
    return click.Choice(choices, case_sensitive=False)


ADDRESS = Pattern("HOST:PORT", r"ipc://.+|(tcp://)?([\w.-]+|\[[0-9a-fA-F:]+\]):[1-9]\d{0,4}")
DEVICE = Pattern("auto|cpu|cuda:N", r"auto|cpu|cuda(:\d+)?")
ORIGIN = Pattern("http[s]://HOST[:PORT]|*", r"\*|[A-Za-z][\w+.-]*://[^\s/]+/?")
PORT = click.IntRange(0, 65535)
COUNT = click.IntRange(min=1)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_ADAPTER = CasedPattern("NAME=FOLDER_OR_HUB_ID", r"[^=]+=.+")
_HOST_NAME = Pattern("NAME", r"([\w.-]+|\[[0-9a-fA-F:]+\])(:\d+)?")
# An endpoint may be compared with the variable that it came from.
_ENDPOINT = CasedPattern("[http[s]://]HOST:PORT", r"(https?://|(?!.*://))[^\s/]+(/\S*)?")
_SHARE = Number(0, 1, min_open=True)
_MAX_GIB = 1 << 20
_SECONDS = Number(0, 86_400, min_open=True)
_SECONDS_OR_ZERO = Number(0, 86_400)

revision_flag = click.option(
    "--revision", metavar="REV", help="Branch, tag or whole commit hash of a hub model.", show_default="main"
)

# For each field: its type, its help, and what a default of None comes to.
_FLAGS: dict[str, tuple[Any, str, str | None]] = {
    "host": (str, "Address to listen on.", None),
    "port": (PORT, "gRPC port; 0 picks a free one.", None),
    "http_port": (PORT, "Port of OpenAI's API under /v1, and of /metrics, /healthz and /readyz.", None),
    "metrics_port": (PORT, "Port of a /metrics with every series. With keys, only it names tenants.", "none"),
    "max_input_tokens": (COUNT, "Longest prompt.", "the context"),
    "max_output_tokens": (COUNT, "Longest output.", "the context"),
    "max_context_tokens": (click.IntRange(min=2), "Longest prompt and output together.", "the model's positions"),
    "max_image_tokens": (COUNT, "Scale an image down if it would have more tokens than this.", "the model's"),
    "allow_image_host": (_HOST_NAME, "Fetch images from this host, or HOST:PORT. Repeat it for more.", None),
    "max_queued_requests": (click.IntRange(min=0), "Requests that may wait.", None),
    "queue_timeout": (_SECONDS, "Seconds that a request may wait to start.", None),
    "max_queued_tokens": (click.IntRange(min=0), "Prompt tokens that may wait.", None),
    "tenants": (_FILE, "TOML file of weights and quotas.", None),
    "priority_ageing": (_SECONDS, "Seconds of waiting after which a class takes turns with those above it.", None),
    "placement": (one_of("cache-aware", "round-robin"), "How a request's worker is chosen.", None),
    "stall_timeout": (_SECONDS, "Seconds without an iteration after which a worker counts as hung.", None),
    "failover_timeout": (_SECONDS_OR_ZERO, "Seconds that streams wait when no worker is left.", None),
    "drain_delay": (_SECONDS_OR_ZERO, "Seconds between turning not ready and refusing new requests.", None),
    "max_connection_age": (_SECONDS, "Seconds after which a gRPC caller must connect anew for new calls.", "no limit"),
    "drain_timeout": (
        _SECONDS_OR_ZERO,
        "Seconds that streams get to finish at shutdown. A worker then keeps only those that cannot move.",
        None,
    ),
    "tool_format": (one_of(*TOOL_FORMATS), "How the model writes tool calls.", "from its chat template"),
    "separate_reasoning": (bool, "Leave a chat's reasoning in its text, with its tags, unless the request asks.", None),
    "chat_template": (_FILE, "Jinja file to use in place of the model's chat template.", None),
    "trust_message_tokens": (bool, "Let special tokens that are spelled out in a message become those tokens.", None),
    "served_model_name": (str, "A name for the model; any other then gets 404. Repeat it for more.", "MODEL"),
    "allow_origin": (ORIGIN, "Let this origin's pages call the HTTP API. Repeat it for more.", None),
    "allow_host": (_HOST_NAME, "With no keys, answer this Host besides loopback's. Repeat it for more.", None),
    "stream_keep_alive": (_SECONDS, "Longest silence on an HTTP stream, in seconds.", "no limit"),
    "device": (DEVICE, "Where the model runs.", None),
    "threads": (click.IntRange(1, 1024), "CPU threads for each worker.", "its share of the cores"),
    "max_num_seqs": (
        click.IntRange(1, 4096),
        "Sequences in an iteration.",
        "64 on a CPU, 256 on a GPU, 512 from 70 GiB",
    ),
    "max_num_batched_tokens": (
        click.IntRange(1, 1 << 17),
        "Tokens in an iteration.",
        "256 on a CPU, or 1024 for an encoder; 8192 on a GPU",
    ),
    "kv_cache_tokens": (COUNT, "Size of each worker's KV cache.", "from free memory"),
    "cpu_memory_utilization": (_SHARE, "Share of free memory for the KV cache on a CPU.", None),
    "gpu_memory_utilization": (_SHARE, "Share of a GPU's memory to fill.", None),
    "host_memory_gib": (
        Number(0, _MAX_GIB, min_open=True),
        "Size each worker's pools as if the host had this much memory, to leave the rest to others.",
        "all, or a share with several models",
    ),
    "gpu_memory_gib": (
        Number(0, _MAX_GIB, min_open=True),
        "The same, for each GPU.",
        "all, or a share of a shared one",
    ),
    "kv_dtype": (one_of("auto", "int8", "fp8"), "Format of the KV cache; auto is 16 bits.", None),
    "quantize": (
        one_of("int8", "int4", "fp8"),
        "Quantise the weights as they load. Those that are so already keep their format.",
        "no",
    ),
    "prefix_cache": (bool, "Compute every prompt in full, and keep no answers to guess from.", None),
    "kv_host_gib": (
        Number(0, _MAX_GIB),
        "Host memory in which each worker keeps blocks that leave its KV cache.",
        "0 on a CPU; a quarter of memory shared among the GPUs, up to 32 each",
    ),
    "kv_disk": (
        UnopenedFolder(file_okay=False),
        "Folder that keeps blocks across restarts. Workers may share it. Blocks hold what users wrote.",
        "none",
    ),
    "kv_disk_gib": (
        Number(0, _MAX_GIB, min_open=True),
        "Size of that folder, for all the workers that share it.",
        str(DEFAULT_KV_DISK_GIB),
    ),
    "preemption": (one_of("recompute", "swap"), "What becomes of a preempted sequence's keys and values.", None),
    "swap_tokens": (COUNT, "Size of the host's pool, with --preemption swap.", "the KV cache's, up to 4 GiB"),
    "target_itl_ms": (Number(0, 60_000, min_open=True), "Keep the gap between tokens under this.", "no target"),
    "batching": (one_of("continuous", "static", "dynamic"), "The last two exist to be compared against.", None),
    "max_batch_delay_ms": (Number(0, 30_000), "Longest wait for a full batch, with --batching dynamic.", None),
    "speculation": (
        one_of("off", "lookup", "mtp", "draft"),
        "Check guesses of the next tokens. lookup takes them from the request's own text and its tenant's earlier "
        "answers, mtp also from the model's multi-token head if it has one, and draft from a small model. No exact "
        "answer changes.",
        "draft with --draft-model, else mtp on a CPU and off on a GPU",
    ),
    "draft_model": (str, "A hub id or folder: the small model for --speculation draft, with MODEL's tokenizer.", None),
    "tensor_parallel_size": (
        click.IntRange(1, MAX_RANKS),
        "GPUs, or processes on a CPU, that share each worker's model. A worker takes the GPUs from --device on.",
        None,
    ),
    "symmetric_memory": (bool, "Among GPUs, use NCCL for small all-reduces too.", None),
    "lora": (_ADAPTER, "A PEFT adapter that requests may choose by NAME. Repeat it for more.", None),
    "lora_file": (_FILE, 'TOML file of more adapters, as NAME = "FOLDER_OR_HUB_ID". Changes need no restart.', None),
    "language_model_only": (bool, "Leave a model's vision tower unloaded, and refuse images.", None),
    "image_cache_tokens": (
        COUNT,
        "Tokens of images whose embeddings are kept, and so the most that one image may have.",
        "4096 on a CPU, where Qwen3.5's images get 1024; 32768 on a GPU",
    ),
    "max_loras": (
        click.IntRange(1, 1024),
        "Adapters in an iteration. The device keeps room for this many of rank 16, and pages the rest in.",
        None,
    ),
    "exact": (bool, "On a GPU, give the same tokens in any batch. A CPU always does.", None),
    "cuda_graphs": (bool, "On a GPU, launch each decode's kernels one by one.", None),
    "kernel_check": (bool, "Serve without checking the kernels first. Use it only if the check itself fails.", None),
    "random_weights": (bool, "Run MODEL's config.json on random weights, to measure speed.", None),
    "tls_cert": (_FILE, "Certificate chain in PEM, for TLS on every port.", None),
    "tls_key": (_FILE, "The certificate's private key, in PEM.", None),
    "tls_client_ca": (_FILE, "Require client certificates signed by one of these.", None),
    "api_keys": (_FILE, "Require one of the keys that `ropeway api-key` has added to this file.", None),
    "curve_keys": (_FILE, "This side's file from `ropeway curve-keys`.", None),
    "insecure": (bool, "Listen beyond loopback without encryption and authentication.", None),
    "log_format": (one_of("auto", "text", "json"), "auto is text on a terminal, and JSON elsewhere.", None),
    "log_level": (one_of("debug", "info", "warning", "error"), "Usage records are at info.", None),
    "usage_log": (bool, "Log no record for each request.", None),
    "otlp_endpoint": (_ENDPOINT, "Send traces there.", "no traces"),
    "otlp_protocol": (one_of("grpc", "http", "http/protobuf"), "The last two are the same.", None),
}


def flags_of(*settings: type[Any], without: Collection[str] = ()) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for field in reversed({field.name: field for each in settings for field in fields(each)}.values()):
            if field.name in without:
                continue
            kind, text, shown = _FLAGS[field.name]
            flag = field.name.replace("_", "-")
            default = field.default
            names = f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}"
            if default is True:  # Its name, in the environment and in files too, is the one that changes something.
                names = f"--no-{flag}/--{flag}"
                default = False
            option = click.option(
                names, type=kind, default=default, help=text, show_default=shown, multiple=default == ()
            )
            command = option(command)
        return command

    return decorate


def settings_from(settings: type[Settings], values: dict[str, Any]) -> Settings:
    """A setting whose flag the command lacks keeps its default."""
    chosen: dict[str, Any] = {
        f.name: not values.get(f"no_{f.name}") if f.default is True else values.get(f.name, f.default)
        for f in fields(settings)
    }
    return settings(**chosen)


def to_arguments(settings: WorkerSettings | TelemetrySettings) -> list[str]:
    arguments = []
    for name, value in vars(settings).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, tuple):
            arguments += [f"--{flag}={each}" for each in value]
        elif value is not None:
            arguments.append(f"--{flag}={value}")
    return arguments
