"""Threads that run jobs in order, and that never keep the process from ending."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

Value = TypeVar("Value")
_Jobs = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


class Lane:
    """Python would wait at exit for a `ThreadPoolExecutor`'s threads, even for one in a file system that hangs.

    The threads end when the lane is no longer referred to.
    """

    def __init__(self, name: str, threads: int = 1) -> None:
        self._jobs = _Jobs()
        for _ in range(threads):
            threading.Thread(target=_work, args=(self._jobs,), name=name, daemon=True).start()
            weakref.finalize(self, self._jobs.put, None)

    def submit(self, job: Callable[[], Value]) -> Future[Value]:
        future: Future[Value] = Future()
        self._jobs.put((job, future))
        return future


def _work(jobs: _Jobs) -> None:
    while entry := jobs.get():
        _run(*entry)
        del entry  # It would keep the lane's owner alive, and with it the KV cache.


def _run(job: Callable[[], Value], future: Future[Value]) -> None:
    try:
        future.set_result(job())
    except Exception as error:
        future.set_exception(error)
