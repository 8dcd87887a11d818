"""`ropeway status`."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from ropeway.cli.flags.connection import (
    connection_options,
    first_client,
    model_option,
    plain_failures,
    several_models,
    with_chosen_model,
)
from ropeway.cli.terminal.screen import one_line, show

if TYPE_CHECKING:
    from ropeway.client import ModelInfo, Status, WorkerStatus

_COLUMNS = "Worker", "State", "Running", "Waiting", "KV used", "KV tokens", "Preemptions", "Version"
_VERSION_CHARACTERS = 8


@click.command()
@click.option(
    "--json",
    "as_json",
    is_flag=True,
    help="Print one JSON object in place of the table. With several models, its `models` has one for each.",
)
@model_option
@connection_options
def status(as_json: bool, **flags: Any) -> None:
    """Show a server's models, their workers and their load."""
    with plain_failures():
        flags = with_chosen_model(flags)
        with first_client(flags) as client:
            several = () if flags["model"] else several_models(client)
            reports = [(client.model_info(model=name), client.status(model=name)) for name in several or [None]]
        if as_json:
            objects = [asdict(info) | asdict(load) for info, load in reports]
            show(json.dumps({"models": objects} if several else objects[0], indent=2) + "\n")
        else:
            show("\n\n".join(_table(info, load) for info, load in reports) + "\n")


def _table(info: "ModelInfo", load: "Status") -> str:
    summary = (
        f"{one_line(info.model)}, with a context of {info.max_context_tokens:,} tokens\n"
        f"Ready workers: {info.ready_workers}. Requests waiting in the router: {load.waiting}."
    )
    if info.adapters:
        summary += f"\nAdapters: {one_line(', '.join(info.adapters))}"
    parts = [
        summary,
        "\n".join(_versions(load.workers)),
        "\n".join(_lines(load.workers)),
        "\n".join(map(one_line, _notes(load))),
    ]
    return "\n\n".join(filter(None, parts))


def _versions(workers: "Sequence[WorkerStatus]") -> Iterator[str]:
    for fingerprint in dict.fromkeys(worker.fingerprint for worker in workers if worker.fingerprint):
        own = [worker for worker in workers if worker.fingerprint == fingerprint]
        draining = sum(worker.draining for worker in own)
        context = min(worker.max_context_tokens for worker in own)
        yield (
            f"Version {one_line(fingerprint)}: {len(own) - draining} serving, {draining} draining, "
            f"{'exact' if own[0].exact else 'not exact'}, with a context of {context:,} tokens"
        )


def _lines(workers: "Sequence[WorkerStatus]") -> list[str]:
    rows = [_COLUMNS, *map(_row, workers)] if workers else []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(cell.ljust(widths[at]) if at < 2 else cell.rjust(widths[at]) for at, cell in enumerate(row))
        for row in rows
    ]


def _notes(load: "Status") -> Iterator[str]:
    for address, reason in sorted(load.refused_workers.items()):
        yield f"The worker {address} is refused: {reason}."
    for adapter in load.failed_adapters:
        yield f"The adapter {adapter.name} failed on {_name(adapter.worker) or 'the router'}: {adapter.reason}."
    for worker in load.workers:
        for kernel, fallback in sorted(worker.fallbacks.items()):
            name = _name(worker.address)
            yield f"On {name}, {kernel} failed its check, and is replaced by {fallback}, which is slower."


def _name(address: str) -> str:
    return address.rpartition("/")[2]


def _row(worker: "WorkerStatus") -> tuple[str, ...]:
    return (
        one_line(_name(worker.address)),
        "draining" if worker.draining else "serving",
        f"{worker.running}/{worker.max_num_seqs}",
        f"{worker.waiting:,}",
        f"{worker.kv_usage:.0%}",
        f"{worker.kv_cache_tokens:,}",
        f"{worker.preemptions:,}",
        one_line(worker.fingerprint[:_VERSION_CHARACTERS]),
    )
