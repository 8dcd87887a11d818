import random

from fake_model import fake_engine, request, run_to_end

from ropeway.protos.block_hashes import shortened
from ropeway.worker.scheduling.cache import holdings as module
from ropeway.worker.scheduling.cache.holdings import Holdings, Tier


def sample(holdings, tier=Tier.DEVICE):
    return set(holdings.everything()[tier].added)


def test_changes_add_up_to_a_bounded_sample_of_what_each_tier_holds(monkeypatch):
    monkeypatch.setattr(module, "MAX_SAMPLED", 32)
    chance = random.Random(0)
    holdings = Holdings()
    held = {tier: [] for tier in Tier}
    heard = {tier: set() for tier in Tier}

    for step in range(6000):
        tier = chance.choice(list(Tier))
        if held[tier] and chance.random() < (0.3 if step < 3000 else 0.7):
            holdings.removed(held[tier].pop(chance.randrange(len(held[tier]))), tier)
        else:
            held[tier].append(chance.randbytes(16))
            holdings.added(held[tier][-1], tier)
        if step % 20 == 0:
            for tier, (added, removed) in zip(Tier, holdings.take_changes(), strict=True):
                heard[tier] = heard[tier] - set(removed) | set(added)
                assert heard[tier] == sample(holdings, tier) <= set(map(shortened, held[tier]))
                assert min(4, len(held[tier]) // 8) <= len(heard[tier]) <= 32
            assert not holdings.has_changes


def test_a_hash_is_held_until_its_last_group_has_lost_it():
    holdings = Holdings()
    block_hash = bytes(range(16))
    for suffix in b"", b"\0\1":
        holdings.added(block_hash + suffix, Tier.HOST)

    holdings.removed(block_hash, Tier.HOST)
    assert sample(holdings, Tier.HOST) == {shortened(block_hash)}
    holdings.removed(block_hash + b"\0\1", Tier.HOST)
    assert not sample(holdings, Tier.HOST)
    assert not holdings.has_changes, "no router was told of it"


def test_hashes_chosen_to_fill_the_sample_thin_it_only_while_they_are_held(monkeypatch):
    monkeypatch.setattr(module, "MAX_SAMPLED", 64)
    holdings = Holdings()
    chosen = [bytes([0, 8 * number % 256, number]).ljust(16) for number in range(100)]
    for block_hash in chosen:
        holdings.added(block_hash, Tier.DEVICE)
    assert 32 <= len(sample(holdings)) <= 64
    for block_hash in chosen:
        holdings.removed(block_hash, Tier.DEVICE)

    holdings.added(b"\xff" * 16, Tier.DEVICE)

    assert len(sample(holdings)) == 1


def test_the_device_reports_the_blocks_that_it_caches_until_it_evicts_them():
    engine, _ = fake_engine(blocks=10, headroom=0)
    run_to_end(engine, [request(1, prompt=20, output=9)])
    first = sample(engine.scheduler.holdings)

    run_to_end(engine, [request(2, prompt=36)])

    assert len(first) == 7
    assert len(first & sample(engine.scheduler.holdings)) == 1
