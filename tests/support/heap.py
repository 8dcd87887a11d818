"""Reads how much of glibc's heap is in use. Resident memory would also count what is free but not yet returned."""

import ctypes

import pytest

_LIBC = ctypes.CDLL(None)
needs_glibc = pytest.mark.skipif(not hasattr(_LIBC, "mallinfo2"), reason="it reads glibc's counters")


class _Counters(ctypes.Structure):
    _fields_ = [(f"count_{number}", ctypes.c_size_t) for number in range(10)]


def bytes_in_use():
    _LIBC.mallinfo2.restype = _Counters
    counters = _LIBC.mallinfo2()
    return counters.count_4 + counters.count_7  # These are hblkhd and uordblks.
