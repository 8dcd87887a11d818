"""A paused request is in no new plan, and loses nothing by it."""

import random

import pytest
from fake_model import History, fake_engine, request, run_to_end, undisturbed

from ropeway.fairness.queue import PRIORITIES, SchedulingInfo
from ropeway.worker.scheduling.plan import Plan


def test_a_paused_sequence_waits_while_the_others_decode():
    engine, _ = fake_engine(block_tokens=4)
    requests = [request(0, prompt=4, output=9), request(1, prompt=3, output=9)]
    history = History()
    for each in requests:
        engine.scheduler.submit(each)
    history.step(engine)

    engine.scheduler.paused.add(requests[0].key)  # Its next token needs a new block.
    for _ in range(5):
        history.step(engine)
    engine.scheduler.paused.clear()
    run_to_end(engine, history=history)

    assert history.iterations == {0: [1, *range(7, 15)], 1: list(range(1, 10))}
    assert history.outputs == {number: undisturbed(each) for number, each in enumerate(requests)}


def test_nothing_is_launched_when_every_sequence_is_paused_and_what_is_in_flight_still_commits():
    engine, runner = fake_engine(depth=2)
    only = request(0, prompt=3, output=9)
    history = History()
    engine.scheduler.submit(only)
    history.step(engine)

    engine.scheduler.paused.add(only.key)
    for _ in range(3):
        history.step(engine)

    assert engine.scheduler.plan(now=100) == Plan()
    assert len(runner.plans) == 1
    assert history.outputs[0] == undisturbed(only)[:1]
    assert not engine.idle


@pytest.mark.parametrize("swap_blocks", [0, 20])
def test_a_paused_request_that_is_preempted_and_admitted_again_does_not_sample(swap_blocks):
    engine, _ = fake_engine(max_num_seqs=1, swap_blocks=swap_blocks, prefix_cache=False)
    paused = request(0, prompt=9, output=5)
    history = History()
    engine.scheduler.submit(paused)
    history.step(engine)

    engine.scheduler.paused.add(paused.key)
    engine.scheduler.submit(request(1, prompt=6, output=2, scheduling=SchedulingInfo(priority=max(PRIORITIES))))
    for _ in range(6):
        history.step(engine)

    assert (history.preempted, engine.scheduler.load().waiting) == ([0], 0)
    assert [len(history.outputs[number]) for number in (0, 1)] == [1, 2]
    engine.scheduler.paused.clear()
    assert run_to_end(engine, history=history).outputs[0] == undisturbed(paused)


@pytest.mark.parametrize("swap_blocks", [0, 20])
@pytest.mark.parametrize("depth", [1, 2])
def test_random_pauses_among_preemptions_and_cancels_change_no_token(depth, swap_blocks):
    draw = random.Random(depth)
    engine, runner = fake_engine(4, max_num_batched_tokens=9, blocks=16, depth=depth, swap_blocks=swap_blocks)
    scheduler = engine.scheduler
    requests = [request(number, draw.randint(1, 20), draw.randint(1, 30)) for number in range(60)]
    history, cancelled = History(), set()
    for each in requests:
        scheduler.submit(each)

    while not engine.idle:
        scheduler.paused = {key for key in scheduler if draw.random() < 0.5}
        if scheduler.paused and draw.random() < 0.01:
            cancelled.add(min(scheduler.paused))
            scheduler.cancel(min(scheduler.paused))
        launched = len(runner.plans)
        history.step(engine)
        for plan in runner.plans[launched:]:
            slots = plan.slots
            assert scheduler.paused.isdisjoint(runner.requests[slot].key for slot in slots)

    assert min(len(cancelled), len(history.preempted)) >= 3
    assert scheduler.load().kv_usage == 0
    for each in requests:
        output = history.outputs.get(each.key.id, [])
        assert output == undisturbed(each)[: len(output) if each.key in cancelled else None]
