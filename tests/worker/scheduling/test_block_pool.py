import pytest
from hypothesis import given
from hypothesis import strategies as st

from ropeway.worker.scheduling.cache.block_pool import BlockPool
from ropeway.worker.scheduling.cache.holdings import Holdings


@given(st.lists(st.tuples(st.sampled_from(["reserve", "take", "release"]), st.integers(0, 3), st.integers(0, 6))))
def test_every_block_is_available_reserved_or_held_by_exactly_one_owner(actions):
    pool = BlockPool(10, Holdings())
    held = [[] for _ in range(4)]
    reserved = [0] * 4
    for action, owner, count in actions:
        if action == "reserve":
            fits = count <= pool.available
            assert pool.reserve(count) == fits
            reserved[owner] += count * fits
        elif action == "take" and reserved[owner]:
            held[owner].append(pool.take())
            reserved[owner] -= 1
        elif action == "release":
            pool.release(held[owner], reserved[owner])
            held[owner] = []
            reserved[owner] = 0

        blocks = [block for own in held for block in own]
        assert len(set(blocks)) == len(blocks) == len(pool.ref_counts)
        assert set(blocks) <= set(range(10))
        assert pool.available + sum(reserved) + len(blocks) == 10


def test_a_double_free_is_caught():
    pool = BlockPool(2, Holdings())
    pool.reserve(1)
    blocks = [pool.take()]
    pool.release(blocks)

    with pytest.raises(KeyError):
        pool.release(blocks)


def test_a_cached_block_is_in_use_until_its_last_release_and_evicted_only_when_needed():
    pool = BlockPool(2, Holdings())
    pool.reserve(1)
    block = pool.take()
    pool.cache_block(block, b"hash")
    pool.share(block)

    pool.release([block])
    assert pool.available == 1
    pool.release([block])
    assert pool.reserve(2)

    assert (pool.take() != block, pool.cached_blocks) == (True, {b"hash": block})
    assert (pool.take(), pool.cached_blocks) == (block, {})
