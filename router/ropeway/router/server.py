"""A router's life: listen, connect to the workers, report health, drain."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ropeway.protos import inference_pb2, inference_pb2_grpc
from ropeway.router.admission import Admission
from ropeway.router.dispatcher import Dispatcher
from ropeway.router.errors import StartupError, Unavailable
from ropeway.router.link import Link
from ropeway.router.model_folder import read_model_folder
from ropeway.router.service import InferenceService
from ropeway.router.settings import RouterSettings

_log = logging.getLogger(__name__)
_SERVICE = inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name
_GRPC_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Or a second server on the port would start, and take half the calls.
    ("grpc.max_receive_message_length", 32 << 20),
    # Calls that no handler has seen yet. Past these gRPC drops them unexplained; refusing is admission's job.
    ("grpc.server.max_pending_requests", 20_000),
    ("grpc.server.max_pending_requests_hard_limit", 20_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.keepalive_time_ms", 60_000),  # Finds callers that vanished without closing.
]


class Router:
    def __init__(self, name: str, folder: Path, settings: RouterSettings, random_weights: bool = False) -> None:
        self.address = ""
        self.ready = asyncio.Event()  # Set once, when enough workers have first joined.
        self._settings = settings
        self._fleet_changed = asyncio.Event()
        self._admission = Admission(settings.max_queued_requests)
        self._dispatcher = Dispatcher(settings.queue_timeout, self._fleet_changed.set)
        model = read_model_folder(folder, tokenizer_optional=random_weights)
        self._service = InferenceService(name, model, settings, self._admission, self._dispatcher)
        self._health = health.aio.HealthServicer()

    @contextlib.asynccontextmanager
    async def serving(self, workers: Mapping[str, str], ready_at: int = 1) -> AsyncIterator[None]:
        """Serve through `workers`, given as name and address. On leaving, let the live streams finish."""
        await self._set_health(False)
        server = await self._listen()
        tasks = [asyncio.create_task(Link(*worker, self._dispatcher).run()) for worker in workers.items()]
        tasks.append(asyncio.create_task(self._report_health(ready_at)))
        try:
            yield
        finally:
            await self._drain()
            await server.stop(grace=1)  # Short, since an open health Watch would use it all.
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _listen(self) -> grpc.aio.Server:
        server = grpc.aio.server(options=_GRPC_OPTIONS)
        inference_pb2_grpc.add_InferenceServicer_to_server(self._service, server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection([_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        host = f"[{self._settings.host}]" if ":" in self._settings.host else self._settings.host
        try:
            self.address = f"{host}:{server.add_insecure_port(f'{host}:{self._settings.port}')}"
        except RuntimeError as error:
            raise StartupError(f"cannot listen on {host}:{self._settings.port}: check --host and --port") from error
        await server.start()
        return server

    async def _report_health(self, ready_at: int) -> None:
        while True:
            await self._fleet_changed.wait()
            self._fleet_changed.clear()
            workers = len(self._dispatcher.fleet)
            await self._set_health(workers >= (1 if self.ready.is_set() else ready_at))
            if workers >= ready_at and not self.ready.is_set():
                _log.info("Ready on %s", self.address)
                self.ready.set()

    async def _set_health(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", _SERVICE):
            await self._health.set(service, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def _drain(self) -> None:
        self._admission.draining = True
        await self._health.enter_graceful_shutdown()
        if self._admission.live:
            _log.info("Waiting up to %g s for %d requests", self._settings.drain_timeout, self._admission.live)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain_timeout):
                while self._admission.live:  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
        self._dispatcher.fail_all(Unavailable("the server shut down before this request finished"))
