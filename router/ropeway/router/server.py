"""Starts and stops a router: it listens, connects to the workers, reports its health and drains."""

import asyncio
import contextlib
import gc
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any

import grpc

from ropeway.health.checks import listen, operations_app, serve_http
from ropeway.router import process_settings
from ropeway.router.api.catalog import Catalog
from ropeway.router.api.grpc_leak import stop_leak
from ropeway.router.api.grpc_open_services import OpenServices
from ropeway.router.api.grpc_receiver import MAX_MESSAGE_BYTES, MAX_MESSAGE_BYTES_WITH_IMAGES, RECEIVING_OPTIONS
from ropeway.router.api.grpc_service import InferenceService
from ropeway.router.api.http.hosts import host_check
from ropeway.router.api.http.keep_alive import end_keep_alive
from ropeway.router.api.http.service import HttpService
from ropeway.router.auth import tls
from ropeway.router.auth.access import Access
from ropeway.router.auth.tenants import Tenants
from ropeway.router.errors import Unavailable
from ropeway.router.metrics import RouterMetrics
from ropeway.router.model_service import ModelService
from ropeway.router.monitoring.request_tracker import RequestTracker
from ropeway.router.processes.board import Board, ModelBoard
from ropeway.router.scheduling.quotas import MAX_LIVE_REQUESTS, Quotas
from ropeway.router.settings import RouterSettings, SecuritySettings, ServedModel
from ropeway.telemetry.logs import phase
from ropeway.telemetry.traces import Traces
from ropeway.telemetry.worker_metrics import WorkerMetrics

_log = logging.getLogger(__name__)
_startup_log = logging.getLogger("ropeway.startup")
_REPORT_SECONDS = 0.05
_REJOIN_SECONDS = 2.0
# A script that waits for `serve` to be ready expects every model, but one that is slow must not hold up the rest.
_OTHER_MODELS_SECONDS = 20.0
_GRPC_OPTIONS = [
    *RECEIVING_OPTIONS,
    # Calls that no handler has seen yet. Past these gRPC drops them unexplained; refusing is admission's job.
    ("grpc.server.max_pending_requests", 20_000),
    ("grpc.server.max_pending_requests_hard_limit", 20_000),
    ("grpc.server_max_unrequested_time_in_server", 300),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.keepalive_time_ms", 60_000),  # Finds callers that vanished without closing.
]


