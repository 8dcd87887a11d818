"""The scheduler's side of the tiers, with transfers that run as late as they may, and a folder that fails."""

import random
import sys
from collections import deque
from dataclasses import replace
from itertools import count

import fake_model
import pytest
from checking_model import BLOCK, FULL, KINDS, CheckingRunner, assert_all_is_free, limits_of, output_of, request
from fake_model import History, run_to_end, with_free_drafts

from ropeway.fairness.queue import SchedulingInfo
from ropeway.loadtest.selftest.speculation import ScriptedDrafter
from ropeway.worker.cache_specs import by_pool
from ropeway.worker.grammars.masks import GrammarMasks, grammar_threads
from ropeway.worker.health import Health
from ropeway.worker.link.transport import Transport
from ropeway.worker.scheduling.cache.holdings import Tier
from ropeway.worker.scheduling.limits import TierLimits
from ropeway.worker.scheduling.transfers import Finished, FinishedTransfers, Load, Lookup, Save, Touch, Write
from ropeway.worker.startup.start import Worker

# Pools that are shorter than the requests which they serve.
TIGHT_TOKENS = {"one window": 28, "full and windows": 64, "a window of 1": 64, "a larger pool for a smaller shape": 48}


class TieredRunner(CheckingRunner):
    """A transfer touches memory only when it finishes, so it sees or spoils what was wrongly put there meanwhile."""

    def __init__(self, limits, folder, draw, pace):
        super().__init__(limits)
        self.finished = FinishedTransfers()
        self.folder = folder
        self.started = []
        self.hangs = False  # Whether writes never finish, and lookups and reads time out.
        self.failure_share = 0.0
        self.seconds = 0.0  # What each transfer is said to have taken.
        self.pace = pace
        self._draw = draw
        self._tier = {}
        self._copies = deque()  # Saves and loads, which keep their order.
        self._others = []

    def launch_transfers(self, plan):
        super().launch_transfers(plan)
        self.started += plan.transfers
        for transfer in plan.transfers:
            (self._copies if isinstance(transfer, Save | Load) else self._others).append(transfer)

    def run_some(self):
        while self._copies and self._draw.random() < self.pace:
            self._finish(self._copies.popleft())
        for transfer in list(self._others):
            if self._draw.random() < self.pace and not (self.hangs and isinstance(transfer, Write)):
                self._others.remove(transfer)
                self._finish(transfer)

    def _finish(self, transfer):
        self.finished.add(Finished(transfer.id, tuple(self._results(transfer)), self.seconds))

    def _results(self, transfer):
        match transfer:
            case Save(_, (pool, blocks, host_blocks)):
                for block, host_block in zip(blocks, host_blocks, strict=True):
                    assert host_block < self.limits.tiers.host_blocks[pool]
                    self._tier[pool, host_block] = dict(self._device[pool, block])
                yield True
            case Write(_, blocks):
                for pool, key, scope, block in blocks:
                    self.folder[scope, pool, key] = self._tier[pool, block]
                    yield True
            case Lookup(_, scope, hashes, groups) if not self.hangs:
                for block_hash in hashes:
                    row = [(scope, pool, block_hash + suffix) in self.folder for pool, suffix in groups]
                    if not row[0]:
                        return
                    yield from row
            case Load(_, from_host, from_disk):
                for pool, blocks, host_blocks in from_host:
                    for block, host_block in zip(blocks, host_blocks, strict=True):
                        self._device[pool, block] = dict(self._tier[pool, host_block])
                yield True
                for pool, key, scope, block in from_disk:
                    whole = not self.hangs and self._draw.random() >= self.failure_share
                    self._device[pool, block] = dict(self.folder[scope, pool, key]) if whole else {}
                    yield whole


def tiered(specs=(FULL,), host=400, folder=None, seed=0, pace=1.0, depth=1, tokens=96, budget=16, **more):
    """Without `host`, a few blocks serve as the folder's buffer. The clock advances a millisecond at each reading."""
    drafter = more.get("drafter")
    limits = limits_of(specs, budget, tokens, more.get("snapshots", 9), more.get("swap", 0), drafter)
    host_blocks = tuple(len(groups) * (host or 24) for groups in by_pool(limits.groups))
    sizes = TierLimits((1,) * len(host_blocks), host_blocks, bool(host), 0 if folder is None else 10**6)
    limits = replace(limits, tiers=sizes)
    runner = TieredRunner(limits, folder, random.Random(seed), pace)
    engine = fake_model.engine_of(limits, runner, drafter, depth, count(step=0.001).__next__, finished=runner.finished)
    step = engine.step
    engine.step = lambda: runner.run_some() or step()
    return engine


def prompt_of(number, tokens):
    return random.Random(number).choices(range(3), k=tokens)


def cached_tokens(engine, number, prompt, **more):
    each = request(number, prompt, 3, **more)
    history = run_to_end(engine, [each])
    assert history.outputs[number] == output_of(each)
    return history.cached[number]


def loads_of(engine):
    return [each for each in engine.runner.started if isinstance(each, Load)]


