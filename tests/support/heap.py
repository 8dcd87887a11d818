"""Marks tests that need glibc's count of the heap in use. Resident memory also counts what is free but not returned."""

import ctypes

import pytest

needs_glibc = pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="it reads glibc's counters")
