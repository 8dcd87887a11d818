"""Renders a router's /metrics page."""

import asyncio
import itertools
import time
from collections.abc import Mapping, Sequence
from statistics import fmean

from ropeway.router.auth.access import Access
from ropeway.router.model_service import ModelService
from ropeway.router.monitoring.call_metrics import CallMetrics
from ropeway.router.monitoring.gateway_info import ADAPTERS_LABEL, write_gateway_info
from ropeway.router.processes.board import Board
from ropeway.router.processes.shared_pages import SharedPages
from ropeway.telemetry.metrics import SECONDS, Histogram, Page
from ropeway.telemetry.worker_metrics import WAITING

_LAG_PROBE_SECONDS = 0.1
_PUBLISH_SECONDS = 0.5
_LIVE = "Requests that this router has admitted, and not ended."


class RouterMetrics:
    def __init__(
        self, calls: Mapping[str, CallMetrics], models: Sequence[ModelService], access: Access, board: Board | None
    ) -> None:
        self._shared = SharedPages(board) if board else None
        self._calls = calls
        self._models = models
        self._access = access
        self._lag = Histogram(SECONDS[:25])

    async def measure_lag(self) -> None:
        """Keep measuring how late a timer fires, which shows how busy the event loop is."""
        while True:
            due = time.monotonic() + _LAG_PROBE_SECONDS
            await asyncio.sleep(_LAG_PROBE_SECONDS)
            self._lag.observe(max(0.0, time.monotonic() - due))

    async def keep_published(self) -> None:
        """Keep this process's pages fresh for the others, in at most a fiftieth of its time."""
        while self._shared:
            began = time.monotonic()
            self._publish(self._shared)
            await asyncio.sleep(max(_PUBLISH_SECONDS, 50 * (time.monotonic() - began)))

    def render(self, private: bool = True) -> bytes:
        """Only a `private` page names the tenants and adapters, and the models if some tenants may not know of them."""
        if self._shared:
            self._publish(self._shared)
            page = self._shared.merged()
        else:
            page = Page()
            self._write_own(page)
            self._write_common(page)
        if not private:
            page.remove_labelled("tenant")
            page.remove_labelled(ADAPTERS_LABEL)
            if self._access.tenants.hides_models:
                page.remove_labelled("model")
        return page.render()

    def _publish(self, shared: SharedPages) -> None:
        own, common = Page(), Page(of_this_process=False)
        self._write_own(own)
        self._write_common(common)
        shared.publish(own, common)

    def _write_own(self, page: Page) -> None:
        page.histogram("event_loop_lag_seconds", "How late a timer fires in this router.", self._lag)
        for model in self._models:
            dispatcher, labels = model.dispatcher, model.labels
            page.gauge("requests_waiting", WAITING, dispatcher.unplaced(), **labels)
            page.gauge("requests_live", _LIVE, dispatcher.admission.live, **labels)
            page.counter("migrations", "Running streams that left a worker.", dispatcher.migrations, **labels)
            self._calls[model.inference.name].write(page, **labels)
        if without_model := self._calls.get(""):
            without_model.write_outcomes(page, model="")

    def _write_common(self, page: Page) -> None:
        self._access.write(page)
        numbers = itertools.count()
        for model in self._models:
            _write_fleet(page, model)
            for meter in model.fleet.meters.values():
                meter.write(page, worker=str(next(numbers)), **model.labels)


def _write_fleet(page: Page, model: ModelService) -> None:
    workers = model.fleet.statuses()
    waiting = model.dispatcher.unplaced() + (model.board.waiting_elsewhere() if model.board else 0)
    for name, text, value in (
        ("workers_ready", "Workers that this router may send to.", len(model.fleet.ready())),
        ("fleet_requests_running", "Running in all workers.", sum(each.running for each in workers)),
        ("fleet_requests_waiting", "Waiting here or in any worker.", waiting + sum(w.waiting for w in workers)),
        ("fleet_kv_cache_usage_ratio", "The workers' mean.", fmean([each.kv_usage for each in workers] or [0])),
    ):
        page.gauge(name, text, value, **model.labels)
    write_gateway_info(page, model.dispatcher, **model.labels)
