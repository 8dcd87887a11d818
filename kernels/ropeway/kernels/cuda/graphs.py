"""Replays decode iterations as CUDA graphs: one launch in place of hundreds."""

import torch

from ropeway.kernels.interface import Batch, Step
from ropeway.kernels.sampling import Sampled


class DecodeGraphs:
    """A graph for each decode batch that it has seen. Batches with prefill run as they are.

    The graphs share their memory, so a result holds only until the next call.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[object, tuple[torch.cuda.CUDAGraph, Sampled]] = {}

    def __call__(self, batch: Batch) -> Sampled:
        if batch.longest_chunk:
            return self._step(batch)
        if (layout := batch.layout()) not in self._graphs:
            return self._run_and_capture(batch, layout)
        graph, sampled = self._graphs[layout]
        graph.replay()
        return sampled

    def _run_and_capture(self, batch: Batch, layout: object) -> Sampled:
        """The real run comes first: it compiles kernels and sets up cuBLAS, which a capture may not do.

        Capturing runs nothing, so the step still takes effect exactly once.
        """
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            sampled = self._step(batch)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):  # It begins by waiting for the device.
            self._graphs[layout] = graph, self._step(batch)
        return sampled
