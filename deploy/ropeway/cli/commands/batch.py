"""`ropeway batch`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from ropeway.cli.commands.private import served
from ropeway.cli.flags.connection import connection_options, explain, model_option, plain_failures, with_chosen_model
from ropeway.cli.flags.output import FILE
from ropeway.cli.flags.request import check_template_flags, raw_option, request_options, scoring_options
from ropeway.cli.terminal.screen import note
from ropeway.supervision.signals import run_loop


@click.command()
@click.argument("rows", type=FILE)
@click.argument("server_flags", nargs=-1, metavar="[-- FLAGS]")
@click.option("--out", type=FILE, required=True, help="JSON Lines file of results. Rows that it holds are skipped.")
@click.option("--concurrency", type=click.IntRange(1, 4096), default=64, help="Requests in flight at once.")
@click.option(
    "--serve",
    is_flag=True,
    help="Start a private server in place of --target. --model is then a hub id or a folder, and what follows -- is "
    "for `ropeway serve`.",
)
@model_option
@raw_option
@request_options
@scoring_options
@connection_options
def batch(rows: Path, server_flags: tuple[str, ...], out: Path, serve: bool, **flags: Any) -> None:
    """Answer a JSON Lines file of prompts, going on from where an earlier run stopped.

    Each line of ROWS is like {"prompt": "Hello"} or {"messages": [{"role": "user", "content": "Hello"}]}. It may also
    have an "id", and fields such as "model", "max_tokens" or "tools", which outrank the flags. A line like
    {"input": "Hello"} is embedded, and one with "query" and "documents" is reranked.

    ROWS may instead be in OpenAI's batch format, with "custom_id", "url" and "body". The results then are too.
    """
    if server_flags and not serve:
        raise click.UsageError(f"got {server_flags[0]!r} after ROWS, where only flags for --serve may go")
    with plain_failures():
        from ropeway.batch.models import find_models
        from ropeway.batch.results import open_results
        from ropeway.batch.rows import read_rows
        from ropeway.batch.run import Run
        from ropeway.client import RopewayError

        check_template_flags(flags)
        with read_rows(rows, flags) as checked, ExitStack() as stack:
            if checked.columns.note:
                note(checked.columns.note)
            flags = stack.enter_context(served(flags, server_flags)) if serve else with_chosen_model(flags)
            models = find_models(checked, flags)
            # An adapter may have its own template.
            check_template_flags(flags, None if flags["adapter"] else models.default)
            with open_results(out, checked.digests, models) as results:
                earlier = len(results.done)
                total = len(checked.digests)
                run = Run(checked, models, flags, results)

                def summary() -> str:
                    before = f", {earlier:,} of them from an earlier run" if earlier else ""
                    errors = f", and error records for {results.failed:,}" if results.failed else ""
                    return f"{out} has {len(results.done):,} of {total:,} results{before}{errors}."

                try:
                    run_loop(run.all())
                except KeyboardInterrupt:
                    note(f"Interrupted. {summary()} Run it again to go on.")
                    raise click.exceptions.Exit(130) from None
                except RopewayError as error:
                    raise click.ClickException(f"{explain(error)}. {summary()} Run it again to go on.") from None
    if len(results.done) < total:
        raise click.ClickException(
            f"{summary()} Mend the flags, or the rows that failed on the same lines, and run it again."
        )
    note(summary())
