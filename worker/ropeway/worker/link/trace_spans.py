"""Records the prefill and decode spans of the requests that their routers trace."""

from dataclasses import dataclass
from typing import Any

from ropeway.telemetry.traces import Traces, nanoseconds
from ropeway.worker.engine import Report
from ropeway.worker.scheduling.sequence import Key


@dataclass(slots=True)
class _Traced:
    parent: dict[str, str]
    span: Any = None  # The span that is open. It stays open while the request is preempted.


class Spans:
    """A request's prefill span runs from its first chunk to its first token, and its decode span from there on."""

    def __init__(self, traces: Traces) -> None:
        self._traces = traces
        self._traced: dict[Key, _Traced] = {}
        self._prefilling: set[Key] = set()

    def submitted(self, key: Key, traceparent: str) -> None:
        if traceparent:
            self._traced[key] = _Traced({"traceparent": traceparent})

    def iterated(self, report: Report) -> None:
        progress = report.progress
        for key in progress.preempted:
            self._record_preemption(key, report.launched_at)
        for key, cached_tokens in progress.started:
            self._start_prefill(key, cached_tokens, report.launched_at)
        if self._prefilling:
            for key in progress.outputs.keys:
                if key in self._prefilling:
                    self._start_decode(key, report.committed_at)
        for key in progress.ended:
            self.end(key)

    def end(self, key: Key) -> None:
        self._prefilling.discard(key)
        traced = self._traced.pop(key, None)
        if traced and traced.span:
            traced.span.end()

    def end_all(self) -> None:
        for key in list(self._traced):
            self.end(key)

    def _record_preemption(self, key: Key, time: float) -> None:
        traced = self._traced.get(key)
        if traced and traced.span:
            traced.span.add_event("preemption", timestamp=nanoseconds(time))

    def _start_prefill(self, key: Key, cached_tokens: int, time: float) -> None:
        traced = self._traced.get(key)
        if traced and not traced.span:
            traced.span = self._traces.continue_from(traced.parent, "prefill", time)
            traced.span.set_attribute("ropeway.cached_tokens", cached_tokens)
            self._prefilling.add(key)

    def _start_decode(self, key: Key, time: float) -> None:
        self._prefilling.remove(key)
        traced = self._traced[key]
        traced.span.end(nanoseconds(time))
        traced.span = self._traces.continue_from(traced.parent, "decode", time)
