"""`ropeway compare`, and how every command that has results saves them."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ropeway.cli.flags.output import FILE, writing

if TYPE_CHECKING:
    from ropeway.loadtest.saved.runs import Results

html_option = click.option("--html", type=FILE, help="Also write a report to this file, as one self-contained page.")


@click.command()
@click.argument("runs", nargs=-1, required=True, type=FILE, metavar="RUN.json...")
@html_option
def compare(runs: tuple[Path, ...], html: Path | None) -> None:
    """Compare saved runs: their figures, the settings in which they differ, and their tokens."""
    from rich.console import Console

    from ropeway.loadtest.saved.runs import SavedRunError, read_results
    from ropeway.loadtest.saved.terminal import to_tables

    try:
        results = read_results(runs)
    except SavedRunError as error:
        raise click.ClickException(str(error)) from None
    if html:
        with writing(html):
            if html.exists() and any(map(html.samefile, runs)):
                raise click.ClickException(f"--html would overwrite the run in {html}")
        _write(html, results)
    console = Console()
    console.print(to_tables(results, console.width))


def save(document: dict[str, Any], json: Path | None, html: Path | None) -> None:
    from ropeway.loadtest.document import to_json

    if json:
        with writing(json):
            json.write_text(to_json(document), encoding="utf-8")
    if html:
        from ropeway.loadtest.saved.runs import results_of

        _write(html, results_of(document))


def _write(path: Path, results: "Results") -> None:
    from ropeway.loadtest.page.render import to_html

    page = to_html(results)
    with writing(path):
        path.write_text(page, encoding="utf-8", errors="replace")  # A file's name need not be Unicode.
