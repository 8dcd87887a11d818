"""`ropeway benchmark images`."""

import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import click
from PIL import Image

from ropeway.loadtest.benchmarks.images import contenders
from ropeway.loadtest.benchmarks.images.contenders import Answer, Ask, Question
from ropeway.loadtest.benchmarks.images.pictures import drawn_picture, never_seen, read_picture
from ropeway.loadtest.target import TargetError
from ropeway.loadtest.workload import WorkloadError

_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)
_FIRST, _SECOND = "Describe this image.", "Which colour covers most of it?"
_ORACLE, _NEW, _AGAIN = "transformers, a new image", "ropeway, a new image", "ropeway, a second question"
_SETTLE_SECONDS = 0.3  # A library's threads spin for a while after their work, which would slow the next contender.
_HEADER = (
    "| Contender | Prompt tokens | Output tokens | First token, s | Whole answer, s | Each round's answer, s |\n"
    "|---|--:|--:|--:|--:|---|"
)


@click.command(context_settings={"show_default": True})
@click.argument("flags", nargs=-1)
@click.option("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
@click.option("--image", type=_FILE, help="What is asked about.", show_default="a drawing of 1,024 by 768 pixels")
@click.option("--max-tokens", type=click.IntRange(min=1), default=32, help="Of each answer.")
@click.option(
    "--peer-dtype",
    type=click.Choice(["float32", "bfloat16"]),
    default="float32",
    help="The format of transformers. bfloat16 is faster on a processor that has instructions for it.",
)
@click.option("--threads", type=click.IntRange(min=1), default=2, help="For every contender.")
@click.option("--rounds", type=click.IntRange(min=1), default=3)
def main(
    flags: tuple[str, ...], model: str, image: Path | None, max_tokens: int, peer_dtype: str, threads: int, rounds: int
) -> None:
    """Print a table of ropeway over HTTP against transformers, on a CPU. FLAGS, after --, go to ropeway.

    In each round both are asked about an image that is new to them, and ropeway is then asked about it again.
    """
    if not find_spec("transformers"):
        raise click.ClickException("transformers must be installed: pip install '.[benchmark]'")
    try:
        picture = read_picture(image) if image else drawn_picture()
        with (
            contenders.ropeway(model, ["--device=cpu", f"--threads={threads}", *flags]) as ropeway,
            contenders.transformers(model, peer_dtype, threads) as oracle,
        ):
            answers = _take_turns(ropeway, oracle, picture, max_tokens, rounds)
    except (TargetError, WorkloadError) as error:
        raise click.ClickException(str(error)) from None
    click.echo("\n".join([*_table(answers), "", *_findings(answers)]))


def _take_turns(
    ropeway: Ask, oracle: Ask, picture: Image.Image, max_tokens: int, rounds: int
) -> dict[str, list[Answer]]:
    turns = {_ORACLE: (oracle, _FIRST), _NEW: (ropeway, _FIRST), _AGAIN: (ropeway, _SECOND)}
    answers: dict[str, list[Answer]] = {name: [] for name in turns}
    for ask in (ropeway, oracle):
        ask(Question("Hello.", png=None, max_tokens=2))
    for number in range(1, rounds + 1):
        png = never_seen(picture, number)
        for name, (ask, text) in turns.items():
            time.sleep(_SETTLE_SECONDS)
            answer = ask(Question(text, png, max_tokens))
            answers[name].append(answer)
            click.echo(f"Round {number}, {name}, in {answer.seconds:.2f} s: {answer.text!r}", err=True)
    return answers


def _table(answers: dict[str, list[Answer]]) -> Iterator[str]:
    """All but the last column are medians."""
    yield _HEADER
    for name, own in answers.items():
        columns = [
            name,
            f"{median(each.prompt_tokens for each in own):.0f}",
            f"{median(each.output_tokens for each in own):.0f}",
            f"{median(each.first_token_seconds for each in own):.2f}",
            f"{median(each.seconds for each in own):.2f}",
            ", ".join(f"{each.seconds:.2f}" for each in own),
        ]
        yield f"| {' | '.join(columns)} |"


def _findings(answers: dict[str, list[Answer]]) -> Iterator[str]:
    """Each ratio is the median of the rounds' own, since a machine's speed drifts."""
    rounds = list(zip(answers[_ORACLE], answers[_NEW], answers[_AGAIN], strict=True))
    faster = median(theirs.seconds / ours.seconds for theirs, ours, _ in rounds)
    sooner = median(ours.first_token_seconds / again.first_token_seconds for _, ours, again in rounds)
    same = sum(theirs.text.strip() == ours.text.strip() for theirs, ours, _ in rounds)
    yield f"Ropeway answers about a new image {faster:.2f} times as fast as transformers."
    yield f"A second question about it starts {sooner:.1f} times sooner than the first."
    yield f"The two gave the same answer in {same} of {len(rounds)} rounds."
