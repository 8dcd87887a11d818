import logging
import pickle
from dataclasses import replace

import pytest
from fake_model import VOCAB, History, fake_engine, request, run_to_end, undisturbed
from hypothesis import given, settings
from hypothesis import strategies as st

from ropeway.fairness.queue import HIGH, LOW, PRIORITIES, SchedulingInfo
from ropeway.worker.scheduling.batch_policy import WholeBatchPolicy
from ropeway.worker.scheduling.latency_controller import LatencyController
from ropeway.worker.scheduling.outputs import Load

EMPTY = Load(running=0, waiting=0, queued_tokens=0, kv_usage=0)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_waiting_request_takes_a_freed_slot_in_the_next_iteration(depth):
    engine, _ = fake_engine(max_num_seqs=3, depth=depth)

    history = run_to_end(engine, [request(n, output=length) for n, length in enumerate([20, 200, 800, 50])])

    assert history.iterations[0][-1] == 20
    assert history.iterations[3][0] == 20 + depth


def test_decodes_get_their_token_in_every_iteration_of_a_long_prefill():
    engine, runner = fake_engine(max_num_batched_tokens=16)

    history = run_to_end(engine, [request(0, output=40), request(1, prompt=300)])

    assert history.iterations[0] == list(range(1, 41))
    assert [plan.tokens for plan in runner.plans[:20]] == [16] * 20


def test_a_short_prompt_does_not_wait_for_long_ones_ahead_of_it():
    engine, _ = fake_engine(max_num_batched_tokens=16)

    history = run_to_end(engine, [request(0, prompt=800), request(1, prompt=800), request(2, prompt=8)])

    assert history.iterations[2] == [1]
    assert history.iterations[0] < history.iterations[1]


def test_a_long_prompt_finishes_under_an_endless_supply_of_short_ones():
    engine, _ = fake_engine(max_num_batched_tokens=16)
    history = History()
    engine.scheduler.submit(request(0, prompt=800))

    for number in range(1, 101):
        engine.scheduler.submit(request(number, prompt=16))
        history.step(engine)

    assert 0 in history.outputs


def test_two_long_prompts_with_room_for_one_run_in_turn():
    engine, runner = fake_engine(max_num_batched_tokens=16, blocks=30)

    history = run_to_end(engine, [request(n, prompt=100, output=10) for n in range(2)])

    assert history.preempted == []
    assert sum(plan.tokens for plan in runner.plans) == 2 * 109
    assert history.count == 2 * (7 + 9)


def test_blocks_are_taken_as_tokens_need_them():
    engine, _ = fake_engine(max_num_batched_tokens=8, blocks=100)
    engine.scheduler.submit(request(0, prompt=24, output=100))

    usage = []
    for _ in range(8):
        engine.step()
        usage.append(engine.scheduler.load().kv_usage)

    assert usage == [0.02, 0.04, 0.06, 0.07, 0.07, 0.07, 0.07, 0.08]


def test_the_youngest_is_preempted_and_keeps_its_place_in_the_queue():
    engine, _ = fake_engine(max_num_seqs=2, blocks=12)
    requests = [request(n, prompt=4, output=40) for n in range(3)]

    history = run_to_end(engine, requests)

    assert history.preempted[0] == 1
    assert 0 not in history.preempted
    assert history.iterations[0][-1] < history.iterations[1][-1] < history.iterations[2][-1]
    assert [history.outputs[n] for n in range(3)] == [undisturbed(each) for each in requests]


def test_the_preemption_warning_is_rare_and_names_the_setting(caplog):
    engine, _ = fake_engine(blocks=12, clock=lambda: 0)

    with caplog.at_level(logging.WARNING):
        history = run_to_end(engine, [request(n, prompt=4, output=40) for n in range(8)])

    assert len(history.preempted) > 5
    assert len(caplog.records) == 1
    assert "--kv-cache-tokens" in caplog.text


def test_a_row_with_no_usable_token_fails_alone():
    engine, _ = fake_engine(next_token=lambda context, owner: -1 if owner.key[1] == 1 and len(context) > 2 else 5)

    history = run_to_end(engine, [request(n, output=6) for n in range(3)])

    assert history.failed == [1]
    assert history.outputs == {0: [5] * 6, 1: [5] * 2, 2: [5] * 6}
    assert engine.scheduler.load() == EMPTY


def test_a_tenant_that_floods_does_not_keep_another_from_the_next_free_slot():
    engine, _ = fake_engine(max_num_seqs=2)
    history = History()
    for number in range(500):
        engine.scheduler.submit(request(number, output=10 + number % 2 * 5, scheduling=SchedulingInfo("flood")))
    history.step(engine)

    run_to_end(engine, [request(500, scheduling=SchedulingInfo("other"))], history)

    assert history.iterations[500] == [history.iterations[0][-1] + 1]


def test_when_blocks_run_out_the_tenant_that_was_served_most_gives_way():
    engine, _ = fake_engine(blocks=24)
    tenants = ["big", "big", "big", "small"]

    history = run_to_end(
        engine, [request(n, prompt=4, output=40, scheduling=SchedulingInfo(name)) for n, name in enumerate(tenants)]
    )

    assert history.preempted[:2] == [2, 1]


