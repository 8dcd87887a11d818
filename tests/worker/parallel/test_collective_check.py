"""The check of the all-reduce as ranks join, and a follower's heartbeat. The ranks are threads, on gloo."""

import os
import threading
import time
from contextlib import nullcontext, suppress
from multiprocessing import Pipe
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fake_cuda import fake_cuda
from fake_gpu import CUDA
from kernel_backends import HAS_GPU
from servers import launched
from thread_ranks import on_ranks
from torch import distributed

from ropeway.kernels.cpu.backend import CpuKernels
from ropeway.kernels.cuda.backend import CudaKernels
from ropeway.kernels.interface import UnsupportedError
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.kernels.sampling import Sampled
from ropeway.worker.execution.sampler import Result
from ropeway.worker.parallel import collective_check, steps, symmetric
from ropeway.worker.parallel.followers import HEARTBEAT_SECONDS
from ropeway.worker.ranks import Ranks
from ropeway.worker.settings import WorkerSettings

ON_GPU = WorkerSettings("cuda:0")
needs_stand_in = pytest.mark.skipif(HAS_GPU, reason="the stand-in needs Triton's interpreter")


def checked(ranks, kernels, settings):
    return collective_check.checked(ranks, kernels, settings, lambda what, advice: nullcontext())


def refusals(work):
    def caught(ranks):
        with pytest.raises(UnsupportedError) as refusal:
            work(ranks)
        return str(refusal.value)

    return on_ranks(2, caught)


def test_sums_that_are_wrong_on_one_rank_stop_every_rank_with_advice(monkeypatch):
    right = Ranks.all_reduce
    monkeypatch.setattr(Ranks, "all_reduce", lambda ranks, out, x: (right(ranks, out, x), out[-1, -1].add_(ranks.rank)))

    first, second = refusals(lambda ranks: checked(ranks, CpuKernels(1), ON_GPU))

    assert first == second
    assert "An all-reduce among 2 ranks gave wrong sums. Try NCCL_P2P_DISABLE=1" in first


def test_an_all_reduce_that_a_replay_leaves_out_stops_every_rank(monkeypatch):
    def compile_running_once(kernels, step):
        steps = iter([step])
        return lambda given: next(steps, lambda given: None)(given)

    monkeypatch.setattr(CpuKernels, "compile", compile_running_once)

    for message in refusals(lambda ranks: checked(ranks, CpuKernels(1), ON_GPU)):
        assert "A captured all-reduce among 2 ranks gave wrong sums" in message
        assert "--no-cuda-graphs" in message


@needs_stand_in
def test_a_gpu_captures_the_all_reduce_and_replays_it():
    class Alone(Ranks):
        def all_reduce(self, out, x):
            out.mul_(1)

    with fake_cuda() as gpu:
        checked(Alone(), CudaKernels(CUDA, graphs=True), ON_GPU)

    assert [event["launches"] for event in gpu.history if event["what"] == "replay"] == [["aten.mul_.Tensor"]]


