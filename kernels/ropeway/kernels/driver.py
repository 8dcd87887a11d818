"""Asks the NVIDIA driver what it supports, without importing torch."""

import ctypes


def driver_cuda_version() -> tuple[int, int] | None:
    """Return the newest version of CUDA that the driver supports, or None with no driver. No GPU is initialised."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if library.cuDriverGetVersion(ctypes.byref(version)) != 0:  # The CUDA toolkit's stub library fails every call.
        return None
    return version.value // 1000, version.value % 1000 // 10
