"""The two measurements. In each, the contenders take turns, and the first is the one without speculation."""

import asyncio
import inspect
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from itertools import cycle, islice
from statistics import mean, stdev

from ropeway.loadtest.benchmarks.speculation.chat import Answer, ask
from ropeway.loadtest.drivers.http import Http
from ropeway.loadtest.target import TargetError
from ropeway.worker.scheduling import waiting
from ropeway.worker.scheduling.cache import block_pool, host_pool

Prompt = tuple[str, str]  # Its category and its text.
EDIT = "edit"
_EDIT_TOKENS = 1200
_RENAMES = (block_pool, "BlockPool", "PagePool"), (host_pool, "HostPool", "SwapPool"), (waiting, "push", "enqueue")


def edit_prompts() -> list[Prompt]:
    """Ask for some of the project's own source files back, each with one name changed."""
    task = "```python\n{}```\n\nRename `{}` to `{}` in this file. Reply with the whole file, and change nothing else."
    return [(EDIT, task.format(inspect.getsource(module), old, new)) for module, old, new in _RENAMES]


async def one_client(contenders: Mapping[str, Http], prompts: Sequence[Prompt], max_tokens: int) -> AsyncIterator[str]:
    """Yield a table of tokens per second while decoding, by category. The edits do not count towards "all"."""
    answers: defaultdict[str, defaultdict[str, list[Answer]]] = defaultdict(lambda: defaultdict(list))
    for http in contenders.values():
        await ask(http, "Count from 1 to 30, and then do it again.", 64)
    for turn, (category, text) in enumerate(prompts):
        limit = _EDIT_TOKENS if category == EDIT else max_tokens
        own = {name: await ask(contenders[name], text, limit) for name in _in_turn(contenders, turn)}
        _check_same([[own[name]] for name in contenders if name.startswith("ropeway")])
        for group in (category,) if category == EDIT else (category, "all"):
            for name, answer in own.items():
                answers[group][name].append(answer)

    yield _row("Prompts", "Tokens", *contenders)
    yield _row("---", *["--:"] * (1 + len(contenders)))
    for group in sorted(answers, key=lambda group: (group == EDIT, group == "all")):
        speeds = [_decode_speed(answers[group][name]) for name in contenders]
        tokens = sum(answer.tokens for answer in answers[group][next(iter(contenders))])
        yield _row(group, f"{tokens}", *(f"{speed:.1f} ({speed / speeds[0]:.2f})" for speed in speeds))


async def many_clients(
    contenders: Mapping[str, Http], prompts: Sequence[Prompt], max_tokens: int, clients: Sequence[int], rounds: int
) -> AsyncIterator[str]:
    """Yield a table of output tokens per second. The prompts are cached first, so that prefill hides no loss."""
    yield _row("Clients", "Temperature", *contenders)
    yield _row(*["--:"] * (2 + len(contenders)))
    texts = [text for _, text in prompts]
    for http in contenders.values():
        await asyncio.gather(*(ask(http, text, 1) for text in texts))
    for count in clients:
        for temperature in (0, 1):
            speeds = defaultdict(list)
            for turn in range(rounds):
                batch = _spread_over(texts, max(count, 4), turn)
                outputs = []
                for name in _in_turn(contenders, turn):
                    began = time.perf_counter()
                    outputs.append(await _closed_loop(contenders[name], batch, count, max_tokens, temperature))
                    speeds[name].append(sum(answer.tokens for answer in outputs[-1]) / (time.perf_counter() - began))
                _check_same(outputs)
            first = speeds[next(iter(contenders))]
            yield _row(f"{count}", f"{temperature}", *(_against(speeds[name], first) for name in contenders))


async def _closed_loop(http: Http, texts: list[str], clients: int, max_tokens: int, temperature: float) -> list[Answer]:
    room = asyncio.Semaphore(clients)

    async def answer(seed: int, text: str) -> Answer:
        async with room:
            return await ask(http, text, max_tokens, temperature, seed)

    return await asyncio.gather(*(answer(seed, text) for seed, text in enumerate(texts)))


def _spread_over(texts: list[str], count: int, turn: int) -> list[str]:
    """Pick evenly from a file that is sorted by category, starting further on in each turn."""
    step = max(1, len(texts) // count)
    return list(islice(cycle(texts), turn, turn + count * step, step))


def _in_turn(contenders: Mapping[str, Http], turn: int) -> list[str]:
    return list(contenders)[:: -1 if turn % 2 else 1]


def _check_same(outputs: list[list[Answer]]) -> None:
    if len({tuple(answer.text for answer in answers) for answers in outputs}) > 1:
        raise TargetError("speculation changed an answer")


def _decode_speed(answers: list[Answer]) -> float:
    return sum(answer.tokens - 1 for answer in answers) / sum(answer.decode_seconds for answer in answers)


def _against(speeds: list[float], first: list[float]) -> str:
    """Give the mean speed, and the mean and standard error of its ratio to the first contender's in each round."""
    ratios = [speed / other for speed, other in zip(speeds, first, strict=True)]
    ratio = "" if speeds is first else f" ({mean(ratios):.2f} ± {stdev(ratios) / len(ratios) ** 0.5:.2f})"
    return f"{mean(speeds):.1f}{ratio}"


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
