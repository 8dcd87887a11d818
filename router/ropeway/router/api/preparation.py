"""Parses, tokenizes and checks requests on threads, so that a large one does not hold up the event loop."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ropeway.fairness.queue import SchedulingInfo
from ropeway.fairness.threads import FairThreads
from ropeway.router.errors import Overloaded

Value = TypeVar("Value")

MAX_PREPARING = 1024  # Past this many, waiting or on a thread, a tenant that has its share of them is refused.


class Preparation:
    def __init__(self, threads: FairThreads) -> None:
        self._threads = threads
        self._live: Counter[str] = Counter()  # By tenant.
        self._total = 0

    async def run(self, work: Callable[[], Value], scheduling: SchedulingInfo) -> Value:
        """Run `work` on its tenant's turn.

        If the caller leaves, work that waits is dropped. Work that has begun is waited for, so that whatever counts
        the request against its tenant goes on doing so until its thread is free.
        """
        tenant = scheduling.tenant
        self._live[tenant] += 1
        self._total += 1
        try:
            if self._total > MAX_PREPARING and self._live[tenant] > MAX_PREPARING / len(self._live):
                raise Overloaded(f"{MAX_PREPARING} requests are waiting to be tokenized")
            return await self._run_to_end(work, scheduling)
        finally:
            self._total -= 1
            self._live[tenant] -= 1
            if not self._live[tenant]:
                del self._live[tenant]

    async def _run_to_end(self, work: Callable[[], Value], scheduling: SchedulingInfo) -> Value:
        loop = asyncio.get_running_loop()
        ended = asyncio.Event()
        future = self._threads.call(scheduling, work)
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
        try:
            await ended.wait()
        except asyncio.CancelledError:
            self._threads.stop(future)
            while not future.done():
                with suppress(asyncio.CancelledError):
                    await ended.wait()
            raise
        return future.result()
