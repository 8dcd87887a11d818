"""Throughput with several clients, against that of the first contender, which has no speculation.

A machine's speed drifts by more than the differences of interest. So a round is short, every contender answers the
same requests in it, and only ratios within a round are compared.
"""

import asyncio
import math
import random
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from statistics import mean, median
from typing import NamedTuple

import numpy as np

from ropeway.loadtest.benchmarks.speculation.chat import ask, new_tenant
from ropeway.loadtest.benchmarks.speculation.tables import check_same, in_turn, row
from ropeway.loadtest.drivers.http import Http

_TURN_TOKENS = 2048  # Many clients get shorter answers, so that a contender's turn has no more than this.
_MEDIAN_ERROR = math.sqrt(math.pi / 2)  # A median's standard error over a mean's, for normal noise.
_SMALL_DIFFERENCE = 0.02


class _Speeds(NamedTuple):
    """A turn's output tokens per second, in two ways. Each client sends one request, so the batch thins out."""

    mean: float  # By the requests' mean time. It also rises if drafts only let some requests end before the others.
    slowest: float  # By the time of the slowest, which is that of the whole turn.


@dataclass
class _Cell:
    """A row of the table, with each contender's speeds in each round."""

    clients: int
    temperature: float
    max_tokens: int
    speeds: defaultdict[str, list[_Speeds]] = field(default_factory=lambda: defaultdict(list))
    rounds: int = 0
    seconds: float = 0.0

    def ratios(self, baseline: str, *names: str) -> list[tuple[float, float]]:
        """Return the median of the rounds' ratios and its standard error, for each name and way of counting."""
        ratios = np.hstack([np.divide(self.speeds[name], self.speeds[baseline]) for name in names])
        errors = _MEDIAN_ERROR * ratios.std(axis=0, ddof=1) / math.sqrt(self.rounds)
        return list(zip(np.median(ratios, axis=0).tolist(), errors.tolist(), strict=True))

    def doubt(self, names: list[str]) -> float:
        """Rate what more time would tell. That is little where a gain or a loss is already far beyond the error."""
        doubts = [error / max(abs(ratio - 1), _SMALL_DIFFERENCE) for ratio, error in self.ratios(*names)]
        return max(doubts) / self.seconds


async def many_clients(
    contenders: Mapping[str, Http],
    texts: Sequence[str],
    max_tokens: int,
    clients: Sequence[int],
    rounds: int,
    seconds: float,
) -> list[str]:
    """Return a table of ratios of speed. The prompts are cached first, so that prefill hides no loss."""
    for http in contenders.values():
        await asyncio.gather(*(ask(http, new_tenant(), text, 1) for text in texts))
    cells = [
        _Cell(count, temperature, min(max_tokens, max(2, _TURN_TOKENS // count)))
        for count in clients
        for temperature in (0, 1)
    ]
    names = list(contenders)
    requests = _requests(texts)
    deadline = time.perf_counter() + seconds
    for cell in cells:
        for _ in range(rounds):
            await _run_round(contenders, cell, requests)
    while time.perf_counter() < deadline:
        await _run_round(contenders, max(cells, key=lambda cell: cell.doubt(names)), requests)

    ratios = [f"{name}, {way}" for name in names[1:] for way in _Speeds._fields]
    head = ["Clients", "Temperature", "Rounds", f"{names[0]}, tokens/s", *ratios]
    return [row(*head), row(*["--:"] * len(head)), *(_row_of(cell, names) for cell in cells)]


def _requests(texts: Sequence[str]) -> Iterator[tuple[str, str, int]]:
    """Yield a tenant, a prompt and a seed. A tenant has earlier answers as a real one has, but none to that prompt."""
    draw = random.Random(0)
    distinct = list(dict.fromkeys(texts))
    while True:
        tenant = new_tenant()
        for text in draw.sample(distinct, len(distinct)):
            yield tenant, text, draw.getrandbits(31)


async def _run_round(contenders: Mapping[str, Http], cell: _Cell, requests: Iterator[tuple[str, str, int]]) -> None:
    batch = list(islice(requests, cell.clients))
    outputs = []
    for name in in_turn(contenders, cell.rounds):
        http = contenders[name]
        answers = await asyncio.gather(
            *(ask(http, tenant, text, cell.max_tokens, cell.temperature, seed) for tenant, text, seed in batch)
        )
        tokens = sum(answer.tokens for answer in answers)
        times = [answer.seconds for answer in answers]
        cell.speeds[name].append(_Speeds(tokens / mean(times), tokens / max(times)))
        cell.seconds += max(times)
        outputs.append(answers)
    check_same(outputs)
    cell.rounds += 1


def _row_of(cell: _Cell, names: list[str]) -> str:
    speed = median(each.mean for each in cell.speeds[names[0]])
    ratios = [f"{ratio:.3f} ± {error:.3f}" for ratio, error in cell.ratios(*names)]
    return row(f"{cell.clients}", f"{cell.temperature}", f"{cell.rounds}", f"{speed:.1f}", *ratios)
