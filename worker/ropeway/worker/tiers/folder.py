"""The folder behind --kv-disk, which keeps blocks across restarts and which workers may share.

Each entry is one file, written under another name and then renamed, so writers need no lock. Nothing is synced, since
the checksum finds whatever a crash has left.
"""

import errno
import logging
import math
import os
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ropeway.worker.tiers.folder_access import FULL, PrivateFolder
from ropeway.worker.tiers.folder_format import HEADER_BYTES, Entry
from ropeway.worker.tiers.folder_quota import Quota

_log = logging.getLogger(__name__)
_SECONDS_BETWEEN_WARNINGS = 60.0
_GONE = errno.ENOENT, errno.ENOTDIR, errno.ESTALE
_POSITION_NS = 1000  # Some file systems keep times no finer.


class BlockFolder:
    """Keeps entries by cache scope and key, for the workers that have one `identity`.

    Any thread may call it, and every call may block for as long as the file system does. Only the constructor raises,
    with `UnsupportedError`. After that, anything wrong is a miss or a False.
    """

    def __init__(self, root: Path, identity: str, max_bytes: int) -> None:
        self._identity = identity
        self._folder = PrivateFolder(root)
        self._quota = Quota(self._folder, max_bytes, self._warn)
        self._last_warning = -math.inf

    @property
    def name(self) -> str:
        """What tells routers which workers can load each other's entries. It is empty if that is unknown."""
        return self._folder.name and f"{self._folder.name} {self._identity}"

    def has(self, scope: str, key: bytes) -> bool:
        """Say whether there is a file for the entry. Only `read` finds out whether it is sound."""
        return self._file_bytes(Entry.of(self._identity, scope, key)) is not None

    def read(self, scope: str, key: bytes, into: memoryview) -> bool:
        """Fill `into`, which has the entry's size, and count the entry as used. After a miss it may hold anything."""
        entry = Entry.of(self._identity, scope, key)
        header = bytearray(HEADER_BYTES)
        try:
            file = os.open(entry.path, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=self._folder.fd)
            try:
                count = os.readv(file, [header, into, bytearray(1)])  # The last byte shows a file that is too long.
            finally:
                os.close(file)
            if count != HEADER_BYTES + into.nbytes or header != entry.header(into):
                self._warn(f"{entry.path} is damaged, so its tokens are computed")
                os.unlink(entry.path, dir_fd=self._folder.fd)  # Or no writer would replace it.
                return False
        except OSError as error:
            if error.errno not in _GONE:
                self._warn(f"cannot read {entry.path}: {error.strerror}")
            return False
        self._mark_used(entry, time.time_ns())
        return True

    def write(self, scope: str, key: bytes, data: memoryview) -> bool:
        """Make sure that the folder has the entry, count it as used, and say whether that worked."""
        entry = Entry.of(self._identity, scope, key)
        size = HEADER_BYTES + data.nbytes
        if self._file_bytes(entry) == size and self._mark_used(entry, time.time_ns()):
            return True
        try:
            try:
                return self._add(entry, data)
            except OSError as error:
                if error.errno not in _GONE:
                    raise
                self._folder.reopen()
                self._quota.forget_claim()
                return self._add(entry, data)
        except OSError as error:
            self._warn(f"cannot write a block: {error.strerror}")
            if error.errno in FULL:
                self._quota.shrink()
            return False

    def touch(self, scope: str, keys: Sequence[bytes]) -> None:
        """Count the entries of a prefix as used, given in its order. The later ones will be evicted first.

        Call it once a prefix is read or written, since a block is of no use without those before it.
        """
        now = time.time_ns()
        for position, key in enumerate(keys):
            self._mark_used(Entry.of(self._identity, scope, key), now - position * _POSITION_NS)

    def close(self) -> None:
        """Stop any sweep, and add no more entries. It does not wait, even if the file system hangs."""
        self._quota.close()

    def _add(self, entry: Entry, data: memoryview) -> bool:
        size = HEADER_BYTES + data.nbytes
        if not self._quota.take(size):
            return False
        folder = self._folder.fd
        partial = f"{entry.path}.{secrets.token_hex(8)}"
        file = self._create(entry.owner, partial)
        try:
            try:
                written = os.writev(file, [entry.header(data), data])
            finally:
                os.close(file)
            if written != size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.rename(partial, entry.path, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:
            with suppress(OSError):
                os.unlink(partial, dir_fd=folder)
            raise
        self._mark_used(entry, time.time_ns())  # The file system's own clock is coarser, and may be another machine's.
        return True

    def _create(self, owner: str, path: str) -> int:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with suppress(FileNotFoundError):
            return os.open(path, flags, 0o600, dir_fd=self._folder.fd)
        with suppress(FileExistsError):
            os.mkdir(owner, 0o700, dir_fd=self._folder.fd)
        return os.open(path, flags, 0o600, dir_fd=self._folder.fd)

    def _file_bytes(self, entry: Entry) -> int | None:
        try:
            return os.stat(entry.path, dir_fd=self._folder.fd, follow_symlinks=False).st_size
        except OSError:
            return None

    def _mark_used(self, entry: Entry, when: int) -> bool:
        try:
            os.utime(entry.path, ns=(when, when), dir_fd=self._folder.fd, follow_symlinks=False)
        except OSError:
            return False
        return True

    def _warn(self, problem: str) -> None:
        now = time.monotonic()
        if now - self._last_warning >= _SECONDS_BETWEEN_WARNINGS:
            self._last_warning = now
            _log.warning("--kv-disk %s: %s", self._folder.root, problem)
