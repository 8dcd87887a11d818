import random
from collections import Counter
from dataclasses import dataclass, replace

import pytest
from fake_model import fake_engine, request, run_to_end

from ropeway.fairness.queue import HIGH, SchedulingInfo
from ropeway.protos import link_pb2
from ropeway.router.scheduling import affinity
from ropeway.router.scheduling.affinity import Affinity
from ropeway.router.scheduling.placement import CacheAware, RoundRobin
from ropeway.router.workers.worker_load import WorkerLoad
from ropeway.worker.link import frames
from ropeway.worker.scheduling.cache.hashes import BlockHasher
from ropeway.worker.scheduling.cache.holdings import MAX_SAMPLED, Holdings, Tier
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.original_context import OriginalContext
from ropeway.worker.scheduling.sequence import Adapter

LIMITS = Limits(8, 512, blocks=10_000, block_tokens=16)
TENANT = SchedulingInfo("a")


@dataclass(eq=False)
class Request:
    affinity: Affinity
    scheduling: SchedulingInfo = TENANT


def prompt_of(group, tokens=2001):
    return [group, *range(tokens - 1)]


def holding(tier, prompt, limits=LIMITS, scheduling=TENANT, adapter=None, folder=""):
    """Return the holdings of a worker that has the prompt's blocks, as its own cache hashes them."""
    holdings = Holdings()
    holdings.folder = folder
    asked = replace(request(0, scheduling=scheduling, adapter=adapter), prompt=tuple(prompt))
    for block_hash in BlockHasher(limits).of_prefill(asked):
        holdings.added(block_hash, tier)
    return holdings


def worker(holdings=None, limits=LIMITS, slots=8, **load):
    welcome = frames.encode_welcome("w", replace(limits, max_num_seqs=slots), 1 << 20)
    frames.write_holdings(welcome, holdings or Holdings())
    made = WorkerLoad("w", welcome)
    made.reported(link_pb2.Load(**load))
    return made


def asking(prompt, fleet, scheduling=TENANT, output=(), **submit):
    submit = link_pb2.Submit(prompt=prompt, **submit)
    return Request(Affinity(submit, list(output), scheduling.cache_scope, fleet), scheduling)


def saving(prompt, at, **options):
    return asking(prompt, [at], **options).affinity.savings([at])[at]


def choose(workers, prompt=(1, 2, 3), seed=0):
    return CacheAware(random.Random(seed)).choose([asking(prompt, workers)], workers)[1]


def send_all(prompts, workers, seed=0):
    """Place requests with no report between them, and return the worker of each."""
    placement = CacheAware(random.Random(seed))
    chosen = []
    for number, prompt in enumerate(prompts, 1):
        sent, target = placement.choose([asking(prompt, workers)], workers)
        target.sent(number, len(prompt))
        target.hold(TENANT, sent.affinity.probes_at(target))
        chosen.append(target)
    return chosen


def test_the_report_decides():
    for better, worse in [
        (worker(running=1), worker(running=2)),
        (worker(running=2, kv_usage=0.1), worker(running=1, kv_usage=0.9)),
        (worker(queued_tokens=10), worker(queued_tokens=900)),
        (worker(running=7, kv_usage=0.9), worker(running=8)),
        (worker(running=3, slots=16), worker(running=2)),
    ]:
        assert choose([better, worse]) is choose([worse, better]) is better


def test_of_two_equally_busy_workers_the_one_whose_iteration_ends_sooner_is_chosen():
    sooner, later = worker(running=2), worker(running=2)
    later.reported_at = 0.001

    assert {choose([sooner, later], seed=seed) for seed in range(8)} == {sooner}


