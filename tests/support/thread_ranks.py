"""Ranks as threads of the test's process, joined by real gloo groups. They start far sooner than processes do."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from datetime import timedelta

import torch
from torch import distributed

from ropeway.worker.ranks import Ranks


def on_ranks(size, work, one_at_a_time=False):
    """Return `work(ranks)` for each rank. Triton's interpreter needs `one_at_a_time`, since it patches modules."""
    store, turn = distributed.HashStore(), threading.Lock()

    @contextmanager
    def waiting():
        turn.release()
        try:
            yield
        finally:
            turn.acquire()

    def yielding(name):
        def collective(*arguments):
            with waiting():
                return getattr(Ranks, name)(*arguments)

        return collective

    overrides = {name: yielding(name) for name in ("_from_each", "all_reduce", "broadcast")}
    kind = type("TakingTurns", (Ranks,), overrides) if one_at_a_time else Ranks

    def run(rank):
        ranks = kind(rank, size, _group(store, rank, size), torch.device("cpu"))
        with turn if one_at_a_time else nullcontext():
            return work(ranks)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def _group(store, rank, size):
    options = distributed.ProcessGroupGloo._Options()
    options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timedelta(seconds=120)  # A rank may be compiling kernels.
    group, gloo = distributed.ProcessGroup(store, rank, size), distributed.ProcessGroup.BackendType.GLOO
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, distributed.ProcessGroupGloo(store, rank, size, options))
    return group
