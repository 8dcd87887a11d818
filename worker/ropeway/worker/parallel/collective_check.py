"""Checks the all-reduce as the ranks join, before any weights are loaded. Every rank of a worker runs this.

GPUs that cannot reach each other's memory tend to hang NCCL, or to corrupt its sums, with no error.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ropeway.kernels.interface import Kernels, StepInput, UnsupportedError
from ropeway.worker.parallel import symmetric
from ropeway.worker.ranks import Ranks
from ropeway.worker.settings import WorkerSettings

_log = logging.getLogger(__name__)
Deadline = Callable[[str, str], AbstractContextManager[None]]  # Given what must finish, and what to try if it does not.

_WIDTH = 1024
_NCCL_ADVICE = (
    "Try NCCL_P2P_DISABLE=1, and if that helps, turn off PCIe ACS or the IOMMU. In a container, give /dev/shm at least "
    "1 GiB. NCCL_DEBUG=INFO shows what NCCL does"
)
_GLOO_ADVICE = "Make sure that the ranks can reach each other on the loopback interface"
_CAPTURE_ADVICE = "Try NCCL_GRAPH_REGISTER=0, or else --no-cuda-graphs"
_SYMMETRIC_ADVICE = "Use --no-symmetric-memory"


@dataclass(frozen=True)
class _Addends(StepInput):
    values: Tensor
    padded: bool


def connection_advice(settings: WorkerSettings) -> str:
    return _GLOO_ADVICE if settings.device == "cpu" else _NCCL_ADVICE


def checked(ranks: Ranks, kernels: Kernels, settings: WorkerSettings, deadline: Deadline) -> Ranks:
    """Return the ranks with the fastest all-reduce that passes. If the plain one does not, the start stops."""
    advice = connection_advice(settings)
    stages = [("An all-reduce", advice, False)]
    if settings.cuda_graphs:
        stages.append(("A captured all-reduce", advice if settings.device == "cpu" else _CAPTURE_ADVICE, True))
    for what, own_advice, captured in stages:
        with deadline(what, own_advice):
            if fault := _fault(ranks, kernels, symmetric.ONE_SHOT_BYTES, captured):
                raise UnsupportedError(f"{what} among {ranks.size} ranks {fault}. {own_advice}")

    if kernels.exact or not settings.symmetric_memory:  # Exact ranks add up only the embeddings.
        return ranks
    with deadline("An all-reduce in symmetric memory", _SYMMETRIC_ADVICE):
        first = (kernels.device.index or 0) - ranks.rank
        if not all(ranks.collect(symmetric.is_available(range(first, first + ranks.size)))):
            return ranks
        # torch holds the GIL while it waits for the other ranks, so no advice could be logged after a hang.
        _log.info("Setting up symmetric memory. If the start ends here, use --no-symmetric-memory")
        return _with_symmetric_memory(ranks, kernels, settings)


def _with_symmetric_memory(ranks: Ranks, kernels: Kernels, settings: WorkerSettings) -> Ranks:
    faster, fault = ranks, None
    try:
        buffer = symmetric.shared_buffer(ranks.group, kernels.dtype, kernels.device)
        faster = replace(ranks, small_all_reduce=symmetric.SymmetricAllReduce(buffer, ranks.group.group_name))
    except RuntimeError as error:
        fault = f"could not be set up: {error}"
    fault = ranks.first_of(fault)
    for size in (symmetric.ONE_SHOT_BYTES, symmetric.MAX_BYTES):
        for captured in {False, settings.cuda_graphs}:
            fault = fault or _fault(faster, kernels, size, captured)
    if not fault:
        return faster
    _log.warning("The all-reduce in symmetric memory %s. Using NCCL in its place, which is slower", fault)
    return replace(ranks, fallbacks={"all_reduce": "NCCL"})


def _fault(ranks: Ranks, kernels: Kernels, size: int, captured: bool) -> str | None:
    """Add up `size` bytes twice. If `captured`, the second time is a replay, and it has other values than the first."""
    x = kernels.allocate((size // kernels.dtype.itemsize // _WIDTH, _WIDTH), kernels.dtype)

    def step(addends: _Addends) -> Tensor:
        return kernels.collective(ranks.all_reduce, addends.values)

    run, fault = kernels.compile(step) if captured else step, None
    try:
        for turn in range(2):
            addends = [_small_numbers(x, seed=turn * ranks.size + rank) for rank in range(ranks.size)]
            x.copy_(addends[ranks.rank])
            run(_Addends(x, padded=True))
            if not torch.equal(x.cpu().float(), torch.stack(addends).sum(0)):
                fault = "gave wrong sums"
    except RuntimeError as error:
        if not ranks.small_all_reduce:  # The group itself has failed, so it could not tell the other ranks.
            return f"failed: {error}"
        fault = f"failed: {error}"
    return ranks.first_of(fault)


def _small_numbers(like: Tensor, seed: int) -> Tensor:
    """Their sums over 64 ranks are exact in bfloat16, in any order."""
    return torch.randint(-4, 5, like.shape, generator=torch.Generator().manual_seed(seed)).float()
