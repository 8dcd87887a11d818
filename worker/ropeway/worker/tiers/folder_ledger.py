"""Counts the bytes in a folder for all who write to it, with no scan and no lock.

The ledger is a folder of empty files, since creating and removing one are atomic on network file systems too. A sweep
leaves a `total` of what it found, and a writer adds a `claim` before it uses more.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

_FOLDER = "ledger"
_RECORD = re.compile(r"(total|claim)-(\d+)-[0-9a-f]{16}")
_PAGE_BYTES = 4096
SWEEP_FROM = 0.9  # Of the limit. The rest is what writers can use while the sweep runs.
SWEEP_TO = 0.8


def disk_bytes(file_bytes: int) -> int:
    """Return the space that a file takes, in whole pages."""
    return max(1, -(-file_bytes // _PAGE_BYTES)) * _PAGE_BYTES


def records(folder: int) -> list[str]:
    with suppress(FileExistsError):
        os.mkdir(_FOLDER, 0o700, dir_fd=folder)
    ledger = os.open(_FOLDER, os.O_RDONLY | os.O_DIRECTORY, dir_fd=folder)
    try:
        return [name for name in os.listdir(ledger) if _RECORD.fullmatch(name)]
    finally:
        os.close(ledger)


def is_counted(names: Iterable[str]) -> bool:
    """Say whether any sweep has counted the folder."""
    return any(name.startswith("total") for name in names)


def used_bytes(names: Iterable[str]) -> int:
    """Return the most that the folder can hold, by these records. Two totals count the same files."""
    amounts = {"total": [0], "claim": [0]}
    for name in names:
        kind, amount, _ = name.split("-")
        amounts[kind].append(int(amount))
    return max(amounts["total"]) + sum(amounts["claim"])


def add(folder: int, kind: Literal["total", "claim"], amount: int) -> None:
    name = f"{_FOLDER}/{kind}-{amount}-{os.urandom(8).hex()}"
    os.close(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder))


def remove(folder: int, names: Iterable[str]) -> None:
    for name in names:
        with suppress(FileNotFoundError):
            os.unlink(f"{_FOLDER}/{name}", dir_fd=folder)
