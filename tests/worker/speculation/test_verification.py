"""Drafts in the scheduler, on a model whose tokens are a hash of what its paged cache holds."""

import random
from dataclasses import replace

import pytest
from fake_model import (
    VOCAB,
    FakeRunner,
    History,
    count_branches,
    fake_engine,
    hashed,
    logprob_of,
    request,
    run_to_end,
    undisturbed,
    with_free_drafts,
)

from ropeway.fairness.queue import SchedulingInfo
from ropeway.loadtest.selftest.speculation import ScriptedDrafter
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.sequence import Sampling
from ropeway.worker.speculation.draft_model import DraftModel
from ropeway.worker.speculation.lookup import Lookup


def drafting(number, prompt, output, **more):
    return request(number, prompt, output, speculate=True, **more)


def scripted(requests, wrong_share=0):
    """It goes on past a stop token, as a drafter that knows nothing of stops would."""
    outputs = {each.key: undisturbed(replace(each, stop_token_ids=frozenset())) for each in requests}
    return ScriptedDrafter(outputs, wrong_share)


def looping(context, request):
    """It mostly repeats itself."""
    token = hashed(context, request)
    return context[-5] if len(context) > 5 and token % 6 else token


def draft_model(next_token, slots=8, tokens=64, blocks=1000, vocab=VOCAB, positions=10_000):
    limits = Limits(slots, tokens, blocks, block_tokens=4)
    runner = FakeRunner(limits, next_token)
    return DraftModel(runner, limits, vocab, positions, clock=lambda: 0), runner


def last_decoded(plans):
    """Return the last position of each decode, with its drafts."""
    return [span.start + span.samples - 1 for plan in plans for span in plan.spans()[: plan.decodes]]


def random_requests(draw):
    shared = tuple(draw.choices(range(VOCAB), k=20))
    requests = []
    for number in range(draw.randint(1, 12)):
        fields = {
            "prompt": (*shared[: draw.randint(0, 20)], number),
            "sampling": Sampling(VOCAB, top_logprobs=0),
            "stop_token_ids": frozenset(draw.sample(range(VOCAB), draw.choice([0, 8]))),
            "scheduling": SchedulingInfo(priority=draw.randint(0, 2)),
            "speculate": draw.random() < 0.8,
        }
        requests.append(replace(request(number, output=draw.randint(20, 50)), **fields))
    return requests


@pytest.mark.parametrize("kind", ["lookup", "draft model", "often right", "always wrong", "two branches"])
def test_no_drafter_changes_a_token_or_leaks_a_block_under_any_schedule(kind):
    drafted = accepted = preempted = won = 0
    for seed in range(60):
        draw = random.Random(seed)
        requests = random_requests(draw)
        slots, tokens, blocks = draw.randint(1, 6), draw.randint(6, 40), draw.choice([18, 24, 200])
        outputs = {each.key: undisturbed(each, looping) for each in requests}
        drafter = {
            "lookup": Lookup(),
            "draft model": draft_model(lambda context, _: context[-5:][0], slots, tokens, blocks)[0],
            "often right": ScriptedDrafter(outputs, 0.2),
            "always wrong": ScriptedDrafter(outputs, 1),
            "two branches": ScriptedDrafter(outputs, 0.1, doubt_share=1),
        }[kind]
        options = {
            "depth": draw.randint(1, 2),
            "swap_blocks": draw.choice([0, 12]),
            "prefix_cache": draw.random() < 0.7,
        }
        engine, _ = fake_engine(slots, tokens, blocks, next_token=looping, drafter=drafter, **options)
        branches = count_branches(engine)
        history, cancelled = History(), draw.choice(requests)
        for each in requests:
            engine.scheduler.submit(each)
            for _ in range(draw.randint(0, 8)):
                history.step(engine)
        engine.scheduler.cancel(cancelled.key)
        run_to_end(engine, history=history)

        for each in requests:
            output = history.outputs.get(each.key.id, [])
            assert output == outputs[each.key][: len(output) if each is cancelled else None], seed
            expected = [logprob_of([*each.prompt, *output[: at + 1]]) for at in range(len(output))]
            assert [got.logprob for got in history.logprobs.get(each.key.id, [])] == expected
        assert engine.scheduler.load().kv_usage == 0
        drafted += engine.totals.drafted_tokens
        accepted += engine.totals.accepted_tokens
        preempted += len(history.preempted)
        won += branches["won"]
    assert drafted > 1000
    assert won > 200 or kind != "two branches"
    assert preempted > 20
    assert accepted == 0 if kind == "always wrong" else accepted > 500


