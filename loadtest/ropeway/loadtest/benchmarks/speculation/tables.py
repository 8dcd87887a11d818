"""One stream's speed. The contenders take turns, and the first is the one without speculation."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from ropeway.loadtest.benchmarks.speculation import edits
from ropeway.loadtest.benchmarks.speculation.chat import Answer, ask, new_tenant
from ropeway.loadtest.drivers.http import Http
from ropeway.loadtest.target import TargetError

_T = TypeVar("_T")
Prompt = tuple[str, str]  # Its category and its text.
_Results = list[tuple[str, dict[str, Answer]]]  # For each prompt, its category and its answers by column.
_EDIT_TOKENS = 1200


async def one_client(contenders: Mapping[str, Http], prompts: Sequence[Prompt], max_tokens: int) -> list[str]:
    """Return a table of tokens per second while decoding, by category. The edits do not count towards "all"."""
    await _warm_up(contenders)
    results: _Results = []
    for turn, (category, text) in enumerate(prompts):
        limit = _EDIT_TOKENS if category == edits.CATEGORY else max_tokens
        answers = {name: await ask(contenders[name], new_tenant(), text, limit) for name in in_turn(contenders, turn)}
        check_same([answers[name]] for name in contenders if name.startswith("ropeway"))
        results.append((category, answers))
    return _table(list(contenders), results)


async def similar_tasks(contenders: Mapping[str, Http], max_tokens: int) -> list[str]:
    """Return the same table for tasks on a file's copy, by a new tenant and by one that has had the file done."""
    await _warm_up(contenders)
    results: _Results = []
    for turn, (category, first, second) in enumerate(edits.similar_pairs()):
        callers = {name: (http, new_tenant()) for name, http in contenders.items()}
        for name, http in list(contenders.items())[1:]:
            tenant = new_tenant()
            await ask(http, tenant, first, max_tokens)
            callers[f"{name}, after a similar task"] = http, tenant
        answers = {name: await ask(*callers[name], second, max_tokens) for name in in_turn(callers, turn)}
        check_same([answer] for answer in answers.values())
        results.append((category, answers))
    return _table(list(callers), results)


def in_turn(contenders: Iterable[_T], turn: int) -> list[_T]:
    return list(contenders)[:: -1 if turn % 2 else 1]


def check_same(outputs: Iterable[list[Answer]]) -> None:
    if len({tuple(answer.text for answer in answers) for answers in outputs}) > 1:
        raise TargetError("speculation changed an answer")


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


async def _warm_up(contenders: Mapping[str, Http]) -> None:
    for http in contenders.values():
        await ask(http, new_tenant(), "Count from 1 to 30, and then do it again.", 64)


def _table(columns: list[str], results: _Results) -> list[str]:
    groups = defaultdict(list)
    for category, answers in results:
        for group in (category,) if category == edits.CATEGORY else (category, "all"):
            groups[group].append(answers)

    lines = [row("Prompts", "Tokens", *columns), row("---", *["--:"] * (1 + len(columns)))]
    for group in sorted(groups, key=lambda group: (group == edits.CATEGORY, group == "all")):
        speeds = [_decode_speed([answers[name] for answers in groups[group]]) for name in columns]
        tokens = sum(answers[columns[0]].tokens for answers in groups[group])
        lines.append(row(group, f"{tokens}", *(f"{speed:.1f} ({speed / speeds[0]:.2f})" for speed in speeds)))
    return lines


def _decode_speed(answers: list[Answer]) -> float:
    return sum(answer.tokens - 1 for answer in answers) / sum(answer.decode_seconds for answer in answers)
