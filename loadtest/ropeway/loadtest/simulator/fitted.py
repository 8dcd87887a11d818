"""Fits an iteration's cost to what a server's workers reported during a saved load test."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ropeway.loadtest.document import FORMAT
from ropeway.loadtest.simulator.errors import SimulationError
from ropeway.loadtest.simulator.machine import BLOCK_TOKENS, Machine, blocks_for, keys_per_token
from ropeway.worker.scheduling.cost import Totals, Work
from ropeway.worker.scheduling.plan import Plan
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.limits import Device, batch_limits, with_pools

_MIN_WINDOWS = 10
_KNEES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384)
_TERMS = ("fixed", "row", "sequence", "pair", "key_read")


class Window(NamedTuple):
    """What one worker did between two samples."""

    work: Work
    iterations: int
    busy_seconds: float


@dataclass(frozen=True)
class FittedCost:
    """A cost that is linear in the work, except that a batch with fewer rows than `knee` costs as if it had that many.

    Such a batch is bound by the time to read the weights.
    """

    rates: tuple[float, ...]  # Seconds for each of `_TERMS`.
    knee: int
    error: float  # The root mean square of the fit's relative errors.

    def seconds(self, plan: Plan) -> float:
        amounts = _terms(plan.work, self.knee)
        return float(sum(rate * amount for rate, amount in zip(self.rates, amounts, strict=True)))


def _terms(work: Iterable[float], knee: int) -> tuple[float, ...]:
    """Return the amount of each of `_TERMS`.

    Decodes and prefill tokens share the terms for rows and pairs, and decodes have further terms of their own. So a run
    with long prompts also tells the fit about large batches.
    """
    sequences, prefill, context, pairs = work
    return 1.0, max(sequences + prefill, knee), sequences, context + pairs, context


def fit(windows: list[Window]) -> FittedCost:
    """Fit the rates for each possible knee, and return the fit with the least error."""
    seconds = np.array([busy / iterations for _, iterations, busy in windows])
    means = [[amount / iterations for amount in work] for work, iterations, _ in windows]
    fits = []
    for knee in _KNEES:
        terms = np.array([_terms(work, knee) for work in means])
        rates, error = _least_squares(terms / seconds[:, None])
        fits.append(FittedCost(tuple(rates.tolist()), knee, error))
    return min(fits, key=lambda each: round(each.error, 4))


def _least_squares(rows: NDArray[np.float64]) -> tuple[NDArray[np.float64], float]:
    """Return the non-negative rates that bring each row closest to 1, and their error.

    There are few enough terms to solve for every subset of them.
    """
    scales = np.maximum(np.linalg.norm(rows, axis=0), 1e-30)
    count = len(scales)
    subsets = [list(subset) for size in range(1, count + 1) for subset in combinations(range(count), size)]
    best_rates = np.zeros(count)
    best_error = np.inf
    for subset in subsets:
        rates = np.zeros(count)
        rates[subset] = np.linalg.lstsq((rows / scales)[:, subset], np.ones(len(rows)))[0] / scales[subset]
        error = float(np.sqrt(np.mean((rows @ rates - 1) ** 2)))
        if rates.min() >= 0 and error < best_error - 1e-9:
            best_rates = rates
            best_error = error
    return best_rates, best_error


def fitted_machine(path: Path, settings: WorkerSettings) -> Machine:
    """Build a machine from a saved run. Any limit that the settings leave open is that of the measured workers."""
    try:
        windows, measured = _read(json.loads(path.read_bytes()))
        slots = int(measured["max_num_seqs"])
        budget = int(measured["max_num_batched_tokens"])
        pool = int(measured["kv_cache_tokens"])
    except OSError as error:
        raise SimulationError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise SimulationError(f"{path} is not a run saved by `ropeway loadtest --json`") from None
    except SimulationError as error:
        raise SimulationError(f"{path}: {error}") from None
    slots = settings.max_num_seqs or slots
    budget = settings.max_num_batched_tokens or max(budget, slots)
    settings = replace(settings, max_num_seqs=slots, max_num_batched_tokens=budget, speculation="off")
    blocks = blocks_for(settings.kv_cache_tokens or pool)
    # A saved run does not tell a block's size, so no limit on bytes applies to the host's pool.
    limits = with_pools(batch_limits(settings, Device("cpu", BLOCK_TOKENS)), settings, blocks, block_bytes=1)
    cost = fit(windows)
    details = {"kind": "fitted", "file": path.name, "windows": len(windows), "error": cost.error, "knee": cost.knee}
    return Machine(
        f"fit of {path.name}",
        limits,
        blocks * BLOCK_TOKENS,
        cost.seconds,
        details | {"seconds": dict(zip(_TERMS, cost.rates, strict=True))},
        largest_batch=max(work.sequences / iterations for work, iterations, _ in windows),
        longest_context=max(keys_per_token(work) for work, _, _ in windows),
    )


def _read(document: dict[str, Any]) -> tuple[list[Window], dict[str, Any]]:
    """Return the windows of the first target that has a timeline, and one sample of its workers."""
    if document["format"] != FORMAT:
        raise ValueError
    for target in document["targets"]:
        steps = [
            (old, new)
            for each in target["rounds"]
            for before, after in pairwise(each.get("timeline", []))
            for old in before["workers"]
            for new in after["workers"]
            if old["instance"] == new["instance"]
        ]
        if not steps:
            continue
        windows = [_window(old["totals"], new["totals"]) for old, new in steps]
        windows = [window for window in windows if window.iterations > 0 and window.busy_seconds > 0]
        if len(windows) < _MIN_WINDOWS:
            raise SimulationError(f"the workers ran in {len(windows)} samples, but a fit needs {_MIN_WINDOWS}")
        return windows, steps[-1][1]
    raise SimulationError("no target has a timeline; only a ropeway server gives one")


def _window(old: dict[str, Any], new: dict[str, Any]) -> Window:
    step = Totals(**{name: new[name] - old[name] for name in ("iterations", "busy_seconds", *Work._fields)})
    work = Work(step.sequences, step.prefill_tokens, step.context_tokens, step.prefill_pairs)
    return Window(work, step.iterations, step.busy_seconds)
