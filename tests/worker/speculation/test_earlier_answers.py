"""Guesses from a tenant's earlier answers. The fake model's text is noise, so a draft can come from nowhere else."""

from dataclasses import replace

import pytest
from fake_model import FakeRunner, engine_of, hashed, request, run_to_end, undisturbed, with_free_drafts

from ropeway.fairness.queue import SchedulingInfo
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.sequence import Adapter, Key, Sequence
from ropeway.worker.speculation.answers import END, MAX_OWNERS, MAX_TOKENS, AnswerStore, Owner

TOKENS = 120
ASKED = request(0, 5, TOKENS, speculate=True, scheduling=SchedulingInfo("a"))


def by_position(context, request):
    """Every request gets one text, but for every fortieth token, which depends on its prompt."""
    return hashed(context[:5] if len(context) % 40 == 0 else len(context), request)


def plans_after(earlier, asked=ASKED, next_token=hashed, **settings):
    """Return the inputs of each iteration of a request. They decide both its time and its counts of drafts."""
    limits = Limits(8, 64, 1000, 4, max_draft_rows=64, max_loras=2, lora_elements=2)
    runner = FakeRunner(limits, next_token)
    engine = with_free_drafts(engine_of(limits, runner, **settings))
    run_to_end(engine, [replace(earlier, key=Key(b"", 1))])
    runner.plans.clear()

    assert run_to_end(engine, [asked]).outputs[0] == undisturbed(asked, next_token)
    return [plan.token_ids for plan in runner.plans if plan.decodes]


def test_a_similar_task_is_guessed_from_the_tenants_earlier_answer():
    earlier = replace(ASKED, prompt=(9, 8, 7, 6, 5))

    assert undisturbed(earlier, by_position) != undisturbed(ASKED, by_position)
    assert len(plans_after(earlier, next_token=by_position)) < TOKENS / 3


@pytest.mark.parametrize(
    ("earlier", "asked", "settings"),
    [
        ({"scheduling": SchedulingInfo("b")}, {}, {}),
        (
            {"scheduling": SchedulingInfo("b", cache_group="g")},
            {"scheduling": SchedulingInfo("a", cache_group="g")},
            {},
        ),
        ({"scheduling": SchedulingInfo("a", cache_group="salted")}, {}, {}),
        ({"adapter": Adapter("x", 1)}, {}, {}),
        ({"adapter": Adapter("x", 1)}, {"adapter": Adapter("y", 1)}, {}),
        ({"speculate": False}, {}, {}),
        ({}, {}, {"prefix_cache": False}),
    ],
    ids=["tenant", "tenant of one cache group", "salt", "adapter", "two adapters", "no drafts", "no prefix cache"],
)
def test_nothing_shows_whether_another_has_had_the_same_answer(earlier, asked, settings):
    same, asked = replace(ASKED, **earlier), replace(ASKED, **asked)
    other = replace(same, prompt=(9, 8, 7, 6, 5))

    plans = plans_after(same, asked, **settings)

    assert len(plans) > 0.9 * TOKENS
    assert plans == plans_after(other, asked, **settings)


def keep(store, answer, tenant="a", salt="", resumed=()):
    asked = request(0, output=10**6, scheduling=SchedulingInfo(tenant, cache_group=salt))
    sequence = Sequence(0, replace(asked, output=resumed), None, 0, protected=False)
    sequence.output += answer
    store.add(sequence)
    return Owner.of(asked)


def test_a_tenant_keeps_only_its_latest_tokens():
    store = AnswerStore()
    for first in range(0, 3 * MAX_TOKENS, 5000):
        owner = keep(store, range(first, first + 5000))
        assert len(store.of(owner).tokens) <= MAX_TOKENS

    assert list(store.of(owner).tokens[-5001:]) == [*range(first, first + 5000), END]
    assert len(store.of(keep(store, range(2 * MAX_TOKENS))).tokens) == MAX_TOKENS // 2


def test_a_preempted_request_adds_each_part_once():
    store = AnswerStore()
    keep(store, [1, 2, 3, 4])

    assert list(store.of(keep(store, [5, 6, 7, 8], resumed=(1, 2, 3, 4))).tokens) == [1, 2, 3, 4, END, 5, 6, 7, 8, END]


def test_a_tenant_with_many_salts_evicts_only_its_own_answers():
    store = AnswerStore()
    quiet = keep(store, range(9), "quiet")
    salted = [keep(store, range(9), "busy", f"{salt}") for salt in range(2 * MAX_OWNERS)]

    assert [owner for owner in (quiet, *salted) if store.of(owner)] == [quiet, *salted[1 - MAX_OWNERS :]]


def test_of_too_many_tenants_the_one_that_has_been_idle_longest_is_evicted():
    store = AnswerStore()
    owners = [keep(store, range(9), f"{tenant}") for tenant in (*range(MAX_OWNERS), 0, MAX_OWNERS)]

    assert [owner.tenant for owner in owners if not store.of(owner)] == ["1"]
