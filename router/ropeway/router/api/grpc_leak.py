"""Works around a leak in grpc.aio, of about 100 bytes for each write or read that fails or is cancelled.

Its `execute_batch` frees a batch's memory, and any message received, only after a wait that ends well. So here that
wait always does, and the batch's real outcome goes to the caller by another future. See grpc/grpc#43360.
"""

import asyncio
from collections.abc import Generator
from contextlib import suppress
from typing import Any

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

_NEWEST_KNOWN = 1, 86  # This relies on private parts of grpcio, so a later version is left as it is.
_execute_batch = cygrpc.execute_batch


def stop_leak() -> None:
    if tuple(int(part) for part in grpc.__version__.split(".")[:2]) <= _NEWEST_KNOWN:
        cygrpc.execute_batch = lambda call, operations, loop: _Batch(call, operations, loop).outcome


class _Batch:
    """Stands in for the future on which `execute_batch` waits, and runs the rest of it when gRPC's core is done."""

    __slots__ = "_steps", "outcome"

    def __init__(self, call: Any, operations: Any, loop: Any) -> None:
        self.outcome: asyncio.Future[None] = loop.create_future()
        self._steps = _execute_batch(call, operations, loop)
        loop.create_future = lambda: self
        try:
            self._steps.send(None)
        finally:
            del loop.create_future

    def __await__(self) -> Generator[None, None, None]:
        yield

    def cancelled(self) -> bool:
        return False

    def set_result(self, result: None) -> None:
        self._free()
        if not self.outcome.cancelled():
            self.outcome.set_result(result)

    def set_exception(self, error: Exception) -> None:
        self._free()
        if not self.outcome.cancelled():
            self.outcome.set_exception(error)

    def _free(self) -> None:
        with suppress(StopIteration):
            self._steps.send(None)
