"""Tests the latency target on a virtual clock, which a model with a known cost advances."""

import logging
import random

import pytest
from fake_model import History, fake_engine, request, run_to_end

from ropeway.fairness.queue import HIGH, SchedulingInfo
from ropeway.kernels.interface import UnsupportedError
from ropeway.worker.scheduling.cost import CostModel, Work
from ropeway.worker.scheduling.latency_controller import LatencyController
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.start import start


class Rig:
    """An engine that is timed like a CPU: bound by memory for a few rows and by arithmetic for more, with noise."""

    def __init__(self, target, depth=1, budget=4096):
        self.now = 0.0
        self.slowness = 1.0
        self.iterations = []
        self.history = History()
        noise = random.Random(0)
        self.engine, runner = fake_engine(
            max_num_seqs=64,
            max_num_batched_tokens=budget,
            blocks=4000,
            block_tokens=16,
            depth=depth,
            next_token=lambda context, owner: 1,
            clock=lambda: self.now,
            policy=LatencyController(target) if target else None,
        )
        runner._sample = lambda slot, length: runner._last.setdefault(slot, 1)
        launch = runner.launch

        def timed(plan):
            result = launch(plan)
            work = plan.work
            seconds = max(0.012, 0.003 + 0.0013 * plan.tokens) + 1.5e-6 * work.context_tokens
            seconds = (seconds + 5e-7 * work.prefill_pairs) * self.slowness * noise.uniform(0.95, 1.05)
            tokens = result.tokens

            def wait():
                self.now += seconds
                self.iterations.append((plan, seconds))
                return tokens()

            result.tokens = wait
            return result

        runner.launch = timed

    def run_long_prompt(self):
        """Return the gaps of 8 streams while a long prompt is computed, and the time that it takes."""
        for number in range(8):
            self.engine.scheduler.submit(request(number, prompt=64, output=5000))
        while len(self.history.outputs.get(7, ())) < 30:
            self.history.step(self.engine)
        began = self.now
        self.iterations = []
        self.engine.scheduler.submit(request(8, prompt=4000))
        while 8 not in self.history.outputs:
            self.history.step(self.engine)
        return sorted(seconds for _, seconds in self.iterations), self.now - began


@pytest.mark.parametrize("depth", [1, 2])
def test_a_long_prompt_is_cut_to_fit_the_target_and_takes_not_much_longer(depth):
    gaps, seconds = Rig(0.04, depth).run_long_prompt()
    unchunked_gaps, unchunked = Rig(None, depth).run_long_prompt()

    assert gaps[len(gaps) * 99 // 100] < 0.04 * 1.1
    assert unchunked_gaps[-1] > 5
    assert seconds < 3.5 * unchunked


def test_reading_a_long_prompts_keys_counts_towards_the_share_that_prefill_is_owed():
    """The decodes take 78 ms of 100, and the prompt's keys 10. So a fifth of the target fits within it."""
    true = CostModel(0.054, (1e-3, 1e-3, 2e-6, 0))
    controller = LatencyController(0.1)
    draw = random.Random(0)
    for _ in range(60):
        decodes = draw.randint(1, 16)
        work = Work.of(decodes, draw.randint(0, 20_000), [(draw.randint(0, 5000), draw.randint(1, 40))])
        controller.observe(work, true.seconds(work), decodes)
    prompt = type("Prefill", (), {"computed_tokens": 5000, "prefill_left": 1000})()

    tokens = controller.prefill_budget(256, [1000] * 8, [prompt])

    assert 0.097 < true.seconds(Work.of(8, 8000, [(5000, tokens)])) < 0.102


def test_the_batch_stops_growing_at_the_target_and_everyone_still_finishes():
    rig = Rig(0.04)

    history = run_to_end(rig.engine, [request(n, prompt=20, output=150) for n in range(64)])

    gaps = sorted(seconds for plan, seconds in rig.iterations if plan.decodes)
    assert 16 <= max(plan.decodes for plan, _ in rig.iterations) < 30
    assert gaps[len(gaps) * 99 // 100] < 0.04 * 1.15
    assert len(history.outputs) == 64


def test_it_follows_a_machine_that_slows_down():
    rig = Rig(0.08)
    rig.run_long_prompt()
    rig.slowness = 1.6
    rig.iterations = []
    rig.engine.scheduler.submit(request(9, prompt=2000))

    while 9 not in rig.history.outputs:
        rig.history.step(rig.engine)

    assert max(seconds for _, seconds in rig.iterations[10:]) < 0.08 * 1.15


def test_a_slow_period_is_forgotten():
    latency_controller = LatencyController(0.025)
    latency_controller.observe(Work.of(1, 100), 0.1, decodes=1)

    for turn in range(1100):
        count = 4 + turn % 8
        latency_controller.observe(Work.of(count, 0), 0.005 + 0.002 * count, decodes=count)

    assert latency_controller._model.seconds(Work.of(1, 100)) == pytest.approx(0.007, rel=0.05)


def test_under_an_impossible_target_a_short_prompt_still_passes_a_long_one():
    rig = Rig(0.002)
    rig.engine.scheduler.submit(request(0, output=700))
    rig.history.step(rig.engine)

    urgent = [request(n, prompt=length, scheduling=SchedulingInfo(priority=HIGH)) for n, length in [(1, 600), (2, 8)]]
    history = run_to_end(rig.engine, urgent, rig.history)

    assert history.iterations[2][0] < 20


def test_a_lack_of_timings_causes_no_preemption():
    rig = Rig(10.0)
    rig.engine.scheduler.submit(request(0, output=20))
    rig.history.step(rig.engine)

    history = run_to_end(
        rig.engine, [request(n, scheduling=SchedulingInfo(priority=HIGH)) for n in (1, 2, 3)], rig.history
    )

    assert history.preempted == []


@pytest.mark.parametrize("flags", [{"target_itl_ms": 5, "batching": "static"}, {"swap_tokens": 16}], ids=str)
def test_a_flag_that_could_have_no_effect_is_refused(tmp_path, flags):
    with pytest.raises(UnsupportedError, match=next(iter(flags)).replace("_", "-")):
        start(tmp_path, WorkerSettings(**flags))


def test_with_nobody_decoding_a_prompt_gets_the_whole_budget():
    rig = Rig(0.02, budget=256)

    assert run_to_end(rig.engine, [request(0, prompt=1024)]).count == 4


@pytest.mark.parametrize(("target", "warned"), [(0.005, True), (0.05, False)])
def test_a_target_that_cannot_be_met_is_reported_and_prefill_still_ends(target, warned, caplog):
    rig = Rig(target)

    with caplog.at_level(logging.WARNING):
        history = run_to_end(rig.engine, [request(n, prompt=100, output=200) for n in range(3)])

    assert [len(output) for output in history.outputs.values()] == [200] * 3
    assert ("--target-itl-ms is 5, but it cannot be met" in caplog.text) == bool(caplog.records) == warned


def test_a_fit_recovers_the_costs_despite_a_stall():
    true = CostModel(0.01, (1e-3, 2e-3, 1e-6, 1e-7))
    draw = random.Random(0)
    works = [
        Work.of(draw.randint(1, 30), draw.randint(0, 30_000), [(draw.randint(0, 9000), draw.choice([0, 5, 99]))])
        for _ in range(100)
    ]

    fitted = CostModel.fit([(work, true.seconds(work)) for work in works] + [(works[0], 60.0)])

    assert [fitted.seconds(work) for work in works] == pytest.approx([true.seconds(work) for work in works], rel=0.02)
