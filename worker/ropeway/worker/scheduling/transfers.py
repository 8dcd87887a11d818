"""The transfers between the device and the tiers. A plan starts them, but no iteration waits for one.

Each starts after the plan's copies and all earlier iterations. Saves and loads reach the device in their own order.
"""

from collections import deque
from typing import NamedTuple


class Moves(NamedTuple):
    """Blocks of one pool on the device, and their counterparts in the host's tier."""

    pool: int
    blocks: tuple[int, ...]
    host_blocks: tuple[int, ...]


class DiskBlock(NamedTuple):
    """A block in the folder, and the one on the device that it is read to, or on the host that it is written from."""

    pool: int
    key: bytes
    scope: str
    block: int


class Save(NamedTuple):
    """Copies blocks to the host. It has one result."""

    id: int
    moves: Moves


class Write(NamedTuple):
    """Writes blocks from the host to the folder, with a result for each. If the folder hangs, it never finishes."""

    id: int
    blocks: tuple[DiskBlock, ...]


class Touch(NamedTuple):
    """Counts blocks in the folder as used, and the earlier ones as more recently. It has no result."""

    id: int
    prefixes: tuple[tuple[str, tuple[tuple[int, bytes], ...]], ...]  # Each scope, with its blocks' pools and keys.


class Lookup(NamedTuple):
    """Asks the folder for each hash with each group's suffix, up to the first hash that the first group lacks."""

    id: int
    scope: str
    hashes: tuple[bytes, ...]
    groups: tuple[tuple[int, bytes], ...]  # Each one's pool and suffix.
    timeout: float


class Load(NamedTuple):
    """Fills blocks on the device. It has a result for all those from the host, then one for each that it has read."""

    id: int
    from_host: tuple[Moves, ...]
    from_disk: tuple[DiskBlock, ...]
    timeout: float


Transfer = Save | Write | Touch | Lookup | Load


class Finished(NamedTuple):
    """A rank will touch a transfer's blocks no more. A result that is left out counts as a failure."""

    id: int
    results: tuple[bool, ...]
    seconds: float


class FinishedTransfers:
    """Collects what the ranks report, on any thread. A transfer has finished once every rank has finished its part."""

    def __init__(self, ranks: int = 1) -> None:
        self._ranks = ranks
        self._reports: deque[Finished] = deque()
        self._parts: dict[int, list[Finished]] = {}  # By id.

    def add(self, finished: Finished) -> None:
        self._reports.append(finished)

    def take(self) -> list[Finished]:
        whole = []
        while self._reports:
            report = self._reports.popleft()
            parts = self._parts.setdefault(report.id, [])
            parts.append(report)
            if len(parts) == self._ranks:
                del self._parts[report.id]
                results = tuple(map(all, zip(*(part.results for part in parts), strict=False)))
                whole.append(Finished(report.id, results, max(part.seconds for part in parts)))
        return whole
