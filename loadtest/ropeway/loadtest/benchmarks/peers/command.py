"""`ropeway benchmark peers`."""

import shlex
from pathlib import Path
from typing import Any

import click

from ropeway.loadtest.benchmarks.peers.cells import CELLS, Rig
from ropeway.loadtest.benchmarks.peers.table import table
from ropeway.loadtest.target import TargetError
from ropeway.loadtest.workload import WorkloadError, generate_workload, read_workload

_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)


@click.command(context_settings={"show_default": True})
@click.argument("cells", nargs=-1, type=click.Choice(CELLS))
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--workload", type=_FILE, help="Lengths of the short prompts.", show_default="generated")
@click.option("--text", type=_FILE, help="Real text, for agent.", show_default="Python's language reference")
@click.option("--scale", type=click.FloatRange(0.01, 1), default=1.0, help="Shrinks every length, for a quick look.")
@click.option("--threads", type=click.IntRange(min=1), default=2, help="For every contender.")
@click.option("--rounds", type=click.IntRange(min=1), default=3)
@click.option("--llama-server", type=_FILE, help="llama.cpp's server. Without it, llama.cpp is left out.")
@click.option("--gguf", type=_FILE, help="The model in 16 bits, for llama.cpp and OpenVINO.")
@click.option("--gguf-q8", type=_FILE, help="The model as q8_0.")
@click.option("--gguf-q4", type=_FILE, help="The model as q4_0.")
@click.option("--llama-flags", default="", help="More flags for llama.cpp's server.")
@click.option("--vllm", type=_FILE, help="The program `vllm`, built for a CPU. Without it, vLLM is left out.")
@click.option("--vllm-flags", default="", help="More flags for `vllm serve`.")
@click.option("--openvino", is_flag=True, help="Include OpenVINO GenAI, which must be installed.")
def main(cells: tuple[str, ...], workload: Path | None, rounds: int, **options: Any) -> None:
    """Print a table of ropeway against its peers on a CPU: all CELLS, or those named."""
    try:
        rows = (read_workload(workload) if workload else generate_workload()).rows
        short = [(row.prompt_tokens, row.output_tokens) for row in rows]
        for name in ("llama_flags", "vllm_flags"):
            options[name] = tuple(shlex.split(options[name]))
        for line in table(cells or CELLS, Rig(short=short, **options), rounds):
            click.echo(line)
    except (TargetError, WorkloadError) as error:
        raise click.ClickException(str(error)) from None
