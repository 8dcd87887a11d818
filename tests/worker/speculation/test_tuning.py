"""How many drafts are sent, on a virtual clock and a machine whose first rows are free."""

import math
import random
import statistics
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from fake_model import VOCAB, FakeRunner, engine_of, fake_engine, hashed, request, run_to_end, undisturbed

from ropeway.loadtest.selftest.speculation import ScriptedDrafter
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.sequence import Sampling
from ropeway.worker.speculation.costs import RowCosts
from ropeway.worker.speculation.draft_model import DraftModel
from ropeway.worker.speculation.lookup import Lookup


class Machine:
    """An iteration takes 20 ms for up to 4 rows, and by default 5 ms for each beyond, give or take a tenth."""

    def __init__(self, row_seconds=0.005):
        self._row_seconds = row_seconds
        self.now = 0.0
        self.seconds = []
        self._random = random.Random(0)

    def charge(self, runner, scale=1.0):
        launch = runner.launch

        def timed(plan):
            self.seconds.append(scale * (0.02 + self._row_seconds * max(0, plan.tokens - 4)))
            self.now += self.seconds[-1] * self._random.uniform(0.9, 1.1)
            return launch(plan)

        runner.launch = timed


def copying(context, request):
    return context[-7] if len(context) > 7 else hashed(context, request)


def one_copies(context, request):
    return hashed(context, request) if request.key.id else copying(context, request)


def run(drafter, clients, next_token=hashed, tokens=300, machine=None, speculating=None, **options):
    machine = machine or Machine()
    engine, runner = fake_engine(
        64, 256, 9000, next_token=next_token, clock=lambda: machine.now, drafter=drafter, **options
    )
    machine.charge(runner)
    requests = [request(n, 2, tokens, speculate=n < (speculating or clients)) for n in range(clients)]
    run_to_end(engine, requests)
    return machine.now, engine, machine


def test_text_that_repeats_gets_most_of_the_speed_that_the_machine_has():
    assert run(None, 1, copying)[0] / run(Lookup(), 1, copying)[0] > 3.3  # The machine allows 4.


@pytest.mark.parametrize("clients", [1, 4, 16, 48])
@pytest.mark.parametrize("next_token", [hashed, copying])
def test_lookup_is_never_slower(clients, next_token):
    without, with_lookup = (run(drafter, clients, next_token, tokens=150)[0] for drafter in (None, Lookup()))

    assert without / with_lookup > 0.98


def test_a_batch_that_is_bound_by_arithmetic_gets_next_to_no_drafts():
    _, engine, _ = run(Lookup(), 32, copying, tokens=150)

    assert engine.totals.drafted_tokens < 0.02 * 32 * 150


def test_a_request_whose_guesses_fail_soon_gets_only_the_free_rows():
    class Hopeful(ScriptedDrafter):
        def propose(self, proposals, budget, plan_step):
            super().propose(proposals, budget, plan_step)
            for proposal in proposals:
                guesses = proposal.take_guesses()
                assert all(proposal.add(guess._replace(prior=0.95)) for guess in guesses)

    each = request(0, 2, 300)

    assert run(None, 1)[0] / run(Hopeful({each.key: undisturbed(each)}, wrong_share=1), 1)[0] > 0.97


def test_one_request_that_guesses_well_does_not_slow_the_others_much():
    _, _, machine = run(Lookup(), 8, copying, speculating=1)

    assert sorted(machine.seconds)[-30] <= 1.25 * 0.005 * 8


def test_drafts_keep_within_the_latency_target():
    free = run(Lookup(), 1, copying)[2]
    _, engine, machine = run(Lookup(), 1, copying, target_itl_ms=30)

    assert max(free.seconds) > 0.03
    assert sum(seconds > 0.03 for seconds in machine.seconds) <= 3
    assert engine.totals.accepted_tokens > 200


