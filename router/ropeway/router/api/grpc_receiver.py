"""Receives gRPC messages a few at a time, because a message's size is not known until all of it is in memory."""

import asyncio
from collections import Counter, deque
from typing import Any, TypeAlias

import grpc

from ropeway.router.api.held_bytes import HeldBytes, Holding
from ropeway.router.errors import Overloaded

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_WINDOW_BYTES = 128 << 10
# Copying and parsing a message holds the GIL throughout, so a tenant's large messages are spaced out to this rate.
_LARGE_BYTES = 1 << 20
_BYTES_A_SECOND = 32 << 20
RECEIVING_OPTIONS = [
    ("grpc.max_receive_message_length", 32 << 20),
    # A caller can send this much of a message that is not being read. Probing would raise it to megabytes.
    ("grpc.http2.lookahead_bytes", _WINDOW_BYTES),
    ("grpc.http2.bdp_probe", 0),
]


class Receiver:
    """Up to `shared_reads` messages arrive at once, or `max_reads` with those of tenants that have no other arriving.

    The rest wait with their callers, and tenants take turns. A message that has had `patience` seconds, and keeps
    another waiting, is given up.
    """

    def __init__(self, held: HeldBytes, shared_reads: int, max_reads: int, patience: float) -> None:
        self._held = held
        self._shared_reads = shared_reads
        self._max_reads = max_reads
        self._patience = patience
        self._reading: Counter[str] = Counter()  # By tenant.
        self._next_large: dict[str, float] = {}  # By tenant, the time before which its next large message must wait.
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}  # The tenant whose turn is next comes first.

    async def read(self, context: Context, tenant: str) -> bytes | None:
        """Return a call's next message, or None if it has no more. Raise Overloaded if there is no room for it."""
        loop = asyncio.get_running_loop()
        if self._may_read(tenant):
            self._reading[tenant] += 1
        else:
            await self._wait(tenant)
        due = 0.0
        try:
            message = await self._receive(context, tenant)
            if message and len(message) > _LARGE_BYTES:
                due = self._time_for(tenant, len(message), loop.time())
                await asyncio.sleep(due - loop.time())
            return message
        finally:
            if due > loop.time():  # A caller that leaves during the wait does not free its turn any sooner.
                loop.call_at(due, self._end_read, tenant)
            else:
                self._end_read(tenant)

    async def _receive(self, context: Context, tenant: str) -> bytes | None:
        loop = asyncio.get_running_loop()
        watchdog: asyncio.TimerHandle

        def watch() -> None:
            nonlocal watchdog
            if tenant in self._waiting or (self._waiting and self._reading.total() == self._max_reads):
                timeout.reschedule(0)
            else:
                watchdog = loop.call_later(self._patience / 4, watch)

        watchdog = loop.call_later(self._patience, watch)
        try:
            async with asyncio.timeout(None) as timeout:
                message = await context.read()
        except TimeoutError:
            raise Overloaded(f"the message took over {self._patience:g} s to arrive, while others waited") from None
        finally:
            watchdog.cancel()
        return message if isinstance(message, bytes) else None

    def _time_for(self, tenant: str, size: int, now: float) -> float:
        """Return when a large message may go on, and put the tenant's next one off by its size."""
        self._next_large = {each: time for each, time in self._next_large.items() if time > now}
        due = self._next_large.get(tenant, now)
        self._next_large[tenant] = due + size / _BYTES_A_SECOND
        return due

    def _may_read(self, tenant: str) -> bool:
        return self._reading.total() < (self._shared_reads if tenant in self._reading else self._max_reads)

    async def _wait(self, tenant: str) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        with Holding(self._held, tenant) as holding:
            holding.grow_to(_WINDOW_BYTES)
            self._waiting.setdefault(tenant, deque()).append(turn)
            try:
                await asyncio.shield(turn)
            except asyncio.CancelledError:
                if turn.done():  # It was given its turn just as its caller left.
                    self._end_read(tenant)
                else:
                    self._stop_waiting(tenant, turn)
                raise

    def _stop_waiting(self, tenant: str, turn: asyncio.Future[None]) -> None:
        self._waiting[tenant].remove(turn)
        if not self._waiting[tenant]:
            del self._waiting[tenant]

    def _end_read(self, tenant: str) -> None:
        self._reading[tenant] -= 1
        if not self._reading[tenant]:
            del self._reading[tenant]
        while (due := next(filter(self._may_read, self._waiting), None)) is not None:
            self._waiting[due] = self._waiting.pop(due)
            turn = self._waiting[due][0]
            self._stop_waiting(due, turn)
            self._reading[due] += 1
            turn.set_result(None)
