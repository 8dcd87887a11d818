"""Receives gRPC messages a few at a time, because a message's size is not known until all of it is in memory."""

import asyncio
import math
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any, TypeAlias

import grpc

from ropeway.router.api.held_bytes import HeldBytes, Holding
from ropeway.router.errors import Overloaded
from ropeway.telemetry.heap import bytes_in_use

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_WINDOW_BYTES = 128 << 10
# Copying and parsing a message holds the GIL throughout, so the tenants that send large messages share this rate.
_LARGE_BYTES = 1 << 20
_BYTES_A_SECOND = 32 << 20
_CHECK_SECONDS = 0.02
_SLOW_BYTES = 1 << 20  # If the heap grows by less between two checks, no message is arriving quickly.
_SPARE_BYTES = 64 << 20  # Whenever it has grown by this much, slow messages must fit within the turns too.
MAX_MESSAGE_BYTES = 32 << 20
MAX_MESSAGE_BYTES_WITH_IMAGES = 48 << 20
RECEIVING_OPTIONS = [
    # A caller can send this much of a message that is not being read. Probing would raise it to megabytes.
    ("grpc.http2.lookahead_bytes", _WINDOW_BYTES),
    ("grpc.http2.bdp_probe", 0),
]


@dataclass(eq=False)
class _Read:
    tenant: str
    timeout: asyncio.Timeout
    checked: bool = False  # Whether it was already arriving at the last check.


class Receiver:
    """Up to `shared_reads` messages have a turn at once, or `max_reads` with those of tenants that have no other.

    The rest wait with their callers, and tenants take turns. A slow message gives up its turn and goes on arriving, so
    that it keeps nobody waiting. gRPC does not tell how much of it has come, so the heap is watched instead.
    """

    def __init__(self, held: HeldBytes, shared_reads: int, max_reads: int) -> None:
        self._held = held
        self._shared_reads = shared_reads
        self._max_reads = max_reads
        self._turns: Counter[str] = Counter()  # By tenant.
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}  # The tenant whose turn is next comes first.
        self._with_turn: list[_Read] = []
        self._slow: list[_Read] = []  # Oldest first.
        # By tenant, until when each of its latest large messages counts as one of its turns.
        self._paced: dict[str, deque[float]] = {}
        self._watching: asyncio.Task[None] | None = None

    async def read(self, context: Context, tenant: str) -> bytes | None:
        """Return a call's next message, or None if it has no more. Raise Overloaded if there is no room for it."""
        if self._may_read(tenant):
            self._turns[tenant] += 1
        else:
            await self._wait(tenant)
        read = _Read(tenant, asyncio.timeout(None))
        self._with_turn.append(read)
        try:
            async with read.timeout:
                message = await context.read()
            if not isinstance(message, bytes):
                return None
            if len(message) > _LARGE_BYTES:
                self._pace(tenant, len(message))
            return message
        except TimeoutError:
            raise Overloaded("the router is short of memory, and too many messages are arriving at once") from None
        finally:
            if read in self._with_turn:
                self._end_read(read)
            elif read in self._slow:
                self._slow.remove(read)

    def _may_read(self, tenant: str) -> bool:
        own = self._turns[tenant] + len(self._paced.get(tenant, ()))
        return own < self._shared_reads and self._has_room(self._turns.total(), own)

    def _has_room(self, total: int, own: int) -> bool:
        return total < (self._shared_reads if own else self._max_reads)

    async def _wait(self, tenant: str) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        with Holding(self._held, tenant) as holding:
            holding.grow_to(_WINDOW_BYTES)
            self._waiting.setdefault(tenant, deque()).append(turn)
            if self._watching is None or self._watching.done():
                self._watching = asyncio.create_task(self._watch())
            try:
                await asyncio.shield(turn)
            except asyncio.CancelledError:
                if turn.done():  # It was given its turn just as its caller left.
                    self._end_turn(tenant)
                else:
                    self._stop_waiting(tenant, turn)
                raise

    def _stop_waiting(self, tenant: str, turn: asyncio.Future[None]) -> None:
        self._waiting[tenant].remove(turn)
        if not self._waiting[tenant]:
            del self._waiting[tenant]

    def _end_read(self, read: _Read) -> None:
        self._with_turn.remove(read)
        self._end_turn(read.tenant)

    def _end_turn(self, tenant: str) -> None:
        self._turns[tenant] -= 1
        if not self._turns[tenant]:
            del self._turns[tenant]
        self._give_turns()

    def _give_turns(self) -> None:
        while (due := next(filter(self._may_read, self._waiting), None)) is not None:
            self._waiting[due] = self._waiting.pop(due)
            turn = self._waiting[due][0]
            self._stop_waiting(due, turn)
            self._turns[due] += 1
            turn.set_result(None)

    def _pace(self, tenant: str, size: int) -> None:
        loop = asyncio.get_running_loop()
        ends = self._paced.setdefault(tenant, deque())
        start = ends[-1] if ends else loop.time()
        ends.append(start + len(self._paced) * size / _BYTES_A_SECOND)
        loop.call_at(ends[-1], self._end_pacing, tenant)

    def _end_pacing(self, tenant: str) -> None:
        self._paced[tenant].popleft()
        if not self._paced[tenant]:
            del self._paced[tenant]
        self._give_turns()

    async def _watch(self) -> None:
        lowest = previous = math.inf
        while self._waiting or self._slow:
            await asyncio.sleep(_CHECK_SECONDS)
            used = bytes_in_use()
            lowest = min(lowest, used)
            if used - lowest > _SPARE_BYTES:
                self._refuse_excess()
                lowest = used
            elif self._waiting and used - previous < _SLOW_BYTES:
                for read in [each for each in self._with_turn if each.checked]:
                    self._slow.append(read)
                    self._end_read(read)
            for read in self._with_turn:
                read.checked = True
            previous = used

    def _refuse_excess(self) -> None:
        """Refuse the slow messages for which there would be no turn."""
        kept = self._turns.copy()
        for read in list(self._slow):
            if self._has_room(kept.total(), kept[read.tenant]):
                kept[read.tenant] += 1
            else:
                self._slow.remove(read)
                read.timeout.reschedule(0)
