"""`ropeway benchmark embeddings`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from random import Random
from statistics import median

import click
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from ropeway.loadtest.benchmarks.embeddings import libraries, server
from ropeway.loadtest.benchmarks.embeddings.passages import Result, Run, Vectors, read_passages
from ropeway.loadtest.target import TargetError
from ropeway.loadtest.workload import WorkloadError

_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)
_MINI_LM, _MINI_LM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
_ORACLE, _ONNX = "sentence-transformers", "ONNX Runtime"
_SETTLE_SECONDS = 0.3  # A library's threads spin for a while after their work, which would slow the next contender.
_HEADER = (
    "| Contender | Setting | Texts/s | ÷ the faster library | Least cosine | Largest difference | Each round |\n"
    "|---|---|--:|--:|--:|--:|---|"
)


@click.command(context_settings={"show_default": True})
@click.argument("passages", type=_FILE)
@click.argument("flags", nargs=-1)
@click.option("--model", default=_MINI_LM)
@click.option(
    "--onnx",
    type=_FILE,
    help="The model's ONNX graph, whose states are averaged and normalised. Without it, ONNX Runtime is left out.",
    show_default="downloaded for the default model",
)
@click.option("--texts", type=click.IntRange(min=1), default=224, help="In a round. A short file is repeated.")
@click.option("--threads", type=click.IntRange(min=1), default=2, help="For every contender.")
@click.option("--rounds", type=click.IntRange(min=1), default=7)
def main(
    passages: Path, flags: tuple[str, ...], model: str, onnx: Path | None, texts: int, threads: int, rounds: int
) -> None:
    """Print a table of ropeway over HTTP against libraries, on a CPU. FLAGS, after --, go to ropeway.

    PASSAGES has one on each line. In a .jsonl file, each line of each `text` or `prompt` is one.
    """
    needed = ["sentence_transformers", *(["onnx", "onnxruntime"] if onnx or model == _MINI_LM else [])]
    if missing := [name for name in needed if not find_spec(name)]:
        raise click.ClickException(f"{', '.join(missing)} must be installed: pip install '.[benchmark]'")
    try:
        chosen = read_passages(passages, texts)
        if not onnx and model == _MINI_LM:
            onnx = Path(hf_hub_download(*_MINI_LM_ONNX))
        with ExitStack() as stack:
            contenders = _servers(stack, model, ["--device=cpu", f"--threads={threads}", *flags], chosen)
            contenders |= _libraries(stack, model, onnx, chosen, threads)
            results = _take_turns({name: run for name, (_, run) in contenders.items()}, chosen, rounds)
    except (TargetError, WorkloadError) as error:
        raise click.ClickException(str(error)) from None
    click.echo("\n".join(_table({name: setting for name, (setting, _) in contenders.items()}, results)))


def _servers(stack: ExitStack, model: str, flags: list[str], texts: Sequence[str]) -> dict[str, tuple[object, Run]]:
    started: dict[str, tuple[object, Run]] = {}
    for name, more in {"ropeway": [], "ropeway, int8": ["--quantize=int8"]}.items():
        run = stack.enter_context(server.ropeway(model, [*flags, *more]))
        run(texts[: server.TEXTS_PER_REQUEST])
        started[name] = f"{server.TEXTS_PER_REQUEST} in a request, one client", run
    return started


def _libraries(
    stack: ExitStack, model: str, onnx: Path | None, texts: Sequence[str], threads: int
) -> dict[str, tuple[object, Run]]:
    oracle, process = libraries.SentenceTransformers(model), stack.enter_context(libraries.process())
    tokenizer = process.submit(oracle.tokenizer).result()
    lengths = [len(encoding) for encoding in Tokenizer.from_str(tokenizer).encode_batch(list(texts))]
    click.echo(f"{len(texts)} passages of {min(lengths)} to {max(lengths)} tokens, {np.mean(lengths):.0f} on average\n")
    started: dict[str, tuple[object, Run]] = {_ORACLE: libraries.tuned(process, oracle, texts, threads)}
    if onnx:
        process = stack.enter_context(libraries.process())
        started[_ONNX] = libraries.tuned(process, libraries.OnnxRuntime(onnx, tokenizer), texts, threads)
    return started


def _take_turns(runs: dict[str, Run], texts: Sequence[str], rounds: int) -> dict[str, list[Result]]:
    """Each round has an order of its own, so that no contender meets batches for which it has prepared."""
    results: dict[str, list[Result]] = {name: [] for name in runs}
    for number in range(1, rounds + 1):
        shuffled = Random(number).sample(texts, len(texts))
        for name, run in runs.items():
            time.sleep(_SETTLE_SECONDS)
            results[name].append(run(shuffled))
            click.echo(f"Round {number}, {name}: {results[name][-1].texts_per_second:.1f} texts/s", err=True)
    return results


def _table(settings: dict[str, object], results: dict[str, list[Result]]) -> Iterator[str]:
    """Speeds are medians, and vectors are compared with those of sentence-transformers."""
    speeds = {name: median(result.texts_per_second for result in own) for name, own in results.items()}
    to_beat, expected = max(speeds[_ORACLE], speeds.get(_ONNX, 0)), results[_ORACLE][0].vectors
    yield _HEADER
    for name, own in results.items():
        columns = [
            name,
            str(settings[name]),
            f"{speeds[name]:.1f}",
            f"{speeds[name] / to_beat:.2f}",
            f"{_cosines(own[0].vectors, expected).min():.5f}",
            f"{np.abs(own[0].vectors - expected).max():.1e}",
            ", ".join(f"{result.texts_per_second:.1f}" for result in own),
        ]
        yield f"| {' | '.join(columns)} |"


def _cosines(a: Vectors, b: Vectors) -> Vectors:
    return np.asarray((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))
