"""Memory that a router's processes and their supervisor all map.

Each process writes only its own part, so there is no lock for one that is killed or frozen to hold. A process publishes
a claim before it reads the others', so two cannot both take the last place under a quota.
"""

import mmap
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from ropeway.router.scheduling.shared_usage import Usage
from ropeway.router.settings import MAX_MODELS

MAX_OWN_WORKERS = 256 * MAX_MODELS
# A name's entry may be in any way of its bucket. With 10,000 names in use in one process, about one bucket in a
# thousand is full, and the other processes do not see what a name that finds no way there is using.
_BUCKETS, _WAYS = 4096, 8
_ENTRY = struct.Struct("Qqqqd")  # A name's hash, and then a Usage.
_HASHES = struct.Struct("Q32x" * _WAYS)
_HEADER = struct.Struct(f"d?{MAX_OWN_WORKERS}s7x{MAX_MODELS}q")
_PART_BYTES = _HEADER.size + _BUCKETS * _HASHES.size


class State(NamedTuple):
    heartbeat: float  # On the monotonic clock. It is 0 until the process has started.
    opened: bool
    linked: bytes  # For each of the server's own workers, whether the process is connected to it.
    waiting: Sequence[int]  # For each model, the requests that wait in the process.


class Board:
    """The `SharedUsage` of process `index`. The supervisor has no index."""

    def __init__(self, folder: Path, processes: int, index: int | None = None) -> None:
        self.folder = folder
        self.processes = processes
        self.index = index
        self._others = [each * _PART_BYTES for each in range(processes) if each != index]
        self._own = (index or 0) * _PART_BYTES
        with (folder / "board").open("a+b") as file:
            file.truncate(processes * _PART_BYTES)
            self._memory = mmap.mmap(file.fileno(), 0)

    def states(self) -> list[State]:
        headers = (_HEADER.unpack_from(self._memory, index * _PART_BYTES) for index in range(self.processes))
        return [State(heartbeat, opened, linked, waiting) for heartbeat, opened, linked, *waiting in headers]

    def report(self, now: float, waiting: Sequence[int], opened: bool, linked: Sequence[bool]) -> None:
        unused = [0] * (MAX_MODELS - len(waiting))
        self._write(self._own, _HEADER.pack(now, opened, bytes(linked), *waiting, *unused))

    def clear(self, index: int) -> None:
        """Release all that a process held when it ended."""
        self._write(index * _PART_BYTES, bytes(_PART_BYTES))

    def publish(self, name: str, usage: Usage, now: float) -> None:
        key, offset = _locate(name)
        bucket = self._own + offset
        hashes = _HASHES.unpack_from(self._memory, bucket)
        way = hashes.index(key) if key in hashes else self._free_way(bucket, now)
        if way is not None:
            self._write(bucket + way * _ENTRY.size, _ENTRY.pack(key, *usage))

    def elsewhere(self, name: str) -> Usage:
        key, offset = _locate(name)
        live = requests = tokens = 0
        until = 0.0
        for part in self._others:
            hashes = _HASHES.unpack_from(self._memory, part + offset)
            if key in hashes:
                usage = self._usage(part + offset, hashes.index(key))
                live += usage.live
                requests += usage.queued_requests
                tokens += usage.queued_tokens
                until = max(until, usage.until)
        return Usage(live, requests, tokens, until)

    def _free_way(self, bucket: int, now: float) -> int | None:
        usages = enumerate(self._usage(bucket, way) for way in range(_WAYS))
        return next((way for way, usage in usages if not usage.live and usage.until <= now), None)

    def _usage(self, bucket: int, way: int) -> Usage:
        return Usage(*_ENTRY.unpack_from(self._memory, bucket + way * _ENTRY.size)[1:])

    def _write(self, offset: int, data: bytes) -> None:
        """`pack_into` would zero the bytes first, and a reader might see that."""
        self._memory[offset : offset + len(data)] = data


class ModelBoard:
    """The `SharedUsage` of one model, whose names are apart from other models' and from the tenants'."""

    def __init__(self, board: Board, model: int) -> None:
        self._board = board
        self._model = model

    def publish(self, name: str, usage: Usage, now: float) -> None:
        self._board.publish(f"{self._model}\0{name}", usage, now)

    def elsewhere(self, name: str) -> Usage:
        return self._board.elsewhere(f"{self._model}\0{name}")

    def waiting_elsewhere(self) -> int:
        states = enumerate(self._board.states())
        return sum(state.waiting[self._model] for index, state in states if index != self._board.index)


def _locate(name: str) -> tuple[int, int]:
    """Return a name's hash, and where its bucket is within any process's part."""
    key = xxhash.xxh3_64_intdigest(name.encode())
    return key, _HEADER.size + key % _BUCKETS * _HASHES.size
