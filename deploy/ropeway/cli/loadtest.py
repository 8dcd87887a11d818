"""`ropeway loadtest` and `ropeway workload`."""

import secrets
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from ropeway.cli.flags import COUNT
from ropeway.cli.output import FILE, writing

SEED = click.IntRange(0, 2**32 - 1)
TOKEN_ID = click.IntRange(0, 2**24 - 1)


@click.command(context_settings={"show_default": True})
@click.option(
    "--target",
    multiple=True,
    default=["127.0.0.1:50051"],
    metavar="[NAME=]ADDRESS",
    help="HOST:PORT for ropeway, or http://HOST:PORT for llama.cpp's server. Repeat it to compare servers.",
)
@click.option("--workload", type=FILE, help="CSV of prompt_tokens,output_tokens.", show_default="generated")
@click.option("--rows", type=COUNT, help="Use the workload's first rows.", show_default="all, or 64 generated")
@click.option("--clients", type=click.IntRange(1, 10_000), default=16, help="Requests in flight at once.")
@click.option("--repeats", type=COUNT, default=3, help="Timed rounds for each target.")
@click.option("--seed", type=SEED, help="Seed of the prompts.", show_default="new for each run")
@click.option("--min-token-id", type=TOKEN_ID, default=1000, help="Lowest id in a prompt.")
@click.option("--max-token-id", type=TOKEN_ID, default=29_999, help="Highest id in a prompt.")
@click.option("--timeout", type=click.IntRange(1, 86_400), default=600, help="Seconds that one request may take.")
@click.option("--json", type=FILE, help="Also write the settings and results to this file.")
def loadtest(
    target: tuple[str, ...],
    workload: Path | None,
    rows: int | None,
    clients: int,
    repeats: int,
    seed: int | None,
    min_token_id: int,
    max_token_id: int,
    timeout: int,
    json: Path | None,
) -> None:
    """Measure the throughput and latency of running servers."""
    import uvloop
    from rich.console import Console
    from rich.progress import Progress

    from ropeway.loadtest import report
    from ropeway.loadtest.comparison import Settings, compare
    from ropeway.loadtest.target import Target, TargetError
    from ropeway.loadtest.workload import WorkloadError, generate_workload, read_workload

    if min_token_id >= max_token_id:
        raise click.ClickException(f"--min-token-id is {min_token_id}, but must be below --max-token-id")
    started_at = datetime.now(UTC)
    stderr = Console(stderr=True)
    try:
        targets = [Target.parse(text) for text in target]
        settings = Settings(
            workload=read_workload(workload, rows) if workload else generate_workload(rows or 64),
            clients=clients,
            repeats=repeats,
            # With a fixed default, a second run would find its prompts in the server's prefix cache.
            seed=secrets.randbits(32) if seed is None else seed,
            token_ids=range(min_token_id, max_token_id + 1),
            timeout_seconds=timeout,
        )
        if json:
            _check_writable(json, workload)
        with Progress(console=stderr, disable=not stderr.is_terminal, transient=True, refresh_per_second=2) as progress:
            bar = progress.add_task("Requests", total=len(targets) * repeats * len(settings.workload.rows))
            results = report.results_of(uvloop.run(compare(targets, settings, lambda: progress.advance(bar))))
    except (TargetError, WorkloadError) as error:
        raise click.ClickException(str(error)) from None

    Console().print(report.to_table(results, settings))
    if json:
        with writing(json):
            json.write_text(report.to_json(results, settings, started_at), encoding="utf-8")
    if failed := sum(result.summary.failed_requests for result in results):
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
    from ropeway.loadtest.workload import WorkloadError, generate_workload

    try:
        text = generate_workload(**distribution).to_csv()
    except WorkloadError as error:
        raise click.ClickException(str(error)) from None
    if out:
        with writing(out):
            out.write_text(text, encoding="utf-8")
    else:
        click.echo(text, nl=False)


def _check_writable(path: Path, workload: Path | None) -> None:
    """Fail before a long run rather than after it, and leave any earlier results as they are."""
    with writing(path):
        existed = path.exists()
        if existed and workload and path.samefile(workload):
            raise click.ClickException(f"--json would overwrite the workload, {workload}")
        path.open("a").close()
        if not existed:
            path.resolve().unlink()
