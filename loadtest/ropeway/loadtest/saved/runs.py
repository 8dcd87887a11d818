"""From files and documents to a flat list of runs, each with a label that tells it from the others."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from ropeway.loadtest.saved.schema import Figures, Header, LoadTest, Request, Sweep, Target

MAX_FILE_BYTES = 1_000_000_000
MAX_RUNS = 64
_FORMATS, _VERSION = ("ropeway.loadtest", "ropeway.sweep"), 1

Saved = LoadTest | Sweep


class SavedRunError(Exception):
    """A file cannot be compared. The message is one line."""


@dataclass(frozen=True)
class Run:
    """One target's part of one load test."""

    label: str
    test: LoadTest
    target: Target
    sweep: str | None = None  # Shared by the runs of one target in one sweep.

    @property
    def summary(self) -> Figures:
        return self.target.summary

    @cached_property
    def served(self) -> list[Request]:
        return [request for each in self.target.rounds for request in each.requests if not request.failed]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Everything known of the load and the server, by dotted names such as `load.clients`."""
        server = {"protocol": self.target.protocol, **self.target.server}
        if workers := next((sample.workers for sample in self.target.rounds[0].timeline), None):
            server["workers"] = len(workers)
            for name in ("max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens"):
                server[name] = getattr(workers[0], name)
        test = self.test
        own = {"simulated": test.simulated, "simulation": test.simulation, "ropeway_version": test.ropeway_version}
        return dict([*_flatten(test.settings), *_flatten({"server": server} | own)])


@dataclass(frozen=True)
class Results:
    runs: list[Run]
    conclusions: list[str]  # Of the sweeps among them.


def read_results(paths: Sequence[Path]) -> Results:
    stems = Counter(path.stem for path in paths)
    return _gather([(path.stem if stems[path.stem] == 1 else str(path), _read(path)) for path in paths])


def results_of(document: Mapping[str, Any]) -> Results:
    """Takes a load test's or a sweep's document, as it would be saved."""
    return _gather([("", msgspec.convert(document, Saved))])


def _read(path: Path) -> Saved:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SavedRunError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise SavedRunError(f"{path} is larger than the limit of {MAX_FILE_BYTES:,} bytes")
    data = data.removeprefix(b"\xef\xbb\xbf")
    stranger = f"{path} is not a run saved with --json by ropeway loadtest, simulate or sweep"
    try:
        header = msgspec.json.decode(data, type=Header)
    except (ValueError, RecursionError):
        raise SavedRunError(stranger) from None
    if header.format not in _FORMATS:
        raise SavedRunError(stranger)
    if header.format_version != _VERSION:
        raise SavedRunError(f"{path} has format_version {header.format_version}, but this ropeway reads {_VERSION}")
    try:
        saved: Saved = msgspec.json.decode(data, type=Saved)
    except (ValueError, RecursionError) as error:
        raise SavedRunError(f"{path} is damaged: {error}") from None
    return saved


def _gather(sources: Sequence[tuple[str, Saved]]) -> Results:
    runs, conclusions = [], []
    for name, saved in sources:
        prefix = name if len(sources) > 1 else ""
        if isinstance(saved, LoadTest):
            runs += [Run(_label(saved, target, prefix), saved, target) for target in saved.targets]
            continue
        conclusions += [f"{prefix}: {each}" if prefix else each for each in saved.conclusions]
        for step in saved.steps:
            for target in step.run.targets:
                label = _label(step.run, target, prefix, f"{saved.setting}={step.value}")
                runs.append(Run(label, step.run, target, sweep=_label(step.run, target, prefix, saved.setting)))
    if len(runs) > MAX_RUNS:
        raise SavedRunError(f"these files hold {len(runs)} runs, but the limit is {MAX_RUNS}")
    uses = Counter(run.label for run in runs)
    runs = [replace(run, label=f"{run.label} #{n}") if uses[run.label] > 1 else run for n, run in enumerate(runs, 1)]
    return Results(runs, conclusions)


def _label(test: LoadTest, target: Target, *parts: str) -> str:
    named = [part for part in parts if part]
    if len(test.targets) > 1 or not named:
        named.append(target.name)
    # In the label itself, so that no table, legend or tooltip can show the run without it.
    unmarked = test.simulated and not named[-1].startswith("simulated ")
    return " · ".join(named) + (" (simulated)" if unmarked else "")


def _flatten(settings: Mapping[str, Any], prefix: str = "", depth: int = 4) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict) and depth and name != "tenant_mix":
            yield from _flatten(value, f"{prefix}{name}.", depth - 1)
        else:
            yield prefix + name, value
