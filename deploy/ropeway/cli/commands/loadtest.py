"""`ropeway loadtest` and `ropeway workload`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from ropeway.cli.commands.compare import html_option, save
from ropeway.cli.flags.load import SEED, load_settings, measuring_options, plain_errors, workload_options
from ropeway.cli.flags.output import FILE, check_outputs, writing
from ropeway.cli.flags.settings import COUNT


@click.command(context_settings={"show_default": True})
@click.option(
    "--target",
    multiple=True,
    default=["127.0.0.1:50051"],
    metavar="[NAME=]ADDRESS",
    help="HOST:PORT for ropeway, or grpcs://HOST:PORT with TLS; http://HOST:PORT/v1 for an OpenAI-compatible server; "
    "or http://HOST:PORT for llama.cpp's own API. #MODEL after either of the first two chooses a model. "
    "Repeat it to compare servers.",
)
@workload_options
@measuring_options
@click.option("--json", type=FILE, help="Also write the settings and results to this file.")
@html_option
def loadtest(target: tuple[str, ...], json: Path | None, html: Path | None, **values: Any) -> None:
    """Measure the throughput and latency of running servers."""
    from rich.console import Console

    from ropeway.loadtest.comparison import run_loadtest
    from ropeway.loadtest.report import to_table
    from ropeway.loadtest.target import Target

    with plain_errors():
        targets = [Target.parse(text) for text in target]
        settings = load_settings(values)
        check_outputs(values, json=json, html=html)
        with progress_bar(len(targets) * settings.repeats * len(settings.workload.rows)) as advance:
            document = run_loadtest(targets, settings, advance)

    Console().print(to_table(document))
    save(document, json, html)
    if failed := sum(each["summary"]["failed_requests"] for each in document["targets"]):
        raise click.ClickException(f"{failed} of the requests failed, and the figures leave them out")


@click.command(context_settings={"show_default": True})
@click.option("--rows", type=COUNT, default=64, help="Number of requests.")
@click.option("--seed", type=SEED, default=0, help="Seed of the lengths.")
@click.option("--prompt-median", type=COUNT, default=96, help="Median tokens in a prompt.")
@click.option("--output-median", type=COUNT, default=72, help="Median tokens in an output.")
@click.option("--prompt-max", type=COUNT, default=512, help="Longer prompts are clipped to this.")
@click.option("--output-max", type=COUNT, default=320, help="Longer outputs are clipped to this.")
@click.option("--sigma", default=0.8, help="Standard deviation of a length's logarithm; 0 gives fixed lengths.")
@click.option("--out", type=FILE, help="File to write.", show_default="standard output")
def workload(out: Path | None, **distribution: Any) -> None:
    """Write a CSV of log-normal request lengths for `ropeway loadtest`."""
    from ropeway.loadtest.workload import generate_workload

    with plain_errors():
        text = generate_workload(**distribution).to_csv()
    if out:
        with writing(out):
            out.write_text(text, encoding="utf-8")
    else:
        click.echo(text, nl=False)


@contextmanager
def progress_bar(requests: int) -> Iterator[Callable[[], None]]:
    """Gives the function that counts one request."""
    from rich.console import Console
    from rich.progress import Progress

    stderr = Console(stderr=True)
    with Progress(console=stderr, disable=not stderr.is_terminal, transient=True, refresh_per_second=2) as progress:
        bar = progress.add_task("Requests", total=requests)
        yield lambda: progress.advance(bar)
