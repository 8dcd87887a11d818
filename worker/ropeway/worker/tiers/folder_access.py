"""Opens the part of --kv-disk that only this user can reach.

The root of a cluster's volume belongs to root and is open to a group or to all, so blocks go into a folder inside it.
That is checked once it is open, and used only through its descriptor, so a later rename or link redirects nothing.
"""

import errno
import logging
import os
import stat
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from ropeway.kernels.errors import UnsupportedError
from ropeway.worker.tiers.lane import Lane

_log = logging.getLogger(__name__)
_OPEN_SECONDS = 10.0
_NAME_BYTES = 16
FULL = errno.ENOSPC, errno.EDQUOT


class PrivateFolder:
    def __init__(self, root: Path) -> None:
        """A file system that hangs or is full does not keep a worker from starting. It is used once it works."""
        self.root = root
        self.name = ""  # Once it is open, the same for all that share it, wherever they mount it.
        self.fd = os.open(os.devnull, os.O_RDONLY)  # Until it is replaced, every use fails with ENOTDIR.
        # While any thread may still use the descriptor, its number must not come to mean another folder.
        weakref.finalize(self, os.close, self.fd).atexit = False
        try:
            Lane("kv-disk-open").submit(self.reopen).result(_OPEN_SECONDS)
        except TimeoutError:
            _log.warning("--kv-disk %s does not answer, so the worker starts without it", root)
        except OSError as error:
            if error.errno not in FULL:
                raise UnsupportedError(f"cannot use --kv-disk {root}: {error.strerror}") from None

    def reopen(self) -> None:
        """Make and check the folder again, in case it was removed. `fd` keeps its number."""
        fresh = _open_private(self.root)
        os.dup2(fresh, self.fd, inheritable=False)
        os.close(fresh)
        with suppress(OSError):
            self.name = _name_of(self.fd)


def _name_of(folder: int) -> str:
    """Return the folder's random name. Of those that workers append at once, the first stands."""
    file = os.open("name", os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600, dir_fd=folder)
    try:
        if os.fstat(file).st_size < _NAME_BYTES:
            os.write(file, os.urandom(_NAME_BYTES))
        return os.pread(file, _NAME_BYTES, 0).hex()
    finally:
        os.close(file)


def _open_private(root: Path) -> int:
    root.mkdir(0o700, parents=True, exist_ok=True)
    user = _owner_of_new_files(root)
    _check_root(root, user)
    path = root / f"blocks-{os.geteuid()}"
    if path.is_symlink():
        raise _refusal(f"{path} is a symbolic link: remove it, and give its target to --kv-disk")
    path.mkdir(0o700, exist_ok=True)
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        _make_private(folder, path, user)
    except OSError:
        os.close(folder)
        raise
    return folder


def _owner_of_new_files(root: Path) -> int:
    """Return who this process is to the file system. A network file system may map it to another user."""
    try:
        with tempfile.TemporaryFile(dir=root) as file:
            return os.fstat(file.fileno()).st_uid
    except OSError as error:
        if error.errno in FULL:  # The folder must open all the same, or nothing in it could be evicted.
            return os.geteuid()
        raise


def _check_root(root: Path, user: int) -> None:
    """Refuse a root in which others could remove the blocks, unless it is a volume, which only its pods can reach."""
    status = root.stat()
    if status.st_mode & stat.S_ISGID or root.resolve().is_mount():  # Kubernetes sets that bit for fsGroup.
        return
    if status.st_uid not in (0, user):
        raise _refusal(f"it belongs to user {status.st_uid}, and this is user {user}")
    if status.st_mode & stat.S_IWOTH and not status.st_mode & stat.S_ISVTX:
        raise _refusal(f"any user can write to it: run chmod o-w {root}")


def _make_private(folder: int, path: Path, user: int) -> None:
    status = os.fstat(folder)
    if status.st_uid != user:
        raise _refusal(f"{path} belongs to user {status.st_uid}, and this is user {user}")
    if status.st_mode & stat.S_IRWXG and not status.st_mode & stat.S_IRWXO:
        os.fchmod(folder, 0o700)  # Kubernetes may open every file of a volume to fsGroup when it mounts it.
        status = os.fstat(folder)
    if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        mode = stat.S_IMODE(status.st_mode)
        raise _refusal(f"{path} has the mode {mode:o}, which lets other users in: remove it, or give it the mode 700")


def _refusal(cause: str) -> OSError:
    return PermissionError(errno.EACCES, cause)
