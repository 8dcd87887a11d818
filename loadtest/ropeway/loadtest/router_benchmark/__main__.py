from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import click
import uvloop

from ropeway.loadtest.router_benchmark import scenarios

_SCENARIOS: dict[str, Callable[[float], Coroutine[Any, Any, dict[str, float]]]] = {
    "first-token": scenarios.first_token,
    "overload": partial(scenarios.overload, tokens=100),
    "overload-short": partial(scenarios.overload, tokens=20),
    "streams": scenarios.streams,  # Last, since it lowers this process's priority.
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(_SCENARIOS)))
@click.option("--seconds", type=click.FloatRange(1, 600), default=20, help="Length of each measurement.")
@click.option("--streams", type=click.IntRange(1, 10_000), default=1000, help="How many, in that scenario.")
def main(names: tuple[str, ...], seconds: float, streams: int) -> None:
    """Measure a router in front of fake workers."""

    chosen = _SCENARIOS | {"streams": partial(scenarios.streams, count=streams)}

    async def run() -> None:
        for name in (name for name in _SCENARIOS if name in names or not names):
            for figure, value in (await chosen[name](seconds)).items():
                click.echo(f"{name}: {figure}: {value:,.2f}")

    uvloop.run(run())


main()
