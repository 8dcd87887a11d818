"""Kernels for the host processor, compiled by numba. Their results never depend on the batch or the threads."""
