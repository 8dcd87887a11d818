"""The transfers' threads and streams: their order on a stand-in for the GPU, and a file system that hangs."""

import gc
import threading
import weakref
from dataclasses import replace
from queue import SimpleQueue

import pytest
import torch
from fake_cuda import fake_cuda
from fake_gpu import CUDA
from kernel_backends import HAS_GPU, backend

from ropeway.kernels.cuda.backend import CudaKernels
from ropeway.worker.cache_specs import AttentionSpec, cache_groups
from ropeway.worker.execution.block_memory import BlockMemory
from ropeway.worker.scheduling.limits import TierLimits
from ropeway.worker.scheduling.transfers import DiskBlock, Load, Lookup, Moves, Save, Touch, Write
from ropeway.worker.tiers.folder import BlockFolder
from ropeway.worker.tiers.mover import Mover

FULL = AttentionSpec(1, 16)
SCOPE, KEY = "tenant a", b"k" * 16
LOOKUP = Lookup(0, SCOPE, (KEY,), ((0, b""),), timeout=30)


class Rig:
    def __init__(self, kernels, root, specs=(FULL, FULL)):
        self.memory = BlockMemory(FULL, 2, kernels, blocks=6)
        self.folder = BlockFolder(root, "identity", 1 << 30)
        self.reports = SimpleQueue()
        groups, limits = cache_groups(specs), TierLimits((1,), (4,))
        self.mover = Mover([self.memory.parts], groups, limits, kernels, self.folder, self.reports.put)

    def run(self, transfer):
        self.mover.start([transfer])
        return self.reports.get(timeout=60).results

    def fill(self, block, value):
        for part in self.memory.parts:
            part[:, block].fill_(value)

    def values(self, block):
        return {value for part in self.memory.parts for value in part[:, block].flatten().tolist()}


def read_into(block, timeout=30):
    return Load(0, (), (DiskBlock(0, KEY, SCOPE, block),), timeout)


@pytest.mark.skipif(HAS_GPU, reason="it uses the stand-in")
@pytest.mark.parametrize("kv_dtype", [None, torch.int8], ids=str)
def test_on_a_gpu_transfers_follow_what_was_launched_and_never_stall_the_host(tmp_path, kv_dtype):
    with fake_cuda() as gpu:
        rig = Rig(CudaKernels(CUDA, kv_dtype=kv_dtype), tmp_path)
        gpu.history.clear()

        rig.fill(1, 7)  # Like each that follows, this is still waiting in the iterations' stream.
        assert rig.run(Save(0, Moves(0, (1,), (3,)))) == (True,)
        assert rig.run(Write(0, (DiskBlock(0, KEY, SCOPE, 3),))) == (True,)
        rig.fill(2, 8)
        assert rig.run(Load(0, (Moves(0, (2,), (3,)),), (), 30)) == (True,)
        rig.fill(4, 9)
        assert rig.run(read_into(4)) == (True, True)

        assert not [each for each in gpu.history if each["what"] == "stall"]
        assert (rig.values(2), rig.values(4)) == ({7}, {7})


def test_a_touch_makes_every_file_of_a_block_newer_than_those_of_the_next(tmp_path):
    rig = Rig(backend("cpu", kv_dtype=torch.int8), tmp_path)
    keys = b"a" * 16, b"b" * 16
    rig.run(Write(0, (DiskBlock(0, keys[0], SCOPE, 0),)))
    first = set(tmp_path.rglob("*.kv"))
    rig.run(Write(0, (DiskBlock(0, keys[1], SCOPE, 0),)))

    rig.run(Touch(0, ((SCOPE, ((0, keys[0]), (0, keys[1]))),)))

    oldest_first = sorted(tmp_path.rglob("*.kv"), key=lambda path: path.stat().st_mtime_ns)
    assert set(oldest_first[2:]) == first


@pytest.mark.parametrize("kv_dtype", [None, torch.int8], ids=str)
def test_a_group_with_fewer_layers_than_a_block_has_room_for_writes_nothing_of_its_last_holder(tmp_path, kv_dtype):
    rig = Rig(backend("cpu", kv_dtype=kv_dtype), tmp_path, [FULL] * 2 + [replace(FULL, window=32)] * 3)
    of_the_last_group = DiskBlock(0, KEY + b"\0\2", SCOPE, 0)
    rig.fill(0, int.from_bytes(b"others's", "little"))
    for part in rig.memory.parts:
        part[:2, 0].fill_(7)  # The keys and values of its one layer.
    rig.run(Save(0, Moves(0, (0,), (0,))))

    assert rig.run(Write(0, (of_the_last_group,))) == (True,)

    assert not any(b"others's" in each.read_bytes() for each in tmp_path.rglob("*.kv"))
    assert rig.run(Load(0, (), (of_the_last_group._replace(block=1),), 30)) == (True, True)
    assert all((part[:2, 1] == 7).all() for part in rig.memory.parts)


def test_a_read_that_hangs_is_given_up_and_never_reaches_its_block(tmp_path):
    rig, answering = Rig(backend("cpu"), tmp_path), threading.Event()
    rig.fill(0, 7)
    rig.run(Save(0, Moves(0, (0,), (0,))))
    rig.run(Write(0, (DiskBlock(0, KEY, SCOPE, 0),)))
    read = rig.folder.read
    rig.folder.read = lambda *arguments: answering.wait() and read(*arguments)
    rig.fill(1, 8)

    assert rig.run(read_into(1, timeout=0.2)) == (True,)
    assert (rig.run(LOOKUP), rig.run(read_into(2))) == ((), (True,))  # They do not wait for their own deadlines.
    assert rig.run(Load(0, (Moves(0, (3,), (0,)),), (), 30)) == (True,)
    answering.set()
    while not rig.run(LOOKUP):
        pass

    assert rig.run(read_into(2)) == (True, True)
    assert [rig.values(block) for block in (1, 2, 3)] == [{8}, {7}, {7}]


def test_a_mover_that_is_dropped_frees_its_memory_and_ends_its_threads(tmp_path):
    before = set(threading.enumerate())
    rig = Rig(backend("cpu"), tmp_path)
    threads = [each for each in set(threading.enumerate()) - before if each.name.startswith("kv-")]
    rig.run(Save(0, Moves(0, (0,), (0,))))
    mover = weakref.ref(rig.mover)

    del rig
    gc.collect()
    for thread in threads:
        thread.join(30)

    assert threads
    assert (mover(), [each for each in threads if each.is_alive()]) == (None, [])
