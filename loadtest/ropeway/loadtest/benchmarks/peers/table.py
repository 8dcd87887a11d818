"""Measures the cells, with the contenders taking turns, and writes the table."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from statistics import median

from ropeway.loadtest.benchmarks.peers.agent import Agent, Script, read_text, read_tokenizer
from ropeway.loadtest.benchmarks.peers.cells import Contender, Rig, contenders_of, load_of
from ropeway.loadtest.benchmarks.peers.work import Lengths, Run, Score

_HEADER = (
    "| Cell | Contender | Speculates | Output tokens/s | The first ÷ this | Seconds | Between tokens, p99, ms "
    "| Prompt tokens cached | Each round |\n|---|---|---|--:|--:|--:|--:|--:|---|"
)


class _Running:
    """The contenders that have been started. One that the next cell needs too keeps running."""

    def __init__(self) -> None:
        self._started: dict[Contender, tuple[ExitStack, Run]] = {}

    def only(self, contenders: Sequence[Contender]) -> dict[Contender, Run]:
        for contender in set(self._started) - set(contenders):
            stack, _ = self._started.pop(contender)
            stack.close()
        for contender in contenders:
            if contender not in self._started:
                stack = ExitStack()
                self._started[contender] = stack, stack.enter_context(contender.start(*contender.arguments))
        return {contender: self._started[contender][1] for contender in contenders}

    def close(self) -> None:
        self.only([])


def table(cells: Sequence[str], rig: Rig, rounds: int) -> Iterator[str]:
    """Yield lines of Markdown as each cell ends. Each round is also told on standard error as it ends."""
    works = {cell: _rounds(cell, rig, rounds) for cell in cells}  # A fault in any shows before a server starts.
    yield _HEADER
    with closing(_Running()) as running:
        for cell in works:
            runs = running.only(list(contenders_of(cell, rig)))
            scores: dict[Contender, list[Score]] = {contender: [] for contender in runs}
            for number, work in enumerate(works[cell], start=1):
                for contender, run in runs.items():
                    score = run(work)
                    scores[contender].append(score)
                    print(f"{cell}, round {number}, {contender.name}: {_progress(score)}", file=sys.stderr)
            yield from _lines(cell, scores)


def _rounds(cell: str, rig: Rig, rounds: int) -> Sequence[Lengths | Script]:
    load = load_of(cell, rig)
    if isinstance(load, Agent):
        return load.scripts(read_text(rig.text), read_tokenizer(rig.model), rounds)
    return [load] * rounds


def _progress(score: Score) -> str:
    return f"{score.tokens_per_second:.2f} tokens/s in {score.seconds:.1f} s, {score.cached_share:.1%} cached"


def _lines(cell: str, scores: dict[Contender, list[Score]]) -> Iterator[str]:
    speeds = [median(score.tokens_per_second for score in own) for own in scores.values()]
    for (contender, own), speed in zip(scores.items(), speeds, strict=True):
        gaps = [1000 * score.gap_p99 for score in own if score.gap_p99 is not None]
        columns = [
            cell,
            contender.name,
            "yes" if contender.speculates else "no",
            f"{speed:.1f}",
            f"{speeds[0] / speed:.2f}",
            f"{median(score.seconds for score in own):.1f}",
            f"{median(gaps):,.0f}" if gaps else "",
            f"{median(score.cached_share for score in own):.1%}",
            ", ".join(f"{score.tokens_per_second:.1f}" for score in own),
        ]
        yield f"| {' | '.join(columns)} |"
