"""Shares a pool of threads between tenants, by the time that each has had on them."""

import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Executor, Future
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from ropeway.fairness.queue import SchedulingInfo

Value = TypeVar("Value")
Steps: TypeAlias = Generator[None, None, Value]  # Work that can pause, or stop for good, wherever it yields.

TURN_SECONDS = 0.02  # Work gives up its thread at the first yield after this long.


@dataclass(eq=False)
class _Tenant:
    served: float  # Its seconds on threads, divided by its weight. It starts level with the least served.
    waiting: deque["_Task"] = field(default_factory=deque)
    threads: int = 0


@dataclass(eq=False)
class _Task:
    owner: SchedulingInfo
    steps: Steps[Any]
    future: Future[Any]
    stopping: bool = False


class FairThreads:
    """A free thread goes to the tenant that has had the least time for its weight, and a tenant's tasks take turns.

    A step cannot be interrupted, so no tenant may have more than `per_tenant` threads, even if the rest are idle.
    Any thread may call the methods.
    """

    def __init__(self, executor: Executor, threads: int, per_tenant: int, clock: Callable[[], float]) -> None:
        self._executor = executor
        self._free_threads = threads
        self._per_tenant = per_tenant
        self._clock = clock
        self._lock = threading.Lock()
        self._tenants: dict[str, _Tenant] = {}  # Those that have a task.
        self._tasks: dict[Future[Any], _Task] = {}

    def call(self, owner: SchedulingInfo, work: Callable[[], Value]) -> Future[Value]:
        """Queue work that has a single step."""

        def steps() -> Steps[Value]:
            yield from ()
            return work()

        return self.submit(owner, steps())

    def submit(self, owner: SchedulingInfo, steps: Steps[Value]) -> Future[Value]:
        """Queue work. Its future is done only once no thread is busy with it, and only `stop` can cancel it."""
        future: Future[Value] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            if owner.tenant not in self._tenants:
                self._tenants[owner.tenant] = _Tenant(min((each.served for each in self._tenants.values()), default=0))
            self._tasks[future] = _Task(owner, steps, future)
            self._tenants[owner.tenant].waiting.append(self._tasks[future])
            self._grant()
        return future

    def stop(self, future: Future[Any]) -> None:
        """End work at once if it waits, or else at the end of its step. Its future may then raise CancelledError."""
        with self._lock:
            task = self._tasks.get(future)
            if task is None:
                return
            task.stopping = True
            waiting = self._tenants[task.owner.tenant].waiting
            if task not in waiting:
                return
            waiting.remove(task)
            self._forget(task)
        future.set_exception(CancelledError())

    def close(self) -> None:
        """Stop all work, without waiting for the steps in progress."""
        for future in list(self._tasks):
            self.stop(future)
        self._executor.shutdown(wait=False)

    def _grant(self) -> None:
        while self._free_threads:
            ready = [each for each in self._tenants.values() if each.waiting and each.threads < self._per_tenant]
            if not ready:
                return
            tenant = min(ready, key=lambda each: (each.served, each.threads))
            tenant.threads += 1
            self._free_threads -= 1
            self._executor.submit(self._take_turn, tenant.waiting.popleft())

    def _take_turn(self, task: _Task) -> None:
        began = self._clock()
        try:
            while not task.stopping:
                next(task.steps)
                if self._clock() - began >= TURN_SECONDS:
                    break
        except StopIteration as end:
            self._end_turn(task, began, unfinished=False)
            task.future.set_result(end.value)
        except BaseException as error:  # A panic in a Rust library is no Exception.
            self._end_turn(task, began, unfinished=False)
            traceback.clear_frames(error.__traceback__)  # Or the work's data would stay until a garbage collection.
            task.future.set_exception(error)
        else:
            if not self._end_turn(task, began, unfinished=True):
                task.future.set_exception(CancelledError())

    def _end_turn(self, task: _Task, began: float, unfinished: bool) -> bool:
        """Charge for a turn and free its thread. Return whether the task will have another."""
        with self._lock:
            tenant = self._tenants[task.owner.tenant]
            tenant.served += (self._clock() - began) / task.owner.weight
            tenant.threads -= 1
            self._free_threads += 1
            goes_on = unfinished and not task.stopping
            if goes_on:
                tenant.waiting.append(task)
            else:
                self._forget(task)
            self._grant()
        return goes_on

    def _forget(self, task: _Task) -> None:
        del self._tasks[task.future]
        tenant = self._tenants[task.owner.tenant]
        if not (tenant.waiting or tenant.threads):
            del self._tenants[task.owner.tenant]
