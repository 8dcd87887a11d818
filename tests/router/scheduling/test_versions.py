"""Where requests go while workers with several fingerprints join, drain and leave."""

import random

import pytest
from fake_dispatch import Rig

from ropeway.router.errors import Unavailable
from ropeway.router.requests.pin import Pin


def test_new_requests_go_to_every_version():
    rig = Rig()
    workers = [rig.worker(fingerprint="old"), rig.worker(fingerprint="new")]

    rig.call()
    rig.call()

    assert [len(worker.submits) for worker in workers] == [1, 1]


def test_a_request_with_no_output_moves_to_another_version_and_its_pin_follows():
    rig, pin = Rig(), Pin()
    old = rig.worker(fingerprint="old")
    caller = rig.call(pin=pin)
    old.report(started=[old.submits[0].id], cached_tokens=[0])
    new = rig.worker(fingerprint="new")

    old.drop()
    new.step(4)

    assert (caller.completed, pin.fingerprint) == (True, "new")


def test_a_stream_waits_for_its_own_version_and_holds_up_nobody():
    rig = Rig(failover_timeout=30)
    old = rig.worker(fingerprint="old")
    stream = rig.call("stream")
    old.step(2)
    new = rig.worker(fingerprint="new")

    old.drop()
    others = [rig.call(str(number)) for number in range(5)]
    new.step(20)
    assert all(each.completed for each in others)
    assert "stream" not in new.prompts()

    rig.clock.advance(29)
    restarted = rig.worker(fingerprint="old")
    rig.clock.advance(9)
    restarted.step(2)
    assert stream.completed


@pytest.mark.parametrize("others", [0, 9])
def test_a_stream_whose_version_is_gone_for_good_is_told_so_on_time(others):
    rig = Rig(failover_timeout=30)
    old = rig.worker(fingerprint="old")
    stream = rig.call()
    old.step()
    old.drop()
    rig.worker(fingerprint="new")
    waiting = [rig.call(tenant="b") for _ in range(others)]

    rig.clock.advance(30)

    assert isinstance(stream.error, Unavailable)
    assert "no worker with this answer's fingerprint" in str(stream.error)
    assert not any(each.error for each in waiting)


@pytest.mark.parametrize(
    ("other", "moves"),
    [
        ({"fingerprint": "old"}, True),
        ({"fingerprint": "new"}, False),
        ({"fingerprint": "old", "max_context_tokens": 5}, False),
        ({"fingerprint": "old", "adapters": {"digests": {"sql": "v2"}}}, False),
    ],
    ids=str,
)
def test_an_overdue_worker_hands_over_what_can_move_unchanged_and_finishes_the_rest(other, moves):
    rig = Rig()
    adapters = {"adapters": {"digests": {"sql": "v1"}}}
    old = rig.worker(fingerprint="old", **adapters)
    stream = rig.call(adapter=("sql", "v1"))
    old.step()
    ready = rig.worker(**adapters | other)
    old.drain()
    assert not old.cancels

    old.drain(overdue=True)
    (ready if moves else old).step(3)

    assert (stream.completed, bool(old.cancels), bool(ready.submits)) == (True, moves, moves)


def test_the_only_worker_finishes_the_streams_that_come_to_it_however_long_that_takes():
    rig = Rig(failover_timeout=5)
    crashing = rig.worker(slots=8)
    streams = [rig.call(str(number)) for number in range(8)]
    crashing.step()
    only = rig.worker()
    only.drain(overdue=True)

    crashing.drop()
    rig.clock.advance(6)
    only.step(24)

    assert all(each.completed for each in streams)


def test_the_last_worker_of_a_version_finishes_the_streams_that_were_handed_to_it_however_full_the_rest_are():
    rig = Rig()
    first = rig.worker(slots=8, fingerprint="old")
    streams = [rig.call(str(number)) for number in range(8)]
    first.step()
    last, new = rig.worker(fingerprint="old"), rig.worker(fingerprint="new")
    first.drain(overdue=True)
    first.drop()
    for _ in range(9):
        rig.call("later", tenant="b")

    last.drain(overdue=True)
    assert len(last.outputs) <= 3, "its window holds"
    last.step(24)

    assert all(each.completed for each in streams)
    assert set(new.prompts()) == {"later"}


