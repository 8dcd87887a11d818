"""Renders a router's /metrics page."""

import asyncio
import time
from statistics import fmean

from ropeway.router.auth.access import Access
from ropeway.router.monitoring.call_metrics import CallMetrics
from ropeway.router.processes.board import Board
from ropeway.router.processes.shared_pages import SharedPages
from ropeway.router.scheduling.dispatcher import Dispatcher
from ropeway.telemetry.metrics import SECONDS, Histogram, Page
from ropeway.telemetry.worker_metrics import WAITING

_LAG_PROBE_SECONDS = 0.1
_PUBLISH_SECONDS = 0.5


class RouterMetrics:
    def __init__(self, calls: CallMetrics, dispatcher: Dispatcher, access: Access, board: Board | None) -> None:
        self._board = board
        self._shared = SharedPages(board) if board else None
        self._calls = calls
        self._dispatcher = dispatcher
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

    def render(self, names_tenants: bool = True) -> bytes:
        if self._shared:
            self._publish(self._shared)
            page = self._shared.merged()
        else:
            page = Page()
            self._write_own(page)
            self._write_common(page)
        if not names_tenants:
            page.remove_labelled("tenant")
        return page.render()

    def _publish(self, shared: SharedPages) -> None:
        own, common = Page(), Page(of_this_process=False)
        self._write_own(own)
        self._write_common(common)
        shared.publish(own, common)

    def _write_own(self, page: Page) -> None:
        dispatcher = self._dispatcher
        page.gauge("requests_waiting", WAITING, dispatcher.unplaced())
        page.gauge("requests_live", "Requests that this router has admitted, and not ended.", dispatcher.admission.live)
        page.counter("migrations", "Running streams that left a worker.", dispatcher.migrations)
        page.histogram("event_loop_lag_seconds", "How late a timer fires in this router.", self._lag)
        self._calls.write(page)

    def _write_common(self, page: Page) -> None:
        fleet = self._dispatcher.fleet
        workers = fleet.statuses()
        waiting = self._dispatcher.unplaced() + (self._board.waiting_elsewhere() if self._board else 0)
        for name, text, value in (
            ("workers_ready", "Workers that this router may send to.", len(fleet.ready())),
            ("fleet_requests_running", "Running in all workers.", sum(each.running for each in workers)),
            ("fleet_requests_waiting", "Waiting here or in any worker.", waiting + sum(w.waiting for w in workers)),
            ("fleet_kv_cache_usage_ratio", "The workers' mean.", fmean([each.kv_usage for each in workers] or [0])),
        ):
            page.gauge(name, text, value)
        self._access.write(page)
        for number, meter in enumerate(fleet.meters.values()):
            meter.write(page, worker=str(number))
