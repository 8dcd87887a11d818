"""Tests how images are scheduled, on a model that does no arithmetic but checks every embedding that it is given."""

import random
from dataclasses import dataclass, replace
from itertools import pairwise

import pytest
from fake_model import FakeResult, FakeRunner, History, engine_of, request, run_to_end, undisturbed

from ropeway.fairness.queue import SchedulingInfo
from ropeway.worker.scheduling.limits import TOWER_LANES, ImageLimits, Limits
from ropeway.worker.scheduling.sequence import Crop
from ropeway.worker.speculation.lookup import Lookup

BLOCK = 4
PLACEHOLDER = 7


@dataclass(frozen=True)
class Tower:
    """A crop has a token for each pixel, and each step costs as much as those tokens."""

    bidirectional: str | None
    steps: int = 3

    def step_flops(self, height, width):
        return height * width


class SeeingRunner(FakeRunner):
    """An embedding is its crop's pixels and its place in them, and takes the placeholder's place in the context."""

    def __init__(self, limits):
        super().__init__(limits)
        self.given = []
        self._lanes = {}
        self._embeddings = {}  # By block.

    def launch(self, plan):
        self.given.append(plan)
        tower = self.limits.images.tower
        for lane, _, pixels, blocks in plan.tower_steps:
            assert 0 <= lane < TOWER_LANES
            own, done = (pixels, 0) if pixels else self._lanes[lane]
            self._lanes[lane] = own, done + 1
            assert bool(blocks) == (done + 1 == tower.steps)
            assert all(0 <= block < self.limits.images.blocks(BLOCK) for block in blocks)
            self._embeddings |= {block: (own, index) for index, block in enumerate(blocks)}
        if not plan.tokens:
            return FakeResult([], [], [])

        rows = [token for tokens in plan.token_ids for token in tokens]
        for row, _, tokens, blocks in plan.image_spans:
            for at, token in enumerate(tokens, row):
                assert rows[at] == PLACEHOLDER
                pixels, index = self._embeddings[blocks[token // BLOCK]]
                rows[at] = pixels, index * BLOCK + token % BLOCK
            assert tokens.stop == pixels[1] or not tower.bidirectional
        seen = iter(rows)
        return super().launch(replace(plan, token_ids=tuple(tuple(next(seen) for _ in own) for own in plan.token_ids)))


def engine_with(bidirectional=None, budget=16, cache=200, slots=4, blocks=1000, largest=24, drafts=False, **more):
    draft_rows = budget if drafts else 0
    most = max(budget, max(slots, draft_rows) + largest) if bidirectional else budget
    images = ImageLimits(Tower(bidirectional), cache, cache, token_flops=1, overrun_tokens=most - budget)
    limits = Limits(slots, most, blocks, BLOCK, more.pop("swap", 0), 4, draft_rows, images=images)
    return engine_of(limits, SeeingRunner(limits), Lookup() if drafts else None, **more)


def asking(number, *parts, output=3, tenant="", weight=1.0):
    """A part is a count of text tokens, or a crop's name and its count of tokens."""
    prompt, crops = [], []
    for part in parts:
        if isinstance(part, int):
            prompt += range(10, 10 + part)
            continue
        crops.append(Crop(len(prompt), part[1], repr(part).encode(), repr((tenant, part)).encode(), 1, part[1], part))
        prompt += [PLACEHOLDER] * part[1]
    scheduling = SchedulingInfo(tenant, weight)
    return replace(request(number, output=output), prompt=tuple(prompt), crops=tuple(crops), scheduling=scheduling)


def expected(each):
    seen = list(each.prompt)
    for crop in each.crops:
        seen[crop.start : crop.end] = [(crop.pixels, token) for token in range(crop.tokens)]
    return undisturbed(replace(each, prompt=tuple(seen)))


def tower_tokens(plan):
    return sum(step.cost for step in plan.tower_steps)


@pytest.mark.parametrize("seed", range(120))
def test_every_prompt_sees_its_own_images_under_any_limits(seed):
    draw = random.Random(seed)
    flags = draw.choice([{}, {"prefix_cache": False}, {"target_itl_ms": 1}, {"swap": 30}, {"drafts": True}])
    sizes = {"budget": draw.choice([6, 9, 64]), "cache": draw.choice([24, 40, 200]), "blocks": draw.choice([32, 999])}
    engine = engine_with(draw.choice([None, "all"]), slots=6, depth=draw.randint(1, 2), **sizes, **flags)
    crops = [(name, draw.choice([1, 5, 8, 24])) for name in "abcdef"]
    requests = []
    for number in range(14):
        parts = [part for _ in range(draw.randint(0, 3)) for part in (draw.choice([0, 6]), draw.choice(crops))]
        tenant = draw.choice("uvwxyz"[: 1 + seed % 6])
        each = asking(number, *parts, draw.randint(not parts, 5), output=draw.randint(1, 30), tenant=tenant)
        requests.append(replace(each, speculate=True))

    history, cancelled = History(), set()
    for each in requests:
        engine.scheduler.submit(each)
        for _ in range(draw.randint(0, 4)):
            history.step(engine)
        if draw.random() < 0.2:
            cancelled.add(number := draw.randint(0, each.key.id))
            engine.scheduler.cancel(requests[number].key)
    run_to_end(engine, history=history)

    for each in requests:
        output = history.outputs.get(each.key.id, [])
        assert output == expected(each)[: len(output) if each.key.id in cancelled else None]


def test_two_images_of_one_size_share_only_the_text_before_them():
    engine = engine_with()
    run_to_end(engine, [asking(0, 9, ("cat", 16), 9)])

    history = run_to_end(engine, [asking(1, 9, ("dog", 16), 9), asking(2, 9, ("cat", 16), 9)])

    assert history.cached == {1: 8, 2: 32}


def test_an_image_in_a_block_that_the_output_fills_is_in_that_blocks_hash():
    engine = engine_with()
    first = asking(0, 5, ("cat", 1), output=8)
    answer = tuple(run_to_end(engine, [first]).outputs[0])

    turns = [asking(1, 5, ("cat", 1)), asking(2, 5, ("dog", 1))]
    history = run_to_end(engine, [replace(each, prompt=each.prompt + answer) for each in turns])

    assert history.cached == {1: 12, 2: 4}


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_the_tower_runs_once_for_an_image_of_one_tenant_and_again_for_anothers(prefix_cache):
    engine = engine_with(prefix_cache=prefix_cache)
    images = engine.scheduler.images

    run_to_end(engine, [asking(number, 2, ("cat", 16), 1) for number in range(3)])
    run_to_end(engine, [asking(3, 7, ("cat", 16), 1)])
    assert (images.encoded, images.cache_hits) == (1, 3)
    run_to_end(engine, [asking(4, 2, ("cat", 16), 1, tenant="other")])
    assert (images.encoded, images.cache_hits) == (2, 3)


def test_cached_blocks_spare_the_tower_even_when_its_output_has_gone():
    engine = engine_with(cache=16)
    run_to_end(engine, [asking(0, ("cat", 16), 5)])
    run_to_end(engine, [asking(1, ("dog", 16), 5)])

    run_to_end(engine, [asking(2, ("cat", 16), 2)])

    assert engine.scheduler.images.encoded == 2


def test_the_least_recently_used_output_goes_first():
    engine = engine_with(cache=16, prefix_cache=False)

    for number, name in enumerate("abacab"):
        run_to_end(engine, [asking(number, (name, 8), 1)])

    assert (engine.scheduler.images.encoded, engine.scheduler.images.cache_hits) == (4, 2)


@pytest.mark.parametrize("tokens", [4, 24])
def test_an_image_of_many_tiles_keeps_to_the_budget_beside_a_stream(tokens):
    engine = engine_with(budget=13)
    tiles = [(tile, tokens) for tile in range(17)]

    history = run_to_end(engine, [request(0, output=400), asking(1, *tiles, 1)])

    plans = engine.runner.given[1:]
    assert history.iterations[0] == list(range(1, 401))
    assert history.iterations[1][-1] < 400
    assert max(map(tower_tokens, plans)) < 12 + tokens
    assert all(sum(map(tower_tokens, plans[first : first + 10])) < 10 * 12 + tokens for first in range(len(plans)))


@pytest.mark.parametrize("tenant", ["", "other"])
@pytest.mark.parametrize("parts", [(20,), (("small", 4), 1)], ids=["text", "image"])
def test_a_short_prompt_passes_an_image_of_many_tiles(tenant, parts):
    engine = engine_with()
    tiles = [(tile, 16) for tile in range(17)]

    history = run_to_end(engine, [asking(0, *tiles, 1), asking(1, *parts, tenant=tenant)])

    assert history.iterations[1][0] < 10 < 50 < history.iterations[0][0]


def test_tenants_share_the_tower_by_weight_however_many_requests_they_send():
    engine = engine_with(slots=8, cache=2000)
    for number in range(6):
        tenant, weight = ("heavy", 3.0) if number == 5 else ("many", 1.0)
        engine.scheduler.submit(
            asking(number, *[((tenant, number, n), 8) for n in range(40)], tenant=tenant, weight=weight)
        )

    for _ in range(60):
        engine.step()

    begun = [step.pixels[0][0] for plan in engine.runner.given for step in plan.tower_steps if step.pixels]
    assert begun.count("heavy") / begun.count("many") == pytest.approx(3, rel=0.25)


def test_a_tenant_is_charged_for_the_towers_work():
    engine = engine_with(slots=2)
    costly = [asking(number, (number, 16), output=1, tenant="images") for number in range(10)]
    plain = [asking(number, 16, output=1, tenant="text") for number in range(10, 20)]
    engine.scheduler.submit(costly[0])
    account = next(engine.scheduler._waiting.requests()).account

    run_to_end(engine, [*costly[1:], *plain])

    assert account.served - account.lifted == 10 * (16 + 3 * 16 + 1)


def test_the_tower_stops_for_a_cancelled_request():
    engine = engine_with()
    engine.scheduler.submit(cancelled := asking(0, ("cat", 16), 1))
    engine.step()

    engine.scheduler.cancel(cancelled.key)
    run_to_end(engine, [request(1, output=5)])

    assert sum(len(plan.tower_steps) for plan in engine.runner.given) == 1


def test_crops_that_cannot_be_cut_pass_a_small_budget_only_by_turns_with_other_prompts():
    engine = engine_with("all", budget=8, prefix_cache=False)
    run_to_end(engine, [asking(0, ("cat", 24), 1)])
    engine.runner.given.clear()

    run_to_end(engine, [asking(1, *[("cat", 24)] * 5, 1), request(2, prompt=100)])

    plans = engine.runner.given
    assert [plan.tokens > 8 for plan in plans] == [bool(plan.image_spans) for plan in plans]
    assert not any(one.image_spans and other.image_spans for one, other in pairwise(plans))