@pytest.mark.parametrize("short_of", [{"max_num_seqs": 3}, {"blocks": 22}], ids=str)
def test_an_urgent_request_takes_a_low_ones_place_at_once_and_equals_wait(short_of, caplog):
    engine, _ = fake_engine(**short_of)
    history = History()
    requests = [request(n, prompt=17, output=8, scheduling=SchedulingInfo(priority=LOW)) for n in range(4)]
    requests.append(request(4, prompt=17, output=2, scheduling=SchedulingInfo(priority=HIGH)))
    for each in requests[:4]:
        engine.scheduler.submit(each)
    history.step(engine)
    history.step(engine)

    run_to_end(engine, requests[4:], history)

    assert (history.iterations[4][0], history.preempted) == (3, [2])
    assert history.outputs == {n: undisturbed(each) for n, each in enumerate(requests)}
    assert not caplog.records


@pytest.mark.parametrize(("ageing", "finishes"), [(40, True), (float("inf"), False)])
def test_ageing_gets_a_low_request_through_endless_urgent_work(ageing, finishes):
    engine, _ = fake_engine(max_num_seqs=2, ageing=ageing)
    history = History()
    engine.scheduler.submit(request(0, output=50, scheduling=SchedulingInfo(priority=LOW)))

    for number in range(1, 100):
        for twin in (number, 1000 + number):
            engine.scheduler.submit(request(twin, output=3, scheduling=SchedulingInfo(priority=HIGH)))
        history.step(engine)

    assert len(history.outputs.get(0, [])) == 50 * finishes
    assert history.preempted == []


def test_an_aged_request_that_lacks_memory_does_not_hold_up_an_urgent_one_that_fits():
    engine, _ = fake_engine(blocks=40, ageing=0)
    history = History()
    for number in range(2):
        engine.scheduler.submit(request(number, prompt=90, output=40, scheduling=SchedulingInfo(priority=LOW)))

    for number in range(2, 6):
        engine.scheduler.submit(request(number, scheduling=SchedulingInfo(priority=HIGH)))
        history.step(engine)

    assert set(history.outputs) >= {2, 3, 4, 5}


def test_a_plan_is_plain_data_that_another_process_could_run():
    engine, runner = fake_engine(blocks=12, swap_blocks=20, depth=2)

    run_to_end(engine, [request(n, prompt=4, output=40) for n in range(3)])

    assert any(plan.copies for plan in runner.plans)
    assert pickle.loads(pickle.dumps(runner.plans)) == runner.plans


SCHEDULING = st.builds(SchedulingInfo, st.sampled_from("aab"), st.just(1.0), st.sampled_from(PRIORITIES))
ACTIONS = st.one_of(
    st.tuples(st.just("submit"), st.integers(1, 24), st.integers(1, 24), st.booleans(), SCHEDULING, st.integers(0, 24)),
    st.tuples(st.just("submit"), st.integers(1, 6), st.integers(12, 24), st.just(False), SCHEDULING, st.just(0)),
    st.tuples(st.just("step"), st.integers(1, 12)),
    st.tuples(st.just("cancel"), st.integers(0, 12)),
)


@settings(max_examples=600)
@given(
    actions=st.lists(ACTIONS, min_size=10, max_size=50),
    slots=st.integers(1, 6),
    spare_budget=st.integers(0, 20),
    blocks=st.integers(12, 24),
    depth=st.sampled_from([1, 2]),
    swap_blocks=st.sampled_from([0, 5, 50]),
    policy=st.sampled_from(["cache", "cache", "no cache", "whole batches", "latency target"]),
)
def test_whatever_happens_every_request_gets_its_own_tokens_and_nothing_leaks(
    actions, slots, spare_budget, blocks, depth, swap_blocks, policy
):
    """The fake runner checks both caps on every plan, and the pool raises on a double free."""
    policies = {
        "cache": {},
        "no cache": {"prefix_cache": False},
        "whole batches": {"policy": WholeBatchPolicy(3)},
        "latency target": {"policy": LatencyController(2.5)},
    }
    engine, _ = fake_engine(
        slots, slots + spare_budget, blocks, depth=depth, ageing=30, swap_blocks=swap_blocks, **policies[policy]
    )
    history = History()
    requests = []
    cancelled = {}
    for kind, size, *rest in actions:
        if kind == "submit":
            output, may_stop, scheduling, shared_tokens = rest
            stops = frozenset(range(VOCAB // 8) if may_stop else ())
            new = request(len(requests), prompt=size, output=output, stop_token_ids=stops, scheduling=scheduling)
            earlier = (*requests[-1].prompt, *undisturbed(requests[-1])) if requests else ()
            requests.append(replace(new, prompt=(earlier[:shared_tokens] + new.prompt)[:size]))
            engine.scheduler.submit(requests[-1])
        elif kind == "cancel" and size < len(requests):
            engine.scheduler.cancel((b"", size))
            cancelled[size] = len(history.outputs.get(size, []))
        for _ in range(size if kind == "step" else 0):
            history.step(engine)
            load = engine.scheduler.load()
            assert load.running <= slots
            assert load.running or not load.kv_usage

    work = sum(len(each.prompt) + each.max_tokens + depth for each in requests)
    run_to_end(engine, history=history, max_steps=2 * work + 5)

    for number, each in enumerate(requests):
        assert history.outputs.get(number, []) == undisturbed(each)[: cancelled.get(number)]
    assert engine.scheduler.load() == EMPTY
    assert not len(engine.scheduler._waiting._fair_queue)
    host = engine.scheduler._cache._managers[0]._host_pool
    assert host.take(host.available) == tuple(range(swap_blocks))
    whole_pool = request(99, prompt=blocks * 4 - 1)
    assert run_to_end(engine, [whole_pool]).outputs[99] == undisturbed(whole_pool)