def test_a_worker_that_has_left_dns_takes_the_streams_of_its_version_that_have_nowhere_else():
    rig = Rig()
    crashing = rig.worker(fingerprint="old")
    stream = rig.call()
    crashing.step()
    unlisted, new = rig.worker(fingerprint="old"), rig.worker(fingerprint="new")
    rig.dispatcher.fleet.list_only({crashing, new})

    crashing.drop()
    rig.clock.advance(200)
    unlisted.step(3)

    assert stream.completed


def test_choices_that_share_a_pin_stay_together_and_move_together():
    rig, pin = Rig(), Pin()
    workers = {name: rig.worker(slots=4, fingerprint=name) for name in ("one", "two")}
    choices = [rig.call(pin=pin) for _ in range(4)]
    chosen = workers.pop(pin.fingerprint)
    assert len(chosen.submits) == 4

    chosen.drop()
    workers[pin.fingerprint].step(4)

    assert all(each.completed for each in choices)


def test_a_later_choice_has_the_adapter_of_the_first():
    rig, pin = Rig(), Pin()
    first = rig.worker(adapters={"digests": {"sql": "v1"}})
    rig.call(adapter=("sql", "v1"), pin=pin)
    rig.worker(adapters={"digests": {"sql": "v2"}})

    rig.call(adapter=("sql", "v2"), pin=pin)

    assert [submit.adapter for submit in first.submits] == ["v1", "v1"]


def test_a_request_that_came_before_a_smaller_version_waits_for_a_worker_that_it_fits():
    rig = Rig()
    large = rig.worker(fingerprint="old", max_context_tokens=100)
    callers = [rig.call(str(number), max_tokens=9) for number in range(5)]

    small = rig.worker(fingerprint="new", max_context_tokens=5)
    large.step(45)

    assert all(each.completed for each in callers)
    assert not small.submits


def test_a_suspect_whose_version_is_gone_does_not_hold_up_the_trials_of_another():
    rig = Rig()
    callers = {}
    for name in ("old", "new"):
        worker = rig.worker(fingerprint=name)
        callers[name] = rig.call(name, tenant=name)
        worker.step()
        worker.drop()
        rig.worker(fingerprint=name).drop()
    new = rig.worker(fingerprint="new")

    rig.clock.advance(2)
    new.step(3)

    assert callers["new"].completed


def test_a_worker_with_another_number_of_token_ids_is_refused():
    rig = Rig()
    rig.worker(vocab_size=258)
    rig.worker(vocab_size=200, fingerprint="new")

    assert "it has 200 token ids" in rig.dispatcher.fleet.refusals()["w1"]


@pytest.mark.parametrize("seed", range(30))
def test_any_rolling_upgrade_completes_every_request_within_one_version(seed):
    chance, rig = random.Random(seed), Rig()
    workers = {rig.worker(slots=2, fingerprint="0"): "0" for _ in range(3)}
    pins, answered_by = {}, {}
    for tick in range(700):
        if tick < 200 and chance.random() < 0.2:
            pin = Pin()
            for choice in range(chance.choice([1, 1, 3])):
                pins[rig.call(f"{tick} {choice}", chance.randrange(1, 30), chance.choice("ab"), pin=pin)] = pin
        if tick < 200 and chance.random() < 0.05:
            oldest = next(each for each in workers if not each.draining)
            version = str(tick // 50)
            workers[rig.worker(slots=2, fingerprint=version)] = version
            oldest.drain()
        for worker, version in list(workers.items()):
            if worker.draining and chance.random() < 0.3:
                worker.drain(overdue=True)
            if worker.draining and not worker.outputs:
                del workers[worker]
                worker.drop()
                continue
            frame = worker.run()
            for submit in worker.submits:
                if submit.id in frame.ids:
                    answered_by.setdefault(bytes(list(submit.prompt)).decode(), set()).add(version)
            worker.deliver(frame)
        rig.clock.advance(0.1)

    assert all(each.completed and answered_by[each.prompt] == {pin.fingerprint} for each, pin in pins.items())
    assert (rig.clock.timers, rig.dispatcher.unplaced()) == ([], 0)
