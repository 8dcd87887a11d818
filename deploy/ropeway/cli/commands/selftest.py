"""`ropeway selftest`."""

from pathlib import Path

import click

from ropeway.cli.flags.output import FILE, writing
from ropeway.cli.flags.settings import DEVICE

_SECONDS_A_PART = 450


@click.command()
@click.option(
    "--json", type=FILE, default="selftest.json", help="Results. The profile goes beside it, as *.profile.txt."
)
@click.option("--device", type=DEVICE, default="auto", help="A GPU runs the full sizes, and a CPU a small form.")
@click.option(
    "--part", type=click.Choice(["correctness", "speed"]), help="Run only the steps of this part.", show_default="both"
)
@click.option("--step", multiple=True, help="Run only this step. Repeat it for more.", show_default="all")
@click.option(
    "--time-limit",
    type=click.IntRange(min=1),
    help="Seconds for all the steps together.",
    show_default=f"{_SECONDS_A_PART} for each part",
)
@click.option(
    "--jobs",
    type=click.IntRange(min=1),
    default=1,
    help="Correctness steps to run at once. Each needs a core, and about 5 GB of a GPU's memory.",
)
def selftest(
    json: Path, device: str, part: str | None, step: tuple[str, ...], time_limit: int | None, jobs: int
) -> None:
    """Check and time the kernels and the engine, on random weights."""
    from ropeway.kernels.interface import UnsupportedError
    from ropeway.loadtest.selftest.report import Report
    from ropeway.loadtest.selftest.suite import PARTS, STEPS, Suite

    offered = PARTS[part] if part else STEPS
    if unknown := set(step) - set(offered):
        which = f"the steps of --part {part}" if part else "the steps"
        raise click.ClickException(f"--step is {min(unknown)}; {which} are {', '.join(offered)}")
    try:
        suite = Suite(device)
    except UnsupportedError as error:
        raise click.ClickException(str(error)) from None
    steps = {name: run for name, run in offered.items() if name in step or not step}
    parts = sum(not steps.keys().isdisjoint(names) for names in PARTS.values())
    seconds = time_limit or _SECONDS_A_PART * parts
    report = Report(suite.environment(), list(steps))

    def save() -> None:
        with writing(json):
            json.write_text(report.to_json(), encoding="utf-8")

    save()
    for name, finding in suite.run(steps, json.resolve().with_suffix(".profile.txt"), seconds, jobs):
        click.echo(report.add(name, finding))
        save()  # At every finding, so that a run that is cut short still leaves its results.
    if not report.passed:
        raise click.ClickException(f"a result was wrong, or a step failed: see {json}")
