"""Measures the heap, for the memory of libraries that do not say how much they hold."""

import ctypes

import psutil

_LIBC = ctypes.CDLL(None)


class _HeapCounters(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


def bytes_in_use() -> int:
    """Return how much of the heap is in use. Without glibc's counters, this includes what is free but resident."""
    if mallinfo2 := getattr(_LIBC, "mallinfo2", None):
        mallinfo2.restype = _HeapCounters
        counters = mallinfo2()
        return int(counters.hblkhd + counters.uordblks)
    return psutil.Process().memory_info().rss
