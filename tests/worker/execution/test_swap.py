"""Swapping blocks between the device's pool and the host's: what arrives, and how many launches it takes."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from device_operations import META, DeviceOperations
from hypothesis import given
from hypothesis import strategies as st
from kernel_backends import backend

from ropeway.worker.cache_specs import RecurrentSpec
from ropeway.worker.execution import block_copier
from ropeway.worker.execution.block_copier import COPY_BUFFER_BYTES
from ropeway.worker.execution.block_memory import BlockMemory
from ropeway.worker.execution.cache_memory import block_bytes
from ropeway.worker.execution.state_memory import StateMemory
from ropeway.worker.models.config import read_config
from ropeway.worker.scheduling.cache.host_pool import HostPool, runs_of

FORMATS = [torch.bfloat16, torch.int8, torch.float8_e4m3fn]


@pytest.fixture(scope="module")
def llama_8b(tiny):
    return replace(read_config(tiny), layers=32, kv_heads=8, head_dim=128)


def kernels_of(name, kv_dtype, device=None):
    """Swap runs none of the back end's kernels, so any format will do on any device."""
    kernels = backend(name)
    kernels.kv_dtype = kv_dtype
    kernels.device = device or kernels.device
    return kernels


def memory_of(config, kernels, blocks, swap_blocks):
    return BlockMemory(config.cache_specs[0], config.layers, kernels, blocks, swap_blocks)


def bytes_of(memory):
    """A view, [blocks, bytes], of every tensor that a kernel reads."""
    parts = [part for layer in memory.caches for part in vars(layer).values() if part is not None]
    return [part.flatten(1).view(torch.uint8) for part in parts]


def scramble(memory):
    """Fill the pool with random bytes, and return a copy of it."""
    for part in bytes_of(memory):
        part.random_()
    return torch.cat(bytes_of(memory), 1)


@pytest.mark.parametrize(
    ("name", "kv_dtype"),
    [("cpu", torch.float16), ("cpu", torch.int8), *(("triton", each) for each in FORMATS)],
    ids=str,
)
def test_scattered_blocks_come_back_bit_for_bit_and_no_other_block_changes(tiny, monkeypatch, name, kv_dtype):
    config, kernels = read_config(tiny), kernels_of(name, kv_dtype)
    monkeypatch.setattr(block_copier, "COPY_BUFFER_BYTES", 4 * block_bytes(config, kernels))
    memory = memory_of(config, kernels, blocks=30, swap_blocks=20)
    host_blocks = (*range(2, 11), 19, 18, 0, 13, 14)
    sources, targets = (tuple(random.Random(seed).sample(range(30), 14)) for seed in (1, 2))
    before = scramble(memory)

    memory.swap(True, sources[:11], host_blocks[:11])
    memory.swap(True, sources[11:], host_blocks[11:])
    assert torch.equal(torch.cat(bytes_of(memory), 1), before)
    expected = scramble(memory)
    memory.swap(False, targets[1:], host_blocks[1:])  # As when the prefix cache still has the first block.
    memory.swap(False, (), ())

    expected[list(targets[1:])] = before[list(sources[1:])]
    assert torch.equal(torch.cat(bytes_of(memory), 1), expected)


@pytest.mark.parametrize(
    ("kv_dtype", "groups", "kernel_launches", "copies"),
    [(torch.bfloat16, 8, 8, 8), (torch.int8, 5, 10, 10), (torch.float8_e4m3fn, 5, 10, 10)],
    ids=str,
)
def test_swapping_4000_tokens_of_the_8b_shape_takes_a_few_launches(llama_8b, kv_dtype, groups, kernel_launches, copies):
    memory = memory_of(llama_8b, kernels_of("triton", kv_dtype, META), blocks=30_000, swap_blocks=250)
    blocks = tuple(random.Random(0).sample(range(30_000), 250))

    with DeviceOperations() as outward:
        memory.swap(True, blocks, tuple(range(250)))
    with DeviceOperations() as inward:
        memory.swap(False, blocks, tuple(range(250)))

    assert Counter(outward.names) == {"upload": groups, "index_select": kernel_launches, "download": copies}
    assert Counter(inward.names) == {"upload": groups + copies, "index_copy_": kernel_launches}


@pytest.mark.parametrize("layers", [1, 32])
def test_each_run_of_host_blocks_is_one_copy_whatever_the_layers(llama_8b, layers):
    memory = memory_of(replace(llama_8b, layers=layers), kernels_of("triton", torch.bfloat16, META), 99, swap_blocks=40)

    with DeviceOperations() as operations:
        memory.swap(True, tuple(range(0, 60, 3)), (*range(25, 40), *range(5)))

    assert operations.names == ["upload", "index_select", "download", "download"]


@pytest.mark.parametrize("kv_dtype", FORMATS, ids=str)
def test_the_swap_buffer_is_as_large_as_declared_and_exists_only_with_swap(llama_8b, kv_dtype):
    kernels = kernels_of("triton", kv_dtype, META)

    def bytes_beside_the_pool(swap_blocks):
        with DeviceOperations() as operations:
            memory_of(llama_8b, kernels, 10, swap_blocks)
        return operations.allocated_bytes - 10 * block_bytes(llama_8b, kernels)

    assert bytes_beside_the_pool(0) == 0
    assert bytes_beside_the_pool(3) == 3 * block_bytes(llama_8b, kernels)
    assert bytes_beside_the_pool(200) == COPY_BUFFER_BYTES - COPY_BUFFER_BYTES % block_bytes(llama_8b, kernels)


def test_a_state_comes_back_bit_for_bit_in_another_row():
    memory = StateMemory(RecurrentSpec(3, 100, 40, 128, 128), 2, kernels_of("cpu", torch.float16), rows=2, host_rows=2)
    parts = [part for cache in memory.caches for part in (cache.inputs, cache.memories)]
    before = [part.normal_().clone() for part in parts]

    memory.swap(True, (0, 1), (1, 0))
    memory.swap(False, (0, 1), (0, 1))

    assert all(torch.equal(part, old.flip(0)) for part, old in zip(parts, before, strict=True))


def test_the_host_pool_prefers_one_run_and_otherwise_takes_the_longest():
    pool = HostPool(20)
    first, _, second, _, third = (pool.take(count) for count in (2, 1, 6, 1, 10))
    for blocks in (third, first, second):
        pool.release(blocks)

    assert pool.take(3) == (3, 4, 5)
    assert list(runs_of(pool.take(13))) == [range(10, 20), range(6, 9)]


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 12))))
def test_a_host_block_has_one_owner_and_freed_runs_join_up(actions):
    pool, held = HostPool(30), {}
    for owner, count in actions:
        if owner in held:
            pool.release(held.pop(owner))
        elif count <= pool.available:
            free = sorted(set(range(30)).difference(*held.values()))
            held[owner] = pool.take(count)
            assert len(set(held[owner]).intersection(free)) == len(held[owner]) == count
            if any(len(run) >= count for run in runs_of(free)):
                assert len(list(runs_of(held[owner]))) == 1
        assert pool.available == 30 - sum(map(len, held.values()))
