"""Two dispatchers that share a board keep each tenant to one quota."""

import pytest
from fake_dispatch import Rig

from ropeway.router.auth.tenants import TenantLimits, Tenants
from ropeway.router.processes.board import Board, ModelBoard
from ropeway.router.scheduling.quotas import Quotas
from ropeway.router.scheduling.shared_usage import Usage


@pytest.fixture
def pair(tmp_path):
    def make(**limits):
        return [Rig({"a": TenantLimits(**limits)}, Board(tmp_path, 2, index)) for index in range(2)]

    return make


def reasons(callers):
    return [caller.error and caller.error.reason for caller in callers]


def test_one_process_may_use_a_whole_quota_and_then_no_other_can(pair, tmp_path):
    one, two = pair(max_concurrency=3)
    one.worker(8), two.worker(8)
    callers = [one.call(), one.call(), one.call(), two.call(), two.call(tenant="b")]
    assert reasons(callers) == [None, None, None, "quota", None]

    callers[0].leave()
    assert reasons([two.call(), one.call()]) == [None, "quota"]

    Board(tmp_path, 2).clear(0)
    assert reasons([two.call(), two.call(), two.call()]) == [None, None, "quota"]


def test_queued_requests_are_counted_together(pair):
    one, two = pair(max_queued_requests=2)
    one.worker(), two.worker()

    assert reasons([rig.call() for rig in (one, two, one, two, one, two)]) == [None] * 4 + ["quota"] * 2


@pytest.mark.parametrize("spread", [False, True])
def test_a_rate_is_the_same_over_one_process_or_two(pair, spread):
    rigs = pair(tokens_per_second=20, burst_seconds=1)
    workers = [rig.worker() for rig in rigs]
    served = 0
    for turn in range(400):
        side = turn % 2 if spread else 0
        caller = rigs[side].call("ab", max_tokens=8)
        workers[side].step(8)
        caller.leave()
        served += 10 * caller.completed
        for rig in rigs:
            rig.clock.advance(0.15)

    assert 20 * 60 <= served <= 20 * 61 + 10


def test_a_request_that_crashed_workers_is_refused_by_every_process(pair):
    one, two = pair()
    workers = [one.worker() for _ in range(4)]
    two.worker()
    caller = one.call("poison")
    while not caller.error:
        one.clock.advance(2)
        workers.pop(next(at for at, each in enumerate(workers) if each.outputs)).drop()

    assert reasons([two.call("poison"), two.call("other")]) == ["quarantined", None]


def test_entries_are_reused_so_that_passing_tenants_never_fill_it(tmp_path):
    one, two = Board(tmp_path, 2, 0), Board(tmp_path, 2, 1)
    for number in range(50_000):
        one.publish(f"gone {number}", Usage(until=1.0), now=2.0)
    for number in range(1000):
        one.publish(f"here {number}", Usage(live=number + 1), now=2.0)

    assert [two.elsewhere(f"here {number}").live for number in range(1000)] == list(range(1, 1001))


def test_quotas_span_models_and_processes_but_queues_and_quarantines_do_not(tmp_path):
    boards = [Board(tmp_path, 2, index) for index in range(2)]
    quotas = [Quotas(Tenants({"a": TenantLimits(max_queued_requests=1)}), board, models=2) for board in boards]
    first, second = (Rig(shared=ModelBoard(boards[each], each), quotas=quotas[each]) for each in range(2))
    workers = [first.worker() for _ in range(4)]
    second.worker()
    caller = first.call("poison")
    while not caller.error:
        first.clock.advance(2)
        workers.pop(next(at for at, each in enumerate(workers) if each.outputs)).drop()
    for worker in workers:
        worker.drop()
    first.worker()
    boards[0].report(1.0, [3, 5], True, [])

    assert reasons([first.call("poison"), second.call("poison")]) == ["quarantined", None]
    assert reasons([first.call(), first.call(), second.call()]) == [None, None, "quota"]
    assert [ModelBoard(boards[1], model).waiting_elsewhere() for model in range(2)] == [3, 5]
