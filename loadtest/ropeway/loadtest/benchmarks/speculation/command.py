"""`ropeway benchmark speculation`."""

import json
import shlex
import tempfile
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import click
import uvloop

from ropeway.loadtest.benchmarks.speculation import edits, tables, throughput
from ropeway.loadtest.drivers.contract import RequestFailed
from ropeway.loadtest.drivers.credentials import read_credentials
from ropeway.loadtest.drivers.http import connect_http
from ropeway.loadtest.launch import launched, llama_cpp_served
from ropeway.loadtest.target import TargetError

_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)
# A new tenant then finds its prompts in the prefix cache, though it has no earlier answers.
_ONE_CACHE_GROUP = '[defaults]\ncache-group = "all"\n'


@click.command(context_settings={"show_default": True})
@click.argument("prompts", type=_FILE)
@click.argument("flags", nargs=-1)
@click.option("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
@click.option("--draft-model", help="Include ropeway with this draft model.")
@click.option("--category", multiple=True, help="Keep only these. The edits are `edit`.", show_default="all")
@click.option("--max-tokens", type=click.IntRange(min=2), default=128)
@click.option("--clients", type=click.IntRange(min=1), multiple=True, help="Measure throughput with so many instead.")
@click.option("--rounds", type=click.IntRange(min=2), default=6, help="With --clients, the least for each row.")
@click.option(
    "--seconds",
    type=click.FloatRange(min=0),
    default=0,
    help="With --clients, go on for so long in all, with more rounds for the rows that are most in doubt.",
)
@click.option("--similar", is_flag=True, help="Measure a task that follows a similar one of its tenant instead.")
@click.option("--llama-server", type=_FILE, help="llama.cpp's server.")
@click.option("--gguf", type=_FILE, help="The model in 16 bits, for llama.cpp.")
@click.option("--llama-flags", multiple=True, help="Include llama.cpp with these flags. Repeat it for more settings.")
def main(prompts: Path, flags: tuple[str, ...], category: tuple[str, ...], **options: Any) -> None:
    """Print a table for PROMPTS, JSON Lines with a `category` and a `prompt`. FLAGS, after --, go to ropeway."""
    if sum(bool(options[name]) for name in ("clients", "similar", "llama_flags")) > 1:
        raise click.UsageError("give only one of --clients, --similar and --llama-flags")
    if options["llama_flags"] and not (options["llama_server"] and options["gguf"]):
        raise click.UsageError("--llama-flags needs --llama-server and --gguf")
    try:
        rows = [json.loads(line) for line in prompts.read_bytes().splitlines() if line.strip()]
        every = [(row["category"], row["prompt"]) for row in rows]
    except (ValueError, KeyError, TypeError) as error:
        raise click.ClickException(f"{prompts} needs a category and a prompt on each line: {error}") from None
    every += [] if options["clients"] else [(edits.CATEGORY, text) for text in edits.renames()]
    chosen = [prompt for prompt in every if not category or prompt[0] in category]
    if not chosen:
        raise click.UsageError("no prompt is of those categories")
    try:
        with tempfile.TemporaryDirectory() as folder:
            tenants = Path(folder, "tenants.toml")
            tenants.write_text(_ONE_CACHE_GROUP)
            uvloop.run(_measure(chosen, [f"--tenants={tenants}", *flags], options))
    except (TargetError, RequestFailed) as error:
        raise click.ClickException(str(error)) from None


async def _measure(prompts: Sequence[tables.Prompt], common: list[str], options: dict[str, Any]) -> None:
    variants = {"off": "--speculation=off", "lookup": "--speculation=lookup"}
    if options["draft_model"]:
        variants["draft"] = f"--draft-model={options['draft_model']}"
    async with AsyncExitStack() as stack:
        addresses = {
            f"ropeway, {name}": stack.enter_context(launched(options["model"], [flag, *common])).http_address
            for name, flag in variants.items()
        }
        for flags in options["llama_flags"]:
            server = llama_cpp_served(options["llama_server"], options["gguf"], shlex.split(flags))
            addresses[f"llama.cpp `{flags}`"] = stack.enter_context(server)
        contenders = {
            name: await stack.enter_async_context(connect_http(f"http://{address}", name, read_credentials()))
            for name, address in addresses.items()
        }
        if options["clients"]:
            texts = [text for _, text in prompts]
            lines = await throughput.many_clients(
                contenders, texts, options["max_tokens"], options["clients"], options["rounds"], options["seconds"]
            )
        elif options["similar"]:
            lines = await tables.similar_tasks(contenders, options["max_tokens"])
        else:
            lines = await tables.one_client(contenders, prompts, options["max_tokens"])
        click.echo("\n".join(lines))
