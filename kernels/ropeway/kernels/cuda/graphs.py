"""Replays steps as CUDA graphs: one launch in place of hundreds."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic

import torch

from ropeway.kernels.interface import Input, Output


class Graphs(Generic[Input, Output]):
    """A graph for each layout of padded batch that it has seen. Other batches run eagerly.

    The graphs share their memory, so a result holds only until the next call.
    """

    def __init__(self, step: Callable[[Input], Output]) -> None:
        self.step = step
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[object, tuple[torch.cuda.CUDAGraph, Output]] = {}

    def __call__(self, batch: Input) -> Output:
        if not batch.padded:
            return self.step(batch)
        layout = batch.layout()
        if layout not in self._graphs:
            return self._run_and_capture(batch, layout)
        graph, result = self._graphs[layout]
        graph.replay()
        return result

    def _run_and_capture(self, batch: Input, layout: object) -> Output:
        """The real run comes first: it compiles kernels and sets up cuBLAS, which a capture may not do.

        Capturing runs nothing, so the step still takes effect exactly once.
        """
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            result = self.step(batch)
        graph = torch.cuda.CUDAGraph()
        # A capture begins by waiting for the device. Other threads may go on: torch has one that polls NCCL's events.
        capture = torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local")
        with _no_garbage_collection(), capture:
            self._graphs[layout] = graph, self.step(batch)
        return result


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A collection could destroy an older graph, and that is among the calls which make a capture fail."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
