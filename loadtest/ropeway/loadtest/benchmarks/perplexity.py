"""What the quantised formats cost in quality: a model's perplexity on a text, with each of them off and on."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click
from tokenizers import Tokenizer
from torch.nn import functional

from ropeway.kernels.check.batches import Span, ints, make_batch
from ropeway.kernels.interface import BLOCK_TOKENS, UnsupportedError
from ropeway.worker.execution.kv_cache import KVMemory
from ropeway.worker.loading.weights import Safetensors
from ropeway.worker.models.config import read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.backends import choose_kernels
from ropeway.worker.startup.devices import resolve_device

_CHUNK_TOKENS = 256  # Bounds the memory that logits take.


def perplexity(folder: Path, settings: WorkerSettings, ids: Sequence[int], context: int) -> float:
    """Over every token but the first. The text is cut into windows of `context` tokens, each read from nothing."""
    config, kernels = read_config(folder), choose_kernels(settings)
    model, device = Decoder(config, Safetensors(folder), kernels), kernels.device
    context = min(context, config.positions)
    blocks = -(-context // BLOCK_TOKENS)
    caches, table, loss = KVMemory(config, kernels, blocks).layers, ints([list(range(blocks))], device), 0.0
    for origin in range(0, len(ids) - 1, context):
        window = ints(ids[origin : origin + context + 1], device)
        inputs, targets = window[:-1], window[1:].long()
        for start in range(0, len(inputs), _CHUNK_TOKENS):
            end = min(start + _CHUNK_TOKENS, len(inputs))
            batch = make_batch(table, chunks=[Span(0, start, end)])
            batch = replace(batch, token_ids=inputs[start:end], sample_rows=ints(range(end - start), device))
            logits = model.logits(model.forward(batch, caches)).float()
            loss += functional.cross_entropy(logits, targets[start:end], reduction="sum").item()
    return math.exp(loss / (len(ids) - 1))


def formats(plain: WorkerSettings) -> dict[str, WorkerSettings]:
    """By the flags that choose them."""
    caches = ["int8"] if resolve_device(plain.device) == "cpu" else ["int8", "fp8"]
    return {
        **{f"--quantize {format}": replace(plain, quantize=format) for format in ("int8", "fp8", "int4")},
        **{f"--kv-dtype {cache}": replace(plain, kv_dtype=cache) for cache in caches},
        "--quantize int8 --kv-dtype int8": replace(plain, quantize="int8", kv_dtype="int8"),
    }


@click.command()
@click.argument("model_folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("text_file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--context", type=click.IntRange(1), default=1024, show_default=True, help="Tokens in a window.")
@click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
def main(model_folder: Path, text_file: Path, context: int, device: str) -> None:
    """Print a model's perplexity on a text in each quantised format, and its ratio to that with none."""
    tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    tokenizer.no_truncation()
    ids, plain = tokenizer.encode(text_file.read_text(encoding="utf-8")).ids, WorkerSettings(device=device)
    if len(ids) < 2:
        raise click.ClickException(f"{text_file} has {len(ids)} tokens, but a perplexity needs at least 2")
    try:
        baseline = perplexity(model_folder, plain, ids, context)
        click.echo(f"{f'{len(ids):,} tokens, no flags':<32} {baseline:9.4f}")
        for flags, settings in formats(plain).items():
            measured = perplexity(model_folder, settings, ids, context)
            click.echo(f"{flags:<32} {measured:9.4f}  x{measured / baseline:.4f}")
    except UnsupportedError as error:
        raise click.ClickException(str(error)) from error
