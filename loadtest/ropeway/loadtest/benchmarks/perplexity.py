"""`ropeway benchmark perplexity`: what each quantised format costs in quality, by a real server's scores."""

import math
from collections.abc import Sequence
from pathlib import Path

import click
from tokenizers import Tokenizer

from ropeway.client import Client, RopewayError
from ropeway.kernels.errors import UnsupportedError
from ropeway.loadtest.launch import served
from ropeway.loadtest.target import TargetError
from ropeway.worker.startup.devices import resolve_device


def perplexity(folder: Path, flags: Sequence[str], ids: Sequence[int], context: int) -> float:
    """Serve the model with those flags, and score every token but the first.

    The text is cut into windows, each of which predicts `context` tokens and sees nothing before its own start.
    """
    total = 0.0
    with served(str(folder), ["--workers=1", "--speculation=off", *flags]) as address, Client(address) as client:
        context = min(context, client.model_info().max_input_tokens - 1)
        for start in range(0, len(ids) - 1, context):
            window = ids[start : start + context + 1]
            scores = client.generate(window, max_tokens=0, prompt_logprobs=0).prompt_logprobs
            total += sum(score.logprob for score in scores if score.logprob is not None)
    return math.exp(-total / (len(ids) - 1))


def _formats(device: str) -> list[str]:
    """Return the flags of each format that the device has."""
    weights = [f"--quantize {format}" for format in ("int8", "fp8", "int4")]
    caches = ["--kv-dtype int8"] if device == "cpu" else ["--kv-dtype int8", "--kv-dtype fp8"]
    return [*weights, *caches, "--quantize int8 --kv-dtype int8"]


@click.command()
@click.argument("model_folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("text_file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--context", type=click.IntRange(1), default=1024, show_default=True, help="Tokens in a window.")
@click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
def main(model_folder: Path, text_file: Path, context: int, device: str) -> None:
    """Print a model's perplexity on a text in each quantised format, and its ratio to that with none."""
    ids = _token_ids(model_folder, text_file)
    try:
        device = resolve_device(device)
        baseline = perplexity(model_folder, [f"--device={device}"], ids, context)
        click.echo(f"{f'{len(ids):,} tokens, no flags':<32} {baseline:9.4f}")
        for flags in _formats(device):
            measured = perplexity(model_folder, [f"--device={device}", *flags.split()], ids, context)
            click.echo(f"{flags:<32} {measured:9.4f}  x{measured / baseline:.4f}")
    except (RopewayError, TargetError, UnsupportedError) as error:
        raise click.ClickException(str(error)) from None


def _token_ids(folder: Path, text_file: Path) -> list[int]:
    """Split the text here, since a server limits the size of a request."""
    try:
        text = text_file.read_text(encoding="utf-8")
    except UnicodeDecodeError:
        raise click.ClickException(f"{text_file} is not UTF-8; save the file as that") from None
    if not (folder / "tokenizer.json").is_file():
        raise click.ClickException(f"{folder} has no tokenizer.json")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    ids: list[int] = tokenizer.encode(text).ids
    if len(ids) < 2:
        raise click.ClickException(f"{text_file} has {len(ids)} tokens, but a perplexity needs at least 2")
    return ids