def test_a_router_finds_the_prompt_and_the_answer_that_a_real_cache_holds():
    engine, _ = fake_engine(block_tokens=16)
    asked = request(1, prompt=100, output=200, scheduling=TENANT)
    answer = run_to_end(engine, [asked]).outputs[1]
    held = worker(engine.scheduler.holdings)

    assert saving([*asked.prompt, *answer, 7, 8], held) == 288
    assert saving(asked.prompt, held, output=answer) == 288, "a resumed answer"
    assert saving([*asked.prompt, *range(100)], held) == 96
    assert saving([*asked.prompt, *answer], held, scoring={"start": 40}) == 32, "scored tokens must be computed"


def test_a_hit_needs_the_same_cache_scope_and_adapter():
    prompt = prompt_of(1)
    grouped = SchedulingInfo("a", cache_group="g")
    held = worker(holding(Tier.DEVICE, prompt, scheduling=grouped, adapter=Adapter("v1", 1)))

    assert saving(prompt, held, scheduling=replace(grouped, tenant="b"), adapter="v1") > 1900
    for scheduling, adapter in [(TENANT, "v1"), (grouped.salted("s"), "v1"), (grouped, "v2"), (grouped, "")]:
        assert saving(prompt, held, scheduling=scheduling, adapter=adapter) == 0


def test_a_hit_needs_the_same_rotary_factors():
    limits = replace(LIMITS, original_context=OriginalContext(300))
    held = worker(holding(Tier.DEVICE, prompt_of(1, 200), limits), limits)

    assert [saving(prompt_of(1, tokens), held) for tokens in (300, 301)] == [192, 0]


def test_a_long_prefix_is_found_in_a_sample_of_a_large_tier():
    holdings = holding(Tier.DEVICE, prompt_of(1, 20_000))
    chance = random.Random(0)
    for _ in range(6 * MAX_SAMPLED):
        holdings.added(chance.randbytes(16), Tier.DEVICE)

    assert 19_000 < saving(prompt_of(1, 20_000) + prompt_of(2, 9000), worker(holdings)) <= 20_000


def test_a_faster_tier_wins_and_any_tier_beats_a_miss():
    prompt = prompt_of(1)
    workers = [*(worker(holding(tier, prompt)) for tier in Tier), worker()]

    assert all(choose(workers[first:], prompt, seed) is workers[first] for first in Tier for seed in range(4))


def test_a_hit_in_a_shared_folder_is_one_for_every_worker_that_shares_it():
    prompt = prompt_of(1)
    writer = worker(holding(Tier.DISK, prompt, folder="shared"), running=2)
    sharer = worker(holding(Tier.DISK, [], folder="shared"), running=1)
    others = [worker(holding(Tier.DISK, [], folder=name)) for name in ("own", "")]

    assert choose([writer, sharer, *others], prompt) is sharer
    assert choose([writer, *others], prompt) is writer


def test_a_worker_that_reports_no_blocks_is_chosen_by_its_load_and_costs_no_hashing(monkeypatch):
    monkeypatch.delattr(affinity, "chained_hashes")
    silent = [WorkerLoad("w", link_pb2.Welcome(max_num_seqs=8)) for _ in range(2)]

    assert list(Counter(send_all([prompt_of(1)] * 8, silent)).values()) == [4, 4]


def test_a_lone_worker_costs_no_hashing(monkeypatch):
    monkeypatch.delattr(affinity, "chained_hashes")
    only = worker()

    assert send_all([prompt_of(1)], [only]) == [only]


def test_a_hit_gives_way_to_enough_load():
    prompt = prompt_of(1)
    idle = worker()

    assert choose([idle, worker(holding(Tier.DEVICE, prompt), running=2, kv_usage=0.02)], prompt) is not idle
    assert choose([idle, worker(holding(Tier.DEVICE, prompt), running=2, queued_tokens=20_000)], prompt) is idle


