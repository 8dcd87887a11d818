"""OLMo's norms of queries and of keys, each of which spans all the heads."""

from dataclasses import replace

import torch
from torch import Tensor

from ropeway.kernels.interface import Norm
from ropeway.worker.models.layers.projection import Layout, Shard, own_outputs


class SpanningNorms:
    """A rank has only some heads. So the ranks gather them all, and each sums them in the order of one device."""

    def __init__(self, norms: tuple[Norm, Norm], qkv: Layout, shard: Shard) -> None:
        self._norms = norms
        self._kernels = shard.kernels
        self._ranks = ranks = shard.ranks
        by_rank = [own_outputs(qkv.sections, replace(ranks, rank=rank)) for rank in range(ranks.size)]
        places = {column: place for place, column in enumerate(torch.cat(by_rank).tolist())}
        # For each column of the whole projection, this has a place among the ranks' results.
        self._places = torch.tensor([places[column] for column in sorted(places)]).to(shard.kernels.device)
        self._own_columns = by_rank[ranks.rank].to(shard.kernels.device)

    def __call__(self, qkv: Tensor) -> Tensor:
        """Return the rank's queries, keys and values, with the first two normalised. `qkv` may be overwritten."""
        if self._ranks.size == 1:
            return self._normalized(qkv)
        whole = self._kernels.collective(self._gather, qkv, len(self._places))
        return self._kernels.collective(self._scatter, self._normalized(whole), qkv.shape[1])

    def _normalized(self, qkv: Tensor) -> Tensor:
        first = 0
        for norm in self._norms:
            end = first + len(norm.weight)
            self._kernels.normalize_heads(qkv[:, first:end], norm)
            first = end
        return qkv

    def _gather(self, out: Tensor, x: Tensor) -> None:
        gathered = x.new_empty(len(x), self._ranks.size * x.shape[1])
        self._ranks.all_gather(gathered, x)
        torch.index_select(gathered, 1, self._places, out=out)

    def _scatter(self, out: Tensor, x: Tensor) -> None:
        torch.index_select(x, 1, self._own_columns, out=out)