def assert_tiers_are_free(engine):
    for tier in engine.scheduler.tiers._hosts:
        assert (tier.host.available, tier.host.ref_counts, tier.saving) == (tier.host.size, {}, {})


@pytest.mark.parametrize("kind", KINDS)
def test_every_read_is_right_however_late_transfers_run(kind):
    loaded = {Tier.HOST: 0, Tier.DISK: 0}
    for seed in range(25):
        draw = random.Random(seed)
        requests = [
            request(
                number,
                prompt_of(draw.randrange(5), draw.choice([30, 50, 60])) + prompt_of(number, draw.randint(0, 5)),
                draw.randint(1, 30),
                scheduling=SchedulingInfo(priority=draw.randrange(2)),
            )
            for number in range(20)
        ]
        outputs = {each.key: output_of(each) for each in requests}
        swap, host = draw.choice([0, 60]), draw.choice([0, 4, 30, 400])
        engine = tiered(
            KINDS[kind],
            host,
            folder={} if not host or draw.random() < 0.5 else None,
            seed=seed,
            pace=draw.choice([0.1, 0.5, 1]),
            depth=draw.randint(1, 2),
            tokens=draw.choice([96, 200, TIGHT_TOKENS.get(kind, 96)]),
            budget=draw.randint(4, 30),
            snapshots=draw.choice([1, 3, 9]),
            swap=swap,
            drafter=draw.choice([None, ScriptedDrafter(outputs, 0.3)]),
        )
        engine.runner.failure_share = draw.choice([0, 0.1])
        scheduler, history, cancelled = with_free_drafts(engine).scheduler, History(), set()

        for each in requests:
            scheduler.submit(each)
            for _ in range(draw.randint(0, 20)):
                loading = [each.request.key for each in scheduler._running.values() if each.loading]
                if loading and draw.random() < 0.05:
                    cancelled.add(loading[0])
                    scheduler.cancel(loading[0])
                history.step(engine)
        run_to_end(engine, history=history)

        assert all(history.outputs[key.id] == outputs[key] for key in outputs.keys() - cancelled)
        assert_all_is_free(engine, swap)
        assert_tiers_are_free(engine)
        loaded = {tier: tokens + scheduler.tiers.loader.loaded_tokens[tier] for tier, tokens in loaded.items()}
    assert min(loaded.values()) > 500


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pace", [0.2, 1])
def test_prompts_that_each_fill_the_pool_all_come_back_from_the_host(kind, pace):
    engine = tiered(KINDS[kind], pace=pace, snapshots=2)
    prompts = [prompt_of(number, 81) for number in range(5)]

    first = [cached_tokens(engine, number, prompt) for number, prompt in enumerate(prompts)]
    again = [cached_tokens(engine, number, prompt) for number, prompt in enumerate(prompts * 2)]

    assert max(first) <= BLOCK
    assert min(again) >= (72 if "recurrent" in kind else 80)  # A snapshot lies a little before the prompt's end.


def test_a_host_tier_smaller_than_the_device_adds_to_it():
    engine = tiered(host=60, tokens=400, budget=8)
    prompts = [prompt_of(number, 41) for number in range(12)]  # They take 120 blocks, and the device has 100.
    for number, prompt in enumerate(prompts):
        cached_tokens(engine, number, prompt)

    assert [cached_tokens(engine, number, prompt) for number, prompt in enumerate(prompts)] == [40] * 12


def test_unfinished_saves_cost_a_plan_the_same_however_many_blocks_are_in_line():
    def lines_to_find_the_budget(budget):
        engine = tiered(tokens=8 * budget, budget=budget, host=4000)
        run_to_end(engine, [request(number, prompt_of(number, budget), 1) for number in range(8)])
        engine.runner.pace = 0
        tiers = engine.scheduler.tiers
        engine.scheduler.submit(request(8, prompt_of(8, 4 * budget), 1))
        while not tiers._hosts[0].saving:
            engine.step()
        lines = []
        traced = sys.gettrace()
        sys.settrace(trace := lambda *_: lines.append(None) or trace)
        allowed = tiers.prefill_budget(100 * budget)
        sys.settrace(traced)
        assert budget <= allowed < 5 * budget
        return len(lines)

    assert lines_to_find_the_budget(64) == lines_to_find_the_budget(16)


def test_nothing_is_copied_while_the_device_has_room():
    engine = tiered(tokens=4000)

    run_to_end(engine, [request(number, prompt_of(number, 60), 20) for number in range(8)])

    assert engine.runner.started == []


@pytest.mark.parametrize("kind", KINDS)
def test_another_worker_loads_from_the_folder_but_only_for_the_same_tenant(kind):
    folder, prompt = {}, prompt_of(0, 81)
    cached_tokens(tiered(KINDS[kind], 0, folder, tokens=400), 0, prompt, scheduling=SchedulingInfo("a"))

    other = tiered(KINDS[kind], 0, folder)

    assert {scope for scope, _, _ in folder} == {"tenant a"}
    assert cached_tokens(other, 1, prompt, scheduling=SchedulingInfo("b")) == 0
    assert cached_tokens(other, 2, prompt, scheduling=SchedulingInfo("a")) >= 72


