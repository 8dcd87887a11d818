"""`ropeway benchmark router`."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import click
import uvloop

from ropeway.loadtest.benchmarks.router import scenarios
from ropeway.loadtest.benchmarks.router.rig import QUEUE

_STREAMS = 1000


def _scenarios(streams: int, queue: int) -> dict[str, Callable[[float], Coroutine[Any, Any, dict[str, float]]]]:
    return {
        "first-token": scenarios.first_token,
        "overload": partial(scenarios.overload, tokens=100, queue=queue),
        "overload-short": partial(scenarios.overload, tokens=20, queue=queue),
        "processes": scenarios.processes,
        "streams": partial(scenarios.streams, count=streams),  # Last, since it lowers this process's priority.
    }


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(_scenarios(_STREAMS, QUEUE))))
@click.option("--seconds", type=click.FloatRange(1, 600), default=20, help="Length of each measurement.")
@click.option("--streams", type=click.IntRange(1, 10_000), default=_STREAMS, help="How many, in that scenario.")
@click.option("--queue", type=click.IntRange(1, 10_000), default=QUEUE, help="The router's, in the overload scenarios.")
def main(names: tuple[str, ...], seconds: float, streams: int, queue: int) -> None:
    """Measure a router in front of fake workers."""
    chosen = _scenarios(streams, queue)

    async def run() -> None:
        for name in (name for name in chosen if name in names or not names):
            for figure, value in (await chosen[name](seconds)).items():
                click.echo(f"{name}: {figure}: {value:,.2f}")

    uvloop.run(run())
