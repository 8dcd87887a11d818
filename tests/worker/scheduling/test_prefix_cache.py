from dataclasses import replace

import pytest
from fake_model import History, fake_engine, request, run_to_end, undisturbed

from ropeway.fairness.queue import SchedulingInfo

COMMON = tuple(range(100, 140))


def sharing(number, tail=3, output=2, **more):
    own = request(number, prompt=tail, output=output, **more)
    return replace(own, prompt=COMMON + own.prompt)


def prefilled(runner):
    return sum(len(chunk.token_ids) for plan in runner.plans for chunk in plan.chunks)


def test_a_repeated_prompt_computes_only_its_last_block():
    engine, runner = fake_engine()
    first = sharing(0, tail=0)

    history = run_to_end(engine, [replace(first, key=(b"", 1))], run_to_end(engine, [first]))

    assert history.cached == {0: 0, 1: 36}
    assert prefilled(runner) == 40 + 4
    assert history.outputs[1] == undisturbed(first)


@pytest.mark.parametrize("depth", [1, 2])
def test_the_next_turn_reuses_the_output_too(depth):
    engine, _ = fake_engine(depth=depth)
    first = request(0, prompt=6, output=19)
    second = replace(request(1, output=3), prompt=(*first.prompt, *undisturbed(first), 7, 7, 7, 7))

    history = run_to_end(engine, [second], run_to_end(engine, [first]))

    assert history.cached[1] == 24
    assert history.outputs[1] == undisturbed(second)


@pytest.mark.parametrize("budget", [9, 16, 500])
def test_requests_that_arrive_together_compute_their_prefix_once_and_hold_one_copy(budget):
    engine, runner = fake_engine(max_num_batched_tokens=budget, blocks=100)
    requests = [sharing(n, tail=1, output=3) for n in range(8)]
    history = History()
    for each in requests:
        engine.scheduler.submit(each)

    usage = []
    for _ in range(20):
        history.step(engine)
        usage.append(engine.scheduler.load().kv_usage)

    assert prefilled(runner) == 40 + 8
    assert max(usage) <= (10 + 8) / 100
    assert history.outputs == {n: undisturbed(each) for n, each in enumerate(requests)}


def test_shared_blocks_let_more_run_than_the_pool_could_hold_apart():
    engine, runner = fake_engine(blocks=22)
    run_to_end(engine, [sharing(9)])

    run_to_end(engine, [sharing(n, tail=1, output=3) for n in range(8)])

    assert max(plan.decodes for plan in runner.plans) == 8


@pytest.mark.parametrize(
    ("first", "second", "cached"),
    [
        (SchedulingInfo("a"), SchedulingInfo("a"), 40),
        (SchedulingInfo("a"), SchedulingInfo("b"), 0),
        (SchedulingInfo("a", cache_group="g"), SchedulingInfo("b", cache_group="g"), 40),
        (SchedulingInfo("a", cache_group="g"), SchedulingInfo("g"), 0),
        (SchedulingInfo("a", cache_group="g"), SchedulingInfo("group g"), 0),
    ],
)
def test_tenants_share_only_within_a_group(first, second, cached):
    engine, _ = fake_engine()

    history = run_to_end(engine, [sharing(0, scheduling=first), sharing(1, scheduling=second)])

    assert history.cached[1] == cached


def test_the_same_block_after_another_start_is_no_hit():
    engine, _ = fake_engine()
    other = replace(sharing(1), prompt=(1, 2, 3, 4, *COMMON[4:]))

    assert run_to_end(engine, [sharing(0), other]).cached[1] == 0


def test_it_can_be_turned_off():
    engine, runner = fake_engine(prefix_cache=False)

    history = run_to_end(engine, [sharing(2)], run_to_end(engine, [sharing(0), sharing(1)]))

    assert (set(history.cached.values()), prefilled(runner)) == ({0}, 3 * 43)


def test_the_least_recently_used_goes_first_and_from_its_end():
    engine, _ = fake_engine(blocks=14)
    old, recent = request(0, prompt=17), request(1, prompt=17)
    for each in (recent, old, replace(recent, key=(b"", 2)), request(3, prompt=32)):
        run_to_end(engine, [each])

    history = run_to_end(engine, [replace(recent, key=(b"", 4)), replace(old, key=(b"", 5))])

    assert history.cached == {4: 16, 5: 8}


def test_a_prefix_that_is_evicted_while_its_reader_waits_is_computed_again():
    engine, _ = fake_engine(blocks=20)
    run_to_end(engine, [sharing(0)])

    history = run_to_end(engine, [request(1, prompt=38, output=42), sharing(2)])

    assert history.cached[2] == 0
    assert history.outputs[2] == undisturbed(sharing(2))


@pytest.mark.parametrize("depth", [1, 2])
def test_when_the_writer_of_a_shared_prefix_is_cancelled_the_other_request_continues_it(depth):
    engine, _ = fake_engine(max_num_batched_tokens=10, depth=depth)
    history = History()
    for number in range(2):
        engine.scheduler.submit(sharing(number))
    history.step(engine)

    engine.scheduler.cancel((b"", 0))
    run_to_end(engine, history=history)

    assert history.cached[1] == 8
    assert history.outputs == {1: undisturbed(sharing(1))}
