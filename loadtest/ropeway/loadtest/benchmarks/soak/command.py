"""`ropeway benchmark soak`."""

import click

from ropeway.loadtest.benchmarks.soak.run import soak
from ropeway.loadtest.benchmarks.soak.verdict import failures, summary
from ropeway.loadtest.target import TargetError


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[MODEL] [FLAGS OF SERVE]")
@click.option("--minutes", type=click.FloatRange(0.25, 1440), default=10, show_default=True, help="Length of the load.")
def main(arguments: tuple[str, ...], minutes: float) -> None:
    """Soak `ropeway serve` on loopback, and exit with 1 if it leaks or breaks a stream.

    The default MODEL is a tiny one with random weights.
    """
    model = arguments[0] if arguments and not arguments[0].startswith("-") else None
    try:
        seen = soak(model, arguments[1:] if model else arguments, 60 * minutes)
    except TargetError as error:
        raise click.ClickException(str(error)) from None
    found = failures(seen)
    click.echo("\n".join([*summary(seen), *([f"FAILED: {each}" for each in found] or ["Passed"])]))
    raise SystemExit(bool(found))
