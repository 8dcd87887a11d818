"""The memory and the threads that requests take while they are read, parsed and tokenized."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from ropeway.fairness.queue import NORMAL, SchedulingInfo
from ropeway.fairness.threads import FairThreads
from ropeway.protos import inference_pb2 as api
from ropeway.protos.grammars import GRAMMAR_THREADS, GrammarThreads
from ropeway.router.api.held_bytes import HeldBytes
from ropeway.router.api.preparation import Preparation
from ropeway.router.scheduling.admission import Admission
from ropeway.router.scheduling.job import Job
from ropeway.router.scheduling.quotas import Quotas

Value = TypeVar("Value")

_TOKENIZER_THREADS = 4
_IMAGE_THREADS = 4
_THREADS_PER_TENANT = 2  # Of each kind.
_INLINE_BYTES = 2048  # Smaller requests are prepared in less time than a thread takes to wake.
_BYTES_PER_ENTRY = 64  # A chat's messages and calls cost its template time, however short they are.


class Intake:
    """Each model has its own, so that a flood of one takes nothing from another. Threads start when first needed."""

    def __init__(self, live_requests: Admission[Job] | Quotas) -> None:
        self.held = HeldBytes()
        self.grammar_threads = _preparation(GrammarThreads(), GRAMMAR_THREADS)
        self.image_threads = _preparation(ThreadPoolExecutor(_IMAGE_THREADS, "images"), _IMAGE_THREADS)
        self._threads = _preparation(ThreadPoolExecutor(_TOKENIZER_THREADS, "tokenizer"), _TOKENIZER_THREADS)
        self._live_requests = live_requests

    async def prepare(self, work: Callable[[], Value], size: int, tenant: str) -> Value:
        """Do `work` on a request of `size` bytes. A large one counts against its tenant's quotas meanwhile."""
        if size <= _INLINE_BYTES:
            return work()
        with self.counted(tenant) as scheduling:
            return await self._threads.run(work, scheduling)

    async def run(self, work: Callable[[], Value], size: int, scheduling: SchedulingInfo) -> Value:
        """Do `work` on a request of `size` bytes that is already counted as live."""
        return work() if size <= _INLINE_BYTES else await self._threads.run(work, scheduling)

    @contextmanager
    def counted(self, tenant: str) -> Iterator[SchedulingInfo]:
        """Count work that needs no worker as a live request of the tenant, or refuse it."""
        scheduling = self._live_requests.enter(tenant, NORMAL, time.monotonic())
        try:
            yield scheduling
        finally:
            self._live_requests.leave(scheduling, time.monotonic())


def work_size(request: api.GenerateRequest | api.TokenizeRequest, size: int) -> int:
    """Return the size by which to place a request's tokenizing. `size` is its bytes, or 0 if those are not known."""
    size = size or request.ByteSize()
    if size > _INLINE_BYTES:
        return size
    return size + _BYTES_PER_ENTRY * sum(1 + len(message.tool_calls) for message in request.chat.messages)


def _preparation(executor: ThreadPoolExecutor, threads: int) -> Preparation:
    return Preparation(FairThreads(executor, threads, _THREADS_PER_TENANT, time.monotonic))
