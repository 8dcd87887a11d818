"""The prefill and decode spans of the requests whose routers trace them."""

from dataclasses import dataclass
from typing import Any

from ropeway.telemetry.traces import Traces, nanoseconds
from ropeway.worker.scheduling.plan import Progress
from ropeway.worker.scheduling.sequence import Key


@dataclass(slots=True)
class _Traced:
    parent: dict[str, str]
    span: Any = None  # A preempted request keeps the one that it had.


class Spans:
    def __init__(self, traces: Traces) -> None:
        self._traces = traces
        self._traced: dict[Key, _Traced] = {}
        self._prefilling: set[Key] = set()

    def submitted(self, key: Key, traceparent: str) -> None:
        if traceparent:
            self._traced[key] = _Traced({"traceparent": traceparent})

    def iterated(self, progress: Progress, began: float, ended: float) -> None:
        for key in progress.preempted:
            if (traced := self._traced.get(key)) and traced.span:
                traced.span.add_event("preemption", timestamp=nanoseconds(began))
        for key, cached in progress.started:
            if (traced := self._traced.get(key)) and not traced.span:
                traced.span = self._traces.continue_from(traced.parent, "prefill", began)
                traced.span.set_attribute("ropeway.cached_tokens", cached)
                self._prefilling.add(key)
        for request, *_ in progress.tokens if self._prefilling else ():
            if request.key in self._prefilling:
                self._prefilling.remove(request.key)
                traced = self._traced[request.key]
                traced.span.end(nanoseconds(ended))
                traced.span = self._traces.continue_from(traced.parent, "decode", ended)
        for key in progress.ended:
            self.end(key)

    def end_all(self) -> None:
        for key in list(self._traced):
            self.end(key)

    def end(self, key: Key) -> None:
        self._prefilling.discard(key)
        if (traced := self._traced.pop(key, None)) and traced.span:
            traced.span.end()
