"""`ropeway selftest`."""

from pathlib import Path

import click

from ropeway.cli.flags import DEVICE
from ropeway.cli.output import FILE, writing


@click.command()
@click.option(
    "--json", type=FILE, default="selftest.json", help="Results. The profile goes beside it, as *.profile.txt."
)
@click.option("--device", type=DEVICE, default="auto", help="A GPU runs the full sizes, and a CPU a small form.")
@click.option("--step", multiple=True, help="Run only this step. Repeat it for more.", show_default="all")
@click.option("--time-limit", type=click.IntRange(min=1), default=450, help="Seconds for all the steps together.")
def selftest(json: Path, device: str, step: tuple[str, ...], time_limit: int) -> None:
    """Check and time the kernels and the engine, on random weights."""
    from ropeway.kernels.interface import UnsupportedError
    from ropeway.loadtest.selftest.report import Report
    from ropeway.loadtest.selftest.suite import STEPS, Suite

    if unknown := set(step) - set(STEPS):
        raise click.ClickException(f"--step is {min(unknown)}; the steps are {', '.join(STEPS)}")
    try:
        suite = Suite(device)
    except UnsupportedError as error:
        raise click.ClickException(str(error)) from None
    steps = {name: run for name, run in STEPS.items() if name in step or not step}
    report = Report(suite.environment(), list(steps))

    def save() -> None:
        with writing(json):
            json.write_text(report.to_json(), encoding="utf-8")

    save()
    for name, finding in suite.run(steps, json.resolve().with_suffix(".profile.txt"), time_limit):
        click.echo(report.add(name, finding))
        save()  # At every finding, so that a run that is cut short still leaves its results.
    if not report.passed:
        raise click.ClickException(f"a result was wrong, or a step failed: see {json}")