def test_requests_that_arrive_together_load_their_prefix_once():
    folder, prompt = {}, prompt_of(0, 61)
    cached_tokens(tiered(host=0, folder=folder), 0, prompt)
    engine = tiered(host=0, folder=folder, tokens=400)

    history = run_to_end(engine, [request(number, [*prompt, number], 2) for number in range(3)])

    assert history.cached == {0: 60, 1: 60, 2: 60}
    assert [len(load.from_disk) for load in loads_of(engine)] == [15]


def test_a_stream_gets_a_token_in_every_iteration_while_another_request_waits_for_a_transfer():
    folder, prompt = {}, prompt_of(0, 61)
    cached_tokens(tiered(host=0, folder=folder), 0, prompt)
    engine, history = tiered(host=0, folder=folder, tokens=400, pace=0), History()
    engine.scheduler.submit(request(1, [1], 100))
    engine.scheduler.submit(request(2, prompt, 1))

    for _ in range(50):
        history.step(engine)

    assert {number: len(output) for number, output in history.outputs.items()} == {1: 50}
    engine.runner.pace = 1
    assert run_to_end(engine, history=history).cached[2] == 60


def test_a_worker_whose_only_request_is_loading_polls_and_does_not_spin():
    engine = tiered(host=0, folder={}, pace=0)
    engine.scheduler.submit(request(0, prompt_of(0, 61), 1))

    assert engine.step() is None
    assert 0 < engine.scheduler.ready_at() - engine.scheduler.tiers.rates.now <= 0.01


def test_a_folder_that_hangs_takes_nothing_from_the_device_and_leaves_half_the_host():
    engine = tiered(host=200, folder={})
    engine.runner.hangs = True
    prompts = [prompt_of(number, 81) for number in range(12)]

    for number, prompt in enumerate(prompts):
        cached_tokens(engine, number, prompt)  # It returns only once the engine has stopped waiting for the folder.

    [tier] = engine.scheduler.tiers._hosts
    assert len(tier.host.ref_counts) == 100
    assert cached_tokens(engine, 12, prompts[-3]) == 80
    assert_all_is_free(engine, swap=0)


@pytest.mark.parametrize(("drain_timeout", "written"), [(1, 75), (0, 0)])
def test_a_draining_worker_with_no_requests_writes_to_the_folder_only_until_its_timeout(drain_timeout, written):
    engine, history = tiered(host=0, folder={}, tokens=400), History()
    engine.runner.hangs = True
    engine.scheduler.submit(request(0, prompt_of(0, 301), 1))
    while len(engine.scheduler):
        history.step(engine)
    engine.runner.hangs = False
    health = Health(lambda: 0, stall_timeout=1, drain_timeout=drain_timeout)
    worker = Worker(engine, GrammarMasks(grammar_threads()), 3, "fake", exact=True, max_context_tokens=400)

    health.drain()
    Transport("inproc://worker", worker, "", health).serve()

    assert len(engine.runner.folder) == written


def test_a_tier_that_is_slower_than_computing_is_left_alone_for_a_minute():
    engine = tiered()
    engine.runner.seconds = 5.0
    prompts = [prompt_of(number, 81) for number in range(8)]
    for number, prompt in enumerate(prompts):
        cached_tokens(engine, number, prompt)

    again = [cached_tokens(engine, number, prompt) for number, prompt in enumerate(prompts[:6])]
    engine._clock = count(100, step=0.001).__next__

    assert again[:4] == [80] * 4
    assert max(again[4:]) <= BLOCK
    assert cached_tokens(engine, 6, prompts[6]) == 80


def test_the_folder_is_told_of_each_used_block_once_and_after_those_before_it():
    engine = tiered(host=0, folder={}, tokens=400)
    shared = prompt_of(0, 40)
    for number in range(3):
        cached_tokens(engine, number, shared + prompt_of(number + 1, 20))
    written = tuple((pool, key) for _, pool, key in engine.runner.folder)

    engine._clock = count(10, step=0.001).__next__
    cached_tokens(engine, 3, [0])

    [touch] = [each for each in engine.runner.started if isinstance(each, Touch)]
    assert touch.prefixes == (("tenant ", written),)


def test_a_prefix_that_stays_on_the_device_is_written_again_once_the_folder_may_have_lost_it():
    folder, prompt = {}, prompt_of(0, 41)
    engine = tiered(host=0, folder=folder, tokens=400)
    cached_tokens(engine, 0, prompt)
    folder.clear()

    cached_tokens(engine, 1, prompt)
    assert not folder
    engine._clock = count(100, step=0.001).__next__
    cached_tokens(engine, 2, prompt)
    assert len(folder) == 10


def test_a_transfer_has_finished_only_when_every_rank_has_and_only_what_all_did_counts():
    finished = FinishedTransfers(ranks=2)

    finished.add(Finished(7, (True, True, True), 1.0))
    assert finished.take() == []
    finished.add(Finished(7, (True, False), 2.0))
    assert finished.take() == [Finished(7, (True, False), 2.0)]
