"""The policy for models that embed or score, on a fake model whose result is the sum of an input's ids."""

import itertools
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from pooling_requests import pooling_request, run_pooling

from ropeway.fairness.queue import HIGH, LOW
from ropeway.worker.engine import Engine
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.outputs import Load
from ropeway.worker.scheduling.pooling.scheduler import PoolingScheduler
from ropeway.worker.scheduling.pooling.spans import ChunkedInputs, WholeInputs

BUDGET, BLOCK = 32, 4
either_kind = pytest.mark.parametrize("chunked", [False, True], ids=["encoder", "decoder"])


class Summer:
    """With a cache it reads each input back from its blocks, so one that was shared or freed wrongly shows."""

    def __init__(self, chunked):
        self.plans = []
        self._chunked = chunked
        self._tables = {}
        self._memory = {}

    def launch(self, plan):
        self.plans.append(plan)
        self._tables |= {(slot, index): block for _, slot, index, block in plan.new_blocks}
        for span in plan.spans() if self._chunked else ():
            self._memory |= {self._cell(span, at): token for at, token in enumerate(span.token_ids, span.start)}
        sums = np.array([[self._sum(span)] for span in plan.spans() if span.samples], np.float32)
        return SimpleNamespace(vectors=lambda: sums)

    def _sum(self, span):
        earlier = [self._memory[self._cell(span, at)] for at in range(span.start)]
        return sum(earlier) + sum(span.token_ids)

    def _cell(self, span, position):
        return self._tables[span.slot, position // BLOCK], position % BLOCK


def engine_of(chunked, depth=1, slots=8, blocks=100, ageing=1e9):
    limits = Limits(slots, BUDGET, blocks, BLOCK)
    spans = ChunkedInputs(limits, prefix_cache=True) if chunked else WholeInputs(limits)
    return Engine(PoolingScheduler(spans, ageing), Summer(chunked), itertools.count().__next__, depth)


_numbers = itertools.count(1)


def request_of(lengths, **scheduling):
    """No two of its inputs share a prefix."""
    return pooling_request(next(_numbers), [[next(_numbers)] * length for length in lengths], **scheduling)


def lengths_by_iteration(engine):
    return [list(map(len, plan.token_ids)) for plan in engine.runner.plans]


def tokens_by_tenant(engine, iterations):
    for _ in range(iterations):
        engine.step()
    tokens = Counter()
    for plan in engine.runner.plans:
        for each, token_ids in zip(plan.inputs, plan.token_ids, strict=True):
            tokens[each.request.scheduling.tenant] += len(token_ids)
    return tokens


def test_an_encoders_inputs_are_packed_whole_and_one_over_the_budget_runs_alone():
    engine = engine_of(chunked=False, slots=4)

    run_pooling(engine, [request_of([10, 12]), request_of([9, 5, 50, 1]), request_of([1] * 5)])

    assert lengths_by_iteration(engine) == [[10, 12, 9], [5], [50], [1] * 4, [1] * 2]


def test_a_decoders_inputs_are_cut_to_fill_the_budget():
    engine = engine_of(chunked=True)

    run_pooling(engine, [request_of([10, 70]), request_of([9, 9])])

    assert lengths_by_iteration(engine) == [[10, 22], [32], [16, 9, 7], [2]]


def test_a_rerankers_query_is_computed_only_in_the_first_iteration():
    engine = engine_of(chunked=True)
    request = pooling_request(0, [[7] * 24 + [document] * 8 for document in range(9)])

    [sums] = run_pooling(engine, [request]).values()

    assert lengths_by_iteration(engine) == [[32], [8] * 4, [8] * 4]
    assert sums.flatten().tolist() == [7 * 24 + 8 * document for document in range(9)]


@either_kind
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("lengths", [[3, 9, 20], [BUDGET], [5 * BUDGET]], ids=str)
@pytest.mark.parametrize("requests", [1, 20])
def test_a_query_is_in_the_next_plan_beside_an_indexing_job(chunked, depth, lengths, requests):
    engine = engine_of(chunked, depth)
    for _ in range(requests):
        engine.scheduler.submit(request_of(lengths * (400 // requests), tenant="indexer"))

    for pause in [1, 2, 3] * 5:
        for _ in range(pause):
            engine.step()
        query = request_of([6], tenant="searcher")
        engine.scheduler.submit(query)
        reports = [engine.step() for _ in range(depth)]

        assert query.key in reports[-1].progress.ended


@either_kind
def test_tenants_share_the_tokens_by_weight_whatever_their_inputs_lengths(chunked):
    engine = engine_of(chunked)
    engine.scheduler.submit(request_of([30] * 300, tenant="long"))
    engine.scheduler.submit(request_of([2] * 3000, tenant="short"))
    engine.scheduler.submit(request_of([11] * 900, tenant="heavy", weight=2))

    tokens = tokens_by_tenant(engine, iterations=200)

    assert abs(tokens["long"] - tokens["short"]) <= BUDGET
    assert abs(tokens["long"] - tokens["heavy"] / 2) <= BUDGET


@either_kind
def test_tenants_that_come_and_go_do_not_starve_one_that_stays(chunked):
    engine = engine_of(chunked)
    engine.scheduler.submit(request_of([BUDGET] * 100, tenant="indexer"))
    for number in range(60):
        if len(engine.scheduler) == 1:
            engine.scheduler.submit(request_of([BUDGET], tenant=f"visitor {number}"))
        engine.step()

    assert tokens_by_tenant(engine, iterations=0)["indexer"] >= 29 * BUDGET


@either_kind
def test_a_higher_class_goes_first_until_a_lower_one_has_aged(chunked):
    engine = engine_of(chunked, ageing=20)
    engine.scheduler.submit(request_of([BUDGET] * 50, tenant="low", priority=LOW))
    engine.step()
    engine.scheduler.submit(request_of([BUDGET] * 50, tenant="high", priority=HIGH))

    assert tokens_by_tenant(engine, iterations=5) == {"low": BUDGET, "high": 5 * BUDGET}
    assert tokens_by_tenant(engine, iterations=20)["low"] > 5 * BUDGET


@either_kind
def test_the_load_counts_requests_and_the_tokens_left_to_plan(chunked):
    engine = engine_of(chunked)
    first, second = request_of([16, 16, 16]), request_of([5])
    engine.scheduler.submit(first)
    engine.scheduler.submit(second)

    assert [start.key for start in engine.step().progress.started] == [first.key]
    assert engine.scheduler.load() == Load(running=1, waiting=1, queued_tokens=21, kv_usage=0)
    assert [start.key for start in engine.step().progress.started] == [second.key]


@either_kind
@pytest.mark.parametrize("seed", range(10))
def test_any_mix_of_requests_and_cancels_gives_each_result_once_and_frees_everything(chunked, seed):
    rng = random.Random(seed)
    engine = engine_of(chunked, depth=1 + seed % 2, slots=3, blocks=25)
    expected = {}
    for number in range(300):
        if number < 150 and rng.random() < 0.4:
            inputs = [[1] * rng.randrange(40) + rng.choices(range(99), k=rng.randint(1, 60)) for _ in range(3)]
            request = pooling_request(number, inputs, tenant=rng.choice("abcde"), priority=rng.randrange(3))
            engine.scheduler.submit(request)
            expected[request.key] = dict(enumerate(map(sum, inputs)))
        if expected and rng.random() < 0.05:
            key = rng.choice(list(expected))
            engine.scheduler.cancel(key)
            del expected[key]
        report = engine.step()
        for vectors in report.progress.vectors if report else ():
            sums = [expected[vectors.key].pop(index) for index in vectors.indexes]
            assert np.frombuffer(vectors.values, np.float32).tolist() == sums
        for key in report.progress.ended if report else ():
            assert not expected.pop(key)

    assert engine.idle
    assert not expected
    assert engine.scheduler.load() == Load(0, 0, 0, 0)
    assert not engine.scheduler._queue
