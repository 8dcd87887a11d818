"""What a soak saw, and whether that passes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

MAX_GROWTH = {"MiB": 4.0, "descriptors": 2.0}
IDLE_GAUGES = (
    "ropeway_requests_running",
    "ropeway_requests_waiting",
    "ropeway_requests_live",
    "ropeway_kv_cache_usage_ratio",
)
# A run in which one of these never happened has not tested what it claims to.
REQUIRED_EVENTS = (
    "finished",
    "cancelled before a token",
    "left the queue",
    "cancelled mid-stream",
    "disconnected",
    "DEADLINE_EXCEEDED",
    "INVALID_ARGUMENT",
    "RESOURCE_EXHAUSTED",
    "workers killed",
    "migrations",
)
MIN_SAMPLES = 20


@dataclass
class Observations:
    series: dict[tuple[str, str], list[float]] = field(default_factory=dict)  # By process and unit, evenly spaced.
    events: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    gauges: dict[str, float] = field(default_factory=dict)  # After the load, each summed over its labels.


def floors(samples: Sequence[float]) -> tuple[float, float]:
    """The lowest samples of the second quarter and of the last. The first quarter is warm-up.

    A leak raises the floor, whereas open connections and a worker that is up or down only add to it for a while.
    """
    quarter = len(samples) // 4
    return min(samples[quarter : 2 * quarter]), min(samples[-quarter:])


def failures(seen: Observations) -> list[str]:
    found = [f"{fault} (count: {count})" for fault, count in seen.faults.items()]
    for (process, unit), samples in seen.series.items():
        if len(samples) < MIN_SAMPLES:
            found.append(f"{len(samples)} samples of the {process}'s {unit} are too few to judge")
            continue
        before, after = floors(samples)
        if after - before > MAX_GROWTH[unit]:
            found.append(f"the {process} grew by {after - before:.1f} {unit}, and the limit is {MAX_GROWTH[unit]:g}")
    for name in IDLE_GAUGES:
        if seen.gauges.get(name) != 0:
            found.append(f"{name} is {seen.gauges.get(name, 'missing')} with no traffic")
    if missing := [event for event in REQUIRED_EVENTS if not seen.events[event]]:
        found.append(f"the run had none of these, so make it longer: {', '.join(missing)}")
    return found


def summary(seen: Observations) -> list[str]:
    lines = [f"{event}: {count:,}" for event, count in sorted(seen.events.items())]
    for (process, unit), samples in seen.series.items():
        if len(samples) >= MIN_SAMPLES:
            before, after = floors(samples)
            lines.append(
                f"{process} {unit}: {before:.5g} after warm-up, {after:.5g} at the end, {max(samples):.5g} peak"
            )
    return lines + [f"{name}: {value:g}" for name, value in seen.gauges.items()]
