"""Windowed and recurrent layers, with hits, swap and drafts, on a model that checks everything that it reads."""

import random
from dataclasses import replace

import pytest
from checking_model import (
    FULL,
    KINDS,
    assert_all_is_free,
    engine_of,
    output_of,
    request,
    window,
)
from fake_model import History, run_to_end, with_free_drafts
from hypothesis import given, settings
from hypothesis import strategies as st

from ropeway.fairness.queue import SchedulingInfo
from ropeway.kernels.errors import UnsupportedError
from ropeway.loadtest.selftest.speculation import ScriptedDrafter
from ropeway.loadtest.simulator.shapes import SHAPES
from ropeway.worker.models.architecture import DeltaNet
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.limits import Device, batch_limits


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=100)
@given(
    shapes=st.lists(
        st.tuples(st.integers(0, 40), st.integers(1, 9), st.integers(1, 45), st.integers(0, 1)), min_size=1, max_size=8
    ),
    budget=st.integers(4, 30),
    depth=st.integers(1, 2),
    gap=st.integers(0, 12),
    snapshots=st.sampled_from([1, 9]),
    swap=st.sampled_from([0, 10, 60]),
    wrong_share=st.sampled_from([None, 0, 0.3]),
)
def test_every_read_is_right_through_chunks_hits_preemption_swap_and_drafts(
    kind, shapes, budget, depth, gap, snapshots, swap, wrong_share
):
    requests = [
        request(n, [2] * shared + [n % 3] * own, out, scheduling=SchedulingInfo(priority=priority))
        for n, (shared, own, out, priority) in enumerate(shapes)
    ]
    outputs = {each.key: output_of(each) for each in requests}
    drafter = None if wrong_share is None else ScriptedDrafter(outputs, wrong_share)
    engine, history = engine_of(KINDS[kind], budget, 96, depth, snapshots, swap, drafter), History()

    for each in requests:
        engine.scheduler.submit(each)
        for _ in range(gap):
            history.step(engine)
    run_to_end(engine, history=history)

    assert history.outputs == {key.id: output for key, output in outputs.items()}
    assert_all_is_free(engine, swap)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("depth", [1, 2])
def test_every_read_is_right_while_requests_are_paused_and_cancelled(kind, depth):
    """Pauses leave plans empty, so their copies and accepted drafts wait while slots change hands."""
    draw = random.Random(depth)
    prompts = [[2] * draw.randint(0, 40) + [n % 3] * draw.randint(1, 9) for n in range(40)]
    classes = [SchedulingInfo(priority=draw.randrange(3)) for _ in prompts]
    requests = [request(n, prompt, 40, scheduling=classes[n]) for n, prompt in enumerate(prompts)]
    outputs = {each.key: output_of(each) for each in requests}
    engine = with_free_drafts(engine_of(KINDS[kind], 16, 96, depth, swap=60, drafter=ScriptedDrafter(outputs, 0.3)))
    scheduler, history, cancelled = engine.scheduler, History(), set()

    for each in requests:
        scheduler.submit(each)
        for _ in range(6):
            scheduler.paused = {key for key in scheduler if draw.random() < 0.5}
            if scheduler.paused and draw.random() < 0.05:
                cancelled.add(min(scheduler.paused))
                scheduler.cancel(min(scheduler.paused))
            history.step(engine)
    scheduler.paused = set()
    run_to_end(engine, history=history)

    assert all([cancelled, history.preempted, engine.totals.accepted_tokens])
    assert all(history.outputs[key.id] == outputs[key] for key in outputs.keys() - cancelled)
    assert_all_is_free(engine, swap=60)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("drafts", [False, True])
def test_with_swap_a_preempted_sequence_computes_nothing_again_but_its_last_token(kind, depth, drafts):
    draw = random.Random(0)
    priorities = [SchedulingInfo(priority=n // 4) for n in range(6)]
    requests = [request(n, [n, *draw.choices(range(3), k=9)], 80, scheduling=priorities[n]) for n in range(6)]
    drafter = ScriptedDrafter({each.key: output_of(each) for each in requests}, 0.3) if drafts else None
    engine, history = engine_of(KINDS[kind], tokens=100, depth=depth, swap=200, drafter=drafter), History()

    for each in requests:
        engine.scheduler.submit(each)
        for _ in range(4):
            history.step(engine)
    run_to_end(engine, history=history)

    assert history.preempted
    assert engine.totals.prefill_tokens <= 6 * 10 + len(history.preempted)


def test_drafts_stop_where_a_snapshot_is_due_so_that_the_next_turn_still_hits():
    first = request(0, range(50), 20)
    engine = engine_of(KINDS["recurrent"], drafter=ScriptedDrafter({first.key: output_of(first)}, 0))
    output = run_to_end(engine, [first]).outputs[0]

    second = run_to_end(engine, [replace(request(1, [*range(50), *output, 1, 2], 1), speculate=False)])

    assert engine.totals.accepted_tokens > 8
    assert second.cached[1] == 64


@pytest.mark.parametrize("head_dim", [16, 32], ids=["one shape", "two shapes"])
def test_windowed_layers_hold_only_their_window_so_more_sequences_fit(head_dim):
    requests = [request(n, [n], 90) for n in range(3)]

    freeing = run_to_end(engine_of([FULL, *[window(8, head_dim)] * 5], tokens=100), requests)
    keeping = run_to_end(engine_of(tokens=100), requests)

    assert (bool(freeing.preempted), bool(keeping.preempted)) == (False, True)


@pytest.mark.parametrize(("kind", "cached"), [("full and windows", 68), ("recurrent", 64)])
def test_a_conversation_s_next_turn_is_a_hit(kind, cached):
    engine = engine_of(KINDS[kind])
    first = run_to_end(engine, [request(0, range(50), 20)])

    second = run_to_end(engine, [request(1, [*range(50), *first.outputs[0], 1, 2], 1)])
    rewritten = run_to_end(engine, [request(2, [*range(45), *[1] * 20], 1)])

    assert second.cached[1] == cached
    assert rewritten.cached[2] >= 40


def test_a_shared_prefix_gets_a_snapshot_from_its_second_user():
    engine = engine_of(KINDS["recurrent"])

    hits = [run_to_end(engine, [request(n, [*range(30), *[n] * 40], 1)]).cached[n] for n in range(3)]

    assert hits == [0, 0, 28]


def test_requests_that_arrive_together_compute_their_shared_prefix_once():
    history = run_to_end(
        engine_of(KINDS["recurrent"], budget=20), [request(n, [*range(50), *[n] * 9], 1) for n in range(4)]
    )

    assert history.cached == {0: 0, 1: 48, 2: 48, 3: 48}


def test_state_limits_the_default_slots_and_refuses_too_many_that_are_asked_for():
    net = DeltaNet(key_heads=1, value_heads=1, key_dim=2, value_dim=7, taps=2, layers=(0,))  # Its state is 100 bytes.
    model, device = replace(SHAPES["135m"], delta_net=net).to_config(), Device("cuda", 16, spare_bytes=10_000)

    fitted = batch_limits(WorkerSettings(), device, model)
    with_draft_model = batch_limits(WorkerSettings(), device, model, draft_state=50)

    assert (fitted.max_num_seqs, fitted.snapshots) == (26, 13)
    assert (with_draft_model.max_num_seqs, with_draft_model.snapshots) == (15, 8)
    with pytest.raises(UnsupportedError, match="lower --max-num-seqs"):
        batch_limits(WorkerSettings(max_num_seqs=256), device, model)
