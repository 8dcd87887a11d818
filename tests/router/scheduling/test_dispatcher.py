"""The dispatcher alone: no socket, thread or sleep."""

import random
from collections import Counter

import pytest
from fake_dispatch import Rig, undisturbed

from ropeway.fairness.queue import HIGH, LOW, PRIORITIES
from ropeway.protos.link_pb2 import Failure
from ropeway.router.auth.tenants import TenantLimits
from ropeway.router.errors import InternalError, InvalidRequest, Overloaded, Unavailable
from ropeway.router.scheduling.suspects import TRIAL_DELAY_SECONDS


def failure(caller):
    return type(caller.error), caller.error.reason


def test_a_worker_is_sent_a_quarter_more_than_its_slots_and_one_more_for_each_that_ends():
    rig = Rig()
    worker = rig.worker(slots=4)
    for number in range(8):
        rig.call(str(number), max_tokens=1 if number == 0 else 9)
    assert (worker.prompts(), rig.dispatcher.unplaced()) == (list("01234"), 3)

    worker.step()

    assert (worker.prompts(), rig.dispatcher.unplaced()) == (list("012345"), 2)
    assert worker.cancels == [], "the worker has seen the last token for itself"


def test_requests_spread_over_free_slots_and_a_new_worker_takes_the_backlog():
    rig = Rig()
    workers = [rig.worker(slots=4), rig.worker(slots=4)]
    for _ in range(8):
        rig.call()
    assert [len(worker.submits) for worker in workers] == [4, 4]
    for _ in range(5):
        rig.call()

    assert len(rig.worker(slots=4).submits) == 3


def test_requests_follow_a_live_one_with_their_prefix_though_no_report_has_its_blocks():
    rig = Rig()
    workers = [rig.worker(slots=4, holdings={}, block_tokens=16) for _ in range(4)]
    rig.call("x" * 1000)

    for number in range(11):
        for worker in workers:
            worker.report()
        rig.call("x" * 1000 + str(number)).leave()

    assert sorted(len(worker.submits) for worker in workers) == [0, 0, 0, 12]


def test_a_worker_is_told_the_tenant_its_limits_and_how_long_the_request_waited():
    rig = Rig({"t": TenantLimits(weight=3, max_priority=LOW, cache_group="g")})
    worker = rig.worker()
    first, *_ = [rig.call(tenant="t", priority=HIGH) for _ in range(3)]
    rig.clock.advance(7)

    first.leave()

    last = worker.submits[2]
    assert (last.tenant, last.weight, last.priority, last.cache_group, last.waited_seconds) == ("t", 3, LOW, "g", 7)


def test_with_no_worker_or_while_shutting_down_a_request_is_refused():
    rig = Rig()
    assert failure(rig.call()) == (Unavailable, "no_worker")
    rig.worker()

    rig.dispatcher.closed = True

    assert failure(rig.call()) == (Unavailable, "shutdown")
    assert rig.dispatcher.admission.live == 0


def test_the_queue_timeout_ends_requests_that_wait_here_or_in_a_worker_but_not_running_ones():
    rig = Rig(queue_timeout=10)
    worker = rig.worker()
    running, *waiting = [rig.call() for _ in range(3)]
    worker.step()
    rig.clock.advance(9)
    later = rig.call("later")
    assert [caller.error for caller in waiting] == [None, None]

    rig.clock.advance(1)

    assert [failure(caller) for caller in waiting] == [(Overloaded, "queue_timeout")] * 2
    assert worker.prompts()[-1] == "later"
    worker.step(7)
    assert (running.completed, later.completed) == (True, True)


def test_a_deadline_that_the_queue_cannot_meet_is_refused_on_arrival():
    rig = Rig()
    worker = rig.worker()
    for _ in range(40):
        rig.call(max_tokens=1)
    for _ in range(10):
        rig.clock.advance(1)
        worker.step()

    assert failure(rig.call(seconds_left=5)) == (Overloaded, "deadline")
    assert rig.call(seconds_left=60).error is None
    assert rig.call(seconds_left=5, tenant="other").error is None, "it does not wait behind that backlog"


def test_a_request_that_a_worker_leaves_waiting_counts_against_the_queue():
    rig = Rig(max_queued_requests=1)
    worker = rig.worker(slots=4)
    first = rig.call()
    second = rig.call()
    assert second.error is None

    worker.report()

    assert (first.error, failure(second)) == (None, (Overloaded, "queue_full"))


def test_a_caller_that_leaves_is_cancelled_wherever_it_is_and_the_next_takes_its_place():
    rig = Rig()
    worker = rig.worker()
    running, _, waiting, _ = [rig.call(prompt) for prompt in "abcd"]
    worker.step()

    waiting.leave()
    assert worker.cancels == []
    running.leave()

    assert worker.cancels == [worker.submits[0].id]
    assert worker.prompts() == list("abd")


