"""Joins a worker's ranks into a torch.distributed group that only this machine can reach."""

import os
import socket
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta

import torch
from torch import distributed
from torch._C._distributed_c10d import TCPStore  # torch.distributed has it too, but hides it from type checkers.

from ropeway.kernels.errors import UnsupportedError
from ropeway.worker import host
from ropeway.worker.parallel.collective_check import Deadline, checked, connection_advice
from ropeway.worker.ranks import Ranks
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.backends import choose_kernels
from ropeway.worker.startup.devices import resolve_device

_LOOPBACK = "127.0.0.1"
# One rank may load for far longer than another. Hung ranks are found by deadlines and heartbeats.
_TIMEOUT = timedelta(days=1)


def settings_by_rank(settings: WorkerSettings) -> list[WorkerSettings]:
    """Ranks take the GPUs from --device on. On a CPU they share out the worker's threads."""
    device, size = resolve_device(settings.device), settings.tensor_parallel_size
    if device == "cpu":
        return [replace(settings, device="cpu", threads=max(1, (settings.threads or host.cores()) // size))] * size
    first, count = torch.device(device).index, torch.cuda.device_count()
    if first + size > count:
        raise UnsupportedError(
            f"--tensor-parallel-size is {size}, but torch sees {count - first} GPUs from {device} on"
        )
    return [replace(settings, device=f"cuda:{first + rank}") for rank in range(size)]


def serve_store() -> TCPStore:
    """Start the store through which the ranks find each other. Given no socket, it would listen on every address."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return TCPStore(_LOOPBACK, port, is_master=True, timeout=_TIMEOUT, master_listen_fd=listener.detach())


def connect_to_store(port: int) -> TCPStore:
    return TCPStore(_LOOPBACK, port, timeout=_TIMEOUT)


def join(
    store: TCPStore, rank: int, settings: WorkerSettings, deadline: Deadline = lambda what, advice: nullcontext()
) -> Ranks:
    """Wait for the other ranks, and check the collectives. `settings` are this rank's. Rank 0 keeps the deadlines."""
    with deadline("Starting the other ranks", "If this machine is only slow to import torch, raise --stall-timeout"):
        kernels = choose_kernels(settings)
        store.set(f"started {rank}", "")
        store.wait([f"started {other}" for other in range(settings.tensor_parallel_size)])
    advice = connection_advice(settings)
    with deadline("Connecting the ranks", advice):
        try:
            ranks = _connect(store, rank, settings)
        except RuntimeError as error:
            raise UnsupportedError(f"the ranks could not connect: {error}. {advice}") from error
    return checked(ranks, kernels, settings, deadline)


def _connect(store: TCPStore, rank: int, settings: WorkerSettings) -> Ranks:
    loopback = socket.if_indextoname(1)
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    os.environ.update(NCCL_IB_DISABLE="1", NCCL_NET_PLUGIN="none")
    device, size = torch.device(settings.device), settings.tensor_parallel_size
    if device.type == "cuda":
        # With its device it connects at once, so its memory is taken before the KV cache is sized.
        distributed.init_process_group(
            "nccl", store=store, rank=rank, world_size=size, timeout=_TIMEOUT, device_id=device
        )
    else:
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
    return Ranks(rank, size, distributed.group.WORLD, device)
