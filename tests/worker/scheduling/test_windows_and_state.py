"""Windowed layers that free blocks, and recurrent layers with snapshots, on a model that checks what it reads."""

from collections import defaultdict
from dataclasses import replace

import pytest
from fake_model import FakeResult, History, run_to_end
from hypothesis import given, settings
from hypothesis import strategies as st

from ropeway.kernels.errors import UnsupportedError
from ropeway.worker.engine import Engine
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.scheduler import Scheduler
from ropeway.worker.scheduling.sequence import Request, Sampling
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.limits import for_recurrent_layers, with_state_rows

BLOCK = 4


def next_token(text):
    return hash(tuple(text)) % 3


class CheckingRunner:
    """A cached key is the whole text up to its token, and so is a state. Reading any other fails."""

    def __init__(self, limits):
        self.limits = limits
        self._tables, self._keys, self._states, self._texts = defaultdict(dict), {}, {}, {}

    def launch(self, plan):
        for source, target in plan.state_copies:
            self._states[target] = self._states[source]
        self._texts |= {slot: request.prompt + request.output for slot, request in plan.admitted}
        for row, index, block in plan.new_blocks:
            self._tables[row][index] = block
        runs = [(slot, at, at + 1) for slot, at in zip(plan.decode_slots, plan.decode_positions, strict=True)]
        runs += [(chunk.slot, chunk.start, chunk.start + len(chunk.token_ids)) for chunk in plan.chunks]
        for group, window in enumerate(self.limits.windows):
            for slot, start, end in runs:
                self._keys |= {
                    self._place(group, slot, at): (group, self._texts[slot][: at + 1]) for at in range(start, end)
                }
            for slot, start, end in runs:
                for at in range(max(0, start + 1 - window) if window else 0, end):
                    assert self._keys[self._place(group, slot, at)] == (group, self._texts[slot][: at + 1])
        for slot, start, end in runs if self.limits.snapshots else ():
            assert start == 0 or self._states[slot] == self._texts[slot][:start]
            self._states[slot] = self._texts[slot][:end]
        tokens = [next_token(self._texts[slot]) for slot in plan.sampling_slots]
        for slot, token in zip(plan.sampling_slots, tokens, strict=True):
            self._texts[slot] += (token,)
        return FakeResult(tokens, [None] * len(tokens), [])

    def _place(self, group, slot, position):
        block = self._tables[group * (self.limits.max_num_seqs + 1) + slot][position // BLOCK]
        return block, position % BLOCK


def engine_of(slots=4, budget=64, tokens=400, depth=1, **kinds):
    limits = Limits(slots, budget, tokens // BLOCK * len(kinds.get("windows", [0])), BLOCK, headroom_tokens=1, **kinds)
    return Engine(Scheduler(limits), CheckingRunner(limits), lambda: 0.0, depth)


def request(number, prompt, max_tokens):
    return Request((b"", number), tuple(prompt), max_tokens, Sampling(3))


KINDS = [{"windows": (9,)}, {"windows": (None, 9, 9)}, {"windows": (None, 1)}, {"snapshots": 1}, {"snapshots": 9}]


@pytest.mark.parametrize("kinds", KINDS, ids=str)
@settings(max_examples=60)
@given(
    shapes=st.lists(st.tuples(st.integers(0, 40), st.integers(1, 9), st.integers(1, 45)), min_size=1, max_size=8),
    budget=st.integers(4, 30),
    depth=st.integers(1, 2),
    gap=st.integers(0, 12),
)
def test_every_read_is_right_through_chunks_hits_and_preemption(kinds, shapes, budget, depth, gap):
    requests = [request(n, [7] * shared + [n % 3] * own, out) for n, (shared, own, out) in enumerate(shapes)]
    engine, history = engine_of(budget=budget, tokens=96, depth=depth, **kinds), History()

    for each in requests:
        engine.scheduler.submit(each)
        for _ in range(gap):
            history.step(engine)
    run_to_end(engine, history=history)

    for number, each in enumerate(requests):
        text = list(each.prompt)
        for _ in range(each.max_tokens):
            text.append(next_token(text))
        assert history.outputs[number] == text[len(each.prompt) :]
    pool = engine.scheduler._kv_cache._pool
    assert (pool.available, pool.ref_counts) == (pool.size, {})


def test_windowed_layers_hold_only_their_window_so_more_sequences_fit():
    requests = [request(n, [n], 90) for n in range(3)]

    freeing = run_to_end(engine_of(tokens=100, windows=(None, *[8] * 5)), requests)
    keeping = run_to_end(engine_of(tokens=100), requests)

    assert (bool(freeing.preempted), bool(keeping.preempted)) == (False, True)


@pytest.mark.parametrize(("kinds", "cached"), [({"windows": (None, 9)}, 68), ({"snapshots": 9}, 64)], ids=str)
def test_a_conversation_s_next_turn_is_a_hit(kinds, cached):
    engine = engine_of(**kinds)
    first = run_to_end(engine, [request(0, range(50), 20)])

    second = run_to_end(engine, [request(1, [*range(50), *first.outputs[0], 1, 2], 1)])
    rewritten = run_to_end(engine, [request(2, [*range(45), *[1] * 20], 1)])

    assert second.cached[1] == cached
    assert rewritten.cached[2] >= 40


def test_a_shared_prefix_gets_a_snapshot_from_its_second_user():
    engine = engine_of(snapshots=9)

    hits = [run_to_end(engine, [request(n, [*range(30), *[n] * 40], 1)]).cached[n] for n in range(3)]

    assert hits == [0, 0, 28]


def test_requests_that_arrive_together_compute_their_shared_prefix_once():
    history = run_to_end(engine_of(snapshots=9, budget=20), [request(n, [*range(50), *[n] * 9], 1) for n in range(4)])

    assert history.cached == {0: 0, 1: 48, 2: 48, 3: 48}


def test_state_limits_the_default_slots_and_refuses_too_many_that_are_asked_for():
    limits, default = Limits(256, 512, 1, 16), WorkerSettings()

    fitted = with_state_rows(limits, 100, 10_000, default)

    assert (fitted.max_num_seqs, fitted.snapshots) == (26, 13)
    with pytest.raises(UnsupportedError, match="lower --max-num-seqs"):
        with_state_rows(limits, 100, 10_000, replace(default, max_num_seqs=256))


@pytest.mark.parametrize("flags", [{"preemption": "swap"}, {"speculation": "lookup"}], ids=str)
def test_what_recurrent_layers_cannot_do_is_refused(flags):
    with pytest.raises(UnsupportedError, match="recurrent layers"):
        for_recurrent_layers(WorkerSettings(**flags))
