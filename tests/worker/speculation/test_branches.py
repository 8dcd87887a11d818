"""When a second branch is sent, and what it leaves in the cache, on a virtual clock."""

import random
from dataclasses import replace

import pytest
from fake_model import fake_engine, hashed, request, run_to_end, undisturbed, with_free_drafts

from ropeway.loadtest.selftest.speculation import ScriptedDrafter
from ropeway.worker.scheduling.cost import Work
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.sequence import Sequence
from ropeway.worker.speculation.acceptance import Acceptance, Guess
from ropeway.worker.speculation.branches import Branches
from ropeway.worker.speculation.budget import DraftBudget
from ropeway.worker.speculation.costs import DecodeCosts
from ropeway.worker.speculation.lookup import Lookup
from ropeway.worker.speculation.proposal import Proposal


def coin(context, request):
    """Write one of two tokens at random, so that the runner-up is right whenever the first guess is wrong."""
    return int(hashed(context, request) < 100)


def run(free_rows, overhead):
    """An iteration takes 20 ms for its free rows, 5 ms for each other, and `overhead` if it has branches."""
    now, noise = 0.0, random.Random(0)
    engine, runner = fake_engine(block_tokens=16, next_token=coin, clock=lambda: now, drafter=Lookup())
    launch = runner.launch

    def timed(plan):
        nonlocal now
        seconds = 0.02 + 0.005 * max(0, plan.tokens - free_rows) + overhead * bool(plan.branches)
        now += seconds * noise.uniform(0.95, 1.05)
        return launch(plan)

    runner.launch = timed
    requests = [request(number, prompt=3, output=300, speculate=True) for number in range(4)]
    for each in requests:
        assert run_to_end(engine, [each]).outputs[each.key.id] == undisturbed(each, coin)
    return now


@pytest.mark.parametrize(
    ("free_rows", "overhead", "least_speed"),
    [(16, 0.0, 1.1), (16, 0.02, 0.97), (1, 0.0, 0.99)],
    ids=["free rows", "slow copies", "no free row"],
)
def test_branches_gain_where_they_are_cheap_and_stop_where_they_are_not(monkeypatch, free_rows, overhead, least_speed):
    seconds = run(free_rows, overhead)
    monkeypatch.setattr(Branches, "choose", lambda *_: {})
    without = run(free_rows, overhead)

    assert without / seconds > least_speed


def test_a_branch_that_wins_as_its_request_ends_still_reaches_the_prefix_cache():
    """The last keys that a request computes fill a block, which is freed before the branch has been copied back."""
    last_won = 0
    for prompt in range(1, 20):
        first = request(prompt, prompt, output=65 - prompt, speculate=True)
        output = undisturbed(first)
        engine, runner = fake_engine(block_tokens=16, drafter=ScriptedDrafter({first.key: output}, 0, doubt_share=1))
        run_to_end(with_free_drafts(engine), [first])
        runner.plans.clear()
        second = replace(request(0, output=5), prompt=(*first.prompt, *output))

        history = run_to_end(engine, [second])

        assert (history.cached[0], history.outputs[0]) == (64, undisturbed(second))
        last_won += any(each.branch is not None for each in runner.plans[0].accepted)
    assert last_won > 0


def test_a_branchs_overhead_counts_against_the_target_for_the_gap():
    """Rows are free, and a branch promises far more than its overhead of a tenth."""
    work, costs = Work.of(1, 0, ()), DecodeCosts()
    for _ in range(4):
        costs.observe(work, 0, 0, 0.02)

    def choose(max_seconds):
        proposal = Proposal(Sequence(0, request(0, output=9), None, 0, protected=False), Acceptance(), lambda *_: True)
        proposal.add(Guess(1, 0.3))
        proposal.runner_up = [Guess(2, 0.9)]
        branches = Branches(Limits(8, 64, 1000, 16, max_draft_rows=64))
        branches._overhead = 0.002
        return branches.choose({proposal: 1}, work, DraftBudget(costs, work, 8, max_seconds))

    assert choose(max_seconds=0.023)
    assert not choose(max_seconds=0.021)
