"""Gives each branch a copy of the block that it writes to, so that the attention kernels need not know of branches."""

import torch
from torch import Tensor

from ropeway.worker.execution.block_memory import BlockMemory
from ropeway.worker.execution.transfer import upload
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import Accepted, Branch


class BranchBlocks:
    """Keeps a block of one pool for each group and each branch. They follow the padding's, so no request can hold them.

    A branch's block table is its sequence's but for that block, so its keys lie where they would without branches, and
    its sums have the same bits.
    """

    def __init__(self, memory: BlockMemory, tables: Tensor, limits: Limits, pool: int) -> None:
        """`tables` has the block tables of the pool's groups."""
        self._memory = memory
        self._tables = tables
        self._slots = limits.branch_slots
        self._block_tokens = limits.block_tokens
        groups, branches = len(tables), len(self._slots)
        numbers = torch.arange(groups * branches, device=tables.device).view(groups, branches)
        self._copies = limits.blocks_in(pool) + 1 + numbers  # [groups, branches]
        self._originals: Tensor  # The blocks that the last plan's branches copied.

    def copy_out(self, branches: tuple[Branch, ...]) -> None:
        """Call this once the tables have the plan's new blocks."""
        tables = self._tables
        places = [(each.slot, each.start // self._block_tokens) for each in branches]
        slots, indexes, own_slots = upload(
            [*zip(*places, strict=True), self._slots[: len(places)]], torch.int64, tables.device
        )
        copies = self._copies[:, : len(branches)]
        self._originals = tables[:, slots, indexes].long()
        tables[:, own_slots] = tables[:, slots]
        tables[:, own_slots, indexes] = copies.int()
        self._memory.copy_blocks(self._originals.flatten(), copies.flatten())

    def copy_back(self, accepted: tuple[Accepted, ...]) -> None:
        """Call this before anything else reads or reuses a block, even if the branch's sequence has ended."""
        for number in (each.branch for each in accepted if each.branch is not None):
            self._memory.copy_blocks(self._copies[:, number], self._originals[:, number])
