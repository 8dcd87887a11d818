"""`ropeway benchmark features`."""

from pathlib import Path

import click
import uvloop

from ropeway.loadtest.benchmarks.features import scenarios, tiers
from ropeway.loadtest.benchmarks.features.adapters import adapters
from ropeway.loadtest.benchmarks.features.context import context
from ropeway.loadtest.benchmarks.features.floods import floods
from ropeway.loadtest.benchmarks.features.grammars import grammars
from ropeway.loadtest.benchmarks.features.overhead import overhead
from ropeway.loadtest.benchmarks.features.packing import packing
from ropeway.loadtest.benchmarks.features.telemetry import telemetry
from ropeway.loadtest.benchmarks.features.tool_calls import tool_calls
from ropeway.loadtest.benchmarks.features.upgrade import upgrade
from ropeway.loadtest.workload import read_workload

_ON_SERVERS = {
    "prefix": scenarios.prefix,
    "context": context,
    "preemption": scenarios.preemption,
    "target": scenarios.target,
    "telemetry": telemetry,
    "grammars": grammars,
    "floods": floods,
    "adapters": adapters,
    "upgrade": upgrade,
    "ranks": scenarios.ranks,
    "tiers": tiers.tiers,
    **tiers.PARTS,
}


@click.command(context_settings={"show_default": True})
@click.argument("name", type=click.Choice([*_ON_SERVERS, "overhead", "packing", "tool-calls"]))
@click.argument("flags", nargs=-1)
@click.option(
    "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Overhead, adapters and upgrade need a folder."
)
@click.option("--rounds", type=click.IntRange(min=1), default=3)
@click.option("--scale", type=click.FloatRange(0.01, 1), default=1.0, help="Shrinks the prompts, for a quick look.")
@click.option("--workload", type=click.Path(exists=True, path_type=Path), help="Lengths, or tasks for tool-calls.")
@click.option("--pool-tokens", type=click.IntRange(min=16), default=160_000, help="The pool, for packing.")
def main(
    name: str, flags: tuple[str, ...], model: str, rounds: int, scale: float, workload: Path | None, pool_tokens: int
) -> None:
    """Measure one feature. FLAGS, after --, go to every server."""
    if name in _ON_SERVERS:
        figures = uvloop.run(_ON_SERVERS[name](scenarios.Bench(model, flags, rounds, scale)))
    elif workload is None:
        raise click.UsageError(f"{name} needs --workload")
    elif name == "tool-calls":
        figures = uvloop.run(tool_calls(scenarios.Bench(model, flags, rounds, scale), workload.read_bytes()))
    else:
        lengths = [(row.prompt_tokens, row.output_tokens) for row in read_workload(workload).rows]
        figures = packing(lengths, pool_tokens) if name == "packing" else overhead(Path(model), lengths * rounds)
    for figure, value in figures.items():
        click.echo(f"{figure}: {value:,.3f}")
