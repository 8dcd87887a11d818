"""Threads are shared between tenants, by the time that each has had."""

import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait

import pytest

from ropeway.fairness.queue import SchedulingInfo
from ropeway.fairness.threads import TURN_SECONDS, FairThreads


class Pool:
    """Its clock moves only by what the work says that it took. No work begins before `run`."""

    def __init__(self, executor, threads, per_tenant):
        self.order = []
        self.gate = threading.Event()
        self._now = 0.0
        self.threads = FairThreads(executor, threads, per_tenant, lambda: self._now)

    def submit(self, tenant, steps=1, seconds=TURN_SECONDS, weight=1.0, name=None):
        def work():
            for step in range(steps):
                if step:
                    yield
                assert self.gate.wait(20)
                self.order.append(name or tenant)
                self._now += 1.01 * seconds

        return self.threads.submit(SchedulingInfo(tenant, weight), work())

    def run(self, futures):
        self.gate.set()
        assert not wait(futures, 20).not_done


@pytest.fixture
def pool(stack):
    def pool(threads=1, per_tenant=1):
        made = Pool(stack.enter_context(ThreadPoolExecutor(threads)), threads, per_tenant)
        stack.callback(made.gate.set)
        return made

    return pool


def test_a_tenant_does_not_wait_behind_anothers_backlog(pool):
    one = pool()

    one.run([one.submit("flood", seconds=1) for _ in range(300)] + [one.submit("other") for _ in range(5)])

    assert one.order[:7].count("other") == 5


def test_time_is_shared_by_weight(pool):
    one = pool()

    one.run([one.submit("light", steps=100), one.submit("heavy", steps=100, weight=3)])

    assert one.order[:80].count("heavy") == pytest.approx(60, abs=2)


def test_a_tenant_that_is_stuck_on_its_threads_leaves_the_rest_free(pool):
    four = pool(threads=4, per_tenant=2)
    flood = [four.submit("flood") for _ in range(32)]

    assert four.threads.call(SchedulingInfo("quiet"), lambda: 7).result(20) == 7
    four.run(flood)


def test_a_tenants_long_work_takes_turns_with_its_short_work(pool):
    one = pool()

    one.run([one.submit("a", steps=50, name="long"), one.submit("a", name="short")])

    assert one.order.index("short") == 1


def test_stopped_work_ends_at_once_if_it_waits_and_else_with_its_step(pool):
    one, begun = pool(), threading.Event()

    def endless():
        while True:
            begun.set()
            one.order.append(one.gate.wait(20))
            yield

    running, waiting = one.threads.submit(SchedulingInfo("a"), endless()), one.submit("b")
    assert begun.wait(20)

    for future in (running, waiting):
        one.threads.stop(future)

    assert (running.done(), waiting.done()) == (False, True)
    one.run([running, one.submit("c")])
    assert one.order == [True, "c"]
    assert isinstance(running.exception(), CancelledError)


def test_an_error_goes_to_its_caller_and_frees_the_thread(pool):
    threads = pool().threads

    failed, after = (threads.call(SchedulingInfo(), work) for work in (lambda: 1 / 0, lambda: 1))

    assert isinstance(failed.exception(20), ZeroDivisionError)
    assert after.result(20) == 1