def test_a_stop_string_cancels_the_work_since_the_worker_cannot_see_it():
    rig = Rig()
    worker = rig.worker()
    caller = rig.call("hi", max_tokens=9, stops=(bytes(undisturbed("hi", 2)).decode(),))

    worker.step(2)

    assert (caller.stream.ended, caller.error) == (True, None)
    assert worker.cancels == [worker.submits[0].id]


@pytest.mark.parametrize(
    ("weight", "prompt", "max_tokens", "ratio"),
    [(1, 4, 4, 1), (3, 4, 4, 3), (1, 20, 4, 1 / 3), (1, 4, 20, 1 / 3)],
    ids=["equal", "weight", "long prompts", "long outputs"],
)
def test_tenants_share_a_worker_by_their_tokens_and_weights(weight, prompt, max_tokens, ratio):
    rig = Rig({"a": TenantLimits(weight=weight)})
    worker = rig.worker(slots=16)
    for _ in range(200):
        rig.call("a" * prompt, max_tokens, tenant="a")
        rig.call("b" * 4, 4, tenant="b")

    while len(worker.submits) < 200:
        worker.step()

    sent = Counter(submit.tenant for submit in worker.submits[40:])
    assert sent["a"] / sent["b"] == pytest.approx(ratio, rel=0.25)


def test_another_tenant_and_a_higher_class_pass_a_flood():
    rig = Rig()
    worker = rig.worker(slots=4)
    for _ in range(50):
        rig.call("flood", tenant="flood")

    rig.call("other", tenant="other")
    rig.call("urgent", tenant="flood", priority=HIGH)

    assert worker.prompts() == ["flood"] * 5 + ["other", "urgent"]


def test_an_aged_request_that_has_no_room_does_not_hold_up_a_higher_class():
    rig = Rig(priority_ageing=5)
    worker = rig.worker(slots=4)
    for _ in range(9):
        rig.call("low", priority=LOW)
    rig.clock.advance(6)

    for _ in range(2):
        rig.call("high", priority=HIGH)

    assert worker.prompts() == ["low"] * 5 + ["high"] * 2


def test_a_token_rate_counts_each_prompt_and_output_token_once_despite_a_move():
    rig = Rig({"a": TenantLimits(tokens_per_second=1, burst_seconds=0)})
    first = rig.worker()
    caller = rig.call("x" * 10, max_tokens=4)
    first.step(2)
    second = rig.worker()
    first.drop()
    second.step(2)
    caller.leave()

    assert rig.call().error.retry_after == 14


def test_a_lost_workers_requests_go_on_from_their_output_so_far_ahead_of_the_queue():
    rig = Rig()
    first = rig.worker()
    running, *others = [rig.call(prompt, max_tokens=5) for prompt in "abc"]
    first.report(started=[first.submits[0].id], cached_tokens=[1], seconds=0.5)
    first.step(3)
    rig.clock.advance(1)

    first.drop()
    second = rig.worker()
    second.step(12)

    assert second.prompts() == list("abc")
    assert list(second.submits[0].output) == undisturbed("a", 3)
    assert all(caller.completed for caller in (running, *others))
    assert (running.stream.moves, rig.dispatcher.migrations) == ([(101, first.address)], 1)
    assert (running.stream.started, running.stream.cached_tokens) == (99.5, 1), "both are of the first attempt"


@pytest.mark.parametrize(("outage", "survives"), [(19, True), (20, False)])
def test_a_request_waits_for_a_worker_to_come_back_until_the_failover_timeout(outage, survives):
    rig = Rig(failover_timeout=20)
    worker = rig.worker()
    callers = [rig.call() for _ in range(3)]
    worker.step()

    worker.drop()
    rig.clock.advance(outage)
    worker = rig.worker()
    rig.clock.advance(30)
    worker.step(12)

    assert all(each.completed if survives else "--failover-timeout" in str(each.error) for each in callers)


def test_a_moved_request_that_gets_no_slot_in_time_is_unavailable_so_that_its_caller_resumes_elsewhere():
    rig = Rig(queue_timeout=10)
    worker = rig.worker()
    caller = rig.call()
    worker.step()

    worker.drop()
    rig.clock.advance(10)

    assert failure(caller) == (Unavailable, "no_worker")


def test_a_hung_worker_holds_only_its_window_and_its_frames_are_ignored_once_it_is_dropped():
    rig = Rig()
    hung = rig.worker()
    healthy = rig.worker()
    callers = [rig.call(str(number)) for number in range(8)]
    hung.step()
    late = hung.run()
    healthy.step(40)
    assert sum(caller.completed for caller in callers) == 6

    hung.drop()
    hung.deliver(late)
    healthy.step(7)

    assert all(caller.completed for caller in callers)