@pytest.mark.parametrize("length", range(12, 17))
@pytest.mark.parametrize("ended_by", ["a stop token", "max_tokens"])
def test_nothing_after_the_end_is_sent_counted_or_cached(ended_by, length):
    whole = drafting(3, prompt=6, output=30)
    output = undisturbed(whole)
    stops = {"stop_token_ids": frozenset([output[length - 1]])}
    cut = replace(whole, **stops if ended_by == "a stop token" else {"max_tokens": length})
    assert undisturbed(cut) == output[:length]
    engine, runner = fake_engine(drafter=scripted([whole]))

    history = run_to_end(engine, [cut])
    counted = engine.totals.accepted_tokens + history.count
    later = run_to_end(engine, [replace(request(1), prompt=(*whole.prompt, *output))])

    assert history.outputs[3] == output[:length]
    assert history.count < length == counted
    assert max(last_decoded(runner.plans)) == 6 + length - 2
    assert later.cached[1] == (6 + length - 1) // 4 * 4


def test_drafts_are_cut_at_the_end_of_a_block_if_the_pool_is_empty_and_nobody_is_preempted():
    requests = [drafting(number, prompt=2, output=31) for number in range(2)]
    plain, _ = fake_engine(blocks=16, headroom=32)
    engine, runner = fake_engine(blocks=16, headroom=32, drafter=scripted(requests, wrong_share=0.3))
    # The second is much longer, and holds all but one block from the start.
    crowding = [drafting(0, prompt=1, output=20), drafting(1, prompt=57, output=4)]
    crowded, crowded_runner = fake_engine(blocks=16, headroom=0, drafter=scripted(crowding, wrong_share=1))

    history, squeezed = run_to_end(engine, requests), run_to_end(crowded, crowding)

    assert history.outputs == run_to_end(plain, requests).outputs
    assert any(plan.drafts for plan in runner.plans)
    assert history.preempted == squeezed.preempted == []
    beside = [plan for plan in crowded_runner.plans if plan.decodes == 2]
    assert max(position for position in last_decoded(beside) if position < 50) == 3


