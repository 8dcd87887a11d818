"""Gives a rank's runner the threads and the folder that its tiers need."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING

from ropeway.kernels.interface import BLOCK_TOKENS
from ropeway.worker.scheduling.transfers import Finished
from ropeway.worker.tiers.folder import BlockFolder
from ropeway.worker.tiers.mover import Mover

if TYPE_CHECKING:
    from ropeway.worker.startup.preparation import Prepared


def start_mover(prepared: "Prepared", report: Callable[[Finished], None]) -> str:
    """Do nothing if the worker has no tiers. Return the name of its folder, if it has one."""
    runner, settings = prepared.runner, prepared.settings
    limits = runner.limits
    if limits.tiers is None:
        return ""
    folder = BlockFolder(settings.kv_disk, _identity(prepared), settings.kv_disk_bytes) if settings.kv_disk else None
    runner.mover = Mover(runner.memory.parts, limits.groups, limits.tiers, prepared.model.kernels, folder, report)
    return folder.name if folder else ""


def _identity(prepared: "Prepared") -> str:
    """Describe what a stored block's bytes mean. The fingerprint covers their values, but not where each lies."""
    model = prepared.model
    groups = [[group.pool, group.layers] for group in prepared.runner.limits.groups]
    layout = [model.kernels.cache_layout, BLOCK_TOKENS, groups, model.ranks.rank, model.ranks.size]
    return json.dumps([prepared.fingerprint, *layout])