class Router:
    def __init__(
        self,
        models: Sequence[ServedModel],
        settings: RouterSettings,
        access: Access | None = None,
        traces: Traces | None = None,
        board: Board | None = None,
    ) -> None:
        """No two `models` may share a name. Only the `PER_PROCESS_SETTINGS` of `settings` are read.

        With `board`, it is one of several processes that share their ports.
        """
        self._board = board
        self.address = ""
        self.opened = asyncio.Event()  # Set once, when enough workers have first joined.
        self._settings = settings
        self._draining = False
        access = access or Access(settings, SecuritySettings())
        access.set_model_names([name for model in models for name in model.names])
        self._access = access
        self._quotas = Quotas(access.tenants, board, len(models))
        self._tracker = RequestTracker(access, traces, [model.names[0] for model in models])
        self.models = [
            ModelService(
                model,
                self._quotas,
                self._tracker,
                ModelBoard(board, index) if board else None,
                labels={"model": model.names[0]} if len(models) > 1 else {},
            )
            for index, model in enumerate(models)
        ]
        self._catalog = Catalog([model.inference for model in self.models], self._quotas)
        self._http = HttpService(self._catalog, access, self._tracker, settings, self.ready)
        self._metrics = RouterMetrics(self._tracker.metrics, self.models, access, board)

    def ready(self) -> bool:
        """Return whether any model is ready, so that one's outage does not take the others out of a load balancer."""
        return self.opened.is_set() and any(map(self._is_ready, self.models))

    def linked(self, address: str) -> bool:
        return any(model.fleet.has(address) for model in self.models)

    @contextlib.asynccontextmanager
    async def serving(self, own: bool = False, rejoining: bool = False) -> AsyncIterator["asyncio.Future[Any]"]:
        """Serve through the models' workers. On leaving, let the live streams finish.

        With `own`, as under `ropeway serve`, a model is ready only once all its workers have joined, and their
        metrics are exported.
        With `rejoining`, other processes are serving its ports, so it first gives the workers a moment to join.
        Yields a future that raises if a background task fails, since the router would otherwise still look healthy.
        """
        access = self._access
        for model in self.models:
            model.fleet.meters = {address: WorkerMetrics() for address in model.served.workers if own}
        process_settings.raise_open_file_limit(2 * MAX_LIVE_REQUESTS)
        process_settings.reuse_freed_memory()
        process_settings.switch_threads_sooner()
        process_settings.tokenize_on_one_thread()
        process_settings.ignore_warnings_about_images()
        async with contextlib.AsyncExitStack() as stack:
            tasks = [task for model in self.models for task in model.start(access)]
            stack.push_async_callback(_cancel, tasks)
            if rejoining:
                await _until(lambda: all(map(_has_all_workers, self.models)), _REJOIN_SECONDS)
            await self._listen_http(stack)
            server = await self._listen()
            waits_for_all = own and not rejoining
            background = (
                access.watch(self._set_tenants),
                self._metrics.measure_lag(),
                self._metrics.keep_published(),
                self._keep_reporting(own),
                self._open(waits_for_all),
                *(_open_model(model, waits_for_all) for model in self.models),
            )
            tasks += [asyncio.create_task(each) for each in background]
            failure = asyncio.gather(*tasks)
            try:
                yield failure
            finally:
                await self._drain()
                await server.stop(grace=1)  # Short, since an open health Watch would use it all.
                await _cancel(tasks)
                await asyncio.gather(failure, return_exceptions=True)

    def _is_ready(self, model: ModelService) -> bool:
        return not self._draining and model.ready()

    def _set_tenants(self, tenants: Tenants) -> None:
        self._quotas.set_tenants(tenants)
        for model in self.models:
            model.dispatcher.admission.weights_changed()

    async def _keep_reporting(self, own: bool) -> None:
        while self._board:
            linked = [model.fleet.has(address) for model in self.models for address in model.served.workers if own]
            waiting = [model.dispatcher.unplaced() for model in self.models]
            self._board.report(time.monotonic(), waiting, self.opened.is_set(), linked)
            await asyncio.sleep(_REPORT_SECONDS)

    async def _listen_http(self, stack: contextlib.AsyncExitStack) -> None:
        settings, access = self._settings, self._access
        context = tls.http_context(access.certificates) if access.certificates else None
        serve = partial(serve_http, host=settings.host, tls=context, shared=self._board is not None)
        checks = host_check(settings.host, settings.allow_host)

        app = operations_app(lambda: True, self.ready, partial(self._metrics.render, not access.authenticates))
        app.add_routes(self._http.routes())
        end_keep_alive(app, lambda: self._draining)
        if not access.authenticates:
            app.middlewares.extend(checks)
        _startup_log.info("HTTP on %s", await stack.enter_async_context(serve(app, port=settings.http_port)))

        if settings.metrics_port is not None:
            app = operations_app(lambda: True, self.ready, self._metrics.render)
            app.middlewares.extend(checks)  # This port never asks for a key.
            listening = serve(app, port=settings.metrics_port, flag="--metrics-port")
            _startup_log.info("Metrics on %s", await stack.enter_async_context(listening))

    async def _listen(self) -> grpc.aio.Server:
        stop_leak()
        # A lone process must not share its port, or a second server would start there and take half the calls.
        options = [*_GRPC_OPTIONS, ("grpc.so_reuseport", int(self._board is not None))]
        largest = MAX_MESSAGE_BYTES_WITH_IMAGES if self._catalog.reads_images else MAX_MESSAGE_BYTES
        options.append(("grpc.max_receive_message_length", largest))
        if age := self._settings.max_connection_age:
            # Stopping the server would send callers away too, but it cancels the calls that are on their way.
            options.append(("grpc.max_connection_age_ms", math.ceil(1000 * age)))
        with process_settings.batch_scheduled_threads():
            server = grpc.aio.server(options=options)
        access = self._access
        InferenceService(self._catalog, access, self._tracker).add_to(server)
        health = {name: partial(self._is_ready, model) for model in self.models for name in model.served.names}
        OpenServices(self.ready, health).add_to(server)
        credentials = tls.grpc_credentials(access.certificates, access.mutual) if access.certificates else None
        self.address = listen(server, self._settings.host, self._settings.port, credentials)
        await server.start()
        return server

    async def _open(self, waits_for_all: bool) -> None:
        with phase(f"Ready on {self.address}"):
            await _until(lambda: any(model.opened for model in self.models))
            if waits_for_all and len(self.models) > 1:
                await _until(lambda: all(model.opened for model in self.models), _OTHER_MODELS_SECONDS)
            gc.freeze()  # Or each full collection would pause every stream to walk all that was imported.
            self.opened.set()

    async def _drain(self) -> None:
        self._draining = True
        quotas = self._quotas
        await asyncio.sleep(self._settings.drain_delay)  # Load balancers need a moment to see that we are not ready.
        for model in self.models:
            model.dispatcher.closed = True
        if quotas.live:
            _log.info("Waiting up to %g s for %d requests", self._settings.drain_timeout, quotas.live)
        await _until(
            lambda: not (quotas.live or any(model.inference.later_choices for model in self.models)),
            self._settings.drain_timeout,
        )
        error = Unavailable("the server shut down before this request finished", reason="shutdown")
        for model in self.models:
            model.dispatcher.fail_all(error)


def _has_all_workers(model: ModelService) -> bool:
    return len(model.fleet.ready()) >= len(model.served.workers)


async def _open_model(model: ModelService, waits_for_all: bool) -> None:
    await _until(lambda: _has_all_workers(model) if waits_for_all else bool(model.fleet.ready()))
    model.opened = True


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def _until(condition: Callable[[], bool], seconds: float | None = None) -> None:
    """Wait until `condition` holds, or until `seconds` have passed."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():  # noqa: ASYNC110
                await asyncio.sleep(0.02)
