"""`ropeway benchmark peers`."""

import shlex
from pathlib import Path
from typing import Any

import click

from ropeway.loadtest.benchmarks.peers.table import CELLS, HEADER, Rig, measure
from ropeway.loadtest.target import TargetError
from ropeway.loadtest.workload import WorkloadError, generate_workload, read_workload

_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)


@click.command(context_settings={"show_default": True})
@click.argument("cells", nargs=-1, type=click.Choice(list(CELLS)))
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--workload", type=_FILE, help="Lengths of the short prompts.", show_default="generated")
@click.option("--threads", type=click.IntRange(min=1), default=2, help="For every contender.")
@click.option("--rounds", type=click.IntRange(min=1), default=3)
@click.option("--llama-server", type=_FILE, help="llama.cpp's server. Without it, llama.cpp is left out.")
@click.option("--gguf", type=_FILE, help="The model in 16 bits, for llama.cpp and OpenVINO.")
@click.option("--gguf-q8", type=_FILE, help="The model as q8_0.")
@click.option("--gguf-q4", type=_FILE, help="The model as q4_0.")
@click.option("--llama-flags", default="", help="More flags for llama.cpp's server.")
@click.option("--openvino", is_flag=True, help="Include OpenVINO GenAI, which must be installed.")
def main(cells: tuple[str, ...], workload: Path | None, rounds: int, llama_flags: str, **options: Any) -> None:
    """Print a table of ropeway against its peers on a CPU: all CELLS, or those named."""
    try:
        rows = (read_workload(workload) if workload else generate_workload()).rows
        short = [(row.prompt_tokens, row.output_tokens) for row in rows]
        rig = Rig(short=short, llama_flags=tuple(shlex.split(llama_flags)), **options)
        click.echo(HEADER)
        for cell in cells or CELLS:
            click.echo("\n".join(measure(cell, rig, rounds)))
    except (TargetError, WorkloadError) as error:
        raise click.ClickException(str(error)) from None
