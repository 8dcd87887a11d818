"""Which requests are blamed when the heap grows while grammars work."""

import itertools

import pytest

from ropeway.worker.grammars.memory_limit import MemoryLimit
from ropeway.worker.scheduling.sequence import Key

GIB = 1 << 30


class Worker:
    """Has 4 GiB free, so that its allowance is 1 GiB."""

    def __init__(self):
        self.heap = 10 * GIB
        self.limit = MemoryLimit(lambda: self.heap, lambda: 4 * GIB, itertools.count().__next__)
        self.meters = {}

    def work(self, number, tenant, steps, seconds):
        self.meters[number] = self.limit.new_meter(Key(b"", number), tenant)
        for _ in range(steps):
            self.meters[number].add_step(seconds)
        assert not self.grow(0)

    def grow(self, gib):
        self.heap += int(gib * GIB)
        return [key.id for key in self.limit.requests_to_end()]


@pytest.fixture
def worker():
    return Worker()


def test_the_heap_is_not_read_for_grammars_that_have_worked_little():
    limit = MemoryLimit(pytest.fail, pytest.fail, itertools.count().__next__)
    meter = limit.new_meter(Key(b"", 1), "a")
    meter.add_step(1.9)

    assert limit.requests_to_end() == []


def test_long_steps_are_blamed_before_many_ordinary_ones_and_only_once(worker):
    worker.work(1, "busy", 20_000, 0.003)
    worker.work(2, "flood", 100, 0.05)

    assert worker.grow(0.9) == []
    assert worker.grow(0.2) == [2]
    assert worker.grow(0) == [2]  # A thread may still hold its matcher.
    del worker.meters[2]
    assert worker.grow(0) == []


def test_a_tenant_cannot_hide_behind_many_requests(worker):
    worker.work(0, "quiet", 20, 0.11)
    for number in range(1, 21):
        worker.work(number, "flood", 10, 0.11)

    ended = worker.grow(1.9)

    assert len(ended) == 11
    assert 0 not in ended


def test_memory_that_adapters_took_is_not_blamed_on_grammars(worker):
    worker.work(1, "a", 100, 0.05)

    worker.limit.reset_baseline()

    assert worker.grow(3) == []