def test_a_burst_keeps_each_prefix_together_before_any_report():
    workers = [worker(slots=64, running=16) for _ in range(4)]

    chosen = send_all([prompt_of(number // 4) for number in range(16)], workers)

    assert [len(set(chosen[first : first + 4])) for first in range(0, 16, 4)] == [1] * 4
    assert len(set(chosen)) == 4


def test_a_request_that_has_ended_leaves_no_hint_of_its_own():
    held = worker()
    sent = asking(prompt_of(1), [held]).affinity
    sent.savings([held])
    for _ in range(2):
        held.hold(TENANT, sent.probes_at(held))

    held.release(TENANT, sent.probes_at(held), started=False)
    assert saving(prompt_of(1), held) > 1900
    held.release(TENANT, sent.probes_at(held), started=False)
    assert saving(prompt_of(1), held) == 0


def test_one_prefix_shared_by_everyone_is_copied_to_every_worker():
    workers = [worker(holding(Tier.DEVICE, prompt_of(1)), slots=64), *(worker(slots=64) for _ in range(7))]

    assert set(Counter(send_all([prompt_of(1)] * 256, workers)).values()) == {32}


def test_routers_that_hold_the_same_reports_do_not_rush_the_emptiest_worker():
    placed = Counter()
    for router in range(8):
        workers = [worker(slots=512, running=running, routers=8) for running in (0, 64, 64, 64)]
        placed.update(map(workers.index, send_all([[1]] * 24, workers, seed=router)))

    assert placed == {0: 96, 1: 32, 2: 32, 3: 32}


def test_a_request_passes_up_a_free_slot_only_for_a_hit_that_the_free_slot_would_not_give():
    prompt = prompt_of(1)
    full = worker(holding(Tier.DEVICE, prompt), running=8)

    assert choose([full, worker(running=7)], prompt) is full
    assert choose([full, worker(holding(Tier.DEVICE, prompt), running=7, kv_usage=0.9)], prompt) is not full


def test_a_worker_with_room_gets_its_own_requests_until_the_first_has_been_skipped_often_enough():
    free, busy = fleet = [worker(holding(Tier.DEVICE, prompt_of(group)), slots=6) for group in (1, 2)]
    placement = CacheAware(random.Random(0))
    first = asking(prompt_of(2), fleet)
    later = [asking(prompt_of(1), fleet) for _ in range(5)]
    waiting = [first, *later]
    order = []

    while waiting:
        order.append(placement.choose(waiting, [free])[0])
        waiting.remove(order[-1])

    assert first.affinity.preferred_workers == {busy}
    assert order == [*later[:3], first, *later[3:]]


@pytest.mark.parametrize(("tokens", "moved"), [(60, False), (2000, True)])
def test_a_request_with_a_small_hit_or_that_has_lost_its_worker_is_never_skipped(tokens, moved):
    free, _ = fleet = [worker(holding(Tier.DEVICE, prompt_of(group))) for group in (1, 2)]
    waiting = [asking(prompt_of(2, tokens), fleet), asking(prompt_of(1), fleet)]
    if moved:
        waiting[0].affinity = waiting[0].affinity.after_move()

    assert CacheAware(random.Random(0)).choose(waiting, [free])[0] is waiting[0]


def test_round_robin_ignores_load():
    workers = [worker(running=8), worker()]
    placement = RoundRobin()

    assert [placement.choose([asking([1], workers)], workers)[1] for _ in range(4)] == workers * 2


def test_a_request_is_not_counted_twice_once_a_report_includes_it():
    load = worker()
    load.sent(1, tokens=5)
    load.sent(2, tokens=7)

    load.reported(link_pb2.Load(received=1, running=1, queued_tokens=5))

    assert (load.requests, load.queued_tokens) == (2, 12)


def test_a_full_worker_still_takes_what_would_go_ahead_of_its_work():
    load = worker()
    flood = SchedulingInfo("flood")
    for _ in range(10):
        assert load.has_room_for(flood)
        load.hold(flood, {})

    assert not load.has_room_for(flood)
    assert load.has_slot_for(SchedulingInfo("flood", priority=HIGH))
    assert load.has_room_for(SchedulingInfo("other"))
    load.hold(SchedulingInfo("other"), {})
    assert not load.has_room_for(SchedulingInfo("other"))
