import random
from collections import Counter

from ropeway.fairness.queue import HIGH, Claim
from ropeway.router.placement import CacheAware, RoundRobin, WorkerLoad, prefix_of


def worker(address="w", requests=0, queued_tokens=0, kv_usage=0.0, seats=8):
    load = WorkerLoad(address, seats)
    load.reported(0, requests, queued_tokens, kv_usage)
    return load


def choose(workers, prefix=None, seed=0):
    return CacheAware(random.Random(seed)).choose(workers, prefix)


def test_the_report_decides():
    for better, worse in [
        (worker(requests=1), worker(requests=2)),
        (worker(requests=2, kv_usage=0.1), worker(requests=1, kv_usage=0.9)),
        (worker(queued_tokens=10), worker(queued_tokens=900)),
        (worker(requests=7, kv_usage=0.9), worker(requests=8)),
    ]:
        assert choose([better, worse]) is choose([worse, better]) is better


def test_routers_agree_on_a_prefixs_owner_and_few_change_when_a_worker_leaves():
    workers = [worker(f"w{n}") for n in range(8)]
    prefixes = [prefix_of("a", [group] * 100) for group in range(400)]

    owners = [choose(workers, prefix) for prefix in prefixes]

    assert owners == [choose(workers[::-1], prefix, seed=1) for prefix in prefixes]
    assert min(Counter(owners)[each] for each in workers) > 30
    assert all(
        choose(workers[1:], prefix) is owner
        for prefix, owner in zip(prefixes, owners, strict=True)
        if owner is not workers[0]
    )


def test_a_prefix_ignores_the_tail_but_not_the_tenant():
    assert prefix_of("a", [1] * 1024 + [2] * 9) == prefix_of("a", [1] * 2000) != prefix_of("b", [1] * 2000)
    assert prefix_of("a", [1] * 63) is None


def test_one_prefix_shared_by_everyone_does_not_pile_onto_its_owner():
    workers, placement = [worker(f"w{n}", seats=64) for n in range(8)], CacheAware(random.Random(0))
    placed = Counter()
    for number in range(1, 257):
        chosen = placement.choose(workers, prefix_of("a", [1] * 100))
        chosen.sent(number, tokens=100)
        placed[chosen] += 1

    assert max(placed.values()) < 1.5 * 32


def test_round_robin_ignores_load():
    workers, placement = [worker(requests=8), worker()], RoundRobin()

    assert [placement.choose(workers, None) for _ in range(4)] == workers * 2


def test_a_request_is_not_counted_twice_once_a_report_includes_it():
    load = worker()
    load.sent(1, tokens=5)
    load.sent(2, tokens=7)

    load.reported(received=1, requests=1, queued_tokens=5, kv_usage=0)

    assert load.fullness == worker(requests=2, queued_tokens=12).fullness


def test_a_full_worker_still_takes_what_would_go_ahead_of_its_work():
    load, flood = worker(), Claim("flood")
    for _ in range(10):
        assert load.has_room_for(flood)
        load.hold(flood)

    assert not load.has_room_for(flood)
    assert load.has_seat_for(Claim("flood", priority=HIGH))
    assert load.has_room_for(Claim("other"))
    load.hold(Claim("other"))
    assert not load.has_room_for(Claim("other"))