@pytest.mark.parametrize(
    ("next_token", "scale", "least_speed"),
    [(hashed, 0.08, 2.4), (lambda *_: 0, 0.08, 0.96), (hashed, 1.5, 0.93)],
    ids=["good", "always wrong", "slower than the target"],
)
def test_a_draft_model_runs_only_while_it_pays(next_token, scale, least_speed):
    machine, limits = Machine(), Limits(64, 256, 9000, 4)
    runner = FakeRunner(limits, next_token)
    machine.charge(runner, scale)
    drafter = DraftModel(runner, limits, VOCAB, 10_000, lambda: machine.now)

    assert run(None, 1, tokens=1000)[0] / run(drafter, 1, tokens=1000, machine=machine)[0] > least_speed


def test_one_stall_in_a_trial_of_more_rows_does_not_make_them_look_dear():
    costs = RowCosts()
    for rows, seconds in [(1, 1.0)] * 20 + [(4, 1.0), (4, 9.0), (4, 1.1)]:
        costs.observe(rows, 0, 0, seconds)

    assert (costs.most_rows, costs.seconds(4, 0)) == (4, pytest.approx(1.1, rel=0.05))


def test_a_step_in_the_cost_of_rows_is_learnt_though_the_machine_drifts():
    """Six rows fill a tile, and the seventh starts another. The speed swings by a fifth, as do the sizes in use."""
    milliseconds = {4: 11.0, 5: 11.3, 6: 11.8, 7: 14.7, 8: 15.1, 9: 16.5}
    costs, draw = RowCosts(), random.Random(0)
    for iteration in range(500):
        swing = math.sin(iteration / 40)
        rows = draw.randint(5, 9) if swing > 0 else draw.randint(4, 8)
        costs.observe(rows, 0, 0, milliseconds[rows] * (1 + 0.1 * swing) * draw.gauss(1, 0.02))

    predicted = [costs.seconds(rows + 1, 0) / costs.seconds(rows, 0) for rows in range(4, 9)]
    assert predicted == pytest.approx([milliseconds[rows + 1] / milliseconds[rows] for rows in range(4, 9)], abs=0.025)


def test_no_cost_is_fitted_while_no_request_may_speculate(monkeypatch):
    solve, solved = np.linalg.solve, []
    monkeypatch.setattr(np.linalg, "solve", lambda *args: solved.append(args) or solve(*args))
    engine, _ = fake_engine(max_num_seqs=2, drafter=Lookup())

    run_to_end(engine, [request(n, 30, 20 + n) for n in range(20)])
    assert not solved
    run_to_end(engine, [request(20, 30, 20, speculate=True)])
    assert solved


def test_a_request_that_cannot_be_guessed_pays_little_for_the_gain_of_another():
    _, engine, machine = run(Lookup(), 4, one_copies, machine=Machine(row_seconds=0.001))

    assert engine.totals.accepted_tokens > 100
    assert statistics.median(machine.seconds[20:50]) <= 1.11 * 0.02


def searches(monkeypatch, requests, scale=0.5):
    """Return lookup's searches for each request, and the accepted drafts. Only request 0 repeats itself."""
    propose, searched = Lookup.propose, Counter()

    def noting(self, proposals, *others):
        searched.update(each.sequence.request.key.id for each in proposals)
        propose(self, proposals, *others)

    monkeypatch.setattr(Lookup, "propose", noting)
    machine, limits = Machine(), Limits(64, 256, 9000, 4, max_draft_rows=64)
    runner = FakeRunner(limits, one_copies)
    machine.charge(runner, scale)
    engine = engine_of(limits, runner, clock=lambda: machine.now)
    run_to_end(engine, requests)
    return searched, engine.totals.accepted_tokens


@pytest.mark.parametrize(("scale", "temperature", "skips"), [(0.5, 1, True), (0.5, 0, False), (10, 1, False)])
def test_searches_are_spaced_out_only_where_they_are_felt_and_seldom_pay(monkeypatch, scale, temperature, skips):
    sampling = Sampling(VOCAB, temperature=temperature)
    requests = [replace(request(n, 2, 150 if n else 400, speculate=True), sampling=sampling) for n in range(3)]

    searched, accepted = searches(monkeypatch, requests, scale)

    assert searched[1] < 40 if skips else searched[1] > 130
    assert accepted > 180


def test_searches_are_spaced_out_while_they_lead_to_no_drafts(monkeypatch):
    searched, _ = searches(monkeypatch, [request(n, 2, 150, speculate=True) for n in range(1, 5)])

    assert searched[1] < 75
