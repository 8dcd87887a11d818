"""Works around a leak in grpc.aio, of about 100 bytes for each write or read that fails or is cancelled.

Its `execute_batch` frees a batch's memory, and any message received, only after a wait that ends well. So here that
wait always does, and the batch's real outcome goes to the caller by another future. See grpc/grpc#43360.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

_NEWEST_KNOWN = 1, 86  # This relies on private parts of grpcio, so a later version is left as it is.
_execute_batch = cygrpc.execute_batch
_LARGE_BYTES = 1 << 20
_PAUSE_SECONDS = 0.03  # This is long enough for the `Receiver` to look at the heap, and to refuse calls.


def stop_leak() -> None:
    if tuple(int(part) for part in grpc.__version__.split(".")[:2]) <= _NEWEST_KNOWN:
        cygrpc.execute_batch = partial(_start_batch, WeakKeyDictionary())


def _start_batch(copiers: WeakKeyDictionary[Any, "_Copier"], call: Any, operations: Any, loop: Any) -> Any:
    if not isinstance(operations[0], cygrpc.ReceiveMessageOperation):
        return _Batch(call, operations, loop).outcome
    if loop not in copiers:
        copiers[loop] = _Copier()
    return _Read(call, operations, loop, copiers[loop]).outcome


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


class _Read(_Batch):
    """A batch that receives a message. Running the rest of it copies the message, which a `_Copier` schedules."""

    __slots__ = "_copier", "_operation"

    def __init__(self, call: Any, operations: Any, loop: Any, copier: "_Copier") -> None:
        self._copier = copier
        self._operation = operations[0]
        super().__init__(call, operations, loop)

    def set_result(self, result: None) -> None:
        self._copier.add(self._copy)

    def _copy(self) -> int:
        super().set_result(None)
        return len(self._operation.message() or b"")


class _Copier:
    """Copies received messages in the order of their arrival, and lets the event loop run after each large one.

    grpc.aio handles finished batches until none is left. Large messages can arrive faster than they are copied, so
    without the pause nothing else would run until every one of them was in memory.
    """

    def __init__(self) -> None:
        self._copies: deque[Callable[[], int]] = deque()
        self._paused = False

    def add(self, copy: Callable[[], int]) -> None:
        """`copy` returns the size of its message."""
        self._copies.append(copy)
        if not self._paused:
            self._run()

    def _run(self) -> None:
        self._paused = False
        while self._copies and not self._paused:
            size = self._copies.popleft()()
            if size > _LARGE_BYTES:
                self._paused = True
                asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._run)
