import random

import pytest
from fake_model import History, fake_engine, request, run_to_end, undisturbed

from ropeway.fairness.queue import HIGH, SchedulingInfo
from ropeway.loadtest.benchmarks.features.packing import packing


def run_in_small_pool(**options):
    """Run eight requests in a pool that holds two. Return the history, the tokens recomputed and the swaps out."""
    engine, runner = fake_engine(blocks=2 * 52, prefix_cache=False, **options)
    requests = [request(n, prompt=8, output=200) for n in range(8)]
    history = run_to_end(engine, requests)
    assert history.outputs == {n: undisturbed(each) for n, each in enumerate(requests)}
    recomputed = sum(plan.tokens for plan in runner.plans) - 8 * 207
    return history, recomputed, sum(swap.to_host for plan in runner.plans for swap in plan.copies)


def test_a_swapped_sequence_computes_nothing_again():
    history, recomputed, swaps = run_in_small_pool(swap_blocks=400)

    assert swaps == len(history.preempted) > 3
    assert recomputed == 0


@pytest.mark.parametrize("depth", [1, 2])
def test_when_the_host_is_full_the_rest_are_recomputed(depth):
    history, recomputed, swaps = run_in_small_pool(swap_blocks=30, depth=depth)

    assert 0 < swaps < len(history.preempted)
    assert 0 < recomputed < run_in_small_pool(depth=depth)[1]


def test_cancelling_a_swapped_request_frees_its_place_on_the_host():
    engine, runner = fake_engine(max_num_seqs=1, swap_blocks=5)
    history = History()
    for number in (0, 2):
        engine.scheduler.submit(request(number, prompt=18, output=50))
        history.step(engine)
        engine.scheduler.submit(request(number + 1, scheduling=SchedulingInfo(priority=HIGH)))
        history.step(engine)
        engine.scheduler.cancel((b"", number))

    assert [swap.to_host for plan in runner.plans for swap in plan.copies] == [True, True]


@pytest.mark.parametrize("depth", [1, 2])
def test_a_sequence_that_preempts_itself_waits_until_it_has_room_to_go_on(depth):
    engine, _ = fake_engine(max_num_batched_tokens=8, blocks=104, depth=depth)

    history = run_to_end(engine, [request(0, prompt=400), request(1, prompt=6, output=60)])

    assert history.preempted == [1]


def test_on_chat_lengths_a_full_pool_wastes_little_and_does_not_thrash():
    draw = random.Random(0)
    lengths = [(min(4000, int(draw.lognormvariate(6.8, 0.7))), draw.randint(20, 400)) for _ in range(400)]

    empty, _, _, ratio, preemptions, recomputed = packing(lengths, pool_tokens=40_000).values()

    assert 0 < empty < 4
    assert ratio >= 2
    assert preemptions < 2
    assert recomputed < 1
