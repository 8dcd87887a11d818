"""A page of Prometheus metrics, written from plain numbers when it is asked for.

prometheus-client's own instruments take a lock for each value, and cannot count one value many times. Both matter when
a value is a token.
"""

import operator
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import PROCESS_COLLECTOR, Metric, generate_latest
from prometheus_client.utils import floatToGoString

_STEPS = 1, 1.5, 2, 3, 5, 7.5
# From a small model's token on a GPU to a long answer on a CPU: 1 ms to 750 s.
SECONDS = tuple(round(step * 10.0**power, 6) for power in range(-3, 3) for step in _STEPS)
COUNTS = tuple(float(1 << power) for power in range(18))


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds, self.counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times


class Page:
    """Names are given without their `ropeway_`. Samples of one name may be added at any time."""

    def __init__(self, of_this_process: bool = True) -> None:
        self._of_this_process = of_this_process  # Whether it has the standard metrics of a process too.
        self._families: dict[str, Metric] = {}

    def gauge(self, name: str, text: str, value: float, **labels: str) -> None:
        self._family(name, text, "gauge").add_sample(f"ropeway_{name}", labels, value)

    def foreign_gauge(self, name: str, text: str, value: float, **labels: str) -> None:
        """Add a gauge whose whole name another program has chosen."""
        self._families.setdefault(name, Metric(name, text, "gauge")).add_sample(name, labels, value)

    def counter(self, name: str, text: str, value: float, **labels: str) -> None:
        self._family(name, text, "counter").add_sample(f"ropeway_{name}_total", labels, value)

    def histogram(self, name: str, text: str, histogram: Histogram, **labels: str) -> None:
        family, counts = self._family(name, text, "histogram"), list(accumulate(histogram.counts))
        for bound, count in zip([*histogram.bounds, float("inf")], counts, strict=True):
            family.add_sample(f"ropeway_{name}_bucket", labels | {"le": floatToGoString(bound)}, count)  # type: ignore[no-untyped-call]
        family.add_sample(f"ropeway_{name}_count", labels, counts[-1])
        family.add_sample(f"ropeway_{name}_sum", labels, histogram.sum)

    def collect(self) -> Iterator[Metric]:
        yield from self._families.values()
        if self._of_this_process:
            yield from PROCESS_COLLECTOR.collect()

    def families(self) -> list[dict[str, Any]]:
        """Return the page as plain data, for `add` in another process."""
        return [
            {"name": each.name, "text": each.documentation, "type": each.type, "samples": [s[:3] for s in each.samples]}
            for each in self.collect()
        ]

    def add(self, families: Iterable[dict[str, Any]]) -> None:
        """Add another page's samples to those with the same name and labels. Of start times, the earliest is kept."""
        for given in families:
            name = given["name"].removeprefix("ropeway_")
            family = self._families.setdefault(name, Metric(given["name"], given["text"], given["type"]))
            places = {(each.name, *each.labels.items()): at for at, each in enumerate(family.samples)}
            combine = min if name == "process_start_time_seconds" else operator.add
            for sample, labels, value in given["samples"]:
                if (at := places.get((sample, *labels.items()))) is None:
                    family.add_sample(sample, labels, value)
                else:
                    family.samples[at] = family.samples[at]._replace(value=combine(family.samples[at].value, value))

    def remove_labelled(self, label: str) -> None:
        """Leave out the series that have this label."""
        families = self._families.items()
        self._families = {name: each for name, each in families if not any(label in s.labels for s in each.samples)}

    def render(self) -> bytes:
        return generate_latest(self)

    def _family(self, name: str, text: str, kind: str) -> Metric:
        if name not in self._families:
            self._families[name] = Metric(f"ropeway_{name}", text, kind)
        return self._families[name]
