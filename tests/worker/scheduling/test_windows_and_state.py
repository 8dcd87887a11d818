"""Windowed and recurrent layers, with hits, swap and drafts, on a model that checks everything that it reads."""

import random
from dataclasses import replace

import pytest
from checking_model import (
    FULL,
    KINDS,
    CheckingRunner,
    assert_all_is_free,
    engine_of,
    limits_of,
    output_of,
    request,
    window,
)
from fake_model import History, run_to_end, with_free_drafts
from hypothesis import given, settings
from hypothesis import strategies as st
from pooling_requests import pooling_request

from ropeway.fairness.queue import SchedulingInfo
from ropeway.kernels.errors import UnsupportedError
from ropeway.loadtest.selftest.speculation import ScriptedDrafter
from ropeway.loadtest.simulator.shapes import SHAPES
from ropeway.worker.models.architecture import DeltaNet
from ropeway.worker.scheduling.plan import Admission
from ropeway.worker.scheduling.pooling.scheduler import PoolingScheduler
from ropeway.worker.scheduling.pooling.spans import ChunkedInputs
from ropeway.worker.scheduling.sequence import Sequence
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.speculation.draft_cache import DraftCache
from ropeway.worker.startup.limits import Device, batch_limits, divided_for_context, with_tiers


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


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "recurrent"])
def test_requests_up_to_the_longest_all_end_though_they_share_blocks_in_a_tight_pool(kind):
    longer_than_the_pool = preempted = 0
    for seed in range(25):
        draw = random.Random(seed)
        budget, tokens, swap = draw.randint(4, 40), draw.choice([24, 40, 64]), draw.choice([0, 10, 60])
        outputs = {}
        drafter = draw.choice([None, ScriptedDrafter(outputs, 0.3)])
        engine = engine_of(KINDS[kind], budget, tokens, draw.randint(1, 2), swap=swap, drafter=drafter)
        scheduler, history, cancelled = with_free_drafts(engine).scheduler, History(), set()
        longest = min(scheduler.limits.max_sequence_tokens, 130)

        for number in range(8):
            length = draw.choice([longest, draw.randint(2, longest)])
            prompt = [2] * draw.randrange(length - 1) + [number % 3] * length
            output = draw.randint(1, min(length - 1, 30))
            scheduling = SchedulingInfo(tenant=draw.choice("ab"), priority=draw.randrange(2))
            each = request(number, prompt[: length - output], output, scheduling=scheduling)
            outputs[each.key] = output_of(each)
            longer_than_the_pool += length > tokens
            scheduler.submit(each)
            for _ in range(draw.randint(0, 12)):
                scheduler.paused = {key for key in scheduler if draw.random() < 0.1}
                if scheduler.paused and draw.random() < 0.05:
                    cancelled.add(min(scheduler.paused))
                    scheduler.cancel(min(scheduler.paused))
                history.step(engine)
                assert all(0 <= pool.available <= pool.size - len(pool.ref_counts) for pool in scheduler._cache.pools)
        scheduler.paused = set()
        run_to_end(engine, history=history)

        assert all(history.outputs[key.id] == outputs[key] for key in outputs.keys() - cancelled)
        assert_all_is_free(engine, swap)
        preempted += len(history.preempted)
    assert preempted
    assert longer_than_the_pool or kind == "two windows and two shapes"


def test_the_layers_without_a_window_set_the_longest_request():
    engine = engine_of([FULL, *[window(8)] * 5], budget=8, tokens=40)
    longest = request(0, [1] * 130, 10)  # Of the pool's 60 blocks, each windowed group needs 5.

    assert engine.scheduler.limits.max_sequence_tokens == 140
    assert run_to_end(engine, [longest]).outputs[0] == output_of(longest)


def test_prompts_that_share_most_of_a_windowed_pool_run_together():
    engine = engine_of([window(100)], tokens=96)
    requests = [request(number, [1] * 60 + [2] * number, 4) for number in range(4)]

    history = run_to_end(engine, requests)

    assert history.outputs == {each.key.id: output_of(each) for each in requests}
    assert max(plan.decodes for plan in engine.runner.plans) == 4


def test_memory_is_not_moved_from_windows_that_need_it_to_load_from_a_tier():
    limits = limits_of([FULL, window(64, head_dim=160)], budget=8, tokens=4, snapshots=0, swap=0, drafter=None)
    settings, memory = WorkerSettings(), 2000 * FULL.token_bytes(2)

    divided = divided_for_context(limits, settings, 10_000, memory, value_bytes=2)
    sized = with_tiers(replace(divided, blocks=memory // divided.block_bytes(2)), settings, 2, host_bytes=memory)

    assert sized.max_sequence_tokens == 660  # With half of the memory, the windowed layers would allow only 100.


def test_a_pool_without_windows_grows_up_to_half_of_memory_but_only_as_far_as_the_context_needs():
    limits = limits_of([FULL, window(8, head_dim=160)], budget=8, tokens=4, snapshots=0, swap=0, drafter=None)
    memory = 1000 * FULL.token_bytes(2)

    def share_for(**settings):
        return divided_for_context(limits, WorkerSettings(**settings), 10_000, memory, value_bytes=2).groups[0].share

    assert [share_for(max_context_tokens=context) for context in (100, 300, 5000)] == [3, 5, 10]
    assert share_for(kv_cache_tokens=64) == 3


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


def _tight_limits():
    """A window and a chunk take 6 of the 8 blocks, and the budget would allow a chunk of 16 blocks."""
    return limits_of([window(9)], budget=64, tokens=32, snapshots=0, swap=0, drafter=None)


def test_an_input_to_embed_may_be_longer_than_a_windowed_pool():
    limits, prompt = _tight_limits(), random.Random(0).choices(range(3), k=150)
    scheduler, runner = PoolingScheduler(ChunkedInputs(limits, prefix_cache=True)), CheckingRunner(limits)
    scheduler.submit(pooling_request(0, [prompt]))

    while (plan := scheduler.plan(0.0)).slots:
        runner.launch(plan)

    assert all(len(plan.slots) == 1 for plan in runner.plans)
    assert [token for plan in runner.plans for token in plan.token_ids[0]] == prompt


@pytest.mark.parametrize(("prompt", "written"), [(150, 0), (3, 100), (30, 100), (36, 100)])
def test_a_draft_model_catches_up_on_a_sequence_that_is_longer_than_its_windowed_pool(prompt, written):
    limits, each = _tight_limits(), request(0, random.Random(0).choices(range(3), k=prompt), written + 1)
    cache, runner = DraftCache(limits, vocab_size=3), CheckingRunner(limits)
    sequence = Sequence(0, each, account=None, slot=0, protected=False)
    *sequence.output, expected = output_of(each)
    whole = replace(each, output=tuple(sequence.output))

    while missing := cache.missing_tokens(sequence):
        plan = cache.plan_chunks({sequence: min(missing, 64)})
        assert plan.tokens
        result = runner.launch(replace(plan, admitted=(Admission(0, whole),)))  # The runner checks against that text.

    assert result.tokens() == [expected]