@pytest.fixture
def symmetric_memory(monkeypatch):
    """Gives torch's two operations, with their real schemas, a body on gloo. It lists their calls, and can be wrong."""
    state = SimpleNamespace(calls=[], error=0, groups=threading.local())

    def one_shot(buffer, local, operation, group, out):
        return reduce("one shot", buffer.copy_(local), out)

    def reduce(name, buffer, out):
        state.calls.append(name)
        distributed.all_reduce(out.copy_(buffer), group=state.groups.own)
        return out.add_(state.error)

    def shared_buffer(group, dtype, device):
        state.groups.own = group
        group._set_group_name("ranks")
        return torch.empty(symmetric.MAX_BYTES // dtype.itemsize, dtype=dtype)

    monkeypatch.setattr(symmetric, "is_available", lambda gpus: True)
    monkeypatch.setattr(symmetric, "shared_buffer", shared_buffer)
    with torch.library._scoped_library("symm_mem", "IMPL") as library:
        library.impl("one_shot_all_reduce_copy_out", one_shot, "CPU")
        library.impl("two_shot_all_reduce_out", lambda buffer, _, group, out: reduce("two shot", buffer, out), "CPU")
        yield state


def test_small_all_reduces_use_symmetric_memory_and_others_the_group(symmetric_memory):
    def work(ranks):
        ranks = checked(ranks, ReferenceKernels(), ON_GPU)
        ranks.collect(symmetric_memory.calls.clear())
        sums = [
            torch.full((rows, width), ranks.rank + 1.0) for rows, width in ((2, 64), (1024, 512), (1025, 1024), (1, 3))
        ]
        for x in sums:
            ranks.all_reduce(x, x)
        return ranks.fallbacks, {float(value) for x in sums for value in x.unique()}

    assert on_ranks(2, work) == [({}, {3.0})] * 2
    assert sorted(symmetric_memory.calls) == ["one shot"] * 2 + ["two shot"] * 2


@pytest.mark.parametrize("fault", ["wrong sums", "no memory on one rank"])
def test_symmetric_memory_that_fails_is_replaced_on_every_rank(symmetric_memory, monkeypatch, caplog, fault):
    right = symmetric.shared_buffer

    def on_rank_0_only(group, *rest):
        if group.rank():
            raise RuntimeError("no handle")
        return right(group, *rest)

    if fault == "wrong sums":
        symmetric_memory.error = 1
    else:
        monkeypatch.setattr(symmetric, "shared_buffer", on_rank_0_only)

    joined = on_ranks(2, lambda ranks: checked(ranks, ReferenceKernels(), ON_GPU))

    assert [(ranks.small_all_reduce, ranks.fallbacks) for ranks in joined] == [(None, {"all_reduce": "NCCL"})] * 2
    assert "Using NCCL in its place" in caplog.text


@pytest.mark.skipif(HAS_GPU, reason="it may have NVLink")
def test_without_nvlink_there_is_no_symmetric_memory():
    assert not symmetric.is_available(range(2))


HANG = """
import sys, time
if "ropeway.worker.follower" in sys.orig_argv:
    from ropeway.worker.ranks import Ranks
    Ranks.all_reduce = lambda *arguments: time.sleep(1000)
elif "worker" in sys.orig_argv:
    from ropeway.worker.parallel import followers
    deadline = followers.Followers.deadline
    def shortened(self, what, advice):
        followers.JOIN_SECONDS = 1 if "all-reduce" in what else 120
        return deadline(self, what, advice)
    followers.Followers.deadline = shortened
    if {holding_the_gil}:
        import ctypes
        from ropeway.worker.ranks import Ranks
        Ranks.all_reduce = lambda *arguments: ctypes.PyDLL(None).sleep(1000)
"""


@pytest.mark.parametrize(
    ("holding_the_gil", "message"),
    [(False, "An all-reduce did not finish within 1 s. Make sure that the ranks can"), (True, "collective_check.py")],
    ids=["in a wait", "holding the GIL"],
)
def test_an_all_reduce_that_hangs_ends_the_worker_at_its_deadline(tiny, tmp_path, holding_the_gil, message):
    Path(tmp_path, "sitecustomize.py").write_text(HANG.format(holding_the_gil=holding_the_gil))
    flags = ["--device=cpu", "--tensor-parallel-size=2", "--stall-timeout=1", f"--listen=ipc://{tmp_path}/w"]

    with launched("worker", tiny, *flags, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as worker:
        assert worker.process.wait(120) == 1
        assert message in worker.log


@needs_stand_in
def test_a_follower_falls_silent_while_its_gpu_finishes_nothing():
    """The stand-in runs no work until it is told to, while the follower goes on launching."""
    with fake_cuda() as gpu:
        results = [Result(Sampled.allocate(1, CUDA), 1) for _ in range(3)]
    launches, (leader, follower) = iter(results), Pipe()

    def follow():
        with suppress(EOFError, OSError):
            steps.follow(
                SimpleNamespace(launch_sampling=lambda masks: next(launches)), steps.Leader(follower), torch.float16
            )

    def heartbeats():
        time.sleep(5 * HEARTBEAT_SECONDS)
        count = 0
        while leader.poll():
            count += leader.recv() == ""
        return count

    thread = threading.Thread(target=follow)
    thread.start()
    assert leader.poll(20)
    for _ in results:
        leader.send(steps._Step(None, ()))
    while follower.poll():
        heartbeats()
    heartbeats()

    assert heartbeats() == 0
    gpu.stream.run(until=1)
    assert leader.poll(20)
    assert heartbeats() == 1, "one for the iteration that has finished"
    gpu.stream.run()
    assert leader.poll(20)
    leader.recv()
    assert leader.poll(20), "an idle GPU is alive"
    leader.close()
    thread.join()