def test_a_rejected_draft_never_reaches_the_prefix_cache():
    first = drafting(0, prompt=3, output=40)
    engine, runner = fake_engine(drafter=scripted([first], wrong_share=1))
    output = run_to_end(engine, [first]).outputs[0]
    plan = next(plan for plan in reversed(runner.plans) if plan.drafts > 4)
    text = (*first.prompt, *output)
    as_drafted = (*text[: plan.starts[0] + 1], *plan.token_ids[0][1:])
    later = [replace(request(number, output=5), prompt=prompt) for number, prompt in ((1, text), (2, as_drafted))]

    history = run_to_end(engine, later)

    assert history.cached == {1: 40, 2: (plan.starts[0] + 1) // 4 * 4}
    assert history.outputs == {each.key.id: undisturbed(each) for each in later}


def test_a_tenant_is_charged_for_its_tokens_and_not_for_its_drafts():
    each = drafting(0, prompt=5, output=60)
    engine, _ = fake_engine(drafter=scripted([each], wrong_share=0.4))
    engine.scheduler.submit(each)
    history = History()

    for _ in range(12):
        history.step(engine)

    [sequence] = engine.scheduler._running.values()
    assert engine.totals.drafted_tokens > engine.totals.accepted_tokens > 0
    assert sequence.account.served == 5 + len(history.outputs[0])
    assert engine.totals.sequences == 12


def test_iterations_overlap_only_while_no_request_can_use_drafts():
    requests = [drafting(0, prompt=3, output=30), request(1, prompt=3, output=80)]
    engine, runner = fake_engine(depth=2, drafter=scripted(requests))
    with_free_drafts(engine)
    for each in requests:
        engine.scheduler.submit(each)
    history, ahead = History(), []

    while not engine.idle:
        history.step(engine)
        ahead.append(len(runner.plans) - history.count)

    assert len(set(history.iterations[0])) < 15
    assert len(set(history.iterations[1])) == 80
    assert set(ahead[-40:-1]) == {1}


def test_iterations_overlap_while_a_request_that_may_have_drafts_has_none():
    """The text cannot be guessed for 60 tokens, and then repeats itself."""
    engine, runner = fake_engine(
        depth=2, drafter=Lookup(), next_token=lambda context, _: context[-9] if len(context) > 63 else len(context)
    )
    engine.scheduler.submit(drafting(0, prompt=3, output=200))
    history, ahead = History(), []

    while not engine.idle:
        history.step(engine)
        ahead.append(len(runner.plans) - history.count)

    assert set(ahead[:60]) == {1}
    assert engine.totals.accepted_tokens > 100


def test_drafts_run_beside_prefill_and_leave_it_half_of_the_budget():
    requests = [drafting(0, prompt=3, output=900), request(1, prompt=600)]
    engine, runner = fake_engine(max_num_batched_tokens=21, drafter=scripted(requests))

    history = run_to_end(engine, requests)

    mixed = [plan for plan in runner.plans if plan.chunks and plan.decodes][1:-1]
    assert all(plan.drafts and plan.tokens == 21 and len(plan.chunks[0].token_ids) >= 10 for plan in mixed)
    assert len(mixed) > 20
    assert history.outputs == {each.key.id: undisturbed(each) for each in requests}


def test_the_draft_model_reads_its_own_cache_rightly_through_hits_preemptions_and_reused_blocks():
    """It is the target's equal, so a single wrong guess would show a wrong key."""
    for seed in range(40):
        draw = random.Random(seed)
        drafter, _ = draft_model(hashed, slots=4, tokens=24, blocks=24)
        engine, _ = fake_engine(4, 24, 24, drafter=drafter, swap_blocks=draw.choice([0, 12]))

        run_to_end(engine, [*random_requests(draw), drafting(99, prompt=3, output=30)])

        assert engine.totals.accepted_tokens == engine.totals.drafted_tokens > 0, seed


def test_the_draft_model_computes_a_shared_prefix_once():
    drafter, runner = draft_model(hashed)
    engine, _ = fake_engine(drafter=drafter)
    first = drafting(0, prompt=100, output=40)
    run_to_end(engine, [first])
    runner.plans.clear()

    run_to_end(engine, [replace(first, key=(b"", 1), prompt=(*first.prompt, 7))])

    assert runner.plans[0].chunks[0].start == 100


def test_the_draft_model_is_given_no_position_or_token_that_it_lacks():
    short, runner = draft_model(hashed, positions=20)
    narrow, narrow_runner = draft_model(hashed, vocab=VOCAB // 2)
    each = drafting(0, prompt=3, output=40)

    for drafter in (short, narrow):
        assert run_to_end(fake_engine(drafter=drafter)[0], [each]).outputs[0] == undisturbed(each)

    assert max(last_decoded(runner.plans)) in (18, 19)
    assert max(token for plan in narrow_runner.plans for chunk in plan.chunks for token in chunk.token_ids) < VOCAB // 2
