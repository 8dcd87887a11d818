"""Starts and stops a router: it listens, connects to the workers, reports its health and drains."""

import asyncio
import contextlib
import gc
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import grpc

from ropeway.health.checks import listen, operations_app, serve_http
from ropeway.protos.link import config_digest
from ropeway.router import process_settings
from ropeway.router.api.adapter_texts import AdapterTexts
from ropeway.router.api.grpc_leak import stop_leak
from ropeway.router.api.grpc_open_services import OpenServices
from ropeway.router.api.grpc_receiver import RECEIVING_OPTIONS
from ropeway.router.api.grpc_service import InferenceService
from ropeway.router.api.http.hosts import host_check
from ropeway.router.api.http.service import HttpService
from ropeway.router.api.inference import Inference
from ropeway.router.auth import tls
from ropeway.router.auth.access import Access
from ropeway.router.errors import Unavailable
from ropeway.router.monitoring.metrics import RouterMetrics
from ropeway.router.monitoring.request_tracker import RequestTracker
from ropeway.router.processes.board import Board
from ropeway.router.scheduling.admission import MAX_LIVE_REQUESTS
from ropeway.router.scheduling.dispatcher import Dispatcher
from ropeway.router.settings import PER_MODEL_SETTINGS, RouterSettings, SecuritySettings, ServedModel
from ropeway.router.text.model_folder import read_model_folder
from ropeway.router.workers.discovery import keep_linked
from ropeway.telemetry.logs import phase
from ropeway.telemetry.traces import Traces
from ropeway.telemetry.worker_metrics import WorkerMetrics

_log = logging.getLogger(__name__)
_startup_log = logging.getLogger("ropeway.startup")
_REPORT_SECONDS = 0.05
_REJOIN_SECONDS = 2.0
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
        """Only the `PER_PROCESS_SETTINGS` of `settings` are read. With `board`, other processes share its ports."""
        (served,) = models
        name, folder, random_weights = served.names[0], served.folder, served.random_weights
        self._workers = served.workers
        self._board = board
        self.address = ""
        self.opened = asyncio.Event()  # Set once, when enough workers have first joined.
        self._settings = settings
        self._draining = False
        access = access or Access(settings, SecuritySettings())
        self._access = access
        settings = replace(settings, **{each: getattr(served.settings, each) for each in PER_MODEL_SETTINGS})
        with phase("Read the tokenizer"):
            model = read_model_folder(folder, tokenizer_optional=random_weights, chat_template=settings.chat_template)
        self._dispatcher = Dispatcher(settings, access.tenants, config_digest(folder), shared=board)
        self.fleet = self._dispatcher.fleet
        self._tracker = RequestTracker(access, traces)
        self._texts = AdapterTexts(folder, model, settings, self.fleet)
        self._inference = Inference(name, self._texts, settings, self._dispatcher, self._tracker, board)
        self._http = HttpService(self._inference, access, self._tracker, settings, self.ready)
        self._metrics = RouterMetrics(self._tracker.metrics, self._dispatcher, access, board)

    def ready(self) -> bool:
        return self.opened.is_set() and not self._draining and bool(self.fleet.ready())

    def linked(self, address: str) -> bool:
        return self.fleet.has(address)

    @contextlib.asynccontextmanager
    async def serving(self, own: bool = False, rejoining: bool = False) -> AsyncIterator["asyncio.Future[Any]"]:
        """Serve through the models' workers. On leaving, let the live streams finish.

        With `own`, as under `ropeway serve`, it is ready only once all have joined, and it exports their metrics.
        With `rejoining`, other processes are serving its ports, so it first gives the workers a moment to join.
        Yields a future that raises if a background task fails, since the router would otherwise still look healthy.
        """
        access = self._access
        workers = self._workers
        self.fleet.meters = {address: WorkerMetrics() for address in workers if own}
        process_settings.raise_open_file_limit(2 * MAX_LIVE_REQUESTS)
        process_settings.reuse_freed_memory()
        process_settings.switch_threads_sooner()
        async with contextlib.AsyncExitStack() as stack:
            tasks = [asyncio.create_task(keep_linked(workers, self.fleet, curve=access.curve))]
            stack.push_async_callback(_cancel, tasks)
            if rejoining:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(_until(lambda: len(self.fleet.ready()) >= len(workers)), _REJOIN_SECONDS)
            await self._listen_http(stack)
            server = await self._listen()
            background = (
                self.fleet.watch(),
                self._texts.follow(),
                access.watch(self._dispatcher.admission.set_tenants),
                self._metrics.measure_lag(),
                self._metrics.keep_published(),
                self._keep_reporting(workers if own else ()),
                self._open(len(workers) if own and not rejoining else 1),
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

    async def _keep_reporting(self, own_workers: Collection[str]) -> None:
        while self._board:
            linked = [self.linked(address) for address in own_workers]
            self._board.report(time.monotonic(), self._dispatcher.unplaced(), self.opened.is_set(), linked)
            await asyncio.sleep(_REPORT_SECONDS)

    async def _listen_http(self, stack: contextlib.AsyncExitStack) -> None:
        settings, access = self._settings, self._access
        context = tls.http_context(access.certificates) if access.certificates else None
        serve = partial(serve_http, host=settings.host, tls=context, shared=self._board is not None)
        checks = host_check(settings.host, settings.allow_host)

        app = operations_app(lambda: True, self.ready, partial(self._metrics.render, not access.authenticates))
        app.add_routes(self._http.routes())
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
        with process_settings.batch_scheduled_threads():
            # A lone process must not share its port, or a second server would start there and take half the calls.
            server = grpc.aio.server(options=[*_GRPC_OPTIONS, ("grpc.so_reuseport", int(self._board is not None))])
        access = self._access
        InferenceService(self._inference, access, self._tracker).add_to(server)
        OpenServices(self.ready).add_to(server)
        credentials = tls.grpc_credentials(access.certificates, access.mutual) if access.certificates else None
        self.address = listen(server, self._settings.host, self._settings.port, credentials)
        await server.start()
        return server

    async def _open(self, workers: int) -> None:
        with phase(f"Ready on {self.address}"):
            await _until(lambda: len(self.fleet.ready()) >= workers)
            gc.freeze()  # Or each full collection would pause every stream to walk all that was imported.
            self.opened.set()

    async def _drain(self) -> None:
        self._draining = True
        admission = self._dispatcher.admission
        await asyncio.sleep(self._settings.drain_delay)  # Load balancers need a moment to see that we are not ready.
        self._dispatcher.closed = True
        if admission.live:
            _log.info("Waiting up to %g s for %d requests", self._settings.drain_timeout, admission.live)
        with contextlib.suppress(TimeoutError):
            idle = _until(lambda: not (admission.live or self._inference.later_choices))
            await asyncio.wait_for(idle, self._settings.drain_timeout)
        self._dispatcher.fail_all(Unavailable("the server shut down before this request finished", reason="shutdown"))


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.02)
