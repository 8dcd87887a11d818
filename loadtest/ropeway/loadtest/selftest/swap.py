"""Checks and times the swap of one long sequence of the large model, to the host and back."""

import random
import statistics
import time
from collections.abc import Iterator

from ropeway.kernels.check.batches import ints
from ropeway.kernels.interface import BLOCK_TOKENS
from ropeway.loadtest.selftest import rig
from ropeway.loadtest.selftest.findings import Bench, Check, Figure
from ropeway.worker.cache_specs import AttentionSpec
from ropeway.worker.execution.block_memory import BlockMemory
from ropeway.worker.execution.cache_memory import block_bytes
from ropeway.worker.models.config import read_config

_TOKENS = 4000
_BLOCKS = _TOKENS // BLOCK_TOKENS
_HOST_BLOCKS = tuple(range(_BLOCKS))
_ROUNDS = 5


def check_swap(bench: Bench) -> Iterator[Check]:
    """The sequence returns to other blocks, and no other block may change. The host does not wait between copies."""
    memory, _ = _memory(bench)
    sources, targets = _scattered_blocks()
    parts = [part for layer in memory.caches for part in (layer.keys, layer.values)]
    expected = [part.normal_().clone() for part in parts]
    moves = ints([sources, targets], parts[0].device)
    for part in expected:
        part[moves[1]] = part[moves[0]]

    memory.swap(True, sources, _HOST_BLOCKS)
    memory.swap(False, targets, _HOST_BLOCKS)

    differing = sum(int((part != right).sum()) for part, right in zip(parts, expected, strict=True))
    yield Check(f"{_TOKENS:,} swapped tokens return unchanged", differing)


def time_swap(bench: Bench) -> Iterator[Figure]:
    """The device's time is how long the next iteration waits. The host's is that of the launches."""
    memory, size = _memory(bench)
    blocks, _ = _scattered_blocks()
    for direction, to_host in (("out", True), ("in", False)):
        on_device, on_host = [], []
        for _ in range(_ROUNDS):
            first = rig.mark(bench.device)
            began = time.perf_counter()
            memory.swap(to_host, blocks, _HOST_BLOCKS)
            on_host.append(time.perf_counter() - began)
            on_device.append(rig.seconds_between(first, rig.mark(bench.device)))
        seconds = statistics.median(on_device)
        detail = {"host_ms": 1000 * statistics.median(on_host), "gigabytes_a_second": _BLOCKS * size / seconds / 1e9}
        yield Figure(f"swap {direction} of {_TOKENS:,} tokens, large model", 1000 * seconds, "ms", detail)


def _memory(bench: Bench) -> tuple[BlockMemory, int]:
    """Return a pool with room for the sequence twice over, and the bytes in one of its blocks."""
    kernels = rig.kernels_of(bench)
    config = read_config(rig.folder_of(bench, bench.scale.large_model))
    spec = AttentionSpec(config.kv_heads, config.head_dim)
    return BlockMemory(spec, config.layers, kernels, 2 * _BLOCKS, swap_blocks=_BLOCKS), block_bytes(config, kernels)


def _scattered_blocks() -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return two sets of blocks that have none in common, each in random order."""
    blocks = random.Random(0).sample(range(2 * _BLOCKS), 2 * _BLOCKS)
    return tuple(blocks[:_BLOCKS]), tuple(blocks[_BLOCKS:])
