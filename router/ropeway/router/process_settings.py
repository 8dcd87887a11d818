"""Sets up the process in which a router runs: its open files, its allocator, and how its threads are scheduled."""

import contextlib
import ctypes
import os
import resource
import sys
import warnings
from collections.abc import Iterator

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def raise_open_file_limit(wanted: int) -> None:
    """Each HTTP request has a socket, so the usual soft limit of 1,024 would be reached before the queue is full."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def reuse_freed_memory() -> None:
    """Keep large blocks in one heap, from which any thread reuses them.

    By default glibc keeps what is freed in a heap for each thread, which can triple what large requests take. Giving it
    back at once would cost a page fault for every 4 KiB of the next one, with the GIL held.
    """
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        mallopt(_M_ARENA_MAX, 1)


def tokenize_on_one_thread() -> None:
    """The library would spread one tenant's batch over every core, and make the loop wait behind it for a small one."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def ignore_warnings_about_images() -> None:
    """Pillow warns of oddities in a caller's file, which are nothing for an operator to act on."""
    warnings.filterwarnings("ignore", module=r"PIL\.")


def switch_threads_sooner() -> None:
    """The loop gives up the GIL dozens of times for a request, and by default waits 5 ms for each busy thread."""
    sys.setswitchinterval(0.0002)


@contextlib.contextmanager
def batch_scheduled_threads() -> Iterator[None]:
    """Threads started here do not preempt others when they wake.

    gRPC's poller wakes for every finished write. On a shared core, that would cost two context switches a message.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has it, and a sandbox may refuse.
            policy = os.sched_getscheduler(0), os.sched_getparam(0)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            stack.callback(os.sched_setscheduler, 0, *policy)
        yield
