"""A request counts against its tenant for as long as it waits for a thread, or has one."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ropeway.fairness.queue import SchedulingInfo
from ropeway.fairness.threads import FairThreads
from ropeway.router.api import preparation
from ropeway.router.api.preparation import Preparation
from ropeway.router.errors import Overloaded


class Crowd:
    """Each tenant's request is queued for one thread, on which the first waits for the gate."""

    def __init__(self, executor, tenants):
        self.begun, self.gate, self.ran = threading.Event(), threading.Event(), []
        threads = Preparation(FairThreads(executor, 1, 1, time.monotonic))
        calls = [threads.run(lambda name=name: self._work(name), SchedulingInfo(name)) for name in tenants]
        self.tasks = [asyncio.create_task(call) for call in calls]

    def _work(self, tenant):
        self.begun.set()
        assert self.gate.wait(20)
        self.ran.append(tenant)

    async def finish(self):
        self.gate.set()
        return await asyncio.gather(*self.tasks, return_exceptions=True)


@pytest.fixture
def executor():
    with ThreadPoolExecutor(1) as executor:
        yield executor


def test_only_a_tenant_over_its_share_is_refused(executor, monkeypatch):
    monkeypatch.setattr(preparation, "MAX_PREPARING", 4)

    async def run():
        return await Crowd(executor, ["flood"] * 6 + ["other"] * 3).finish()

    refused = [isinstance(each, Overloaded) for each in asyncio.run(run())]

    assert refused == [False] * 4 + [True] * 2 + [False, False, True]


def test_a_caller_that_leaves_ends_at_once_if_it_waits_and_else_with_its_work(executor):
    async def run():
        crowd = Crowd(executor, "abc")
        await asyncio.to_thread(crowd.begun.wait)
        for _ in range(2):
            crowd.tasks[0].cancel()
            crowd.tasks[1].cancel()
            await asyncio.sleep(0.01)
        ended = [task.done() for task in crowd.tasks]
        await crowd.finish()
        return crowd, ended

    crowd, ended = asyncio.run(run())

    assert ended == [False, True, False]
    assert [task.cancelled() for task in crowd.tasks] == [True, True, False]
    assert crowd.ran == ["a", "c"]
