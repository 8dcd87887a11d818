"""From the command line's choices to a workload: a source of lengths, and then each change made to them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.random import RandomState

from ropeway.loadtest.workload.lengths import generate_workload
from ropeway.loadtest.workload.rows import MAX_TENANTS, MAX_TOKENS, Row, Segment, Workload, WorkloadError, tenant_name
from ropeway.loadtest.workload.trace import read_workload

_STRETCHES = 16


@dataclass(frozen=True)
class Recipe:
    """Each field is the flag of the same name, and a key of the stored JSON."""

    workload: Path | None = None
    rows: int | None = None
    workload_seed: int = 0
    prompt_median: int = 96
    output_median: int = 72
    prompt_max: int | None = None
    output_max: int | None = None
    sigma: float = 0.8
    length_scale: float = 1.0
    long_share: float = 0.0
    long_tokens: int = 2048
    prefix_groups: int = 0
    prefix_tokens: int = 512
    turns: int = 1
    stop_share: float = 0.0
    cancel_share: float = 0.0
    tenant_mix: dict[str, float] = field(default_factory=dict)
    rate: float | None = None
    burstiness: float = 1.0
    replay: bool = False
    time_scale: float = 1.0


@dataclass(frozen=True)
class Sampled(Recipe):
    """Keeps about `sample` of the rows, from all over the source. No flag sets it: a search for a rate does."""

    sample: int = 1


def build_workload(recipe: Recipe) -> Workload:
    _check(recipe)
    source = _source(recipe)
    rows = _sample(source, recipe) if isinstance(recipe, Sampled) else source.rows
    if recipe.turns > 1 and source.shares_prefixes:
        raise WorkloadError(f"--turns needs a workload of plain lengths, but {source.file} has prefixes or turns")
    if rows[0].text is not None and (recipe.long_share or recipe.prefix_groups):
        raise WorkloadError(f"--long-share and --prefix-groups need token ids, but {source.file} holds text")
    steps = (_resize, _lengthen, _share_prefixes, _assign_tenants, _end_early, _converse, _schedule)
    for number, step in enumerate(steps):
        # A stream for each step, so that changing one flag leaves the draws of the others as they were.
        rows = list(step(rows, recipe, RandomState([recipe.workload_seed, number])))
    if (longest := max(max(row.prompt_tokens, row.max_tokens) for row in rows)) > MAX_TOKENS:
        raise WorkloadError(f"these flags make a length of {longest} tokens, but the limit is {MAX_TOKENS}")
    if (tenants := len({row.tenant for row in rows})) > MAX_TENANTS:
        raise WorkloadError(f"the workload has {tenants} tenants, but the limit is {MAX_TENANTS}")
    return Workload(source.file, tuple(rows))


def _check(recipe: Recipe) -> None:
    mistakes = {
        "--replay needs a --workload with timestamps": recipe.replay and not recipe.workload,
        "--replay and --rate both set the arrival times; keep one": recipe.replay and recipe.rate,
        "--time-scale needs --replay": recipe.time_scale != 1 and not recipe.replay,
        "--burstiness needs --rate": recipe.burstiness != 1 and not recipe.rate,
        "--stop-share and --cancel-share add up to more than 1": recipe.stop_share + recipe.cancel_share > 1,
    }
    if mistake := next((text for text, made in mistakes.items() if made), None):
        raise WorkloadError(mistake)


def _source(recipe: Recipe) -> Workload:
    def drawn(rows: int) -> Workload:
        return generate_workload(
            rows,
            seed=recipe.workload_seed,
            prompt_median=recipe.prompt_median,
            output_median=recipe.output_median,
            # The defaults keep their proportion to the medians.
            prompt_max=recipe.prompt_max or min(MAX_TOKENS, recipe.prompt_median * 512 // 96),
            output_max=recipe.output_max or min(MAX_TOKENS, recipe.output_median * 320 // 72),
            sigma=recipe.sigma,
        )

    if recipe.workload is None:
        return drawn(recipe.rows or 64)
    trace = read_workload(recipe.workload, recipe.rows, timed=recipe.replay)
    if trace.rows[0].text is None:
        return trace
    pairs = zip(trace.rows, drawn(len(trace.rows)).rows, strict=True)
    return replace(trace, rows=tuple(replace(row, output_tokens=lengths.output_tokens) for row, lengths in pairs))


def _sample(source: Workload, recipe: Sampled) -> Sequence[Row]:
    """A stretch of whole conversations from each equal part of the source, in order.

    Rows drawn one by one would lose the prefixes that neighbours share, and a shuffle would thin out a heavy spell.
    """
    conversations = source.conversations()
    kept = max(1, len(conversations) * min(recipe.sample, len(source.rows)) // len(source.rows))
    stretches = min(_STRETCHES, kept)
    places = (np.arange(stretches) + RandomState(recipe.workload_seed).random_sample(stretches)) / stretches
    skipped = [round(place * (len(conversations) - kept)) for place in places.tolist()]  # Before each stretch.
    return [source.rows[row] for n in range(kept) for row in conversations[n + skipped[n * stretches // kept]]]


def _resize(rows: Sequence[Row], recipe: Recipe, random: RandomState) -> Iterator[Row]:
    def scaled(tokens: int, longest: int | None = None) -> int:
        tokens = max(1, round(tokens * recipe.length_scale))
        return min(tokens, longest or tokens)

    if recipe.length_scale == 1 and not (recipe.prompt_max or recipe.output_max):
        yield from rows
        return
    for row in rows:
        prompt = row.prompt_tokens if row.text is not None else scaled(row.prompt_tokens, recipe.prompt_max)
        prefix, room = [], prompt
        for segment in row.prefix:
            if tokens := min(scaled(segment.tokens), room):
                prefix.append(Segment(segment.id, tokens))
                room -= tokens
        output = scaled(row.output_tokens, recipe.output_max)
        yield replace(row, prompt_tokens=prompt, output_tokens=output, prefix=tuple(prefix))


def _lengthen(rows: Sequence[Row], recipe: Recipe, random: RandomState) -> Iterator[Row]:
    for row, place in zip(rows, _places(len(rows), random), strict=True):
        yield (
            replace(row, prompt_tokens=max(row.prompt_tokens, recipe.long_tokens)) if place < recipe.long_share else row
        )


def _share_prefixes(rows: Sequence[Row], recipe: Recipe, random: RandomState) -> Iterator[Row]:
    for row, place in zip(rows, _places(len(rows), random), strict=True):
        if recipe.prefix_groups:
            group = Segment(-1 - int(place * recipe.prefix_groups), recipe.prefix_tokens)  # A trace's ids start at 0.
            row = replace(row, prompt_tokens=group.tokens + row.prompt_tokens, prefix=(group, *row.prefix))
        yield row


def _assign_tenants(rows: Sequence[Row], recipe: Recipe, random: RandomState) -> Iterator[Row]:
    names, bounds = list(map(tenant_name, recipe.tenant_mix)), np.cumsum(list(recipe.tenant_mix.values()))
    for row, place in zip(rows, _places(len(rows), random), strict=True):
        yield replace(row, tenant=names[bounds.searchsorted(place * bounds[-1])]) if names else row


def _end_early(rows: Sequence[Row], recipe: Recipe, random: RandomState) -> Iterator[Row]:
    for row, place in zip(rows, _places(len(rows), random), strict=True):
        if place < recipe.cancel_share + recipe.stop_share and row.output_tokens > 1:
            kept, cancels = random.randint(1, row.output_tokens), place < recipe.cancel_share
            row = replace(row, output_tokens=kept, unused_tokens=row.output_tokens - kept, cancels=cancels)
        yield row


def _converse(rows: Sequence[Row], recipe: Recipe, random: RandomState) -> Iterator[Row]:
    """Until here, a row's prompt is only what its own turn adds."""
    before = rows[0]
    for index, row in enumerate(rows):
        if turn := row.turn or index % recipe.turns:
            added = row.prompt_tokens - sum(segment.tokens for segment in row.prefix)
            whole = before.prompt_tokens + before.output_tokens + added
            row = replace(row, turn=turn, prompt_tokens=whole, prefix=before.prefix, tenant=before.tenant, arrival=None)
        yield (before := row)


def _schedule(rows: Sequence[Row], recipe: Recipe, random: RandomState) -> Iterator[Row]:
    now = 0.0
    for index, row in enumerate(rows):
        if recipe.rate:
            # Gamma gaps, whose coefficient of variation is the burstiness. At 1 they are a Poisson process's.
            variance = recipe.burstiness**2
            gap = random.gamma(1 / variance, variance) if variance else 1.0
            now += gap / recipe.rate if index else 0.0
            row = row if row.turn else replace(row, arrival=now)
        elif row.arrival is not None:
            row = replace(row, arrival=row.arrival * recipe.time_scale)
        yield row


def _places(count: int, random: RandomState) -> list[float]:
    """Evenly spaced between 0 and 1, and shuffled, so that a small workload has its shares too."""
    places: list[float] = ((random.permutation(count) + 0.5) / count).tolist()
    return places
