"""Threads that run jobs in order, and that never keep the process from ending."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

Value = TypeVar("Value")


class Lane:
    """Python would wait at exit for a `ThreadPoolExecutor`'s threads, even for one in a file system that hangs."""

    def __init__(self, name: str, threads: int = 1) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        for _ in range(threads):
            threading.Thread(target=self._work, name=name, daemon=True).start()

    def submit(self, job: Callable[[], Value]) -> Future[Value]:
        future: Future[Value] = Future()
        self._jobs.put((job, future))
        return future

    def close(self) -> None:
        """End the threads after the jobs that they have, without waiting."""
        self._jobs.put(None)

    def _work(self) -> None:
        while entry := self._jobs.get():
            job, future = entry
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)
        self.close()  # The next thread ends too.