def test_a_draining_worker_finishes_what_it_has_started_and_gives_up_the_rest():
    rig = Rig(failover_timeout=5)
    worker = rig.worker()
    running = rig.call("a")
    unstarted = rig.call("b")
    worker.step()

    worker.drain()
    assert worker.cancels == [worker.submits[1].id]
    rig.clock.advance(5)
    worker.step(3)

    assert (running.completed, failure(unstarted)) == (True, (Unavailable, "no_worker"))
    assert (worker.prompts(), rig.dispatcher.migrations) == (["a", "b"], 0)


def test_a_late_frame_about_an_ended_attempt_touches_no_other():
    rig = Rig()
    worker = rig.worker()
    gone = rig.call("gone")
    late = worker.run()
    late.preempted.append(late.ids[0])
    late.failures.add(id=late.ids[0])
    gone.leave()
    successor = rig.call("next")

    worker.deliver(late)
    worker.step(4)

    assert gone.stream.output == []
    assert (successor.completed, successor.stream.preemptions) == (True, 0)


def test_a_repeated_report_of_a_start_does_not_widen_the_window():
    rig = Rig()
    worker = rig.worker()
    for prompt in "abc":
        rig.call(prompt)

    for _ in range(2):
        worker.report(started=[worker.submits[0].id], cached_tokens=[0])

    assert worker.prompts() == ["a", "b"]


def test_a_repeated_token_fails_its_own_stream_and_no_other():
    rig = Rig()
    worker = rig.worker(slots=2)
    repeated = rig.call("a")
    frame = worker.run()
    worker.deliver(frame)
    other = rig.call("b")
    frame.MergeFrom(worker.run())

    worker.deliver(frame)
    worker.step(3)

    assert (failure(repeated), repeated.stream.output) == ((InternalError, "internal"), undisturbed("a", 1))
    assert worker.cancels == [worker.submits[0].id]
    assert other.completed


@pytest.mark.parametrize(
    ("kind", "error"),
    [(Failure.INVALID, InvalidRequest), (Failure.OVERLOADED, Overloaded), (Failure.INTERNAL, InternalError)],
)
def test_a_workers_failure_reaches_the_caller_as_its_kind(kind, error):
    rig = Rig()
    worker = rig.worker()
    caller = rig.call()

    worker.report(failures=[Failure(id=worker.submits[0].id, kind=kind, message="why")])

    assert (type(caller.error), str(caller.error)) == (error, "why")


@pytest.mark.parametrize("placement", ["cache-aware", "round-robin"])
def test_whatever_happens_every_request_ends_with_its_own_tokens_and_nothing_is_left(placement):
    outcomes = Counter()
    for seed in range(30):
        rng = random.Random(seed)
        rig = Rig(placement=placement, max_queued_requests=8, queue_timeout=12, failover_timeout=6, priority_ageing=3)
        live = [rig.worker(slots=2)]
        callers = []
        cancelled = set()
        for _ in range(150):
            [event] = rng.choices(["call", "step", "wait", "leave", "join", "drain", "drop"], [9, 9, 3, 1, 1, 0.5, 1])
            if event == "call":
                prompt = rng.choice("xyz") * rng.choice([3, 70])
                callers.append(rig.call(prompt, rng.randint(1, 6), rng.choice("abc"), rng.choice(PRIORITIES)))
            elif event == "wait":
                rig.clock.advance(rng.uniform(0, 3))
            elif event == "leave" and callers:
                caller = rng.choice(callers)
                caller.leave()
                cancelled.add(caller)
            elif event == "join":
                live.append(rig.worker(slots=rng.randint(1, 3)))
            elif event == "step" and live:
                rng.choice(live).step()
            elif event == "drain" and live:
                rng.choice(live).drain()
            elif event == "drop" and live:
                live.pop(rng.randrange(len(live))).drop()
        live.append(rig.worker())
        for _ in range(4):  # A request that has lost two workers waits a moment before it runs again.
            rig.clock.advance(TRIAL_DELAY_SECONDS)
            while busy := [worker for worker in live if worker.outputs]:
                rng.choice(busy).step()
                rig.clock.advance(0)  # One that ends during its trial lets the next begin on a timer.

        assert (rig.clock.timers, rig.dispatcher.unplaced(), len(rig.dispatcher._queue)) == ([], 0, 0), seed
        assert not any(rig.dispatcher.fleet.in_use(worker) for worker in live), seed
        for caller in callers:
            assert caller.stream.output == undisturbed(caller.prompt, len(caller.stream.output)), seed
            turned_away = isinstance(caller.error, Overloaded | Unavailable) or "crashed" in str(caller.error)
            assert caller.completed or caller in cancelled or turned_away, seed
            outcomes[caller.error.reason if caller.error else "moved" if caller.stream.moves else "other"] += 1
            caller.leave()
        assert rig.dispatcher.admission.live == 0, seed
        attempts = [submit.id for link in rig.links for submit in link.submits]
        assert len(attempts) == len(set(attempts)), seed

    assert {"moved", "queue_full", "queue_timeout", "no_worker"} <= outcomes.keys(), "the runs are too gentle"
