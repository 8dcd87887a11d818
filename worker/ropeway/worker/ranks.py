"""The processes that share a model under tensor parallelism, and the collectives between them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Ranks:
    """One process's view of them. Every rank must make the same calls, in the same order."""

    rank: int = 0
    size: int = 1
    group: Any = None  # torch.distributed's process group.
    device: torch.device | None = None  # Where the group's tensors must be.
    small_all_reduce: Callable[[Tensor], bool] | None = None  # It is tried first, and may decline.
    fallbacks: Mapping[str, str] = field(default_factory=dict)  # What replaces each collective that failed its check.

    def share(self, count: int) -> slice:
        """Return which of `count` things are this rank's. If the ranks are more, several get the same one."""
        first = count * self.rank // self.size
        return slice(first, first + max(1, count // self.size))

    def collect(self, value: Any) -> list[Any]:
        """Return every rank's value, which must be JSON. It makes the host wait, so it is only for the start."""
        if self.size == 1:
            return [value]
        text = json.dumps(value).encode()
        longest = int(self._from_each(torch.tensor([len(text)], device=self.device)).max())
        own = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8).to(self.device)
        return [json.loads(each.numpy().tobytes()) for each in self._from_each(own).cpu()]

    def least(self, value: int) -> int:
        return int(min(self.collect(value)))

    def first_of(self, text: str | None) -> str | None:
        """Return the text of the lowest rank that has any, so that all ranks decide alike."""
        return next(filter(None, self.collect(text)), None)

    # The next three are operations for `Kernels.collective`.

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        """Put the ranks' matrices side by side."""
        out.view(len(x), self.size, -1).copy_(self._from_each(x).transpose(0, 1))

    def all_reduce(self, out: Tensor, x: Tensor) -> None:
        """Add up the ranks' matrices, in place."""
        dense = x.contiguous()
        if not (self.small_all_reduce and self.small_all_reduce(dense)):
            distributed.all_reduce(dense, group=self.group)
        if dense is not x:
            out.copy_(dense)

    def broadcast(self, out: Tensor, x: Tensor) -> None:
        """Give every rank the values of rank 0, in place."""
        distributed.broadcast(out, group=self.group, group_src=0)

    def _from_each(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self.size, *x.shape)
        # torch 2.13 renamed it.
        all_gather = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor
        all_gather(gathered.flatten(0, 1), x.contiguous(), group=self.group)
        return gathered


ALONE = Ranks()
